"""An isolated conversation's files and commits. The store says where they stand, and any home can build that.

What snapshots leave out, such as an environment, is copied from the original whenever the folder is built.

A copy is real files. An overlay would cost no disk, but it needs a mount that only the job's processes see, and what it
shows is undefined once the user changes the folder below it. The copy's repository borrows the original's objects, so
the job's own commits are a small pack, which is stored after each command.
"""

import os
import re
import secrets
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path

from perdure.errors import FileConflict
from perdure.settings import FILES, is_secret_file
from perdure.snapshots import TurnFiles, disk, repository, scanning
from perdure.snapshots.objects import (
    Change,
    NoSnapshot,
    Objects,
    Owner,
    compare_trees,
    is_folder,
    mark,
    users_environment,
    write_atomically,
)
from perdure.snapshots.repository import Repository
from perdure.store import copies
from perdure.store.schema import CopyRow
from perdure.text import clean, cut, digest, headline
from perdure.tools import paths
from perdure.tools.paths import remove_folder
from perdure.tools.shell import sandbox
from perdure.turns import receipts, steering
from perdure.types.events import SnapshotsLimited
from perdure.types.snapshots import Base

MAX_IGNORED_BYTES = 100 * 1024**2
"""Of each ignored file or folder that is copied. An environment may have any size."""
UNPREPARED = "unprepared"
"""The file beside a copy that says that `setup` has yet to run in it. It holds the key of that command."""

REBUILT = (
    "Your private copy of the workspace was rebuilt. It has every finished step's files{commits}. Running "
    "commands are gone, and so are your changes to what git ignores, such as packages that you installed, and any "
    "uncommitted changes to files over 20 MiB."
)
_FULL = f"The copy's snapshots have passed {copies.MAX_BYTES // 1024**2} MiB in the store"
_WRITE_TREE = """
export GIT_INDEX_FILE=/dev/shm/index; cp -p .git/index /dev/shm 2>/dev/null
"$0" ls-files -z --modified --others --exclude-standard | "$0" update-index --add --remove --replace -z --stdin &&
"$0" write-tree --missing-ok
"""
_COPY = ("cp", "-a", "--reflink=auto") if sys.platform == "linux" else ("cp", "-a")


