"""Carrying changes over to files that others have changed too. All is worked out before anything is written."""

import json
import math
import subprocess
import tempfile
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from perdure.errors import Conflict, FileConflict
from perdure.snapshots import disk, trees
from perdure.snapshots.objects import ALONE, Objects, Owner, replace
from perdure.snapshots.trees import Change, Entry, is_file, is_folder
from perdure.text import digest
from perdure.tools.bounds import GIT


class Clash(Exception):
    """Both sides changed the same thing."""


def carry_over(objects: Objects, root: Path, changes: Iterable[Change], owner: Owner, name: str) -> list[Change]:
    """Make these changes, in order, to the files as they are now, or else none of them. Gives what that came to.

    What is to be written goes to a journal first. The same `name` again finishes that, until `forget`.
    """
    journal = _journal(objects, owner)
    if begun := unfinished(objects, owner):
        if begun != name:
            raise Conflict(f"An earlier `turns {begun}` of this turn was cut short. Run it again first.")
        rows = json.loads(journal.read_bytes())["changes"]
        planned = [Change(path, old and Entry(*old), new and Entry(*new)) for path, old, new in rows]
        left = plan(objects, root, planned, resuming=True)
    else:
        planned = left = plan(objects, root, changes)
        objects.pin(owner, *sparse_trees(objects, planned))
        journal.parent.mkdir(exist_ok=True)
        replace(journal, json.dumps({"name": name, "at": time.time(), "changes": planned}).encode())
    disk.write(objects, root, left, careful=True)
    return planned


def unfinished(objects: Objects, owner: Owner) -> str | None:
    journal = _journal(objects, owner)
    return json.loads(journal.read_bytes())["name"] if journal.exists() else None


def begun_at(objects: Objects, owner: Owner) -> float:
    """When the unfinished work was planned. With none, never."""
    journal = _journal(objects, owner)
    return json.loads(journal.read_bytes())["at"] if journal.exists() else math.inf


def forget(objects: Objects, owner: Owner) -> None:
    _journal(objects, owner).unlink(missing_ok=True)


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
    """What `change` makes of something that is `now` so."""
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
        raise Clash
    mode = now.mode ^ ((old.mode ^ new.mode) & (now.mode ^ new.mode))
    if old.id == new.id or now.id == new.id:
        return Entry(mode, now.id)
    return Entry(mode, new.id if now.id == old.id else _merge_lines(objects, now.id, old.id, new.id))


def sparse_trees(objects: Objects, changes: Sequence[Change]) -> tuple[str, str]:
    """The changed files alone, before and after."""
    old = {each.path: each.old for each in changes if each.old and not is_folder(each.old)}
    new = {each.path: each.new for each in changes if each.new and not is_folder(each.new)}
    return trees.build(objects, old), trees.build(objects, new)


def plan(objects: Objects, root: Path, changes: Iterable[Change], *, resuming: bool = False) -> list[Change]:
    """What to write so that the files as they are now have these changes too."""
    planned, clashes = {}, set()
    for path, hops in by_path(change for change in changes if not change.omission).items():
        now = wanted = disk.look(objects, root, path)
        try:
            for hop in hops:
                is_half_done = resuming and now is None and is_folder(hop.old) != is_folder(hop.new)
                wanted = hop.new if is_half_done else merge(objects, hop, wanted)
        except Clash:
            clashes.add(path)
        if wanted != now:
            planned[path] = Change(path, now, wanted)

    def will_be(path: str) -> Entry | None:
        return planned[path].new if path in planned else disk.look(objects, root, path)

    for path, old, new in sorted(planned.values(), key=lambda change: -len(change.path)):
        if is_folder(old) and not is_folder(new) and any(will_be(f"{path}/{name}") for name in disk.names(root, path)):
            del planned[path]  # the folder holds something that is not ours
            clashes |= {path} if new else set()
    needed = {str(above) for each in planned.values() if each.new for above in Path(each.path).parents[:-1]}
    clashes |= {path for path in needed if (entry := will_be(path)) and not is_folder(entry)}
    if clashes:
        raise FileConflict("Nothing was changed, because these have changed since in a way that conflicts", clashes)
    return list(planned.values())


def _merge_lines(objects: Objects, *ids: str) -> str:
    with tempfile.TemporaryDirectory(dir=objects.folder) as scratch:
        for name, id in zip("abc", ids, strict=True):
            Path(scratch, name).write_bytes(objects.get(id))
        done = subprocess.run([GIT, "merge-file", "-p", *"abc"], cwd=scratch, env=ALONE, capture_output=True)
    if done.returncode:  # also for a binary file
        raise Clash
    return objects.put("blob", done.stdout)


def _journal(objects: Objects, owner: Owner) -> Path:
    return objects.folder / "journals" / f"{digest(*owner)}.json"
