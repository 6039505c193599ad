"""Taking a snapshot. Only the files whose stamps have changed since the last one are read."""

import os
import pickle
import stat
import threading
import time
from collections.abc import Collection, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from cachetools import LRUCache

from perdure.settings import FILES, is_secret_file
from perdure.snapshots import disk
from perdure.snapshots.objects import (
    MARK,
    Entry,
    NoSnapshot,
    Objects,
    Owner,
    encode_tree,
    is_folder,
    mark,
    write_atomically,
)
from perdure.snapshots.skipping import Ignores, Watch
from perdure.text import digest

MAX_FILES = 150_000
MAX_BYTES = 2 * 1024**3
MAX_DEPTH = 100
WORTH_SAVING = 200
"""How many files a snapshot must have read for its stamps to be saved for other processes."""
WORTH_WATCHING = 2000
"""With fewer files, it is quick enough to look at each."""

Stamp = tuple[int, int, int, int, int]
"""A file's mode, size, inode, time of change and count of links. No program can set that time."""


class PastTheLimit(NoSnapshot):
    """The workspace is too large for snapshots."""


class Folder(NamedTuple):
    """A folder as a snapshot found it. It is never changed, so snapshots share it."""

    id: str
    rules: str
    """Names the ignore rules that held in it."""
    stamps: dict[str, Stamp | None]
    """A file that may have changed again within its clock's tick has no time in it."""
    matched: frozenset[str]
    """The names that an ignore rule matches."""
    entries: dict[str, Entry]
    folders: dict[str, "Folder"]
    size: int
    """Of its own files."""
    total: tuple[int, int] = (0, 0)
    """How many files and bytes it has at any depth, when all were last counted."""
    left_out: tuple[tuple[str, Entry], ...] = ()
    """The path and the mark of all that is left out in it, at any depth."""


_UNSEEN = Folder("", "", {}, frozenset(), {}, {}, 0)


class Scan(NamedTuple):
    top: Folder
    owner: Owner
    epoch: str

    @property
    def id(self) -> str:
        return self.top.id

    def inode(self, path: str) -> int | None:
        *above, name = path.split("/")
        folder = self.top
        for each in above:
            folder = folder.folders.get(each, _UNSEEN)
        stamp = folder.stamps.get(name)
        return stamp[2] if stamp else None


@dataclass
class _Watched:
    watch: Watch = field(default_factory=Watch)
    lock: threading.Lock = field(default_factory=threading.Lock)
    top: Folder | None = None
    """As it was when the watch last caught up."""


_watched = LRUCache[tuple[Path, Path, str], _Watched](4)
_latest = LRUCache[tuple[Path, Path], Scan](16)
_remembering = threading.Lock()


def latest(objects: Objects, root: Path) -> Scan | None:
    """This process's last snapshot of `root`."""
    with _remembering:
        scan = _latest.get((objects.folder, root))
    return scan if scan and scan.epoch == objects.epoch else None


def take(objects: Objects, root: Path, private: Collection[str], owner: Owner) -> Scan:
    """Look at every file that can have changed. `private` are paths under `root` to leave out."""
    saved = objects.folder / "stamps" / f"{digest(*owner)}-{digest(ascii(root))}"
    known = found.top if (found := latest(objects, root)) else _load(saved)
    with ExitStack() as stack:
        if known is None:  # so that a workspace past the limits is refused before any of it is read
            known = _Walk(objects, root, private, stack, only_counts=True).start(_UNSEEN)
        walk = _Walk(objects, root, private, stack)
        if known.total[0] < WORTH_WATCHING:
            scan = _keep(objects, root, walk.start(known), owner)
        else:
            scan = _take_watched(walk, known, owner)
    if walk.read >= WORTH_SAVING:
        saved.parent.mkdir(exist_ok=True)
        for older in _versions(saved):
            older.unlink(missing_ok=True)
        write_atomically(saved, pickle.dumps(scan.top))
    return scan


def retake(objects: Objects, root: Path, private: Collection[str], scan: Scan, path: str) -> Scan:
    """Take a snapshot that is `scan` with one path looked at again."""
    with ExitStack() as stack:
        top = _Walk(objects, root, private, stack).start(scan.top, path.split("/"))
    return _keep(objects, root, top, scan.owner)