class Copy:
    """One piece of work on a copy. Whoever changes its folder holds `turn.open(alone=True)`."""

    def __init__(self, turn: TurnFiles, objects: Objects) -> None:
        assert turn.plan.copy_id
        self.id, self.turn, self.objects = turn.plan.copy_id, turn, objects
        self.owner: Owner = ("copy", self.id)
        self._mark = turn.root.with_name("at")
        """Names the snapshot that the folder descends from."""
        self._refs = turn.root.with_name("refs")
        """Lists its branches as they were last recorded. Only a copy with its original's history has it."""
        self._borrowed = turn.root.with_name("borrowed")
        """Lists the branches that it took from the original."""

    @property
    def repository(self) -> Repository | None:
        """The copy's repository, if that has the original's history, and so can have commits worth keeping."""
        return Repository(self.turn.root) if self._refs.exists() else None

    def state(self) -> CopyRow:
        return self.turn.read(copies.usable, self.id)

    def bring_up(self) -> CopyRow:
        """Make the folder, or catch it up with what other homes have done. Gives where it then stands."""
        turn, state = self.turn, self.state()
        state = state if state.snapshot else self._begin()
        assert state.snapshot
        at = self._mark.read_text() if self._mark.exists() and turn.root.is_dir() else None
        if at != state.snapshot:
            self.fetch(state.snapshot)
            self.objects.pin(self.owner, state.snapshot)
            if at is None:
                self._rebuild(state.snapshot, state)
            else:
                self._catch_up(at, state.snapshot)
            write_atomically(self._mark, state.snapshot.encode())
        if state.refs and self.repository and digest(self._refs.read_bytes().hex()) != state.refs:
            self._restore_commits(state.refs)
        is_linked = state.base or turn.root.with_name(paths.ORIGIN).is_symlink()
        if not is_linked and (original := self._original()):  # format 2 named the original's objects by their path
            repository.link(turn.root, original)
        return state

    def record(self, since: str | None, snapshot: str) -> str:
        """Make `snapshot` the copy's, if that is still at `since`. Otherwise merge with whoever came first."""
        while True:
            self.objects.pin(self.owner, snapshot)
            self.share(snapshot, since)
            if self.turn.write(copies.move, self.id, since, snapshot, self.count_files(since, snapshot)):
                write_atomically(self._mark, snapshot.encode())
                return snapshot
            since = self.bring_up().snapshot
            snapshot = self.scan()

    def record_commits(self) -> None:
        """Put the job's new commits, and where its branches are, into the store."""
        if (ours := self.repository) and (refs := ours.refs()) != (earlier := self._refs.read_bytes()):
            self._store(id := digest(refs.hex()), digest(earlier.hex()), refs + b"\0" + ours.pack_since(refs, earlier))
            self.turn.write(copies.move_refs, self.id, id, self._count_commits())
            write_atomically(self._refs, refs)

    def commits_aside(self) -> dict[str, list[str]]:
        """Give the job's commits on each branch other than the one that is checked out."""
        return Repository(self.turn.root).commits_aside(self._borrowed.read_bytes() if self._borrowed.exists() else b"")

    def tree_of_files(self) -> str:
        """Write the files as a tree of the copy's repository. A sandboxed job's filters run in the sandbox."""
        turn, ours, id = self.turn, Repository(self.turn.root), f"git-{self.id}"
        if not (turn.plan.sandbox and ours.filters):
            return ours.tree_of_files()
        bubblewrap = sandbox.find_bubblewrap(turn.settings.bwrap_binary)
        settings = turn.settings.model_copy(update={"bwrap_binary": bubblewrap, "allowed_hosts": []})
        launch = sandbox.confine(settings, turn.root, id, users_environment())
        argv = [*launch.argv, "/bin/sh", "-c", _WRITE_TREE, paths.GIT]
        done = subprocess.run(argv, env=launch.environment, input="", capture_output=True, text=True, errors="replace")
        sandbox.forget(settings, id)
        if not re.fullmatch("[0-9a-f]{40,64}\n", done.stdout):
            raise NoSnapshot(f"git failed in the sandbox: {headline(done.stderr, 300)}")
        return done.stdout.strip()

    def count_files(self, since: str | None, snapshot: str) -> int | None:
        """Count the files in which `snapshot` differs from the base. None if it has the same files as `since`."""
        return self._count_files(snapshot) if self._between(since, snapshot) else None

    def scan(self) -> str:
        return scanning.take(self.objects, self.turn.root, self.turn.private, self.owner).id

    def share(self, snapshot: str, since: str | None) -> None:
        """Put into the store what `snapshot` adds to `since`."""
        if snapshot != since and self.turn.read(copies.wants, self.id, snapshot):
            self._store(snapshot, since, self.objects.export([snapshot], since))

    def fetch(self, *snapshots: str) -> None:
        """Get from the store whichever of these this home lacks."""
        for wanted in snapshots:
            if not self.objects.has(wanted):
                for pack in self._packs(wanted, self.objects.has):
                    self.objects.import_pack(pack)
                self.objects.pin(self.owner, wanted)

    def _count_files(self, snapshot: str) -> int:
        state = self.state()
        self.fetch(first := state.base.snapshot if state.base else state.applied or snapshot)
        return sum(not is_folder(new or old) for _, old, new in self._between(first, snapshot))

    def _count_commits(self) -> int:
        ours, base = Repository(self.turn.root), self.state().base
        on_head = ours.own_commits(ours.find("HEAD"), base.commit if base else "")
        return len(set(on_head).union(*self.commits_aside().values()))

    def _store(self, id: str, since: str | None, pack: bytes) -> None:
        turn = self.turn
        if not turn.write(copies.add_pack, self.id, id, since, pack[: copies.MAX_BYTES + 1]):
            limited = SnapshotsLimited(reason=f"{_FULL}, so from now on only this home has its files.")
            turn.write(receipts.notify, turn.turn_id, limited)

    def _packs(self, wanted: str, is_here: Callable[[str], bool]) -> Iterator[bytes]:
        """Read the increments that lead to `wanted` from one that is here, oldest first."""
        since, chain, id = self.turn.read(copies.increments, self.id), [], wanted or None
        while id and not is_here(id):
            if id not in since:
                raise NoSnapshot(f"{_FULL}, so only its first home has its files. Go on there.")
            chain.append(id)
            id = since[id]
        return (self.turn.read(copies.pack, self.id, each) for each in reversed(chain))

    def _begin(self) -> CopyRow:
        """Fix the base: the workspace's files and branches as they are now. The first home to do so decides."""
        turn = self.turn
        with turn.open(turn.workspace):
            self._build(scanning.take(self.objects, turn.workspace, turn.private, self.owner).id, None)
            base = Base(snapshot=self.scan())
            if (ours := self.repository) and (original := self._original()):
                tree, listed = ours.tree_of_files(turn.workspace), self._refs.read_bytes()
                branch, commit, refs = clean(ours.branch), ours.find("HEAD"), digest(listed.hex())
                base = Base(snapshot=base.snapshot, branch=branch, commit=commit, tree=tree, refs=refs)
                repository.add_filters(turn.root, original)
                ours.take(pack := ours.pack_tree(tree))
                self._store(refs, None, listed + b"\0" + pack)
        self.share(base.snapshot, None)
        state = turn.write(copies.begin, self.id, base)
        if state.base == base:
            write_atomically(self._mark, base.snapshot.encode())
        return state

    def _rebuild(self, snapshot: str, state: CopyRow) -> None:
        turn = self.turn
        self._build(snapshot, state)
        commits = self._count_commits() if self.repository else state.commits
        turn.write(copies.recount, self.id, self._count_files(snapshot), commits)
        if not (state.base and snapshot == state.base.snapshot and not commits):
            self._tell(REBUILT.format(commits=" and commits" if self.repository else ", but not your commits"))

    def _build(self, snapshot: str, state: CopyRow | None) -> None:
        """Make the folder anew, with the commits that `state` has. With none, it has the original's."""
        turn, root = self.turn, self.turn.root
        for each in (self._mark, self._refs):
            each.unlink(missing_ok=True)
        with suppress(FileNotFoundError):
            remove_folder(root)
        root.mkdir()
        with suppress(FileExistsError):
            root.with_name(paths.ORIGINAL).symlink_to(turn.workspace)
        write_atomically(root.with_name(UNPREPARED), secrets.token_hex(16).encode())
        disk.write(self.objects, root, self._between(None, snapshot), careful=False)
        left_out = [each for each in compare_trees(self.objects, None, snapshot) if each.omission]
        if not self._borrow(state, [each.path for each in left_out if each.omission == "repository"]):
            repository.begin_afresh(root, turn.workspace)
        if not turn.plan.tenant:  # whose other turns could swap a folder for a link while it is being copied
            _copy_left_out(turn, left_out)
        lacking = [each for each in left_out if not os.path.lexists(root / each.path)]
        if lacking and self.repository:
            self.repository.check_out(each.path for each in lacking)
        if missed := [each.path for each in lacking if _is_missed(each) and not os.path.lexists(root / each.path)]:
            self._tell(f"Your copy of the workspace lacks these, which the user has: {cut(', '.join(missed), 1000)}")

    def _borrow(self, state: CopyRow | None, git_folders: Sequence[str]) -> bool:
        """Give a new folder its original's history, if that is here."""
        root, base = self.turn.root, state and state.base
        if not (original := self._original()) or (base and base.commit and not original.find(base.commit)):
            return False
        repository.borrow(root, original, [os.path.dirname(each) for each in git_folders if "/" in each])  # noqa: PTH120
        write_atomically(self._borrowed, borrowed := Repository(root).refs())
        if state:
            repository.add_filters(root, original)
        if state and state.refs:
            self._restore_commits(state.refs)
        elif not state:
            write_atomically(self._refs, borrowed)
        return True

    def _restore_commits(self, id: str) -> None:
        ours, refs = Repository(self.turn.root), b""
        for increment in self._packs(id, lambda _: False):
            refs, _, pack = increment.partition(b"\0")
            ours.take(pack)
        ours.restore(refs)
        write_atomically(self._refs, refs)

    def _original(self) -> Repository | None:
        """The repository from which a copy has its history. A tenant's could point at another's, so lends nothing."""
        found = Repository(self.turn.workspace)
        return found if found.exists and not self.turn.plan.tenant else None

    def _catch_up(self, at: str, head: str) -> None:
        """Move the folder from `at` to `head`. Local changes are kept where they can be; else the record stands."""
        root = self.turn.root
        try:
            changes = disk.plan(self.objects, root, self._between(at, head))
        except FileConflict as conflict:
            changes = self._between(self.scan(), head)
            what = f"Another worker changed {conflict.named} at the same time, and its version stands."
            self._tell(f"{what} Check that your latest changes are there.")
        disk.write(self.objects, root, changes, careful=False)

    def _tell(self, news: str) -> None:
        """Have the model told at its next step."""
        self.turn.write(steering.tell, self.turn.turn_id, clean(f"[perdure] {news}"), secrets.token_hex(8))

    def _between(self, old: str | None, new: str) -> list[Change]:
        return [change for change in compare_trees(self.objects, old, new) if not change.omission]


