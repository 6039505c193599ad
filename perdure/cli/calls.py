"""A tool call for a person to read: on one line, whole when it asks for an approval, and what came of it."""

import difflib
import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from pydantic import JsonValue
from rich.console import Group
from rich.panel import Panel
from rich.text import Text

from perdure.cli.screen import text
from perdure.text import headline
from perdure.types.turns import Approval, Question

_MAIN_ARGUMENTS = {"shell": "command", "write_file": "path", "edit_file": "path", "delegate": "task"}
_DIFF_STYLES = {"+": "green", "-": "red", "@": "dim"}
_LARGEST_COMPARED = 200_000


def line(tool: str, arguments: str) -> Text:
    """`arguments` is the JSON that the model wrote, which need not be valid."""
    with suppress(ValueError, RecursionError):
        if isinstance(given := json.loads(arguments), dict):
            arguments = _gist(tool, given)
    return Text.assemble(text(headline(tool), "bold"), " ", text(headline(arguments, 160)))


def whole(approval: Approval, workspace: Path) -> Panel:
    """Nothing is cut or left out: the person answers for all of it."""
    rest = dict(approval.arguments)
    match approval.tool, approval.arguments:
        case "shell", {"command": str()}:
            body = [Text.assemble(("$ ", "dim"), text(rest.pop("command"), "bold"))]
        case "edit_file", {"path": str(), "old": str(old), "new": str(new)}:
            body = [text(rest["path"], "bold"), *_diff(old, new)]
            rest = {name: value for name, value in rest.items() if name not in ("path", "old", "new")}
        case "write_file", {"path": str(path), "content": str(content)}:
            body = [text(path, "bold"), *_diff(_present(workspace, path), content)]
            rest = {name: value for name, value in rest.items() if name not in ("path", "content")}
        case _:
            body = []
    body += [text(f"{name}: {json.dumps(value, ensure_ascii=False, indent=2)}") for name, value in rest.items()]
    return Panel(Group(*body), title=text(approval.tool, "bold"), title_align="left", border_style="yellow")


def failure(tool: str, result: str) -> str:
    """A command says what went wrong at its end, above perdure's own note. Any other tool says it first."""
    if tool != "shell":
        return headline(result, 160)
    lines = [each for each in result[-4000:].splitlines() if each.strip() and "unsandboxed=true" not in each]
    return " ".join(headline(each.strip("= "), 160) for each in lines[-2:])


def change(tool: str, arguments: str, result: str) -> list[Text]:
    """A short diff, for a call that has changed a file."""
    from perdure.tools.edits import short_diff

    lines = []
    with suppress(ValueError, RecursionError):
        match tool, json.loads(arguments):
            case "edit_file", {"old": old, "new": new}:
                lines = short_diff(str(old), str(new))
            case "write_file", {"content": content}:
                # Only the worker knows what was there, and if anything was, its result has the diff.
                lines = result.split("\n")[1:] or short_diff("", str(content))
    return [text(each, _DIFF_STYLES.get(each[:1], "dim")) for each in lines]


def _gist(tool: str, given: Mapping[str, JsonValue]) -> str:
    if (main := _MAIN_ARGUMENTS.get(tool, "")) in given:
        return str(given[main])
    if len(given) == 1:
        return str(*given.values())
    return " ".join(f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in given.items())


def _diff(old: str, new: str) -> Iterator[Text]:
    """With every line of `new`, since the worker's copy of a file may differ from the one here."""
    before, after = (each.removesuffix("\n").split("\n") if each else [] for each in (old, new))
    lines = list(difflib.unified_diff(before, after, n=len(before), lineterm=""))[3:]
    for each in lines or [f" {same}" for same in after]:
        yield text(f"{each[0]} {each[1:]}", _DIFF_STYLES.get(each[0], ""))


def _present(workspace: Path, path: str) -> str:
    with suppress(OSError, ValueError, RuntimeError):
        file = (workspace / path).resolve()
        if file.is_relative_to(workspace) and file.is_file() and file.stat().st_size <= _LARGEST_COMPARED:
            return file.read_text(encoding="utf-8")
    return ""


def question(asked: Question) -> Text:
    return Text.assemble(("? ", "bold yellow"), text(asked.prompt or f"{asked.tool} waits for an answer."))
