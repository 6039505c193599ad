"""Carrying changes over to a workspace's files, which others may have changed too.

All is worked out before anything is written. Each name is opened from its folder, so no link is ever followed.
"""

import errno
import os
import re
import stat
import subprocess
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from itertools import islice
from pathlib import Path

from perdure.errors import FileConflict
from perdure.snapshots.objects import (
    BARE_ENVIRONMENT,
    LINK,
    NEW_FOLDER,
    Change,
    Entry,
    NoSnapshot,
    Objects,
    edit_tree,
    is_file,
    is_folder,
    mark,
    scratch_folder,
)
from perdure.text import clean, cut, digest
from perdure.tools.paths import GIT

MAX_FILE_BYTES = 20 * 1024 * 1024
MAX_HUNKS = 5
FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
NOT_THERE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)

_FILE = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
_SMALLEST_PAGE = 512
_SIDES = ("yours", "before", "perdure's")
_HUNK = re.compile(r"^<{7} yours\r?\n.*?^>{7} perdure's", re.MULTILINE | re.DOTALL)
_DATABASE = re.compile(r"(\.db3?|\.sqlite3?|-shm)$")
"""Such a file may be opened at any moment."""
_READER = f"""
import os, sys
try:
    file = open(os.open(sys.argv[1], {_FILE}, dir_fd=int(sys.argv[2])), "rb")
    sys.stdout.buffer.write(file.read(int(sys.argv[3])))
except OSError as error:
    sys.exit(error.errno)
"""


class MergeConflict(Exception):
    """Both sides changed the same thing. Its text has the lines, if it is a text file."""


def by_path(changes: Iterable[Change]) -> dict[str, list[Change]]:
    """Each path's changes in order. Two become one where nobody else changed it in between."""
    found: dict[str, list[Change]] = {}
    for change in changes:
        hops = found.setdefault(change.path, [])
        if hops and hops[-1].new == change.old:
            hops[-1] = hops[-1]._replace(new=change.new)
        else:
            hops.append(change)
    return found


def merge(objects: Objects, change: Change, now: Entry | None) -> Entry | None:
    """Apply `change` to an entry that may have changed since, or raise `MergeConflict`."""
    _, old, new = change
    if now == new or old == new:
        return now
    if now == old:
        return new
    if is_folder(now) and not is_file(old) and (is_folder(new) or (is_folder(old) and new is None)):
        return new and now
    if now is None and is_folder(old) and is_folder(new):
        return None
    if not (old and new and now and is_file(old) and is_file(new) and is_file(now)):
        raise MergeConflict
    mode = now.mode ^ ((old.mode ^ new.mode) & (now.mode ^ new.mode))
    if old.id == new.id or now.id == new.id:
        return Entry(mode, now.id)
    if now.id == old.id:
        return Entry(mode, new.id)
    return Entry(mode, objects.put("blob", merge_lines(*(objects.get(each.id) for each in (now, old, new)))))


def sparse_trees(objects: Objects, changes: Sequence[Change]) -> tuple[str, str]:
    """The changed files alone, before and after."""
    old = {each.path: each.old for each in changes if each.old and not is_folder(each.old)}
    new = {each.path: each.new for each in changes if each.new and not is_folder(each.new)}
    return edit_tree(objects, None, old), edit_tree(objects, None, new)


def plan(objects: Objects, root: Path, changes: Iterable[Change]) -> list[Change]:
    """Work out what to write so that the files as they are now have these changes too."""
    planned, conflicts, hunks = {}, set(), {}
    for path, hops in by_path(change for change in changes if not change.omission).items():
        now = wanted = look(objects, root, path)
        try:
            for hop in hops:
                wanted = merge(objects, hop, wanted)
        except MergeConflict as conflict:
            conflicts.add(path)
            hunks[path] = str(conflict) or ("You have deleted it." if now is None else "")
        if wanted != now:
            planned[path] = Change(path, now, wanted)

    def will_be(path: str) -> Entry | None:
        return planned[path].new if path in planned else look(objects, root, path)

    for path, old, new in sorted(planned.values(), key=lambda change: -len(change.path)):
        if is_folder(old) and not is_folder(new) and any(will_be(f"{path}/{name}") for name in names(root, path)):
            del planned[path]  # the folder holds something that is not ours
            conflicts |= {path} if new else set()
    needed = {str(above) for each in planned.values() if each.new for above in Path(each.path).parents[:-1]}
    conflicts |= {path for path in needed if (entry := will_be(path)) and not is_folder(entry)}
    if conflicts:
        why = "Nothing was changed, because these have changed since in a way that conflicts"
        raise FileConflict(why, conflicts, hunks)
    missing = {path for path in needed if will_be(path) is None}
    kept = [change for path, change in planned.items() if path not in missing]
    return kept + [Change(path, None, NEW_FOLDER) for path in sorted(missing - planned.keys())]


