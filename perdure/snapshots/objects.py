"""A workspace's snapshots: a bare git repository in the home. git is only ever shown this one, and no user's config.

A snapshot is a git tree that also has whole modes, empty folders, and a mark in the place of what was left out. git
rounds the modes as it reads, and takes a mark for a submodule. So it can still pack and compare such trees.

perdure writes the objects itself, because `git add` would run filters, round modes and skip nested repositories.
"""

import fcntl
import hashlib
import json
import os
import secrets
import stat
import struct
import subprocess
import tempfile
import threading
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import IO, Any, Literal, NamedTuple, get_args

from perdure.errors import Conflict
from perdure.text import digest, headline
from perdure.tools.paths import GIT, GIT_VARIABLES
from perdure.types.snapshots import Omission

BARE_ENVIRONMENT = {
    "PATH": os.defpath,
    "GIT_CONFIG_NOSYSTEM": "1",
    "GIT_CONFIG_GLOBAL": os.devnull,
    "GIT_ATTR_NOSYSTEM": "1",
}
MAX_LOOSE = 256

_CONFIG = "[core]\nbare = true\nfsync = objects\n[pack]\nthreads = 1\n"
_PACKED_AS = {"tree": 2, "blob": 3}

Pipes = tuple[IO[bytes], IO[bytes]]
Owner = tuple[Literal["turn", "copy"], str]
"""What keeps snapshots from being collected."""

LINK, MARK = stat.S_IFLNK, 0o160000
_OMISSIONS: tuple[Omission, ...] = get_args(Omission)


class NoSnapshot(Conflict):
    """A snapshot cannot be taken, or is not here."""


def users_environment() -> dict[str, str]:
    """Give the variables by which git finds the user's settings, and no program that a job can write."""
    theirs = {name: os.environ[name] for name in ("HOME", "XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL") if name in os.environ}
    return theirs | GIT_VARIABLES | {"GIT_OPTIONAL_LOCKS": "0"}


def git(*arguments: str | Path, input: bytes | IO[bytes] = b"", env: Mapping[str, str] = BARE_ENVIRONMENT) -> bytes:
    given: dict[str, Any] = {"input": input} if isinstance(input, bytes) else {"stdin": input}
    try:
        done = subprocess.run([GIT, *arguments], capture_output=True, env=env, cwd="/", **given)
    except FileNotFoundError:
        raise NoSnapshot("Snapshots need git. Install it.") from None
    if done.returncode:
        raise NoSnapshot(f"git failed: {headline(done.stderr.decode(errors='replace'), 300)}")
    return bytes(done.stdout)


def scratch_folder() -> tempfile.TemporaryDirectory[str]:
    """Make a folder for git to work in. Its removal may fail unseen, since at exit a thread may still be filling it."""
    return tempfile.TemporaryDirectory(prefix="perdure-git-", ignore_cleanup_errors=True)


def make_bare(folder: Path) -> None:
    for name in ("objects/pack", "refs", "info"):
        (folder / name).mkdir(parents=True, exist_ok=True)
    write_atomically(folder / "config", _CONFIG.encode())
    write_atomically(folder / "HEAD", b"ref: refs/heads/unused\n")


def write_atomically(path: Path, data: bytes) -> None:
    draft = path.with_name(f".{secrets.token_hex(8)}")
    with draft.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


@contextmanager
def locked(path: Path, how: int = fcntl.LOCK_EX) -> Iterator[None]:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        fcntl.flock(file, how)
        yield


def id_of(kind: str, data: bytes) -> str:
    return hashlib.sha1(b"%s %d\0%s" % (kind.encode(), len(data), data), usedforsecurity=False).hexdigest()


