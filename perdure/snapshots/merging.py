"""Merging a job's changes into a workspace that has moved on, where path by path they would conflict.

As in git, an edit follows its file to a new name, and work that the job has merged already is no conflict.
"""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress

from perdure.errors import FileConflict
from perdure.snapshots import TurnFiles, disk, scanning
from perdure.snapshots.copies import Copy
from perdure.snapshots.objects import Change, Entry, NoSnapshot, Objects, compare_trees, is_file
from perdure.snapshots.repository import Repository
from perdure.text import clean


def plan(turn: TurnFiles, objects: Objects, since: str, changes: Sequence[Change]) -> list[Change]:
    """Work out what to write so that the workspace, which had the snapshot `since`, has these changes too."""
    try:
        return disk.plan(objects, turn.workspace, changes)
    except FileConflict as conflict:
        clashing = {each.path for each in changes if clean(each.path) in conflict.paths}
    ours = {each.path: each for each in changes}
    if common := _merged_commit(turn, objects):
        for path in clashing:
            ours[path] = ours[path]._replace(old=_in_commit(turn, objects, common, ours[path]))
    now = scanning.take(objects, turn.workspace, turn.private, turn.owner).id
    theirs = {each.path: each for each in compare_trees(objects, since, now) if not each.omission}
    by_job, by_user = _renames(objects, ours.values()), _renames(objects, theirs.values())
    for path in clashing:
        _, old, new = ours[path]
        if new and (name := by_user.get(path)) and name not in ours:
            ours[name] = ours.pop(path)._replace(path=name)
        elif (name := by_job.get(path)) and path in theirs and is_file(edited := theirs[path].new):
            with suppress(disk.MergeConflict):
                ours[name] = Change(name, None, disk.merge(objects, Change(name, old, ours[name].new), edited))
                ours[path] = Change(path, edited, None)
    return disk.plan(objects, turn.workspace, ours.values())


def _merged_commit(turn: TurnFiles, objects: Objects) -> str | None:
    """Find the newest commit after the base that both the job and the workspace have."""
    copy = Copy(turn, objects)
    with suppress(NoSnapshot):  # they have none in common
        if (job := copy.repository) and (base := copy.state().base):
            common = job.say("merge-base", "HEAD", Repository(turn.workspace).find("HEAD"))
            if common != base.commit and job.say("merge-base", common, base.commit) == base.commit:
                return common
    return None


def _in_commit(turn: TurnFiles, objects: Objects, commit: str, change: Change) -> Entry | None:
    """Read a file as a commit has it, with the line ends of a checkout. git keeps too little of a mode to use it."""
    user, like = Repository(turn.workspace), change.old or change.new
    if not user.git("ls-tree", commit, "--", change.path, GIT_LITERAL_PATHSPECS="1"):
        return None
    if like and is_file(like):
        with suppress(NoSnapshot):
            return like._replace(id=objects.put("blob", user.git("cat-file", "--filters", f"{commit}:{change.path}")))
    return change.old


def _renames(objects: Objects, changes: Iterable[Change]) -> dict[str, str]:
    """Map each file that has moved to its new name, as git would tell from their contents."""
    old, new = disk.sparse_trees(objects, [each for each in changes if not (each.old and each.new)])
    objects.flush()
    listed = objects.git("diff-tree", "-r", "-z", "--find-renames", "--diff-filter=R", "--name-status", old, new)
    words = os.fsdecode(listed).split("\0")
    return dict(zip(words[1::3], words[2::3], strict=True))
