"""The built-in tools that read, write and edit a file. The model reads their docstrings."""

import hashlib
import io
import itertools
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, NamedTuple, Self, TextIO

from pydantic import BaseModel, Field, JsonValue, TypeAdapter

from perdure.attachments import Attachment, may_be_image_or_pdf, tool_result
from perdure.errors import Conflict
from perdure.settings import Settings
from perdure.text import clean, encoding_of, redact
from perdure.threads import in_thread
from perdure.tools.base import PAGE, Seen, ToolContext, ToolError, Traits, is_kept
from perdure.tools.files import edits
from perdure.tools.files.workspace import Workspace, regular
from perdure.tools.function import built_in, tool
from perdure.tools.shell import commands
from perdure.types.messages import ToolResult
from perdure.types.turns import Overwrite

LONGEST_LINE = 20_000
"""A longer line counts as several, so that an offset can reach every part of it."""
LARGEST_EDIT = 20_000_000
LARGEST_COMPARED = 200_000
LOG_TAIL = 100


class Version(BaseModel, frozen=True):
    """A file's bytes at one moment, and the ranges of its lines that the model has yet to be shown."""

    digest: str
    unread: list[tuple[int, int]] = []
    read_in: str = ""
    """The reply that last asked for new lines of it. The model wrote all of that reply before it saw them."""

    @classmethod
    def of(cls, data: bytes, *, unread_lines: int = 0) -> Self:
        return cls(digest=hashlib.sha256(data).hexdigest()[:32], unread=[(1, unread_lines)] if unread_lines else [])

    @classmethod
    async def recall(cls, seen: Seen, path: str) -> Self | None:
        text = await seen.get(path)
        return cls.model_validate_json(text) if text else None

    async def remember(self, seen: Seen, path: str) -> None:
        await seen.put(path, self.model_dump_json(exclude_defaults=True))

    def after_reading(self, first: int, last: int, reply: str) -> "Version":
        around = [(low, min(high, first - 1)) for low, high in self.unread]
        around += [(max(low, last + 1), high) for low, high in self.unread]
        unread = sorted((low, high) for low, high in around if low <= high)
        return self if unread == self.unread else Version(digest=self.digest, unread=unread, read_in=reply)


class _Page(NamedTuple):
    text: str
    first: int
    last: int
    total: int | None
    """None if the file goes on, and is too large to count its lines."""

    def __str__(self) -> str:
        if self.total == 1:
            return self.text
        of = f" of {self.total}" * bool(self.total)
        more = f" Read on with offset={self.last + 1}." * (self.last != self.total)
        return self.text.removesuffix("\n") + f"\n[Lines {self.first}-{self.last}{of}.{more}]"


@built_in(Traits(path="path", brief="Read a text file. Optional: offset (first line), limit (number of lines)."))
@tool(read_only=True, timeout=60)
async def read_file(
    path: str, offset: int | None = None, limit: int | None = None, *, context: ToolContext
) -> str | ToolResult:
    """Read a text file, image or PDF. Optional: offset (first line, from 1), limit (number of lines). A last line \
in brackets says which lines these are, and is not part of the file."""
    if min(offset or 0, limit or 0) < 0:
        raise ToolError("offset and limit cannot be negative. The first line is 1.")
    first = min(offset or 1, sys.maxsize)
    if log := await in_thread(lambda: commands.read_log(context.settings, Path(path))):
        total = _count(log.encode())
        return str(_page(io.StringIO(log), (offset and first) or max(total - (limit or LOG_TAIL), 0) + 1, limit, total))
    workspace = Workspace.of(context)

    def locate() -> Path:
        return Path(path) if is_kept(context.settings, Path(path)) else workspace.locate(path)

    with workspace.plain_errors(path):
        real = await in_thread(locate)
        if attached := await in_thread(lambda: _attached(real, path)):
            return attached
        page, version = await in_thread(lambda: _read(real, path, first, limit))
    if not page.text:
        return f"{path} has fewer than {first} lines." if first > 1 else f"{path} is empty."
    if version:
        async with edits.locked(real):  # pages of one file may be read side by side
            known = await Version.recall(context.seen, _key(real))
            version = known if known and known.digest == version.digest else version
            await version.after_reading(page.first, page.last, _reply(context)).remember(context.seen, _key(real))
    return str(page)


