"""What deleted turns have left outside the store: their workflows' histories, and files in each worker's home."""

import secrets
import time
from collections import defaultdict
from collections.abc import Sequence

from sqlalchemy import delete, select, update

from perdure.store.schema import LeftoverRow, ReceiptRow, Traces, TurnRow
from perdure.store.transaction import Transaction
from perdure.text import digest
from perdure.types.turns import sandbox_id

TRY_AGAIN_AFTER = 30
KEPT_FOR = 30 * 86_400
"""How long a worker may be away and still learn what to clear from its home."""


def add(tx: Transaction, turns: Sequence[TurnRow]) -> None:
    keys = defaultdict(list)
    receipts = select(ReceiptRow.turn_id, ReceiptRow.key).where(ReceiptRow.turn_id.in_([turn.id for turn in turns]))
    for turn_id, key in tx.run(receipts):
        keys[turn_id].append(key)
    for turn in turns:
        traces = Traces(
            call_keys=keys[turn.id],
            turn=digest(turn.id),
            conversation=digest(turn.conversation_id),
            sandbox=sandbox_id(turn.id, turn.conversation_id, turn.tree, turn.ephemeral),
        )
        where = {"turn_id": turn.id, "tenant": turn.tenant, "namespace_id": turn.namespace_id, "due_at": time.time()}
        tx.db.add(LeftoverRow(id=secrets.token_hex(12), traces=traces, **where))


def since(tx: Transaction, moment: float) -> list[LeftoverRow]:
    return list(tx.db.scalars(select(LeftoverRow).where(LeftoverRow.created_at >= moment)))


def has_histories(tx: Transaction) -> bool:
    return tx.db.scalar(select(LeftoverRow.id).where(LeftoverRow.due_at.is_not(None)).limit(1)) is not None


def claim_histories(tx: Transaction, namespace_id: str, limit: int) -> list[LeftoverRow]:
    """A tenant's erasure takes its own at once, even if a process that has since died had claimed them."""
    due = LeftoverRow.tenant == tx.tenant if tx.tenant else LeftoverRow.due_at <= time.time()
    query = select(LeftoverRow).where(due, LeftoverRow.namespace_id == namespace_id).limit(limit)
    rows = list(tx.db.scalars(query.with_for_update(skip_locked=True)))
    for row in rows:
        row.due_at = time.time() + TRY_AGAIN_AFTER
    return rows


def in_use(tx: Transaction, turn_id: str) -> bool:
    """Whether a new turn has taken a deleted one's id."""
    return tx.db.get(TurnRow, turn_id) is not None


def forget_histories(tx: Transaction, ids: Sequence[str]) -> None:
    tx.run(update(LeftoverRow).where(LeftoverRow.id.in_(ids)).values(turn_id=None, tenant=None, due_at=None))


def prune(tx: Transaction) -> None:
    tx.run(delete(LeftoverRow).where(LeftoverRow.created_at < time.time() - KEPT_FOR))