def _take_watched(walk: "_Walk", known: Folder, owner: Owner) -> Scan:
    key = (walk.objects.folder, walk.root, walk.objects.epoch)
    with _remembering:
        watched = _watched[key] = _watched.get(key) or _Watched()
    with watched.lock:
        last, watched.top = watched.top, None  # a walk that fails has used up its events
        walk.watch = watch = watched.watch
        may_skip = last is not None and watch.is_on
        watch.catch_up()
        top = walk.start(last or known, may_skip=may_skip)
        if may_skip and not watch.is_on:
            top = walk.start(top)
        scan, watched.top = _keep(walk.objects, walk.root, top, owner), top
    return scan


def _keep(objects: Objects, root: Path, top: Folder, owner: Owner) -> Scan:
    objects.pin(owner, top.id)
    with _remembering:
        scan = _latest[objects.folder, root] = Scan(top, owner, objects.epoch)
    return scan


def _versions(saved: Path) -> list[Path]:
    """List the saved stamps of one folder. Each is named after the pin that keeps its objects, and goes with it."""
    return [*saved.parent.glob(f"*-{saved.name.partition('-')[2]}")]


def _load(saved: Path) -> Folder | None:
    for path in _versions(saved):
        # Another release may have saved it.
        with suppress(OSError, pickle.UnpicklingError, EOFError, TypeError, AttributeError, ImportError):
            return Folder(*pickle.loads(path.read_bytes()))
    return None