class Objects:
    """An open repository of snapshots. What it puts is there for others once it has been flushed."""

    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self.folder, self._stack = folder, stack
        self._unflushed: set[str] = set()

    @classmethod
    @contextmanager
    def open(cls, folder: Path) -> Iterator["Objects"]:
        """Open the repository, making it if need be. Nothing is collected while it is open."""
        with locked(folder.with_suffix(".lock"), fcntl.LOCK_SH), ExitStack() as stack:
            if not (folder / "HEAD").exists():
                make_bare(folder)
            yield cls(folder, stack)

    @property
    def epoch(self) -> str:
        """A value that changes when objects are collected, which outdates whatever a process remembers of them."""
        status = (self.folder / "HEAD").stat()
        return f"{status.st_ino}-{status.st_mtime_ns}"

    def git(self, *arguments: str | Path, input: bytes | IO[bytes] = b"") -> bytes:
        return git("--git-dir", self.folder, *arguments, input=input)

    def has(self, id: str) -> bool:
        return id in self._unflushed or self._ask(self._checker, id) is not None

    def get(self, id: str) -> bytes:
        if id in self._unflushed:
            self.flush()
        if (size := self._ask(self._reader, id)) is None:
            raise NoSnapshot("The snapshots are not in this home. Run the command where the turn's worker ran.")
        return self._reader[1].read(size + 1)[:-1]

    def put(self, kind: Literal["blob", "tree"], data: bytes) -> str:
        if not self.has(id := id_of(kind, data)):
            self._unflushed.add(id)
            self._spool.write(_entry_header(_PACKED_AS[kind], len(data)) + zlib.compress(data, 1))
        return id

    def flush(self) -> None:
        if not self._unflushed:
            return
        spool = self._spool
        spool.seek(0)
        spool.write(b"PACK" + struct.pack(">II", 2, len(self._unflushed)))
        spool.seek(0)
        spool.write(hashlib.file_digest(spool, "sha1").digest())  # type: ignore[call-overload]
        spool.flush()
        os.lseek(spool.fileno(), 0, os.SEEK_SET)
        self.git(*(["index-pack", "--stdin"] if len(self._unflushed) > 100 else ["unpack-objects", "-q"]), input=spool)
        self._unflushed.clear()
        del self._spool
        # One folder in sixteen is counted, since ids are spread evenly.
        if 16 * len([*self.folder.glob("objects/0?/*")]) > MAX_LOOSE:
            self._pack_loose()

    def pin(self, owner: Owner, *ids: str) -> None:
        self.flush()
        (self.folder / "pins").mkdir(exist_ok=True)
        if not (path := self.folder / "pins" / digest(*owner)).exists():
            with locked(self.folder / "pinning"):
                if not path.exists():
                    write_atomically(path, f"{json.dumps(owner)}\n".encode())
        with path.open("a") as file:
            file.write("".join(f"{id}\n" for id in ids))

    def export(self, ids: Iterable[str], since: str | None) -> bytes:
        """A pack of what these snapshots have, and the snapshot `since` has not."""
        wanted = "".join(f"{id}\n" for id in (*ids, *([f"^{since}"] if since else [])))
        return self.git("pack-objects", "-q", "--revs", "--stdout", "--window=0", input=wanted.encode())

    def import_pack(self, pack: bytes) -> None:
        """Add a pack's objects, all or none, so that a tree is never here without its files."""
        self.git("index-pack", "--stdin", input=pack)

    def _pack_loose(self) -> None:
        """Pack the loose objects. Versions of a file, and of its folders, are small as deltas."""
        loose = "".join(f"{path.parent.name}{path.name}\n" for path in self.folder.glob("objects/??/" + "?" * 38))
        self.git("pack-objects", "-q", "--non-empty", self.folder / "objects/pack/pack", input=loose.encode())
        self.git("prune-packed", "-q")

    def _ask(self, pipes: Pipes, id: str) -> int | None:
        """The object's size, if it is there."""
        questions, answers = pipes
        questions.write(f"{id}\n".encode())
        questions.flush()
        if not (answer := answers.readline().split()):
            raise NoSnapshot(f"git cannot read {self.folder}.")
        return None if answer[1] == b"missing" else int(answer[2])

    @cached_property
    def _checker(self) -> Pipes:
        return start_git(self._stack, "--git-dir", self.folder, "cat-file", "--batch-check")

    @cached_property
    def _reader(self) -> Pipes:
        return start_git(self._stack, "--git-dir", self.folder, "cat-file", "--batch")

    @cached_property
    def _spool(self) -> IO[bytes]:
        spool = self._stack.enter_context(tempfile.TemporaryFile(dir=self.folder))  # noqa: SIM115
        spool.write(bytes(12))
        return spool


def start_git(
    stack: ExitStack, *arguments: str | Path, env: Mapping[str, str] = BARE_ENVIRONMENT, timeout: float | None = None
) -> Pipes:
    """Start a git that answers question after question, and give its input and its output."""
    pipe = subprocess.PIPE
    try:
        process = subprocess.Popen([GIT, *arguments], stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env=env)
    except FileNotFoundError:
        raise NoSnapshot("Snapshots need git. Install it.") from None
    stack.enter_context(process)
    stack.callback(process.kill)
    if timeout:
        watchdog = threading.Timer(timeout, process.kill)
        watchdog.daemon = True
        watchdog.start()
        stack.callback(watchdog.cancel)
    assert process.stdin and process.stdout
    return process.stdin, process.stdout


