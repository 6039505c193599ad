"""What commands have left in the home, as any process on this machine can read it. `runner.py` lists the files.

That is their status, their output as a terminal would show it, and a record of each that runs in the background.
"""

import re
import shutil
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from perdure.errors import NotFound
from perdure.settings import Settings
from perdure.text import clean, cut, digest, redact
from perdure.tools.base import PAGE, ToolContext, calls_folder, keep
from perdure.tools.shell import sandbox
from perdure.tools.shell.network import is_locked
from perdure.tools.shell.runner import PART
from perdure.types.messages import ToolResult
from perdure.types.turns import Command

_STOP_SECONDS = 5
_MOST_REFUSED = 10

_ESCAPE = r"\x1b(?:\[(?P<numbers>[0-?]*)[ -/]*(?P<verb>[@-~])|[]P_^][^\x07\x1b\n]*(?:\x07|\x1b\\)|[ -/]*[0-~])"
_CONTROL = re.compile(rf"{_ESCAPE}|[\r\x07\x08\x0e\x0f\x1b]")
_COLOUR = re.compile(r"\x1b\[[0-9;:]*m")
_UNFINISHED = re.compile(r"\x1b(?:\[[0-?]*[ -/]*|[]P_^][^\x07\x1b\n]{0,2000}\x1b?|[ -/]*)\Z")
_HEIGHT = 100
"""How far up the cursor can go."""
_WIDTH = 1000
"""How far right the cursor can jump."""


def salvage(settings: Settings, key: str, *, whole: bool = False) -> ToolResult | None:
    """A command's result if it has finished, else its output so far. None if it did not run on this machine."""
    folder = calls_folder(settings) / key
    if not was_launched(folder):
        return None
    # The status is read first: once it is there, the output is whole.
    status = (folder / "status").read_text(encoding="utf-8") if (folder / "status").exists() else "running"
    output = _output(settings, key, whole)
    logged = [line.split(" ", 2) for line in _lines(folder / "hosts")]
    hosts = sorted({words[1] for words in logged if words[0] == "reached"}) or None
    if refused := list(dict.fromkeys(f"{words[1]} ({words[2]})" for words in logged if words[0] == "refused")):
        advice = "If one is needed, call again with it in hosts, which waits for the user's approval."
        output = with_note(output, f"The sandbox refused {', '.join(refused[:_MOST_REFUSED])}. {advice}")
    match status.split(" ", 1):
        case ["exit", "0"]:
            return ToolResult(content=output or "(no output)", hosts=hosts)
        case ["exit", code]:
            ending = f"Killed by signal {code[1:]}." if code.startswith("-") else f"Exit code {code}."
        case ["timeout", seconds]:
            ending = f"Timed out after {seconds} s, and was killed. If it needs longer, give a larger timeout."
            ending += " A pipe into tail or grep holds output back; leave it out to see how far it gets." * (not output)
        case ["failed", reason]:
            ending = f"The command failed: {reason}."
        case _:
            return ToolResult(content=output, outcome="interrupted", hosts=hosts)
    return ToolResult(content=with_note(output, ending), outcome="error", hosts=hosts)


def _lines(path: Path) -> list[str]:
    return path.read_text(encoding="utf-8").splitlines() if path.exists() else []


def ended_at(settings: Settings, key: str) -> float | None:
    with suppress(OSError):
        return (calls_folder(settings) / key / "status").stat().st_mtime
    return None


def prune(settings: Settings, older_than: float) -> None:
    """Delete the kept output of calls that finished more than `older_than` seconds ago, and idle sandboxes."""
    sandbox.prune(settings, older_than)
    for folder in calls_folder(settings).glob("*"):
        with suppress(FileNotFoundError):  # Another worker is pruning too.
            if folder.stat().st_mtime < time.time() - older_than and not is_running(folder):
                forget(settings, [folder.name])


def forget(settings: Settings, keys: Iterable[str]) -> None:
    """Delete the kept output of these calls. A command that is still running is stopped by that."""
    for key in filter(None, keys):
        shutil.rmtree(calls_folder(settings) / key, ignore_errors=True)
        (records_folder(settings) / key).unlink(missing_ok=True)


def records_folder(settings: Settings) -> Path:
    """Give the folder that has a file for each background command, so that a list need not look at every command."""
    return settings.home / "background"


def with_note(output: str, note: str) -> str:
    return f"{output.rstrip()}\n[{note}]".lstrip("\n")


