"""What git ignores in one repository, or in a folder that is in none.

git is given the work tree, the index and `info/exclude` through an empty repository of ours. So it never reads the
repository's config, in which a command could have named a program to run.
"""

import os
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path
from typing import IO

from cachetools import LRUCache

from perdure.snapshots.objects import ALONE, NoSnapshot, converse

PATIENCE = 300
"""Seconds that git gets for one snapshot's questions. It would wait for ever on a FIFO."""
_AT_ONCE = 16
_tracked = LRUCache[object, frozenset[str]](256)
_remembering = threading.Lock()


class Ignores:
    def __init__(self, top: Path, stack: ExitStack) -> None:
        self.top, self._stack = top, stack
        self._own, common = git_folders(top)
        self._exclude = common / "info/exclude"

    @classmethod
    def around(cls, root: Path, stack: ExitStack) -> "Ignores":
        """Those of the repository that holds `root`, unless it ignores all of `root`."""
        top = next((each for each in (root, *root.parents) if os.path.lexists(each / ".git")), root)
        found = cls(top, stack)
        return cls(root, stack) if top != root and found.among([f"{root}/\x01"]) else found

    def version(self, root: Path) -> str:
        """It changes with any rule from outside `root`."""
        above = [each / ".gitignore" for each in root.parents if each.is_relative_to(self.top)]
        config = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
        return repr([self.top.as_posix(), *map(_stamp, (self._exclude, config / "git/ignore", *above))])

    @property
    def index_version(self) -> object:
        """It changes with `tracked`."""
        return [_stamp(self._own / "index")]

    def among(self, paths: Sequence[str]) -> set[str]:
        """Those of these absolute paths that a rule matches."""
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
        with _remembering:
            known = _tracked.get(version)
        if known is None:
            _, answers = self._git("ls-files", "-z", "--cached", "--ignored", "--exclude-standard", index=index)
            paths = [self.top / os.fsdecode(name) for name in answers.read().split(b"\0") if name]
            with _remembering:
                known = _tracked[version] = frozenset(str(each) for path in paths for each in (path, *path.parents))
        return known

    @cached_property
    def _checker(self) -> tuple[IO[bytes], Iterator[bytes]]:
        questions, answers = self._git("check-ignore", "-z", "--stdin", "--no-index", "--verbose", "--non-matching")
        return questions, _fields(answers, self.top)

    def _git(self, *arguments: str, index: Path | None = None) -> tuple[IO[bytes], IO[bytes]]:
        empty = Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="perdure-git-")))
        for name in ("objects", "refs", "info"):
            (empty / name).mkdir()
        (empty / "HEAD").write_text("ref: refs/heads/unused\n")
        if self._exclude.is_file():
            (empty / "info/exclude").symlink_to(self._exclude)
        # The user's own config is read, for `core.excludesFile`.
        env = {name: os.environ[name] for name in ("HOME", "XDG_CONFIG_HOME") if name in os.environ}
        env |= {"PATH": ALONE["PATH"], "GIT_FLUSH": "1", "GIT_INDEX_FILE": str(index or empty / "index")}
        where = ["-C", str(self.top), "--git-dir", str(empty), "--work-tree", ".", "-c", "core.fsmonitor=false"]
        process, questions, answers = converse(self._stack, [*where, *arguments], env)
        watchdog = threading.Timer(PATIENCE, process.kill)
        watchdog.daemon = True
        watchdog.start()
        self._stack.callback(watchdog.cancel)
        return questions, answers


def git_folders(top: Path) -> tuple[Path, Path]:
    """A work tree's own, and the one that it shares with the repository's other work trees."""
    own = top / ".git"
    own = top / _line(own).removeprefix("gitdir: ") if own.is_file() else own
    return own, own / _line(own / "commondir")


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
