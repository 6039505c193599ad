"""Isolated conversations' private copies: the snapshot that each is at, and the increments to rebuild it from."""

import secrets
from typing import NamedTuple

from sqlalchemy import delete, func, select

from perdure.errors import NotFound
from perdure.store.schema import ConversationRow, CopyRow, PackRow
from perdure.store.transaction import Transaction

MAX_BYTES = 256 * 1024**2


class State(NamedTuple):
    snapshot: str | None
    applied: str | None


def create(tx: Transaction, like: str | None = None) -> str:
    """A fork's copy begins `like` its parent's, and they share their increments."""
    id = secrets.token_hex(16)
    old = _row(tx, like) if like else CopyRow(family=id, is_full=False)
    tx.db.add(CopyRow(id=id, family=old.family, is_full=old.is_full, snapshot=old.snapshot, applied=old.applied))
    return id


def get(tx: Transaction, id: str) -> State:
    row = _row(tx, id)
    return State(row.snapshot, row.applied)


def begin(tx: Transaction, id: str, base: str) -> str:
    """The first to take a snapshot of the workspace decides."""
    row = _row(tx, id)
    row.snapshot, row.applied = row.snapshot or base, row.applied or base
    return row.snapshot


def move(tx: Transaction, id: str, since: str | None, snapshot: str) -> bool:
    """Compare and swap."""
    row = _row(tx, id)
    if since is None or row.snapshot == since:
        row.snapshot = snapshot
    return row.snapshot == snapshot


def mark_applied(tx: Transaction, id: str, snapshot: str) -> None:
    _row(tx, id).applied = snapshot


def wants(tx: Transaction, id: str, snapshot: str) -> bool:
    row = _row(tx, id)
    return not row.is_full and tx.db.get(PackRow, (row.family, snapshot)) is None


def add_pack(tx: Transaction, id: str, snapshot: str, since: str | None, data: bytes) -> bool:
    """False if it is past the limit. Then no later one is kept either."""
    row = _row(tx, id)
    used = tx.db.scalar(select(func.sum(PackRow.size)).where(PackRow.family == row.family)) or 0
    row.is_full |= used + len(data) > MAX_BYTES
    if not row.is_full:
        values = {"family": row.family, "snapshot": snapshot, "since": since, "size": len(data), "data": data}
        tx.run(tx.insert_new(PackRow), values)
    return not row.is_full


def increments(tx: Transaction, id: str) -> dict[str, str | None]:
    """Each stored snapshot, and the one that it adds to."""
    query = select(PackRow.snapshot, PackRow.since).where(PackRow.family == _row(tx, id).family)
    return {row.snapshot: row.since for row in tx.run(query)}


def pack(tx: Transaction, id: str, snapshot: str) -> bytes:
    return tx.db.get_one(PackRow, (_row(tx, id).family, snapshot)).data


def collect(tx: Transaction, id: str) -> None:
    """Delete the copy if no conversation has it, and its increments if no other copy shares them."""
    tx.lock("copies", family := _row(tx, id).family)
    if not tx.run(select(ConversationRow.id).where(ConversationRow.copy_id == id).limit(1)).first():
        tx.run(delete(CopyRow).where(CopyRow.id == id))
    if not tx.run(select(CopyRow.id).where(CopyRow.family == family).limit(1)).first():
        tx.run(delete(PackRow).where(PackRow.family == family))


def _row(tx: Transaction, id: str) -> CopyRow:
    tx.db.flush()
    if (row := tx.db.get(CopyRow, id, with_for_update=tx.locks or None)) is None:
        raise NotFound("The private copy has been deleted with its conversation.")
    return row