def read_output(folder: Path, start: int = 0, most: int = 3 * PART) -> tuple[bytes, int]:
    """The output from byte `start` on, and where it ends. What is no longer kept, or is before the `most` newest
    bytes of a part, is replaced by a note."""
    data = b""
    for part in sorted(int(path.name) for path in folder.glob("[0-9]*")):
        # The runner may drop a part while we read.
        with suppress(FileNotFoundError), (folder / str(part)).open("rb") as file:
            base = part * PART
            end = base + file.seek(0, 2)
            begin = max(start, base, end - most)
            if begin < end:
                file.seek(begin - base)
                data += f"\n[… {begin - start:,} bytes not kept …]\n".encode() if begin > start else b""
                data += file.read(end - begin)
                start = end
    return data, start


def _output(settings: Settings, key: str, whole: bool) -> str:
    data, size = read_output(calls_folder(settings) / key)
    # Twice: a redraw may leave part of a secret, and a colour may split one.
    text = redact(render(redact(clean(data.decode(errors="replace")), settings.secrets)), settings.secrets)
    if whole or len(text) <= PAGE:
        return text
    path = keep(settings, key, text)
    if not path:
        return cut(text, PAGE)
    kept = "The whole output is" if size == len(data) else f"The first and last 2 MB of all {size:,} bytes are"
    return cut(text, PAGE, f"{kept} in {path}. Use read_file, grep or sed on it.")


def was_launched(folder: Path) -> bool:
    """Say whether this machine has started the command, which may since have ended."""
    return (folder / "running").exists()


def is_running(folder: Path) -> bool:
    return is_locked(folder / "running") or has_left_some(folder)


def has_left_some(folder: Path) -> bool:
    """Say whether a sandboxed command has ended, and what it started with `&` has not."""
    return is_locked(folder / "left")


class _Record(BaseModel, frozen=True):
    key: str
    turn_id: str
    conversation_id: str
    command: str
    started_at: float

    @property
    def id(self) -> str:
        return digest(self.key)[:8]


def record(command: str, context: ToolContext) -> Command:
    """Record a background command. Call it before the command starts, so that none can run unlisted."""
    settings, key = context.settings, context.idempotency_key
    entry = _Record(
        key=key,
        turn_id=context.stored(context.turn_id),
        conversation_id=context.stored(context.conversation_id),
        command=cut(redact(clean(command), settings.secrets), 2000),
        started_at=time.time(),
    )
    path = records_folder(settings) / key
    if not path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.write_text(entry.model_dump_json(), encoding="utf-8")
    return _as_command(settings, entry)


def list_commands(settings: Settings, *turn_ids: str) -> dict[str, list[Command]]:
    """Each turn's background commands on this machine, oldest first."""
    records = _records(settings)
    return {id: [_as_command(settings, entry) for entry in records if entry.turn_id == id] for id in turn_ids}


def stop_command(settings: Settings, turn_id: str, id: str) -> Command:
    """End the command's process group, and wait for that. One that has ended is left as it is."""
    found = [entry for entry in _records(settings) if (entry.turn_id, entry.id) == (turn_id, id)]
    if not found:
        known = ", ".join(each.id for each in list_commands(settings, turn_id)[turn_id]) or "none"
        raise NotFound(f"Turn {turn_id!r} has no background command {id[:100]!r} on this machine. It has: {known}.")
    return _stop(settings, found)[0]


def stop_commands(settings: Settings, turn_id: str) -> list[Command]:
    """End the background commands of a turn that was stopped. After any other ending, they go on."""
    return _stop(settings, [entry for entry in _records(settings) if entry.turn_id == turn_id])


def turns_by_command(settings: Settings, conversation_id: str) -> dict[str, str]:
    """The id of each of a conversation's background commands, and that of the turn which started it."""
    return {entry.id: entry.turn_id for entry in _records(settings) if entry.conversation_id == conversation_id}


def read_log(settings: Settings, path: Path) -> str | None:
    """Give a command's output so far, and how it stands. Give None unless `path` is a command's log."""
    if path.name != "log" or path.parent.parent != calls_folder(settings):
        return None
    result = salvage(settings, path.parent.name, whole=True)
    if result is None or result.outcome == "error":
        return result.content if result else None
    if is_running(path.parent):
        return with_note(result.content, "Still running.")
    return with_note(result.content, "Exit code 0." if result.outcome == "ok" else "Stopped.")


def _records(settings: Settings) -> list[_Record]:
    found = []
    for path in records_folder(settings).glob("*"):
        with suppress(OSError, ValueError):  # It is being written, or deleted.
            found.append(_Record.model_validate_json(path.read_bytes()))
    return sorted(found, key=lambda entry: entry.started_at)


def _as_command(settings: Settings, entry: _Record) -> Command:
    folder = calls_folder(settings) / entry.key
    return Command(id=entry.id, command=entry.command, log=str(folder / "log"), running=is_running(folder))


