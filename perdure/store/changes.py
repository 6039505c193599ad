"""The feed of changes. Each is written in the transaction that changes its turn, and given its position later.

Transactions on PostgreSQL commit in any order, so a reader that went by their numbers could pass one that had yet to
appear. Positions are given only to rows that have appeared, by one transaction at a time, which no turn waits for.
"""

import time
from collections.abc import Sequence

from sqlalchemy import delete, func, insert, select, update

from perdure.store import turns, workers
from perdure.store.schema import ChangeRow, DeliveryRow, RequestRow
from perdure.store.transaction import Transaction
from perdure.text import digest
from perdure.types.changes import Change

PAGE = 100
_ADD = insert(ChangeRow)


def flush(tx: Transaction) -> None:
    """Record what this transaction did to turns, as they stand at its end."""
    for turn_id, type in tx.changed.items():
        turn, request = tx.turn(turn_id), tx.get_one(RequestRow, turn_id)
        number = tx.next_number(ChangeRow)
        tx.run(
            _ADD,
            {"number": number, "turn_id": turn_id, "tenant": turn.tenant, "type": type, "turn": turns.view(tx, turn)},
        )
        for outlet, origin in _outlets(tx, request, turn.task_queue).items():
            tx.db.add(
                DeliveryRow(number=number, outlet=outlet, turn_id=turn_id, task_queue=turn.task_queue, origin=origin)
            )


def _outlets(tx: Transaction, request: RequestRow, task_queue: str) -> dict[str, str | None]:
    """Each, with the origin whose settings have its address. A service hears of all turns, a terminal of its own."""
    plan, here = request.plan, workers.here(tx.settings.home).values()
    services = (each for each in here if each.task_queue == task_queue and not each.for_terminal)
    ours = [] if plan and plan.origin else tx.settings.outlets
    anybodys: dict[str, str | None] = dict.fromkeys([*ours, *(outlet for each in services for outlet in each.outlets)])
    return anybodys | (dict.fromkeys(plan.outlets, plan.origin) if plan else {})


def has_unplaced(tx: Transaction) -> bool:
    return tx.db.scalar(select(ChangeRow.number).where(ChangeRow.position.is_(None)).limit(1)) is not None


def place(tx: Transaction) -> None:
    if tx.lock("changes", wait=False):
        unplaced = select(ChangeRow.number).where(ChangeRow.position.is_(None)).order_by(ChangeRow.number)
        # Only a deletion locks such a row, and waiting for one could deadlock.
        numbers = tx.db.scalars(unplaced.limit(10 * PAGE).with_for_update(skip_locked=True)).all()
        for position, number in enumerate(numbers, last(tx) + 1):
            tx.run(update(ChangeRow).where(ChangeRow.number == number).values(position=position))


def last(tx: Transaction) -> int:
    return tx.db.scalar(select(func.max(ChangeRow.position))) or 0


def page(tx: Transaction, after: int) -> list[Change]:
    later = select(ChangeRow).where(ChangeRow.position > after, ChangeRow.turn.is_not(None), *tx.ours(ChangeRow.tenant))
    return [view(row) for row in tx.db.scalars(later.order_by(ChangeRow.position).limit(PAGE))]


def view(row: ChangeRow) -> Change:
    """The id has more than the position, so that a receiver can tell the changes of two stores apart."""
    id = f"{row.position}-{digest(row.turn_id, repr(row.created_at))[:12]}"
    return Change.model_validate({"id": id, "type": row.type, "created_at": row.created_at, "turn": row.turn})


def forget(tx: Transaction, turn_ids: Sequence[str]) -> None:
    """The rows stay, empty, so that no position is given twice."""
    tx.run(update(ChangeRow).where(ChangeRow.turn_id.in_(turn_ids)).values(turn_id="", tenant=None, turn=None))
    tx.run(delete(DeliveryRow).where(DeliveryRow.turn_id.in_(turn_ids)))


def prune(tx: Transaction) -> None:
    """Drop the old changes that nothing waits to deliver. The newest stays, to count on from."""
    old = (ChangeRow.created_at < time.time() - tx.settings.event_retention, ChangeRow.position < last(tx))
    tx.run(delete(ChangeRow).where(*old, ChangeRow.number.not_in(select(DeliveryRow.number))))