def merge_lines(now: bytes, old: bytes, new: bytes) -> bytes:
    """Make the change from `old` to `new` in `now`, or raise `MergeConflict` with the lines that clash."""
    with scratch_folder() as scratch:
        for name, content in zip(_SIDES, (now, old, new), strict=True):
            Path(scratch, name).write_bytes(content)
        command = [GIT, "merge-file", "-p", *_SIDES]
        done = subprocess.run(command, cwd=scratch, env=BARE_ENVIRONMENT, capture_output=True)
    if done.returncode:  # also for a binary file
        text = done.stdout.decode(errors="replace")
        found = islice(_HUNK.finditer(text), MAX_HUNKS)
        hunks = (f"near line {text.count(chr(10), 0, each.start()) + 1}:\n{cut(each[0], 2000)}" for each in found)
        raise MergeConflict("\n".join(hunks))
    return done.stdout


@contextmanager
def opened(root: Path, path: str = "", *, make: bool = False) -> Iterator[int]:
    """The folder `path` under `root`."""
    if root.resolve() != root or not root.is_dir():
        raise NoSnapshot(f"The workspace {root} is not a folder on this machine.")
    with ExitStack() as stack:
        stack.callback(os.close, folder := os.open(root, FOLDER))
        for name in filter(None, path.split("/")):
            if make:
                with suppress(FileExistsError):
                    os.mkdir(name, dir_fd=folder)
            stack.callback(os.close, folder := os.open(name, FOLDER, dir_fd=folder))
        yield folder


def read(objects: Objects, folder: int, name: str) -> Entry | None:
    """Read a folder's entry as it is now, and put its content among the objects."""
    try:
        status = os.lstat(name, dir_fd=folder)
        if stat.S_ISDIR(status.st_mode):
            return Entry(status.st_mode, "")
        if stat.S_ISLNK(status.st_mode):
            return Entry(LINK, objects.put("blob", os.fsencode(os.readlink(name, dir_fd=folder))))
        if not stat.S_ISREG(status.st_mode):
            return mark("special")
        if status.st_size > MAX_FILE_BYTES:
            return mark("too_large", (status.st_size, status.st_mtime_ns))
        data = _content(folder, name, status) if status.st_size else b""
    except PermissionError:
        return mark("unreadable")
    except OSError as error:
        if error.errno in NOT_THERE:
            return None
        raise
    return Entry(status.st_mode, objects.put("blob", data))


def _content(folder: int, name: str, status: os.stat_result) -> bytes:
    """Read a file, in another process if it may be an open database.

    To close a file drops this process's POSIX locks on it, by which SQLite guards a tool's database from others.
    """
    if status.st_size % _SMALLEST_PAGE == 0 and (_DATABASE.search(name) or _is_open_here(status)):
        command = [sys.executable, "-ISc", _READER, name, str(folder), str(status.st_size + 1)]
        done = subprocess.run(command, pass_fds=[folder], stdin=subprocess.DEVNULL, capture_output=True)
        if done.returncode:
            raise OSError(done.returncode, os.strerror(done.returncode), name)
        return done.stdout
    with os.fdopen(os.open(name, _FILE, dir_fd=folder), "rb") as file:
        return file.read(status.st_size + 1) or b""


def _is_open_here(status: os.stat_result) -> bool:
    for fd in os.listdir("/dev/fd"):  # noqa: PTH208
        with suppress(OSError):
            if os.path.samestat(os.fstat(int(fd)), status):
                return True
    return False


def look(objects: Objects, root: Path, path: str) -> Entry | None:
    """Read the entry at `path`. There is none if a link or a file stands in the way, or if its case differs."""
    *above, name = path.split("/")
    try:
        with opened(root) as folder, ExitStack() as stack:
            for each in above:
                if not _is_spelled(folder, each):
                    return None
                stack.callback(os.close, folder := os.open(each, FOLDER, dir_fd=folder))
            return read(objects, folder, name) if _is_spelled(folder, name) else None
    except OSError as error:
        if error.errno in NOT_THERE:
            return None
        raise


def _is_spelled(folder: int, name: str) -> bool:
    """Whether a look-up of `name` finds no other name. Only a disk that may ignore case has its folder listed."""
    try:
        os.lstat(name.swapcase(), dir_fd=folder)
    except OSError:
        return True
    return name == name.swapcase() or name in os.listdir(folder)