@built_in(Traits(path="path", main="path", new="content", brief="Create or overwrite a file."))
@tool(timeout=60)
async def write_file(path: str, content: str, *, context: ToolContext) -> str:
    """Create a file and its folders, or replace a file that you have read whole with read_file. To change part of a \
file, use edit_file."""
    workspace = Workspace.of(context)
    with workspace.plain_errors(path):
        real = await in_thread(lambda: _make_way(workspace, path))
        async with edits.locked(real):
            before, encoding = await in_thread(lambda: _load(real, path)) if real.exists() else (b"", None)
            data = edits.in_style_of(before, content)
            if before and before != data:
                _require_seen(path, before, await Version.recall(context.seen, _key(real)), context)
            await in_thread(lambda: edits.save(real, path, data, encoding))
            await Version.of(data).remember(context.seen, _key(real))
    kept = ", with the line endings and byte order mark that it had" * (data != content.encode())
    old, new = (redact(each.decode("utf-8-sig", "replace"), context.settings.secrets) for each in (before, data))
    diff = await in_thread(lambda: edits.short_diff(old, new) or ["No line has changed."]) if before else []
    return "\n".join([f"Wrote {len(data):,} bytes to {path}{kept}.", *diff])


@built_in(
    Traits(
        path="path",
        main="path",
        old="old",
        new="new",
        brief="Replace the text old, which must occur exactly once in the file, with new.",
    )
)
@tool(timeout=60)
async def edit_file(
    path: str, old: Annotated[str, Field(min_length=1)], new: str, replace_all: bool = False, *, context: ToolContext
) -> str:
    """Replace the text old with new in a file. old must match exactly, indentation included, and only once. With \
replace_all, every match is replaced, even one inside a longer word."""
    workspace, secrets = Workspace.of(context), context.settings.secrets
    with workspace.plain_errors(path):
        real = await in_thread(lambda: workspace.existing(path, writing=True))
        async with edits.locked(real):
            before, encoding = await in_thread(lambda: _load(real, path))
            known = await Version.recall(context.seen, _key(real))
            data, where = await in_thread(
                lambda: edits.replace(before, old, new, everywhere=replace_all, path=path, secrets=secrets)
            )
            await in_thread(lambda: edits.save(real, path, data, encoding))
            # An edit needs no read, since it replaces only what it quotes. But it shows the model nothing else.
            if known and not known.unread and known.digest == Version.of(before).digest:
                await Version(digest=Version.of(data).digest, read_in=known.read_in).remember(context.seen, _key(real))
    return f"Edited {path} {where}."


def _attached(real: Path, path: str) -> ToolResult | None:
    """Attach the file if it is an image or a PDF, for the model to look at."""
    regular(real, path)
    with real.open("rb") as file:
        start = file.read(8192)
    if not may_be_image_or_pdf(start):
        return None
    result = tool_result("", [Attachment.read(real)])
    if result.attachments:
        return result
    only_mentions_a_pdf = b"\0" not in start and not may_be_image_or_pdf(start[:5])
    return None if only_mentions_a_pdf else result.model_copy(update={"outcome": "error"})


def _read(real: Path, path: str, first: int, limit: int | None) -> tuple[_Page, Version | None]:
    """Read a page and the file's version from the same bytes. A file that is too large to change has no version."""
    size = regular(real, path).st_size
    with real.open("rb") as file:
        data, _ = edits.as_utf8(stored := file.read(LARGEST_EDIT + 1 if size <= LARGEST_EDIT else 8192))
    if b"\0" in data[:8192]:
        raise ToolError(f"{path} is a binary file of {size:,} bytes. Only text, images and PDFs can be read.")
    if size > LARGEST_EDIT:
        with real.open(encoding=encoding_of(stored), errors="replace", newline="\n") as text:
            return _page(text, first, limit, None), None
    total = _count(data)
    return _page(_text(data), first, limit, total), Version.of(data, unread_lines=total)


def _text(data: bytes) -> TextIO:
    return io.StringIO(data.decode("utf-8-sig", "replace"))


def _lines(text: TextIO) -> Iterator[str]:
    return iter(lambda: text.readline(LONGEST_LINE), "")


def _count(data: bytes) -> int:
    return sum(1 for _ in _lines(_text(data)))


