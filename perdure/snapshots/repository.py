"""A private copy's git repository. It reads the original's objects where they are, and holds only the job's own.

The original is only read, and none of its hooks come along. The copy reaches it through the link `origin` beside it,
since the job's processes see the copy at the original's own path.
"""

import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from perdure.snapshots.disk import MAX_FILE_BYTES
from perdure.snapshots.objects import NoSnapshot, git, scratch_folder, users_environment
from perdure.snapshots.skipping import git_folders
from perdure.tools.paths import ORIGIN, repository_of

REMOTE = "workspace"
"""The remote from which a job fetches the user's newer commits."""

Setting = tuple[str, str]

_SHARED = ("packed-refs", "shallow", "info/exclude", "info/attributes", "refs/**/*", "logs/refs/**/*", "reftable/*")
_OWN = ("*HEAD", "MERGE_*", "index", "sharedindex.*", "info/sparse-checkout", "logs/HEAD", "rebase-*/*", "sequencer/*")
_NOT_COPIED = re.compile(
    r"core\.(bare|worktree|hookspath|fsmonitor|sshcommand)|extensions\.worktreeconfig|remote\..*\.pushurl"
    r"|(include|includeif|credential|http|url|hook|maintenance)\..*"
)
"""Settings that name the original's files, run its programs, or may hold credentials."""


