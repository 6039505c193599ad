"""A tool call for a person to read: on one line, whole when it asks for an approval, and what came of it."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress

from pydantic import JsonValue
from rich.console import Group
from rich.panel import Panel
from rich.text import Text

import perdure
from perdure.cli.screen import text
from perdure.errors import Conflict, NotFound
from perdure.text import headline
from perdure.types.turns import Approval, Question

_MAIN_ARGUMENTS = {"shell": "command", "write_file": "path", "edit_file": "path", "delegate": "task"}
_DIFF_STYLES = {"+": "green", "-": "red", "@": "dim"}


def line(tool: str, arguments: str) -> Text:
    """`arguments` is the JSON that the model wrote, which need not be valid."""
    with suppress(ValueError, RecursionError):
        if isinstance(given := json.loads(arguments), dict):
            arguments = _gist(tool, given)
    return Text.assemble(text(headline(tool), "bold"), " ", text(headline(arguments, 160)))


async def whole(client: perdure.Client, turn_id: str, approval: Approval) -> Panel:
    """Nothing is cut or left out: the person answers for all of it."""
    from perdure.tools.overwriting import compared

    rest = dict(approval.arguments)
    match approval.tool, approval.arguments:
        case "shell", {"command": str()}:
            body = [Text.assemble(("$ ", "dim"), text(rest.pop("command"), "bold"))]
        case "edit_file", {"path": str(), "old": str(old), "new": str(new)}:
            body = [text(rest["path"], "bold"), *_diff(compared(old, new))]
            rest = {name: value for name, value in rest.items() if name not in ("path", "old", "new")}
        case "write_file", {"path": str(path), "content": str(content)}:
            try:
                body = [text(path, "bold"), *_diff((await client.overwrite(turn_id, approval.id)).lines)]
            except (Conflict, NotFound) as error:
                body = [text(path, "bold"), *_diff(compared("", content)), text(str(error), "yellow")]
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


def _diff(lines: list[str]) -> Iterator[Text]:
    for each in lines:
        yield text(f"{each[0]} {each[1:]}".removesuffix("\n"), _DIFF_STYLES.get(each[0], ""))


def question(asked: Question) -> Text:
    return Text.assemble(("? ", "bold yellow"), text(asked.prompt or f"{asked.tool} waits for an answer."))
