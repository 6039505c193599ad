"""Writing a plan to the workspace as one step.

The changes are saved, then written, and then committed in the store. Saved changes that were not committed are taken
back: at once after an error, and after a kill by the next plan, diff or tool call in that workspace.
"""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from perdure.snapshots import TurnFiles, disk
from perdure.snapshots.objects import Change, Entry, NoSnapshot, Objects, Owner, locked, write_atomically
from perdure.store.transaction import Transaction
from perdure.text import clean, digest
from perdure.threads import in_thread
from perdure.turns import files

_T = TypeVar("_T")


def write(
    turn: TurnFiles, objects: Objects, changes: Sequence[Change], key: str, commit: Callable[[Transaction], _T]
) -> _T:
    """Make the changes and commit, or do neither. `commit` adds an entry with this key to the turn's journal."""
    if not changes:
        return turn.write(commit)
    owner: Owner = ("copy", turn.plan.copy_id) if turn.plan.copy_id else turn.owner
    objects.pin(owner, *disk.sparse_trees(objects, changes))
    saved = turn.repository / "journals" / f"{digest(*owner)}.json"
    saved.parent.mkdir(exist_ok=True)
    write_atomically(saved, json.dumps({"turn_id": turn.turn_id, "key": key, "changes": changes}).encode())
    try:
        disk.write(objects, turn.workspace, changes, careful=True)
        return turn.write(commit)
    finally:
        _settle(turn, objects, saved)


def is_cut_short(turn: TurnFiles) -> bool:
    """Whether a plan for this turn's workspace has been begun and not settled. It may still be under way."""
    return bool(_saved(turn))


async def recover_soon(turn: TurnFiles) -> None:
    """Wait for a plan that is being written, or settle it if its process was killed."""

    def work() -> None:
        with locked(turn.gate):
            recover(turn)

    if is_cut_short(turn):
        await in_thread(work)


def recover(turn: TurnFiles) -> None:
    """Settle what a killed process has left. The caller holds the gate."""
    for saved in _saved(turn):
        with turn.open(turn.workspace, alone=True) as objects:
            _settle(turn, objects, saved)


def _saved(turn: TurnFiles) -> list[Path]:
    folder = turn.repository / "journals"
    return list(folder.glob("*.json")) if folder.exists() else []


def _settle(turn: TurnFiles, objects: Objects, saved: Path) -> None:
    found = json.loads(saved.read_bytes())
    is_committed = "key" in found and turn.read(files.is_recorded, found["turn_id"], found["key"])
    try:
        if not is_committed:
            changes = [Change(path, old and Entry(*old), new and Entry(*new)) for path, old, new in found["changes"]]
            disk.take_back(objects, turn.workspace, changes)
    except OSError as error:
        told = f"An undo or an apply has left {turn.workspace} half changed, and that cannot yet be taken back"
        raise NoSnapshot(clean(f"{told}: {error}. Mend that, and the next command or tool call does it.")) from None
    saved.unlink()