def _page(text: TextIO, first: int, limit: int | None, total: int | None) -> _Page:
    shown: list[str] = []
    room = PAGE
    for line in itertools.islice(_lines(text), first - 1, None):
        room -= len(line)
        if room < 0 or len(shown) == (limit or None):
            break
        shown.append(line)
    else:
        total = total or first + len(shown) - 1
    return _Page("".join(shown), first, first + len(shown) - 1, total)


def _make_way(workspace: Workspace, path: str) -> Path:
    if not workspace.root.is_dir():
        raise ToolError(f"{path} was not written: the workspace {workspace.root} is gone. Tell the user.")
    real = workspace.locate(path, writing=True)
    if path.endswith("/"):
        raise ToolError(f"{path} names a folder. Give the path of a file; its folders are made as needed.")
    if not real.exists():
        workspace.check_new(path, real)
        real.parent.mkdir(parents=True, exist_ok=True)
    return real


def _load(real: Path, path: str) -> tuple[bytes, str | None]:
    if regular(real, path).st_size > LARGEST_EDIT:
        raise ToolError(f"{path} is larger than {LARGEST_EDIT:,} bytes, the limit for a change. Use a command.")
    return edits.as_utf8(real.read_bytes())


def _require_seen(path: str, present: bytes, known: Version | None, context: ToolContext) -> None:
    text = present.decode(errors="replace")
    if b"\0" in present[:8192]:
        problem = "it is binary, and you cannot read it. To replace it anyway, delete it first"
    elif redact(clean(text), context.settings.secrets).encode() != present:
        problem = "it holds a secret or bytes that are not UTF-8, which you cannot see. Use edit_file, which keeps them"
    elif known is None:
        problem = "it exists, and you have not read it. Read it with read_file first, or use edit_file"
    elif known.digest != Version.of(present).digest:
        problem = "it has changed since you read it. Read it again and keep those changes, or use edit_file"
    elif known.unread:
        first, last = known.unread[0]
        problem = f"you have not read its lines {first}-{last}. Read on with offset={first}, or use edit_file"
    elif known.read_in and known.read_in == _reply(context):
        problem = "you wrote this before you saw what read_file gave. Keep what matters of that, and write it again"
    else:
        return
    raise ToolError(f"{path} was not written: {problem}.")


def _reply(context: ToolContext) -> str:
    """Name the model's reply that made this call. A call's key is that and its place in the reply."""
    return context.idempotency_key.rpartition("-")[0]


def _key(real: Path) -> str:
    return clean(str(real))


def preview(settings: Settings, root: Path, traits: Traits, arguments: Mapping[str, JsonValue]) -> Overwrite:
    """Work out what a write or an edit would change, for whoever approves it. It reads only what tools may read."""
    path, old, new = (str(arguments.get(name or "")) for name in (traits.path, traits.old, traits.new))
    secrets, where = settings.secrets, None
    try:
        before = _present_bytes(Workspace(settings, root), path)
        if not traits.old:
            after = edits.in_style_of(before or b"", new).decode()
        elif before is None or not old:
            raise ToolError(f"{path} does not exist." if old else "old is empty.")
        else:
            everywhere = _is_true(arguments.get("replace_all"))
            edited, where = edits.replace(before, old, new, everywhere=everywhere, path=path, secrets=secrets)
            after = redact(edited.decode(errors="replace"), secrets)
    except ToolError as error:
        raise Conflict(redact(f"What it changes cannot be shown: {error}", secrets)) from None
    lines = edits.compared(redact((before or b"").decode(errors="replace"), secrets), after)
    return Overwrite(is_new=before is None, lines=lines, where=where)


def _is_true(argument: JsonValue) -> bool:
    """Read a flag as its tool will, which also takes "true" or 1."""
    with suppress(ValueError):
        return TypeAdapter(bool).validate_python(argument)
    return False


def _present_bytes(workspace: Workspace, path: str) -> bytes | None:
    if not workspace.root.is_dir():
        raise ToolError("the workspace is on another machine.")
    with workspace.plain_errors(path):
        if not (real := workspace.locate(path)).exists():
            return None
        if regular(real, path).st_size > LARGEST_COMPARED:
            raise ToolError(f"{path} has over {LARGEST_COMPARED:,} bytes.")
        return _load(real, path)[0]