class Repository:
    """The repository whose work tree is at `top`. git runs here with the user's settings, and with no hook."""

    def __init__(self, top: Path, index: Path | None = None) -> None:
        self.top, self._index = top, index
        self.own, self.common = (folder.resolve() for folder in git_folders(top))

    @property
    def exists(self) -> bool:
        return (self.own / "HEAD").is_file() and (self.common / "objects").is_dir()

    def git(self, *arguments: str | Path, input: bytes = b"", **variables: str) -> bytes:
        env = users_environment() | variables
        env |= {"GIT_INDEX_FILE": str(self._index)} if self._index else {}
        off = ("core.fsmonitor=false", f"core.hooksPath={os.devnull}", "core.splitIndex=false", "gc.auto=0")
        settings = (word for each in off for word in ("-c", each))
        return git("-C", self.top, "--git-dir", self.own, *settings, *arguments, input=input, env=env)

    def say(self, *arguments: str | Path, input: bytes = b"", **variables: str) -> str:
        return os.fsdecode(self.git(*arguments, input=input, **variables)).strip()

    def find(self, name: str) -> str:
        """Give the id that a name such as HEAD stands for, or nothing."""
        with suppress(NoSnapshot):
            return self.say("rev-parse", "--verify", "--quiet", "--end-of-options", f"{name}^{{object}}")
        return ""

    @property
    def branch(self) -> str:
        """The branch that is checked out, or nothing."""
        return self.say("branch", "--show-current")

    @property
    def filters(self) -> set[str]:
        """The names of the filters, such as `lfs`. git runs one in the work tree, so it may run a job's code."""
        names = os.fsdecode(self.git("config", "--list", "-z", "--name-only")).split("\0")
        return {name.partition(".")[2].rpartition(".")[0] for name in names if name.startswith("filter.")}

    def unfiltered(self, *arguments: str, input: bytes = b"") -> None:
        """Run a command that reads or writes the files, with no filter."""
        keys = ("clean", "smudge", "process", "required")
        off = (f"--config-env=filter.{name}.{key}=NOTHING" for name in self.filters for key in keys)
        self.git(*off, *arguments, input=input, NOTHING="")

    @contextmanager
    def draft(self) -> Iterator["Repository"]:
        """Give this repository with a copy of its index, which can be changed."""
        with scratch_folder() as folder:
            with suppress(FileNotFoundError):
                shutil.copy2(self.own / "index", folder)
            yield Repository(self.top, Path(folder, "index"))

    def tree_of_files(self, changed_in: Path | None = None) -> str:
        """Write the tree that `git add --all` would stage. That command itself would run git in nested repositories.

        git can list the changes of a new copy far sooner in its original, `changed_in`, whose times the index has.
        """
        asked = ("ls-files", "-z", "--modified", "--others", "--exclude-standard")
        listed = self.git("-C", changed_in or self.top, "--work-tree", ".", *asked).split(b"\0")[:-1]
        names = b"".join(name + b"\0" for name in listed if not name.endswith(b"/"))
        with self.draft() as draft:
            draft.git("update-index", "--add", "--remove", "--replace", "-z", "--stdin", input=names)
            return draft.say("write-tree", "--missing-ok")

    def own_commits(self, tip: str, base: str, *options: str) -> list[str]:
        """List the commits up to `tip` that the original lacks, oldest first."""
        theirs = ["--not", "--alternate-refs", *filter(None, [base])]
        return self.say("rev-list", "--reverse", "--topo-order", *options, tip, *theirs).splitlines() if tip else []

    def commits_aside(self, began: bytes) -> dict[str, list[str]]:
        """Give the commits that HEAD and the original lack, by branch or stash. `began` has the borrowed `refs`."""
        known = "".join(f"^{id}\n" for id in (*_ids(began), self.find("HEAD")) if id).encode()
        moved = set(self.refs().splitlines()[1:]) - set(began.splitlines())
        found = {}
        for id, name in (os.fsdecode(line).split(" ") for line in moved):
            asked = ("rev-list", "--ignore-missing", "--stdin", id, "--not", "--alternate-refs")
            found[name] = self.say(*asked, input=known).split()
        return {name: found[name] for name in sorted(found) if found[name]}

    def refs(self) -> bytes:
        """List what HEAD names, and then each branch and the stash."""
        head = f"refs/heads/{branch}" if (branch := self.branch) else self.find("HEAD")
        listed = self.git("for-each-ref", "--format=%(objectname) %(refname)", "refs/heads", "refs/stash")
        return os.fsencode(f"{head}\n") + listed

    def pack(self, ids: Iterable[str], *options: str) -> bytes:
        """Pack what these need and the original lacks. An id after `^` is one whose objects are not wanted."""
        wanted = "".join(f"{id}\n" for id in ids).encode()
        return self.git("pack-objects", "-q", "--revs", "--local", "--stdout", *options, input=wanted)

    def pack_since(self, refs: bytes, earlier: bytes) -> bytes:
        """Pack what one list of `refs` has, and an earlier one has not."""
        before = [id for id in _ids(earlier) if self.find(id)] if _ids(refs) - _ids(earlier) else []
        return self.pack([*(_ids(refs) - _ids(earlier)), *(f"^{id}" for id in before)])

    def pack_tree(self, tree: str) -> bytes:
        """Pack a tree, less the files that are too large for a snapshot."""
        return self.pack([tree], f"--filter=blob:limit={MAX_FILE_BYTES}")

    def take(self, pack: bytes) -> None:
        """Add a pack's objects, so that no `git gc` removes them."""
        self.git("index-pack", "--stdin", "--keep", input=pack)

    def restore(self, refs: bytes) -> None:
        """Put the branches and HEAD where `refs` has them. The files stay, and nothing is staged."""
        head, *rest = os.fsdecode(refs).splitlines()
        for line in set(rest) - set(os.fsdecode(self.refs()).splitlines()):
            id, name = line.split(" ")
            if name == head or self.find(id):  # the user may have deleted another branch since
                self.git("update-ref", "--create-reflog", name, id)
        self.git(*(["symbolic-ref"] if head.startswith("refs/") else ["update-ref", "--no-deref"]), "HEAD", head)
        self.unfiltered("read-tree", *(["--reset", "HEAD"] if self.find("HEAD") else ["--empty"]))

    def check_out(self, paths: Iterable[str]) -> None:
        """Write those of these files that git tracks, as it has them."""
        tracked = set(self.git("ls-files", "-z").split(b"\0")) & set(map(os.fsencode, paths))
        with suppress(NoSnapshot):  # a partial clone may lack one
            self.unfiltered("checkout-index", "-z", "--stdin", input=b"".join(name + b"\0" for name in tracked))

    def settings(self) -> list[Setting]:
        """List the repository's own settings, less those that a copy must not have."""
        words = os.fsdecode(self.git("config", "--list", "-z", "--show-scope")).split("\0")
        own = (
            entry.partition("\n")
            for scope, entry in zip(words[::2], words[1::2], strict=False)
            if scope in ("local", "worktree")
        )
        return [
            (name, re.sub(r"(?<=://)[^/]*@", "", value) if has_value else "true")
            for name, has_value, value in own
            if not _NOT_COPIED.fullmatch(name)
        ]


def link(root: Path, original: Repository) -> None:
    """Have the copy at `root` reach its original's objects through the link beside it."""
    origin = root.with_name(ORIGIN)
    _read_objects_from(root / ".git", origin)
    _keep_its_settings(root)
    with suppress(FileExistsError):
        origin.symlink_to(original.common)


