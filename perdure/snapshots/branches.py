"""Making a branch in the user's repository out of a job's commits.

A copy begins with the user's uncommitted changes, and the job may commit those with its own. They are taken out again,
commit by commit. A commit that has none, and follows none that had, keeps its id.
"""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from perdure.errors import Conflict, InvalidRequest
from perdure.snapshots import disk
from perdure.snapshots.objects import NoSnapshot
from perdure.snapshots.repository import Repository
from perdure.text import clean
from perdure.types.snapshots import Base

_SUBMODULE = "160000"


class _File(NamedTuple):
    mode: str
    id: str

    @property
    def is_there(self) -> bool:
        return self.mode != "000000"


class _Rewritten(NamedTuple):
    id: str
    onto: str
    """The user's commit that it builds on: the base, or newer work that the job has merged."""


@dataclass
class Branch:
    """Writes the commits in the job's repository. Only `publish` changes the user's."""

    job: Repository
    user: Repository
    base: Base
    name: str
    tip: str = ""
    mixed: set[str] = field(default_factory=set)
    """The files in which the job has built on the user's uncommitted lines, so that the two cannot be parted."""

    def make(self, tree: str, title: str, at: float) -> None:
        """Work out the tip. The files' `tree` becomes a commit with this title and time, so a repeat is the same."""
        job, base = self.job, self.base
        self._check_name()
        tip = job.find("HEAD")
        if tree != self._tree(tip):
            tip = job.say("commit-tree", *(["-p", tip] if tip else []), tree, input=title.encode(), **self._author(at))
        theirs = {path: new for path, _, new in self._changes(base.commit, base.tree)}
        done: dict[str, _Rewritten] = {}
        for commit, *parents in map(str.split, job.own_commits(tip, base.commit, "--parents")):
            done[commit] = self._rewrite(commit, [done.get(id, _Rewritten(id, id)) for id in parents], theirs)
        self.tip = done[tip].id if tip in done else tip
        if self.tip != base.commit and self.user.find(f"refs/heads/{self.name}") not in ("", self.tip):
            raise Conflict(f"There is already a branch {self.name!r}, with other commits. Choose another name.")

    def publish(self) -> None:
        if self.user.find(ref := f"refs/heads/{self.name}") != self.tip:
            pack = self.job.pack([self.tip, *(f"^{each}" for each in [self.base.commit] if each)])
            self.user.git("index-pack", "--stdin", "--strict", input=pack)
            if (large := self.job.common / "lfs/objects").is_dir() and large.resolve() == large:
                _copy_new_files(large, self.user.common / "lfs/objects")
            self.user.git("update-ref", "-m", "perdure turns apply", ref, self.tip, "")

    def submodules(self) -> list[str]:
        """List the submodules, whose files and commits a branch of this repository cannot hold."""
        lines = os.fsdecode(self.job.git("ls-tree", "-r", "-z", self.tip)).split("\0")
        rows = (line.split(maxsplit=3) for line in lines)
        return [row[3] for row in rows if row[:1] == [_SUBMODULE]]

    def _rewrite(self, commit: str, parents: list[_Rewritten], theirs: dict[str, _File]) -> _Rewritten:
        job = self.job
        onto = next((each.onto for each in reversed(parents) if each.onto != self.base.commit), self.base.commit)
        changes = list(self._changes(onto, commit))
        edits = {path: self._without(path, new, theirs[path], old) for path, old, new in changes if path in theirs}
        edits |= {path: old for path, old, new in changes if self._is_only_the_jobs(path, new)}
        tree = self._tree(commit)
        if edits:
            with job.draft() as draft:
                draft.git("read-tree", commit)
                lines = "".join(f"{mode} {id}\t{path}\0" for path, (mode, id) in edits.items())
                draft.git("update-index", "-z", "--index-info", input=os.fsencode(lines))
                tree = draft.say("write-tree", "--missing-ok")
        was_empty = self._tree(commit) == job.find(f"{commit}^^{{tree}}")
        if len(parents) < 2 and tree == self._tree(parent := parents[0].id if parents else "") and not was_empty:
            return _Rewritten(parent, onto)
        old = job.git("cat-file", "commit", commit)
        links = f"tree {tree}\n" + "".join(f"parent {each.id}\n" for each in parents if each.id)
        if old.startswith(links.encode() + b"author "):
            return _Rewritten(commit, onto)
        headers, _, message = old.partition(b"\n\n")
        kept = re.findall(rb"(?m)^(?:author|committer|encoding) .*", headers)  # a signature would no longer hold
        new = links.encode() + b"\n".join(kept) + b"\n\n" + message
        return _Rewritten(job.say("hash-object", "-w", "-t", "commit", "--stdin", input=new), onto)

    def _is_only_the_jobs(self, path: str, entry: _File) -> bool:
        """Whether an entry points a submodule at a commit that the user neither has nor can fetch."""
        if entry.mode != _SUBMODULE:
            return False
        ours, theirs = Repository(self.job.top / path), Repository(self.user.top / path)
        if not theirs.exists or theirs.find(entry.id):
            return False
        return not (ours.find(entry.id) and ours.say("for-each-ref", "--contains", entry.id, "refs/remotes"))

    def _without(self, path: str, ours: _File, theirs: _File, committed: _File) -> _File:
        """Take the user's change from `committed` to `theirs` out of the job's version of a file."""
        if ours == theirs:
            return committed
        if not (ours.is_there and theirs.is_there) or theirs == committed:
            return ours
        if all(each.mode.startswith("100") for each in (ours, theirs, committed)):
            with suppress(disk.MergeConflict, NoSnapshot):
                texts = (self.job.git("cat-file", "blob", each.id) for each in (ours, theirs, committed))
                id = self.job.say("hash-object", "-w", "--stdin", input=disk.merge_lines(*texts))
                return _File(committed.mode if ours.mode == theirs.mode else ours.mode, id)
        self.mixed.add(clean(path))
        return ours

    def _changes(self, old: str, new: str) -> Iterator[tuple[str, _File, _File]]:
        words = os.fsdecode(self.job.git("diff-tree", "-r", "-z", "--no-renames", self._tree(old), new)).split("\0")
        for about, path in zip(words[::2], words[1::2], strict=False):
            old_mode, new_mode, old_id, new_id, _ = about.removeprefix(":").split()
            yield path, _File(old_mode, old_id), _File(new_mode, new_id)

    def _tree(self, commit: str) -> str:
        return self.job.say("rev-parse", f"{commit}^{{tree}}") if commit else self.job.say("mktree")

    def _author(self, at: float) -> dict[str, str]:
        name, email = (self.user.say("config", "--default=", f"user.{each}") for each in ("name", "email"))
        values = {"NAME": name or "perdure", "EMAIL": email, "DATE": f"@{at:.0f} +0000"}
        return {f"GIT_{who}_{key}": value for who in ("AUTHOR", "COMMITTER") for key, value in values.items()}

    def _check_name(self) -> None:
        with suppress(NoSnapshot, ValueError):
            if self.user.say("check-ref-format", "--branch", self.name) == self.name:
                if self.name == self.user.branch:
                    raise Conflict(f"The branch {self.name!r} is checked out. Name a new one, and then merge it.")
                return
        raise InvalidRequest(f"branch: git does not take {self.name[:100]!r} as a name. Try one like fix/parser.")


def _copy_new_files(source: Path, target: Path) -> None:
    for path in source.rglob("*"):
        if path.is_file() and path.resolve() == path and not (new := target / path.relative_to(source)).exists():
            new.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(path, new)