def names(root: Path, path: str) -> list[str]:
    with opened(root, path) as folder:
        return os.listdir(folder)  # noqa: PTH208


def write(objects: Objects, root: Path, changes: Sequence[Change], *, careful: bool) -> None:
    """Write the changes. Each takes one rename, unless its path turns from a folder into a file, or back.

    With `careful`, each is looked at once more just before, and is on the disk before it takes its place.
    """
    ordered = sorted(changes, key=lambda change: change.path.split("/"))
    for path, old, new in reversed(ordered):
        if old and (new is None or is_folder(old) != is_folder(new)):
            with _changing(root, path) as (folder, name):
                if is_folder(old):
                    with suppress(OSError):  # something has just been put in it
                        os.rmdir(name, dir_fd=folder)
                elif careful and read(objects, folder, name) != old:
                    raise _changed(path)
                else:
                    os.unlink(name, dir_fd=folder)
    for path, old, new in ordered:
        if new:
            with _changing(root, path) as (folder, name):
                if is_folder(old) and is_folder(new):
                    _set_mode(folder, name, new.mode)
                    continue
                draft = _draft(objects, folder, name, new, careful)
                if careful and read(objects, folder, name) not in (old, new, None):
                    raise _changed(path)
                os.rename(draft, name, src_dir_fd=folder, dst_dir_fd=folder)


def take_back(objects: Objects, root: Path, changes: Sequence[Change]) -> None:
    """Reverse as much of a `write` as was done, and remove its draft. What has changed again since is kept."""
    back = []
    for change in changes:
        above, _, name = change.path.rpartition("/")
        if not above or is_folder(look(objects, root, above)):
            with opened(root, above) as folder:
                _discard(folder, _draft_name(name))
        now = look(objects, root, change.path)
        is_half_done = now is None and is_folder(change.old) != is_folder(change.new)
        with suppress(MergeConflict):
            wanted = change.old if is_half_done else merge(objects, change.reversed(), now)
            back += [Change(change.path, now, wanted)] if wanted != now else []
    while True:
        try:
            return write(objects, root, plan(objects, root, back), careful=True)
        except FileConflict as conflict:
            rest = [each for each in back if not is_within(each.path, conflict.paths)]
            if rest == back:
                raise
            back = rest


def is_within(path: str, paths: Iterable[str]) -> bool:
    """Whether `path` is one of `paths`, as users are shown them, or is in one."""
    return f"{clean(path)}/".startswith(tuple(f"{each}/" for each in paths))


@contextmanager
def _changing(root: Path, path: str) -> Iterator[tuple[int, str]]:
    above, _, name = path.rpartition("/")
    with opened(root, above, make=True) as folder, ExitStack() as stack:
        if not (mode := os.fstat(folder).st_mode) & stat.S_IWUSR:
            os.fchmod(folder, mode | stat.S_IWUSR)
            stack.callback(os.fchmod, folder, mode)
        yield folder, name


def _draft(objects: Objects, folder: int, name: str, entry: Entry, durable: bool) -> str:
    """Write an entry beside its place. The draft's name is always the same, so a second try clears a crash's."""
    draft = _draft_name(name)
    _discard(folder, draft)
    if is_folder(entry):
        os.mkdir(draft, 0o700, dir_fd=folder)
        _set_mode(folder, draft, entry.mode)
    elif entry.mode == LINK:
        os.symlink(objects.get(entry.id), draft, dir_fd=folder)
    else:
        with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder), "wb") as file:
            file.write(objects.get(entry.id))
            file.flush()
            with suppress(OSError):  # only root may keep another user's file theirs
                status = os.lstat(name, dir_fd=folder)
                os.fchown(file.fileno(), status.st_uid, status.st_gid)
            os.fchmod(file.fileno(), stat.S_IMODE(entry.mode))
            if durable:
                os.fsync(file.fileno())
    return draft


def _draft_name(name: str) -> str:
    return f".perdure-{digest(ascii(name))}"


def _discard(folder: int, name: str) -> None:
    with suppress(FileNotFoundError):
        (os.rmdir if stat.S_ISDIR(os.lstat(name, dir_fd=folder).st_mode) else os.unlink)(name, dir_fd=folder)


def _set_mode(folder: int, name: str, mode: int) -> None:
    inner = os.open(name, FOLDER, dir_fd=folder)
    try:
        os.fchmod(inner, stat.S_IMODE(mode))
    finally:
        os.close(inner)


def _changed(path: str) -> FileConflict:
    return FileConflict("Nothing was changed, because this changed while the plan was being carried out", [path])
