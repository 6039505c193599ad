"""What a scan can skip: the files that git ignores, and the folders in which Linux's inotify has seen no change.

git is given the work tree, the index and `info/exclude` through an empty repository of ours. So it never reads the
repository's config, in which a command could have named a program to run. In any doubt about inotify, a scan looks.
"""

import ctypes
import os
import re
import sys
import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path
from typing import IO

from cachetools import LRUCache
from inotify_simple import INotify, flags

from perdure.settings.sources import config_home
from perdure.snapshots.objects import NoSnapshot, git, scratch_folder, start_git, users_environment
from perdure.text import clean
from perdure.tools.paths import repository_of
from perdure.types.snapshots import Checkout

GIT_TIMEOUT = 300
"""Seconds that git gets for one snapshot's questions. It would wait for ever on a FIFO."""
_AT_ONCE = 16
_tracked = LRUCache[object, frozenset[str]](256)
_tracked_lock = threading.Lock()

_CHANGES = (
    flags.MODIFY | flags.CLOSE_WRITE | flags.ATTRIB | flags.CREATE | flags.DELETE | flags.DELETE_SELF
    | flags.MOVED_FROM | flags.MOVED_TO | flags.MOVE_SELF
)  # fmt: skip
_LOST = flags.UNMOUNT | flags.Q_OVERFLOW
_LOCAL = {0xEF53, 0x58465342, 0x9123683E, 0x2FC12FC1, 0xF2F52010, 0x01021994, 0x794C7630}
"""ext4, XFS, Btrfs, ZFS, F2FS, tmpfs and overlayfs. Another machine's writes to a shared volume raise no event."""


class Ignores:
    def __init__(self, top: Path, stack: ExitStack) -> None:
        self.top, self._stack = top, stack
        self._own, common = git_folders(top)
        self._exclude = common / "info/exclude"
        self._config = common / "config"

    @classmethod
    def around(cls, root: Path, stack: ExitStack) -> "Ignores":
        """Find the ignore rules of the repository that holds `root`, unless it ignores all of `root`."""
        top = repository_of(root) or root
        found = cls(top, stack)
        return cls(root, stack) if top != root and found.among([f"{root}/\x01"]) else found

    def version(self, root: Path) -> str:
        """Give a value that changes with any rule from outside `root`."""
        above = [each / ".gitignore" for each in root.parents if each.is_relative_to(self.top)]
        return repr([self.top.as_posix(), *map(_stamp, (self._exclude, config_home() / "git/ignore", *above))])

    @property
    def index_version(self) -> object:
        """A value that changes whenever `tracked` does."""
        return [_stamp(self._own / "index")]

    def among(self, paths: Sequence[str]) -> set[str]:
        """Pick those of these absolute paths that a rule matches."""
        matched = set()
        for at in range(0, len(paths), _AT_ONCE):  # so few that neither side fills a pipe
            questions, answers = self._checker
            asked = paths[at : at + _AT_ONCE]
            questions.write(b"".join(os.fsencode(path) + b"\0" for path in asked))
            questions.flush()
            for path in asked:
                _source, _number, rule, _path = (next(answers) for _ in range(4))
                if rule and not rule.startswith(b"!"):
                    matched.add(path)
        return matched

    @cached_property
    def tracked(self) -> frozenset[str]:
        """The files that a rule matches but git tracks, and so does not ignore, with the folders above them."""
        index = self._own / "index"
        if not index.is_file():
            return frozenset()
        version = (index, _stamp(index), _stamp(self.top / ".gitignore"))
        with _tracked_lock:
            known = _tracked.get(version)
        if known is None:
            _, answers = self._git("ls-files", "-z", "--cached", "--ignored", "--exclude-standard", index=index)
            paths = [self.top / os.fsdecode(name) for name in answers.read().split(b"\0") if name]
            with _tracked_lock:
                known = _tracked[version] = frozenset(str(each) for path in paths for each in (path, *path.parents))
        return known

    @cached_property
    def _checker(self) -> tuple[IO[bytes], Iterator[bytes]]:
        questions, answers = self._git("check-ignore", "-z", "--stdin", "--no-index", "--verbose", "--non-matching")
        return questions, _fields(answers, self.top)

    def _has_long_ids(self) -> bool:
        """Whether the repository uses SHA-256, without which git cannot read its index."""
        asked = ("config", "--file", self._config, "--default", "sha1", "extensions.objectformat")
        with suppress(NoSnapshot):
            return self._config.is_file() and git(*asked).strip() == b"sha256"
        return False

    def _git(self, *arguments: str, index: Path | None = None) -> tuple[IO[bytes], IO[bytes]]:
        empty = Path(self._stack.enter_context(scratch_folder()))
        for name in ("objects", "refs", "info"):
            (empty / name).mkdir()
        (empty / "HEAD").write_text("ref: refs/heads/unused\n")
        if index and self._has_long_ids():
            (empty / "config").write_text("[core]\nrepositoryformatversion = 1\n[extensions]\nobjectformat = sha256\n")
        if self._exclude.is_file():
            (empty / "info/exclude").symlink_to(self._exclude)
        # The user's own config is read, for `core.excludesFile`.
        env = users_environment() | {"GIT_FLUSH": "1", "GIT_INDEX_FILE": str(index or empty / "index")}
        where = ["-C", str(self.top), "--git-dir", str(empty), "--work-tree", ".", "-c", "core.fsmonitor=false"]
        return start_git(self._stack, *where, *arguments, env=env, timeout=GIT_TIMEOUT)