def bring_up(turn: TurnFiles) -> CopyRow:
    try:
        with turn.open(alone=True) as objects:
            return Copy(turn, objects).bring_up()
    except OSError as error:
        raise NoSnapshot(clean(f"{error}. Mend that.")) from None


def _copy_left_out(turn: TurnFiles, left_out: Sequence[Change]) -> None:
    """Copy the large files and the ignored ones. Where the file system can, they share the original's blocks."""
    wanted: dict[Path, list[Path]] = {}
    for each in filter(_is_missed, left_out):
        source = turn.workspace / each.path
        with suppress(FileNotFoundError, NotADirectoryError):
            if source.parent.resolve() == source.parent and _comes_along(turn, each, source):
                wanted.setdefault((turn.root / each.path).parent, []).append(source)
    for folder, sources in wanted.items():
        for at in range(0, len(sources), 500):
            done = subprocess.run([*_COPY, "--", *sources[at : at + 500], folder], capture_output=True, env={})
            # The user's own programs may be deleting files meanwhile, and some may not be theirs to read.
            if b"No space left" in done.stderr or b"quota exceeded" in done.stderr:
                raise NoSnapshot(headline(done.stderr.decode(errors="replace"), 300))


def _is_missed(change: Change) -> bool:
    """Whether a job may need a path that snapshots leave out."""
    name = change.path.rpartition("/")[2]
    is_private = name.casefold() in FILES or is_secret_file(name)
    is_cache = name in ("__pycache__", ".DS_Store") or (name.startswith(".") and name.endswith("_cache"))
    return change.omission in ("ignored", "too_large") and not (is_private or is_cache)


def _comes_along(turn: TurnFiles, change: Change, source: Path) -> bool:
    status = source.lstat()
    if change.omission == "too_large":  # only as it was when the snapshot was taken
        return change.new == mark("too_large", (status.st_size, status.st_mtime_ns))
    if any(disk.is_within(each, [change.path]) for each in turn.private) or (source / ".git").is_file():
        return False
    # A virtual environment may ignore its own entries, one by one.
    if any((each / name).exists() for each in (source, source.parent) for name in ("pyvenv.cfg", "conda-meta")):
        return sandbox.can_mount(turn.settings)  # it is full of the original's paths
    if source.name == "node_modules" or source.is_symlink():
        return True
    files = (os.path.join(above, name) for above, _, names in os.walk(source) for name in names)  # noqa: PTH118
    sizes = accumulate((os.lstat(each).st_size for each in files), initial=status.st_size)
    return all(total <= MAX_IGNORED_BYTES for total in sizes)
