"""A model's Markdown on a terminal."""

from dataclasses import dataclass
from typing import ClassVar

from markdown_it import MarkdownIt
from rich.console import Console, ConsoleOptions, JustifyMethod, RenderResult
from rich.markdown import Heading, Markdown, MarkdownElement
from rich.segment import Segment

from perdure.cli.screen import visible

# With HTML on, as in rich's own parser, the `<T>` of `List<T>` would vanish.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["strikethrough", "table"])
_TAIL_CHARS = 4000


class _LeftHeading(Heading):
    LEVEL_ALIGN: ClassVar[dict[str, JustifyMethod]] = {}


class Prose(Markdown):
    elements: ClassVar[dict[str, type[MarkdownElement]]] = Markdown.elements | {"heading_open": _LeftHeading}

    def __init__(self, source: str) -> None:
        # Links are spelled out, so that none can hide where it leads.
        super().__init__("", code_theme="ansi_dark", hyperlinks=False)
        self.parsed = _PARSER.parse(visible(source))


@dataclass
class Tail:
    """The end of a text that is still streaming. It has to fit the screen, or it could not be withdrawn."""

    source: str

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        start = max(len(self.source) - _TAIL_CHARS, 0)
        open_fence = "```\n" * (self.source.count("```", 0, start) % 2)
        lines = console.render_lines(Prose(open_fence + self.source[start:]), options, pad=False)
        yield Segment.line()
        for line in lines[-max(console.height - 7, 1) :]:
            yield from (*line, Segment.line())