def _entry_header(kind: int, size: int) -> bytes:
    header, size = [kind << 4 | size & 15], size >> 4
    while size:
        header[-1] |= 128
        header.append(size & 127)
        size >>= 7
    return bytes(header)


class Entry(NamedTuple):
    mode: int
    id: str


NEW_FOLDER = Entry(stat.S_IFDIR | 0o755, "")


class Change(NamedTuple):
    """A path's entry before and after. A folder's has no id here: what is in it has changes of its own."""

    path: str
    old: Entry | None
    new: Entry | None

    @property
    def omission(self) -> Omission | None:
        """Why the path cannot be compared. To take a file that is no longer ignored for a new one would destroy it."""
        marks = [each for each in (self.new, self.old) if each and each.mode == MARK]
        return _OMISSIONS[int(marks[0].id[:8], 16) - 1] if marks else None

    def is_left_out_as(self, reasons: Collection[Omission]) -> bool:
        """Whether the path is left out both before and after, and for one of these reasons."""
        return all(Change(self.path, None, side).omission in reasons for side in (self.old, self.new))

    def reversed(self) -> "Change":
        return Change(self.path, self.new, self.old)


def mark(why: Omission, version: object = None) -> Entry:
    return Entry(MARK, f"{_OMISSIONS.index(why) + 1:08x}{digest(repr(version))}")


def is_folder(entry: Entry | None) -> bool:
    return entry is not None and stat.S_ISDIR(entry.mode)


def is_file(entry: Entry | None) -> bool:
    return entry is not None and stat.S_ISREG(entry.mode)


def encode_tree(entries: Mapping[str, Entry]) -> bytes:
    named = sorted((os.fsencode(name) + b"/" * is_folder(entry), entry) for name, entry in entries.items())
    return b"".join(b"%o %s\0%s" % (each.mode, name.rstrip(b"/"), bytes.fromhex(each.id)) for name, each in named)


def compare_trees(objects: Objects, old: str | None, new: str | None, prefix: str = "") -> Iterator[Change]:
    """Yield the changes between two trees. Each folder comes before what is in it."""
    if old == new:
        return
    olds, news = _read_tree(objects, old), _read_tree(objects, new)
    for name in sorted({name for name, _ in olds.items() ^ news.items()}):
        sides = olds.get(name), news.get(name)
        change = Change(prefix + name, *(each._replace(id="") if each and is_folder(each) else each for each in sides))
        if change.old != change.new:
            yield change
        if not change.omission:
            below = [each.id if each and is_folder(each) else None for each in sides]
            yield from compare_trees(objects, below[0], below[1], f"{prefix}{name}/")


def edit_tree(objects: Objects, id: str | None, edits: Mapping[str, Entry | None]) -> str:
    """Make a tree that is `id` with these entries at these paths. None removes one, but no folder that is in use."""
    entries, folders, empty = _read_tree(objects, id), dict[str, dict[str, Entry | None]](), id_of("tree", b"")
    for path, entry in edits.items():
        name, _, rest = path.partition("/")
        if rest:
            folders.setdefault(name, {})[rest] = entry
        elif is_folder(entry):
            folders.setdefault(name, {})
    for name, below in folders.items():
        was = entries[name] if is_folder(entries.get(name)) else NEW_FOLDER
        if was.id or any(below.values()) or is_folder(edits.get(name)):
            entries[name] = was._replace(id=edit_tree(objects, was.id, below))
    for name, entry in edits.items():
        if entry and "/" not in name:
            entries[name] = entry._replace(id=entries[name].id) if is_folder(entry) else entry
        elif name in entries and (entries[name].id == empty or not is_folder(entries[name])):
            del entries[name]
    return objects.put("tree", encode_tree(entries))


def entry_at(objects: Objects, id: str, path: str) -> Entry | None:
    """Look a path up in a tree. As in a change, a folder has no id."""
    name, _, rest = path.partition("/")
    entry = _read_tree(objects, id).get(name)
    if entry and is_folder(entry):
        return entry_at(objects, entry.id, rest) if rest else entry._replace(id="")
    return None if rest else entry


def _read_tree(objects: Objects, id: str | None) -> dict[str, Entry]:
    data, at, entries = objects.get(id) if id else b"", 0, {}
    while at < len(data):
        end = data.index(0, at)
        mode, _, name = data[at:end].partition(b" ")
        entries[os.fsdecode(name)], at = Entry(int(mode, 8), data[end + 1 : end + 21].hex()), end + 21
    return entries
