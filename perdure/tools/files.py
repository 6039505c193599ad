"""The built-in tools that read, list, search, write and edit files. The model reads their docstrings."""

import asyncio
import itertools
import marshal
import os
import re
import signal
import stat
import sys
import uuid
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated

from pydantic import Field

from perdure.tools.base import ToolContext, ToolError
from perdure.tools.function import tool
from perdure.tools.output import PAGE, is_kept
from perdure.tools.threads import in_thread
from perdure.tools.workspace import Workspace

LONGEST_LINE = 20_000
"""A longer line counts as several, so that an offset can reach every part of it."""
MOST_LISTED = 300
MOST_MATCHES = 100
SEARCH_SECONDS = 20
LARGEST_EDIT = 20_000_000


@tool(read_only=True, timeout=60)
def read_file(path: str, offset: int | None = None, limit: int | None = None, *, context: ToolContext) -> str:
    """Read a text file. Optional: offset (first line), limit (number of lines)."""
    if min(offset or 0, limit or 0) < 0:
        raise ToolError("offset and limit cannot be negative. The first line is 1.")
    first = min(offset or 1, sys.maxsize)
    with _plain_errors(path):
        real = Path(path) if is_kept(context.settings, Path(path)) else Workspace(context).locate(path)
        size = _regular(real, path).st_size
        with real.open("rb") as start:
            if b"\0" in start.read(8192):
                raise ToolError(f"{path} is a binary file (or UTF-16) of {size:,} bytes. Only UTF-8 text can be read.")
        with real.open(encoding="utf-8-sig", errors="replace", newline="\n") as file:
            lines = itertools.islice(iter(lambda: file.readline(LONGEST_LINE), ""), first - 1, None)
            page = _page(lines, first, limit)
    return page or (f"{path} has fewer than {first} lines." if first > 1 else f"{path} is empty.")


def _page(lines: Iterator[str], first: int, limit: int | None) -> str:
    page: list[str] = []
    room = PAGE
    for line in lines:
        room -= len(line)
        if room < 0 or len(page) == (limit or None):
            following = first + len(page)
            return "".join(page).removesuffix("\n") + f"\n[… There is more. Read on with offset={following}. …]"
        page.append(line)
    return "".join(page)


@tool(read_only=True, timeout=60)
def list_files(path: str = ".", pattern: str | None = None, *, context: ToolContext) -> str:
    """List the files under a folder. Optional: pattern, such as *.py."""
    workspace = Workspace(context)
    with _plain_errors(path):
        start = workspace.locate(path)
        names = [workspace.name(file) for file in workspace.files(path)]
    prefix = "" if start == workspace.root else f"{workspace.name(start)}/"
    if pattern:
        # In fnmatch a * also crosses folders, so all that **/ adds is that it may stand for none.
        globs = {pattern.removeprefix("./"), pattern.removeprefix("./").replace("**/", "")}
        names = [name for name in names if any(fnmatchcase(f"/{name}", f"*/{glob}") for glob in globs)]
    if len(names) <= MOST_LISTED:
        return "\n".join(names) or "No files."
    tops = Counter("".join(name.removeprefix(prefix).partition("/")[:2]) for name in names)
    rows = [f"{prefix}{top} ({count:,} files)" if top.endswith("/") else prefix + top for top, count in tops.items()]
    note = f"[… {len(names):,} files in all. List a folder, or narrow the pattern, to see the others. …]"
    return "\n".join([*rows[:MOST_LISTED], note])


@tool(read_only=True, timeout=60)
async def search_files(pattern: str, path: str = ".", *, context: ToolContext) -> str:
    """Find the lines that match a regular expression in the files under path."""
    workspace = Workspace(context)
    with _plain_errors(path):
        files = await in_thread(lambda: [workspace.name(file) for file in workspace.files(path)])
    # In a process of its own, since a regular expression can hold the GIL for years.
    pipe = asyncio.subprocess.PIPE
    command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("searcher.py"))]
    process = await asyncio.create_subprocess_exec(
        *command, cwd=workspace.root, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True
    )
    try:
        job = (pattern, files, context.settings.secrets, MOST_MATCHES + 1, LONGEST_LINE, SEARCH_SECONDS)
        found, complaint = await process.communicate(marshal.dumps(job))
    finally:
        with suppress(ProcessLookupError):
            process.kill()
    matches = found.decode().split("\n")[:-1]
    if process.returncode == -signal.SIGALRM:
        advice = f"The search was stopped after {SEARCH_SECONDS} s. Simplify the pattern or narrow the path."
        raise ToolError("\n".join([*matches, advice]))
    if process.returncode:
        raise ToolError(complaint.decode(errors="replace").strip() or "The search was killed.")
    if len(matches) > MOST_MATCHES:
        matches[-1] = "[… There are more matches. Narrow the pattern or the path to see them. …]"
    return "\n".join(matches) or "No matches."