def borrow(root: Path, original: Repository, nested: Iterable[str]) -> None:
    """Give a new copy the branches, the index and the settings of its original, and of those `nested` in it.

    It has none of their filters until `add_filters`, so that making a copy runs no program that a repository names.
    """
    origin = root.with_name(ORIGIN)
    link(root, original)
    fetch = f"+refs/heads/*:refs/remotes/{REMOTE}/*"
    _imitate(original, root / ".git", [(f"remote.{REMOTE}.url", str(origin)), (f"remote.{REMOTE}.fetch", fetch)])
    for path in nested:
        theirs, ours = Repository(original.top / path), root / path / ".git"
        if theirs.exists and theirs.common.is_relative_to(original.common / "modules"):
            place = theirs.common.relative_to(original.common)
            _read_objects_from(root / ".git" / place, origin / place)
            _imitate(theirs, root / ".git" / place)
            ours.write_bytes(b"gitdir: %s\n" % os.fsencode(os.path.relpath(root / ".git" / place, ours.parent)))
        elif theirs.exists:  # the copy will hide its objects, so they come along
            shutil.copytree(theirs.common / "objects", ours / "objects", symlinks=True)
            _imitate(theirs, ours)


def add_filters(root: Path, original: Repository) -> None:
    _configure(root / ".git", [each for each in original.settings() if each[0].startswith("filter.")])


def begin_afresh(root: Path, workspace: Path) -> None:
    """Commit the files once, for a workspace that is not a repository's top, is a tenant's, or is not here."""
    git("init", "-q", "--template=", "--initial-branch=main", root)
    _keep_its_settings(root)
    top = repository_of(workspace.parent) or workspace
    above = [each / ".gitignore" for each in reversed(workspace.parents) if each.is_relative_to(top)]
    (root / ".git/info").mkdir()
    (root / ".git/info/exclude").write_bytes(b"\n".join(path.read_bytes() for path in above if _is_plain(path)))
    author = ["-c", "user.name=perdure", "-c", "user.email=", "-c", "gc.auto=0"]
    with suppress(NoSnapshot):  # git refuses a few names, and the job can do without a first commit
        git("-C", root, "add", "--all", "--force")
        git("-C", root, *author, "commit", "-q", "--allow-empty", "-m", "The files as this copy began")


def _keep_its_settings(root: Path) -> None:
    """Make the file by which a job could lead git to other settings. The sandbox can only guard one that exists."""
    with suppress(FileExistsError), (root / ".git/commondir").open("x") as file:
        file.write(".\n")


def _imitate(theirs: Repository, ours: Path, more: Sequence[Setting] = ()) -> None:
    (ours / "refs").mkdir(parents=True, exist_ok=True)
    for folder, patterns in ((theirs.common, _SHARED), (theirs.own, _OWN)):
        for path in (path for pattern in patterns for path in folder.glob(pattern)):
            if _is_plain(path) and path.suffix != ".lock":
                (target := ours / path.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(path, target)
    taken = dict(more)
    settings = [each for each in theirs.settings() if not (each[0].startswith("filter.") or each[0] in taken)]
    settings += more
    remotes = {name.removesuffix(".url") for name, _ in settings if re.fullmatch(r"remote\..*\.url", name)}
    _configure(ours, [*settings, *((f"{each}.pushurl", "/a-private-copy-cannot-push") for each in sorted(remotes))])


def _configure(folder: Path, settings: Iterable[Setting]) -> None:
    def quoted(text: str) -> str:
        return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'

    with (folder / "config").open("ab") as file:
        for name, value in settings:
            section, *middle, key = name.split(".")
            heading = f"{section} {quoted('.'.join(middle))}" if middle else section
            file.write(os.fsencode(f"[{heading}]\n\t{key} = {quoted(value)}\n"))


def _read_objects_from(ours: Path, theirs: Path) -> None:
    (ours / "objects/info").mkdir(parents=True, exist_ok=True)
    (ours / "objects/info/alternates").write_bytes(os.fsencode(theirs / "objects") + b"\n")


def _ids(refs: bytes) -> set[str]:
    return set(re.findall("(?m)^[0-9a-f]{40,64}", os.fsdecode(refs)))


def _is_plain(path: Path) -> bool:
    """Whether `path` is a file with no link on its way. A link could have a hidden file copied into view."""
    return path.is_file() and path.resolve() == path
