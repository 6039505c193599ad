"""A turn's events, rendered for a person on stderr."""

import time
from dataclasses import dataclass

from rich.console import Group, RenderableType
from rich.spinner import Spinner
from rich.text import Text

from perdure.cli import calls, screen
from perdure.cli.prose import Prose, Tail
from perdure.text import headline
from perdure.types.events import Event


@dataclass
class _Call:
    tool: str
    arguments: str = ""
    started: bool = False


class Renderer:
    """Prints what is settled. As a renderable it is what is not: text that can yet be withdrawn, and the wait.

    A child turn has a `depth`. Only its calls are shown, indented by that.
    """

    def __init__(self, depth: int = 0) -> None:
        self._indent = "    " * depth
        self._texts: dict[str, str] = {}
        self._calls: dict[str, _Call] = {}
        self._glimpse = ""
        """The newest of the model's reasoning, or of a tool's output."""
        self._spinner = Spinner("dots", style="cyan")
        self._doing, self._since = "starting", time.time()

    def render(self, event: Event) -> None:
        if self._indent and not event.kind.startswith(("TOOL_CALL_", "tool_started")):
            return
        value, message = event.value or {}, event.message_id or ""
        call = event.tool_call_id or str(value.get("toolCallId"))
        match event.kind:
            case "RUN_STARTED" | "resumed" | "approval_answered" | "question_answered":
                self._begin("working", event)
            case "REASONING_START":
                self._begin("thinking", event)
            case "REASONING_MESSAGE_CONTENT" | "tool_progress":
                self._glimpse = f"{self._glimpse}{event.delta or value.get('text', '')}"[-1000:]
            case "TEXT_MESSAGE_START":
                self._begin("writing", event)
            case "TEXT_MESSAGE_CONTENT":
                self._texts[message] = self._texts.get(message, "") + (event.delta or "")
            case "message_discarded":
                self._texts.pop(str(value["messageId"]), None)
            case "final_response":
                self._texts.clear()  # the answer is the command's result, and not progress
            case "TOOL_CALL_START":
                self.settle_text()
                self._calls[call] = _Call(event.tool_call_name or "")
            case "TOOL_CALL_ARGS":
                self._calls[call].arguments += event.delta or ""
            case "tool_started":
                self._announce(self._calls[call])
                self._begin(f"running {self._calls[call].tool}", event)
            case "TOOL_CALL_RESULT":
                self._close(self._calls.pop(call), event)
            case "retrying":
                wait = screen.duration(float(str(value["delay"])))
                screen.note(f"↻ Attempt {value['attempt']} in {wait}. {headline(str(value['reason']), 300)}", "yellow")
                self._begin("waiting to try again", event)
            case "steered":
                self.settle_text()
                screen.note(f"↳ The model has the message: {headline(str(value['text']))}")
            case "model_changed":
                screen.note(f"↪ Asking {value['model']} instead. {headline(str(value['reason']), 300)}", "yellow")
            case "left_out":
                without = f"{value['model']} is asked without {value['name']}"
                screen.note(f"! {without}. {headline(str(value['reason']), 300)}", "yellow")
            case "snapshots_limited":
                screen.note(f"! {value['reason']}", "yellow")
            case "compacted":
                screen.note(f"≡ Summarised {screen.count(int(str(value['summarised'])), 'older message')}.")

    def settle_text(self) -> None:
        """Print the text so far, which is known not to be the answer."""
        said = "".join(self._texts.values()).strip()
        self._texts.clear()
        if said and screen.err.is_terminal:
            screen.err.print("", Prose(said), "")
        elif said:
            screen.note(said)

    def __rich__(self) -> RenderableType:
        said = "".join(self._texts.values())
        self._spinner.update(text=screen.text(f"{self._doing} · {time.time() - self._since:.0f} s", "dim"))
        glimpse = [screen.text(f"  {line}", "dim") for line in self._glimpse.strip().splitlines()[-3:]]
        for line in glimpse:
            line.no_wrap, line.overflow = True, "ellipsis"
        return Group(*([Tail(said)] if said else glimpse), self._spinner)

    def _begin(self, doing: str, event: Event) -> None:
        self._doing, self._since, self._glimpse = doing, event.timestamp / 1000, ""

    def _announce(self, call: _Call) -> None:
        if not call.started:
            call.started = True
            screen.err.print(
                Text.assemble(self._indent, ("● ", "cyan"), calls.line(call.tool, call.arguments)), soft_wrap=True
            )

    def _close(self, call: _Call, event: Event) -> None:
        self._announce(call)
        if (event.metadata or {}).get("outcome") != "ok":
            screen.note(
                f"{self._indent}  ✗ {headline(call.tool)}: {calls.failure(call.tool, event.content or '')}", "red"
            )
        else:
            for line in calls.change(call.tool, call.arguments, event.content or ""):
                screen.err.print(Text.assemble(self._indent, "  ", line), no_wrap=True, overflow="ellipsis")
        running = [each.tool for each in self._calls.values() if each.started]
        self._begin(f"running {running[0]}" if running else "working", event)