@tool(timeout=60)
def write_file(path: str, content: str, *, context: ToolContext) -> str:
    """Create or overwrite a file."""
    data = content.encode()
    with _plain_errors(path):
        real = Workspace(context).locate(path)
        if path.endswith("/"):
            raise ToolError(f"{path} names a folder. Give the path of a file; its folders are made as needed.")
        _replace(real, path, data)
    return f"Wrote {len(data):,} bytes to {path}."


@tool(timeout=60)
def edit_file(path: str, old: Annotated[str, Field(min_length=1)], new: str, *, context: ToolContext) -> str:
    """Replace the text old, which must occur exactly once in the file, with new."""
    with _plain_errors(path):
        real = Workspace(context).locate(path)
        if _regular(real, path).st_size > LARGEST_EDIT:
            raise ToolError(f"{path} is larger than {LARGEST_EDIT:,} bytes, the limit for an edit.")
        data = real.read_bytes()
        start, end = _only_place(data, old.encode(), path)
        _replace(real, path, data[:start] + _line_ending(data, start).join(_lines(new.encode())) + data[end:])
    line = data.count(b"\n", 0, start) + 1
    return f"Edited {path} at line {line}."


def _lines(data: bytes) -> list[bytes]:
    return re.split(rb"\r?\n", data)


def _only_place(data: bytes, old: bytes, path: str) -> tuple[int, int]:
    """Where `old` is in `data`. Models write LF whatever the file has, so either line ending matches the other."""
    plain, wanted = data.replace(b"\r\n", b"\n"), old.replace(b"\r\n", b"\n")
    start = plain.find(wanted)
    if start < 0:
        raise ToolError(f"old is not in {path}. Read the file, and copy the text exactly, with its spaces.")
    if plain.find(wanted, start + 1) >= 0:
        raise ToolError(f"old is in {path} more than once. Add some of the text around it.")
    end = start + len(wanted)
    for crlf in re.finditer(b"\r\n", data):
        if crlf.start() >= end:
            break
        start, end = start + (crlf.start() < start), end + 1
    return start, end


def _line_ending(data: bytes, position: int) -> bytes:
    """That of the line at `position`, or of the line before it if it has none."""
    newline = data.find(b"\n", position)
    newline = data.rfind(b"\n") if newline < 0 else newline
    return b"\r\n" if data.endswith(b"\r\n", 0, newline + 1) else b"\n"


def _replace(real: Path, path: str, data: bytes) -> None:
    """Write atomically. A file that is there keeps its mode and, where we may set it, its owner."""
    before = _regular(real, path) if os.path.lexists(real) else None
    if before and not os.access(real, os.W_OK):
        raise ToolError(f"{path} is read-only.")
    real.parent.mkdir(parents=True, exist_ok=True)
    draft = real.with_name(f".perdure-{uuid.uuid4().hex}")
    try:
        with draft.open("xb") as file:
            if before:
                with suppress(PermissionError):
                    os.fchown(file.fileno(), before.st_uid, before.st_gid)
                os.fchmod(file.fileno(), stat.S_IMODE(before.st_mode))
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(real)
    finally:
        draft.unlink(missing_ok=True)


def _regular(real: Path, path: str) -> os.stat_result:
    """Refuse anything but a regular file: to open a FIFO or a device may block for ever."""
    status = real.stat()
    if not stat.S_ISREG(status.st_mode):
        raise ToolError(f"{path} is a folder." if stat.S_ISDIR(status.st_mode) else f"{path} is not a regular file.")
    return status


@contextmanager
def _plain_errors(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ToolError(f"{path}: {error.strerror}.") from None