def git_folders(top: Path) -> tuple[Path, Path]:
    """Give a work tree's own git folder, and the one that it shares with the repository's other work trees."""
    own = top / ".git"
    own = top / _line(own).removeprefix("gitdir: ") if own.is_file() else own
    return own, own / _line(own / "commondir")


def checkout_of(root: Path) -> Checkout | None:
    """Read where HEAD is, in the repository that holds `root`."""
    if (top := repository_of(root)) is None:
        return None
    own, common = git_folders(top)
    head = _line(own / "HEAD")
    ref = head.removeprefix("ref: ") if head.startswith("ref: refs/heads/") else ""
    commit = _line(common / ref) if ref else head
    if not commit and (common / "packed-refs").is_file():
        packed = os.fsdecode((common / "packed-refs").read_bytes()).splitlines()
        commit = next((line.partition(" ")[0] for line in packed if line.endswith(f" {ref}")), "")
    is_id = re.fullmatch("[0-9a-f]{40,64}", commit)
    return Checkout(branch=clean(ref.removeprefix("refs/heads/")), commit=commit if is_id else "")


def _fields(answers: IO[bytes], top: Path) -> Iterator[bytes]:
    rest = b""
    while data := os.read(answers.fileno(), 65536):
        *whole, rest = (rest + data).split(b"\0")
        yield from whole
    raise NoSnapshot(f"git could not say what is ignored in {top}.")


def _line(path: Path) -> str:
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return os.fsdecode(file.readline(4096)).strip().replace("\0", "")
    return ""


def _stamp(path: Path) -> tuple[int, int] | None:
    with suppress(OSError):
        status = path.stat()
        return status.st_ctime_ns, status.st_size
    return None


class Watch:
    """An inotify watch on one workspace. A folder is named by its path and a slash, and the top by nothing."""

    def __init__(self) -> None:
        self._inotify: INotify | None = None
        self._room = 0
        self._folders: dict[int, str] = {}
        self._versions: dict[str, object] = {}
        self._touched, self._replaced = set[str](), set[str]()
        if sys.platform == "linux":
            with suppress(OSError):  # the user's editor needs watches too
                self._room = int(Path("/proc/sys/fs/inotify/max_user_watches").read_text()) // 8
                self._inotify = INotify()
                weakref.finalize(self, self._inotify.close)

    @property
    def is_on(self) -> bool:
        return self._inotify is not None

    def give_up(self) -> None:
        if self._inotify:
            self._inotify.close()
            self._inotify = None

    def catch_up(self) -> None:
        """Learn what has happened since the last time."""
        touched, self._replaced = set(self._versions), set()
        # One read takes all that the kernel has kept, so a busy writer cannot hold a snapshot up.
        for number, kind, _, name in self._inotify.read(timeout=0) if self._inotify else ():
            if kind & _LOST:
                self._replaced.add("")
            elif kind & flags.IGNORED:
                self._folders.pop(number, None)
            elif (folder := self._folders.get(number)) is not None:
                touched.add(folder)
                self._replaced.add(f"{folder}{name}/")
        self._touched = {each[: at + 1] for each in touched for at, letter in enumerate(each) if letter == "/"}

    def follow(self, fd: int, folder: str) -> bool:
        """Watch a folder, before it is read. True if it has been watched under this name since the last snapshot."""
        if not self._inotify:
            return False
        try:
            number = self._inotify.add_watch(f"/proc/self/fd/{fd}", _CHANGES)
        except OSError:
            self.give_up()
            return False
        known, self._folders[number] = self._folders.get(number), folder
        if known is None and (len(self._folders) > self._room or not _is_local(fd)):
            self.give_up()
        return known == folder and folder not in self._replaced

    def is_still(self, folder: str, version: object) -> bool:
        """Whether `version`, which raises no event, is as it was. Such a folder is looked at every time."""
        known, self._versions[folder] = self._versions.get(folder), version
        return known == version

    def is_quiet(self, folder: str) -> bool:
        return folder not in self._touched and folder not in self._replaced


def _is_local(fd: int) -> bool:
    status = (ctypes.c_ulong * 32)()
    return ctypes.CDLL(None).fstatfs(fd, status) == 0 and status[0] in _LOCAL
