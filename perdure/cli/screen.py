"""All that is printed passes through here, so that text from a user, a model or a tool stays text."""

from __future__ import annotations

import json
import re
import shlex
import shutil
import sys
import termios
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import ClassVar, TypeVar

from markdown_it import MarkdownIt
from pydantic import BaseModel, JsonValue
from rich.console import Console, ConsoleOptions, JustifyMethod, RenderableType, RenderResult
from rich.markdown import Heading, Markdown, MarkdownElement
from rich.segment import Segment
from rich.table import Column, Table
from rich.text import Text

from perdure.types.turns import Page, Turn

_T = TypeVar("_T")
Columns = dict[str, Callable[[_T], object]]
"""Each heading of a list, with the function that gives an item's cell."""

stdout = sys.stdout
"""The real one, even while what tools print is sent elsewhere."""
# Results go to `out` and progress to `err`. A pipe has no width to fit a table to.
out = Console(markup=False, emoji=False, highlight=False, width=None if stdout.isatty() else 10_000)
err = Console(markup=False, emoji=False, highlight=False, stderr=True)

# Controls move the cursor or drive the terminal, and the bidirectional ones can make a command read as another.
_UNSAFE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]|\r(?!\n)")
_STATUS_STYLES = {"completed": "green", "failed": "red", "waiting": "yellow", "paused": "yellow", "running": "cyan"}

# With HTML on, as in rich's own parser, the `<T>` of `List<T>` would vanish.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["strikethrough", "table"])
_TAIL_CHARS = 4000


def visible(value: object) -> str:
    """`value` as text, with each character that a terminal would obey spelled out."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], str(value))


def text(value: object, style: str = "") -> Text:
    return Text(visible(value), style)


def note(message: str, style: str = "dim") -> None:
    """Print a line of progress. The terminal wraps it, so a link or a command in it can be copied whole."""
    err.print(text(message, style), soft_wrap=True)


def problem(message: str) -> None:
    err.print(Text.assemble(("error: ", "bold red"), text(message)), soft_wrap=True)


def result(value: str) -> None:
    print(visible(value), file=stdout, flush=True)


def as_json(value: BaseModel | JsonValue) -> None:
    data = value.model_dump(mode="json") if isinstance(value, BaseModel) else value
    print(json.dumps(data, indent=2), file=stdout, flush=True)


def report(value: BaseModel | JsonValue, json: bool, said: str) -> None:
    """Print a command's result: `value` as JSON for a script, or else what is `said` of it."""
    if json:
        as_json(value)
    else:
        result(said)


def command(words: str, *ids: str) -> str:
    """A perdure command that can be pasted into the shell that ran this one."""
    found = shutil.which("perdure")
    program = "perdure" if found and Path(found).resolve() == Path(sys.argv[0]).resolve() else sys.argv[0]
    fence = ["--"] if any(each.startswith("-") for each in ids) else []
    return shlex.join([program, *words.split(), *fence, *ids])


def offer(commands: dict[str, str]) -> None:
    """Print the commands that the user can run next, each with its purpose."""
    width = max(map(len, commands))
    for purpose, line in commands.items():
        err.print(Text.assemble((f"  {purpose:<{width}}  ", "dim"), text(line, "cyan")), soft_wrap=True)


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table. Only the last column is shortened to fit, so that ids stay whole."""
    columns = [*(Column(each, no_wrap=True) for each in headings[:-1]), Column(headings[-1])]
    grid = Table(*columns, box=None, pad_edge=False, header_style="dim")
    for row in rows:
        cells = [each if isinstance(each, Text) else text(each) for each in row]
        cells[-1].no_wrap = True
        grid.add_row(*cells)
    out.print(grid)


def listing(page: Page[_T], json: bool, columns: Columns[_T], if_empty: str) -> None:
    if json:
        as_json(page)
        return
    if page.items:
        table(list(columns), ([cell(item) for cell in columns.values()] for item in page.items))
    else:
        note(if_empty)
    if page.next:
        note(f"There are more: add --after {page.next}")


def fields(values: dict[str, RenderableType | None]) -> None:
    """Print names and values, less the values that are missing."""
    width = max(map(len, values))
    for name, value in values.items():
        if value:
            out.print(
                Text(f"{name:<{width}} ", "dim"), text(value) if isinstance(value, str) else value, soft_wrap=True
            )


def status(turn: Turn) -> Text:
    reason = turn.pause_reason or turn.end_reason or turn.status
    shown = Text(turn.status + f" ({reason})" * (reason != turn.status), _STATUS_STYLES.get(turn.status, ""))
    return shown.append(", no worker" * turn.no_worker, "yellow")


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def duration(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f} {unit}"
    return f"{max(seconds, 0):.{1 if seconds < 10 else 0}f} s"


def age(moment: datetime) -> str:
    return duration((datetime.now(UTC) - moment).total_seconds())


def can_ask() -> bool:
    return sys.stdin.isatty() and sys.stderr.isatty()


def agrees(question: str) -> bool:
    """Ask the person at the terminal. What they typed before the question is no answer to it."""
    termios.tcflush(sys.stdin, termios.TCIFLUSH)
    err.print(f"{question} [y/N] ", style="bold", end="")
    return sys.stdin.readline().strip().lower() in ("y", "yes")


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
