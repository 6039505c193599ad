"""Reading and writing a workspace's files. Each name is opened from its folder, so no link is ever followed."""

import errno
import os
import re
import stat
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from perdure.errors import FileConflict
from perdure.snapshots.objects import NoSnapshot, Objects
from perdure.snapshots.trees import LINK, Change, Entry, is_folder, mark
from perdure.text import digest

MAX_FILE_BYTES = 20 * 1024 * 1024
FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
NOT_THERE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)

_FILE = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
_SMALLEST_PAGE = 512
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
    """What is there now, with its content put among the objects."""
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
    """To close a file drops this process's POSIX locks on it, by which SQLite guards a tool's database from others."""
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
    """Nothing is there if a link or a file stands in the way."""
    above, _, name = path.rpartition("/")
    try:
        with opened(root, above) as folder:
            return read(objects, folder, name)
    except OSError as error:
        if error.errno in NOT_THERE:
            return None
        raise


def names(root: Path, path: str) -> list[str]:
    with opened(root, path) as folder:
        return os.listdir(folder)  # noqa: PTH208


def write(objects: Objects, root: Path, changes: Sequence[Change], *, careful: bool) -> None:
    """Each path goes from old to new in one rename, unless it turns from a folder into a file, or back.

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
                    _discard(folder, draft)
                    raise _changed(path)
                os.rename(draft, name, src_dir_fd=folder, dst_dir_fd=folder)


@contextmanager
def _changing(root: Path, path: str) -> Iterator[tuple[int, str]]:
    above, _, name = path.rpartition("/")
    with opened(root, above, make=True) as folder, ExitStack() as stack:
        if not (mode := os.fstat(folder).st_mode) & stat.S_IWUSR:
            os.fchmod(folder, mode | stat.S_IWUSR)
            stack.callback(os.fchmod, folder, mode)
        yield folder, name


def _draft(objects: Objects, folder: int, name: str, entry: Entry, durable: bool) -> str:
    """Its name is always the same, so a second try clears what a crash has left."""
    draft = f".perdure-{digest(ascii(name))}"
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
    return FileConflict("A file changed while the others were being written. Run the command again", [path])