def _stop(settings: Settings, entries: list[_Record]) -> list[Command]:
    folders = [calls_folder(settings) / entry.key for entry in entries]
    for folder in folders:
        (folder / "wanted").unlink(missing_ok=True)
    deadline = time.monotonic() + _STOP_SECONDS
    while any(map(is_running, folders)) and time.monotonic() < deadline:
        time.sleep(0.02)
    return [_as_command(settings, entry) for entry in entries]


def render(output: str) -> str:
    terminal = Terminal()
    terminal.feed(output)
    return terminal.text


class Terminal:
    def __init__(self) -> None:
        self._settled: list[str] = []
        """Text that the cursor can no longer reach."""
        self._lines = [""]
        self._row = self._column = 0
        self._saved = (0, 0)
        self._unfinished = ""
        self._told = ""

    @property
    def text(self) -> str:
        return "".join(self._settled) + "\n".join(self._lines)

    def feed(self, output: str) -> None:
        output = _COLOUR.sub("", self._unfinished + output)  # by far the commonest, so dropped in one pass
        end = found.start() if (found := _UNFINISHED.search(output)) else len(output)
        output, self._unfinished, position = output[:end].replace("\r\n", "\n"), output[end:], 0
        for control in _CONTROL.finditer(output):
            self._write(output[position : control.start()])
            self._obey(control)
            position = control.end()
        self._write(output[position:])

    def news(self, *, redrawn: bool) -> str:
        """Give the text that is new since the last call. Lines that changed come again, but only with `redrawn`."""
        text = self.text
        if text.startswith(self._told):
            news = text[len(self._told) :]
        elif redrawn or self._settled:
            told, lines = self._told.split("\n"), text.split("\n")
            same = next((at for at, (old, new) in enumerate(zip(told, lines, strict=False)) if old != new), len(lines))
            news = "\n" * bool(told[-1]) + "\n".join(lines[same:])
        else:
            return ""
        self._settled, self._told = [], "\n".join(self._lines)
        return news

    def _write(self, text: str) -> None:
        pieces = text.split("\n")
        if len(pieces) > 3 * _HEIGHT and self._row == len(self._lines) - 1:  # plain output, in one go
            self._write(pieces[0])
            self._settled.append("\n".join([*self._lines, *pieces[1:-_HEIGHT], ""]))
            self._lines, self._row, self._column, pieces = [""], 0, 0, pieces[-_HEIGHT:]
        for at, piece in enumerate(pieces):
            if at:
                self._move(self._row + 1, 0)
            if piece:
                line = self._lines[self._row].ljust(self._column)
                self._lines[self._row] = line[: self._column] + piece + line[self._column + len(piece) :]
                self._column += len(piece)
        if self._column > 100 * _WIDTH and self._row == len(self._lines) - 1:  # or each code would copy it all
            self._settled.append("\n".join(self._lines))
            self._lines, self._row, self._column = [""], 0, 0

    def _move(self, row: int, column: int) -> None:
        self._row, self._column = max(row, 0), max(column, 0)
        self._lines += [""] * (self._row + 1 - len(self._lines))
        if self._row >= 2 * _HEIGHT:
            self._settled.append("\n".join(self._lines[:_HEIGHT]) + "\n")
            del self._lines[:_HEIGHT]
            self._row, self._saved = self._row - _HEIGHT, (self._saved[0] - _HEIGHT, self._saved[1])

    def _obey(self, control: re.Match[str]) -> None:
        if control[0] == "\r":
            self._column = 0
            return
        first, second, *_ = [int(n[:4]) if n.isdigit() else 0 for n in f"{control['numbers']};".split(";")]
        row, column, line = self._row, self._column, self._lines[self._row]
        across, down = min(first or 1, _WIDTH), min(row + (first or 1), len(self._lines))
        moves = {
            "\b": (row, column - 1),
            "A": (row - (first or 1), column),
            "B": (down, column),
            "C": (row, column + across),
            "D": (row, column - across),
            "E": (down, 0),
            "F": (row - (first or 1), 0),
            "G": (row, across - 1),
            "H": (min(across - 1, len(self._lines)), min(second, _WIDTH) - 1),
        }
        match verb := control["verb"] or control[0]:
            case "K":
                self._lines[row] = {0: line[:column], 1: " " * column + line[column:]}.get(first, "")
            case "J" if first == 0:
                self._lines[row:] = [line[:column]]
            case "J" | "\x1bc":
                self._lines, self._row, self._column = [""], 0, 0
            case "s" | "\x1b7":
                self._saved = (row, column)
            case "u" | "\x1b8":
                self._move(*self._saved)
            case _ if verb in moves:
                self._move(*moves[verb])
