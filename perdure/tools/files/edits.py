"""Changing a file: replacing text in its bytes, showing the difference, and saving it so that nothing else changes."""

import asyncio
import codecs
import difflib
import errno
import fcntl
import io
import itertools
import os
import re
import shutil
import time
import uuid
from collections import Counter
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from perdure.text import cut, redact
from perdure.tools.base import ToolError
from perdure.tools.files.workspace import regular

MOST_PLACES = 20
DIFF_LINES = 12
_MOST_COMPARED = 5000
_UTF16 = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}
LOCK_SECONDS = 30


def replace(data: bytes, old: str, new: str, *, everywhere: bool, path: str, secrets: list[str]) -> tuple[bytes, str]:
    """Replace text in a file's bytes, and say where. Models write LF, so either line ending matches both."""
    if old == new:
        raise ToolError("old and new are the same, so nothing was changed.")
    pattern = re.compile(rb"(?:\r\n|(?<!\r)\n)".join(map(re.escape, _lines(old))))
    unseen = [each.span() for secret in secrets for each in re.finditer(re.escape(secret.encode()), data)]

    def is_seen(match: re.Match[bytes]) -> bool:
        """Whether the match is outside any secret. The model saw [redacted] there, so one inside is an accident."""
        return not any(start < match.end() and match.start() < end for start, end in unseen)

    def matches(position: int = 0) -> Iterator[re.Match[bytes]]:
        return filter(is_seen, pattern.finditer(data, position))

    starts = [each.start() for each in itertools.islice(matches(), MOST_PLACES + 1)]
    if not starts:
        raise ToolError(f"old is not in {path}. {_miss(data, old, new, secrets)}")
    if not everywhere and (second := next(matches(starts[0] + 1), None)):
        count = max(sum(1 for _ in matches()), 2)  # the second may overlap the first
        places = _places(data, starts if starts[1:] else [*starts, second.start()])
        advice = "Add some of the text around the one that you mean, or set replace_all."
        raise ToolError(f"old is in {path} {count:,} times, at {places}. {advice}")
    text = data.decode(errors="replace")
    if new.count("[redacted]") > old.count("[redacted]") and redact(text, secrets) != text:
        raise ToolError(
            f"{path} was not changed: [redacted] stands for a secret in it, and is not its value. Leave that out."
        )
    lines, edited, position, count = _lines(new), bytearray(), 0, 0
    for each in matches():
        edited += data[position : each.start()]
        edited += _line_ending(data, each.start()).join(lines) if lines[1:] else lines[0]
        position, count = each.end(), count + 1
    edited += data[position:]
    return bytes(edited), f"in {count:,} places, " * (count > 1) + f"at {_places(data, starts)}"


def as_utf8(stored: bytes) -> tuple[bytes, str | None]:
    """Give a UTF-16 file's bytes in UTF-8, with their mark, and its encoding. Any other file's stay as they are."""
    if encoding := _UTF16.get(stored[:2]):
        with suppress(UnicodeDecodeError):
            return stored.decode(encoding).encode(), encoding
    return stored, None


def in_style_of(before: bytes, content: str) -> bytes:
    """Encode `content` with the byte order mark and the line endings of the file that it replaces."""
    data, mark = content.encode(), "\ufeff".encode()
    if b"\r" not in data and before.count(b"\r\n") * 2 > before.count(b"\n"):
        data = data.replace(b"\n", b"\r\n")
    return mark + data.removeprefix(mark) if before.startswith(mark) else data


def short_diff(old: str, new: str) -> list[str]:
    """The first few lines that go and come."""
    before, after = old.splitlines(), new.splitlines()
    if len(before) + len(after) > _MOST_COMPARED:  # difflib would take too long
        changed = [f"-{line}" for line in (Counter(before) - Counter(after)).elements()]
        changed += [f"+{line}" for line in (Counter(after) - Counter(before)).elements()]
    else:
        changed = [line for line in list(difflib.unified_diff(before, after, n=0))[2:] if not line.startswith("@")]
    shown = [f"{line[0]} {line[1:161]}" for line in changed[:DIFF_LINES]]
    rest = Counter(line[0] for line in changed[DIFF_LINES:])
    return shown + [f"… and {rest['+']:,} more added, {rest['-']:,} removed"] * bool(rest)


def _lines(text: str) -> list[bytes]:
    return re.split(rb"\r?\n", text.encode())


def _line_ending(data: bytes, position: int) -> bytes:
    """Give the ending of the line at `position`, or of the line before it if it has none."""
    newline = data.find(b"\n", position)
    newline = data.rfind(b"\n") if newline < 0 else newline
    return b"\r\n" if data.endswith(b"\r\n", 0, newline + 1) else b"\n"