@dataclass
class _Walk:
    objects: Objects
    root: Path
    private: Collection[str]
    stack: ExitStack
    only_counts: bool = False
    watch: Watch | None = None
    files: int = 0
    size: int = 0
    read: int = 0
    began: int = field(default_factory=time.time_ns)

    def start(self, known: Folder, only: Sequence[str] = (), *, may_skip: bool = False) -> Folder:
        """Walk the workspace, or `only` one path. With `may_skip`, the watch knows all changes since `known`."""
        self.files = self.size = 0
        with disk.opened(self.root) as folder:
            ignores = Ignores.around(self.root, self.stack)
            rules = digest(ignores.version(self.root), ascii(sorted(self.private)))
            return self._folder(folder, "", known, ignores, rules, only, may_skip)

    def _folder(
        self, fd: int, prefix: str, known: Folder, ignores: Ignores, rules: str, only: Sequence[str], may_skip: bool
    ) -> Folder:
        watch, counted = self.watch, (self.files, self.size)
        may_skip &= watch is not None and watch.follow(fd, prefix)
        stamps = _stamps(fd, [only[0], ".gitignore", ".git"] if only else os.listdir(fd))
        if prefix and ".git" in stamps:
            ignores = Ignores(self.root / prefix, self.stack)
            rules = digest(ignores.version(ignores.top))
        if stamp := stamps.get(".gitignore"):
            if stat.S_ISFIFO(stamp[0]):
                raise NoSnapshot(f"{prefix}.gitignore is a FIFO, on which git would wait for ever.")
            rules = digest(rules, repr(stamp))
        if only and rules != known.rules:
            return self._folder(fd, prefix, known, ignores, rules, (), False)
        if watch and (not prefix or ".git" in stamps):
            may_skip &= watch.is_still(prefix, ignores.index_version)
        if watch and any(stamp[4] > 1 for stamp in stamps.values()):
            watch.give_up()  # a write through a hard link raises no event in the other's folder

        if not (only or known.matched) and rules == known.rules and stamps == known.stamps:
            found, names = known._replace(entries=dict(known.entries), stamps=dict(stamps)), [*known.folders]
        else:
            found, names = self._files(fd, prefix, known, ignores, rules, stamps, only)
        self._count(len(found.stamps) - len(names), found.size)
        folders = {name: each for name, each in known.folders.items() if name != only[0]} if only else {}
        for name in names:
            below = known.folders.get(name, _UNSEEN)
            if watch and may_skip and below.id and rules == known.rules and watch.is_quiet(f"{prefix}{name}/"):
                folders[name], found.entries[name] = below, Entry(stamps[name][0], below.id)
                self._count(*below.total)
                continue
            try:
                inner = os.open(name, disk.FOLDER, dir_fd=fd)
                try:
                    folders[name] = self._folder(inner, f"{prefix}{name}/", below, ignores, rules, only[1:], may_skip)
                finally:
                    os.close(inner)
                found.entries[name] = Entry(stamps[name][0], folders[name].id)
            except OSError as error:
                if not (isinstance(error, PermissionError) or error.errno in disk.NOT_THERE):
                    raise
                found.entries[name], found.stamps[name] = mark("unreadable"), None
        is_same = self.only_counts or (known.id and found.entries == known.entries)
        id = known.id if is_same else self.objects.put("tree", encode_tree(found.entries))
        total = known.total if only else (self.files - counted[0], self.size - counted[1])
        left_out = [(prefix + name, entry) for name, entry in found.entries.items() if entry.mode == MARK]
        left_out += [each for below in folders.values() for each in below.left_out]
        return found._replace(id=id, folders=folders, total=total, left_out=tuple(left_out))

    def _files(
        self,
        fd: int,
        prefix: str,
        known: Folder,
        ignores: Ignores,
        rules: str,
        stamps: dict[str, Stamp],
        only: Sequence[str],
    ) -> tuple[Folder, list[str]]:
        """The folder less its folders, and the names of those."""
        stamps = {name: each for name, each in stamps.items() if name == only[0]} if only else stamps
        here, same_rules = os.path.join(self.root, prefix), rules == known.rules  # noqa: PTH118
        judged = {
            name
            for name, stamp in stamps.items()
            if same_rules and name in known.stamps and stat.S_ISDIR(stamp[0]) == _was_folder(known, name)
        }
        asked = ignores.among([here + name for name in stamps if name not in judged and name != ".git"])
        others = known.stamps.keys() - {only[0]} if only else set()
        matched = known.matched & (judged | others) | {path.removeprefix(here) for path in asked}
        kept = {name: known.stamps[name] for name in others}
        entries = {name: known.entries[name] for name in others if name in known.entries}
        folders, size = [], 0
        for name, stamp in stamps.items():
            kept[name], is_directory = stamp, stat.S_ISDIR(stamp[0])
            if name.lower() == ".git":
                entries[name] = mark("repository")
            elif name in matched and here + name not in ignores.tracked:
                entries[name] = mark("ignored", stamp)
            elif prefix + name in self.private or (
                not is_directory and (name.casefold() in FILES or is_secret_file(name))
            ):
                entries[name] = mark("private", stamp)
            elif is_directory and name.startswith(".") and _ignores_itself(here + name, ignores):
                entries[name] = mark("ignored", stamp)
            elif is_directory and prefix.count("/") >= MAX_DEPTH:
                entries[name] = mark("too_large")
            elif is_directory:
                folders.append(name)
            else:
                size += stamp[1] if stamp[1] <= disk.MAX_FILE_BYTES else 0
                entry = known.entries.get(name)
                if self.only_counts:
                    kept[name] = None
                elif entry and entry.mode != MARK and stamp == known.stamps.get(name):
                    entries[name] = entry
                elif (entry := self._read(fd, name)) and not is_folder(entry):
                    entries[name], kept[name] = entry, stamp if self._has_settled(stamp) else (*stamp[:3], 0, 0)
        return Folder("", rules, kept, matched, entries, {}, known.size if only else size), folders

    def _read(self, fd: int, name: str) -> Entry | None:
        self.read += 1
        return disk.read(self.objects, fd, name)

    def _has_settled(self, stamp: Stamp) -> bool:
        tick = 20_000_000 if stamp[3] % 1_000_000_000 else 2_000_000_000
        return stamp[3] < self.began - tick

    def _count(self, files: int, size: int) -> None:
        self.files, self.size = self.files + files, self.size + size
        if self.files > MAX_FILES or self.size > MAX_BYTES:
            raise PastTheLimit(
                f"The workspace has more than {MAX_FILES:,} files or {MAX_BYTES / 1024**3:g} GiB that git does not "
                "ignore. Add to its .gitignore, or work in a smaller folder."
            )


def _ignores_itself(folder: str, ignores: Ignores) -> bool:
    """Whether this is a tool's cache with its own rule. A copy that had the folder, empty, would lack the rule."""
    if not (os.path.lexists(f"{folder}/CACHEDIR.TAG") and Path(folder, ".gitignore").is_file()):
        return False
    return bool(ignores.among([f"{folder}/.gitignore"])) and folder not in ignores.tracked


def _was_folder(known: Folder, name: str) -> bool:
    stamp = known.stamps[name]
    return stamp is not None and stat.S_ISDIR(stamp[0])


def _stamps(fd: int, names: list[str]) -> dict[str, Stamp]:
    """Give the stamps of these names. A folder's is its mode alone: what is in it is looked at anyway."""
    stamps = {}
    for name in names:
        try:
            status = os.lstat(name, dir_fd=fd)
        except FileNotFoundError:
            continue
        mode = status.st_mode
        stamps[name] = (
            (mode, 0, 0, 0, 0)
            if stat.S_ISDIR(mode)
            else (mode, status.st_size, status.st_ino, status.st_ctime_ns, status.st_nlink)
        )
    return stamps
