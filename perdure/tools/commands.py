"""What a command has left in the home, as any process on this machine can read it. `runner.py` lists the files."""

import fcntl
import shutil
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from perdure.settings import Settings
from perdure.text import clean, cut, redact
from perdure.tools import sandbox
from perdure.tools.output import PAGE, calls_folder, keep
from perdure.tools.runner import PART
from perdure.tools.terminal import render
from perdure.types.messages import ToolResult


def salvage(settings: Settings, key: str, *, whole: bool = False) -> ToolResult | None:
    """A command's result if it has finished, else its output so far. None if it did not run on this machine."""
    folder = calls_folder(settings) / key
    if not (folder / "running").exists():
        return None
    # The status is read first: once it is there, the output is whole.
    status = (folder / "status").read_text(encoding="utf-8") if (folder / "status").exists() else "running"
    output = _output(settings, key, whole)
    match status.split(" ", 1):
        case ["exit", "0"]:
            return ToolResult(content=output or "(no output)")
        case ["exit", code]:
            ending = f"Killed by signal {code[1:]}." if code.startswith("-") else f"Exit code {code}."
        case ["timeout", seconds]:
            ending = f"Timed out after {seconds} s, and was killed. If it needs longer, give a larger timeout."
            ending += " A pipe into tail or grep holds output back; leave it out to see how far it gets." * (not output)
        case ["failed", reason]:
            ending = f"The command failed: {reason}."
        case _:
            return ToolResult(content=output, outcome="interrupted")
    return ToolResult(content=with_note(output, ending), outcome="error")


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
    """Holds a file for each background command, so that listing them need not look at every other."""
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


def is_running(folder: Path) -> bool:
    try:
        with (folder / "running").open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except (BlockingIOError, FileNotFoundError) as error:
        return isinstance(error, BlockingIOError)
    return False