def _places(data: bytes, starts: Sequence[int]) -> str:
    numbers = list(dict.fromkeys(data.count(b"\n", 0, start) + 1 for start in starts[:MOST_PLACES]))
    more = " and on" * (len(starts) > MOST_PLACES)
    return f"line{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}{more}"


def _miss(data: bytes, old: str, new: str, secrets: list[str]) -> str:
    if b"\0" in data[:8192]:
        return "The file is binary, so change it with a command."
    if "[redacted]" in old or "\ufffd" in old:
        return "[redacted] and \ufffd stand for bytes that you cannot see. Quote only text beside them."
    text = redact(data.decode("utf-8-sig", "replace"), secrets).replace("\r\n", "\n")
    lines, wanted = text.split("\n"), old.strip("\r\n").split("\n")
    start = _most_alike(lines, wanted)
    done = "new is there already, so the edit may have been made. " * (len(new.strip()) > 20 and new in text)
    if start is None:
        return f"{done}Nothing is much like it. Read the file again, and copy the text exactly."
    near = lines[start : start + len(wanted)]
    how = " It differs only in white space." * (_squeezed(near) == _squeezed(wanted))
    shown = cut("\n".join(near), 3000)
    return f"{done}The nearest text is at line {start + 1}.{how} Copy it exactly:\n{shown}"


def _most_alike(lines: list[str], wanted: list[str]) -> int | None:
    """Find where the text most like `wanted` starts. Each of its longest lines votes, through the lines like it."""
    places: dict[str, list[int]] = {}
    for number, line in enumerate(lines):
        places.setdefault(_squeezed([line[:300]]), []).append(number)
    keys = [_squeezed([line[:300]]) for line in wanted]
    votes = Counter[int]()
    for at in sorted(range(len(keys)), key=lambda at: -len(keys[at]))[:8]:
        key = keys[at]
        alike = [key] if key in places else [line for line in places if key in line][:1]
        alike = alike or difflib.get_close_matches(key, list(itertools.islice(places, _MOST_COMPARED)), n=1)
        votes.update(max(number - at, 0) for line in alike if key for number in places[line])
    return votes.most_common(1)[0][0] if votes else None


def _squeezed(lines: Iterable[str]) -> str:
    return "".join("".join(lines).split())


def compared(old: str, new: str) -> list[str]:
    """List every line of both texts, each after `-`, `+` or a space."""
    before, after = (io.StringIO(each, newline="\n").readlines() for each in (old, new))
    return list(difflib.unified_diff(before, after, n=len(before)))[3:] or [f" {same}" for same in after]


@asynccontextmanager
async def locked(real: Path) -> AsyncIterator[None]:
    """Take turns with every worker, whatever its home. The lock is on the folder, since the file gets replaced."""
    folder = os.open(real.parent, os.O_RDONLY | os.O_DIRECTORY)
    deadline = time.monotonic() + LOCK_SECONDS
    try:
        while not _try_lock(folder):
            if time.monotonic() > deadline:
                raise ToolError(f"Another process has locked {real.parent}, so nothing was done. Try again later.")
            await asyncio.sleep(0.005)
        yield
    finally:
        os.close(folder)


def save(real: Path, path: str, data: bytes, encoding: str | None) -> None:
    """Write atomically, unless a new file could not have the old one's links, owner or mount."""
    data = data.decode().encode(encoding) if encoding else data
    before = regular(real, path) if os.path.lexists(real) else None
    if before and not (os.access(real, os.W_OK) and before.st_mode & 0o222):
        raise ToolError(f"{path} is read-only.")
    if before and before.st_nlink > 1:
        return _write_in_place(real, data)
    try:
        _swap(real, data, before)
    except OSError as error:
        if not (before and error.errno in (errno.EACCES, errno.EPERM, errno.EBUSY, errno.EROFS)):
            raise
        _write_in_place(real, data)
    return None


def _try_lock(folder: int) -> bool:
    try:
        fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)  # A file system with no such locks must still be writable.
    return True


def _swap(real: Path, data: bytes, before: os.stat_result | None) -> None:
    draft = real.with_name(f".perdure-{uuid.uuid4().hex}")
    try:
        draft.touch(0o600 if before else 0o666, exist_ok=False)
        _write_in_place(draft, data)
        if before:
            os.chown(draft, before.st_uid, before.st_gid)
            shutil.copystat(real, draft)  # the mode, and extended attributes such as an ACL
            os.utime(draft)
        draft.replace(real)
    finally:
        draft.unlink(missing_ok=True)


def _write_in_place(real: Path, data: bytes) -> None:
    with real.open("r+b") as file:
        # What makes the file longer goes first, so that a full disk leaves the old bytes as they were.
        size = file.seek(0, os.SEEK_END)
        file.write(data[size:])
        file.seek(0)
        file.write(data[:size])
        file.truncate(len(data))
        file.flush()
        os.fsync(file.fileno())
