"""What has yet to reach `notify` or the webhook. A row goes only once its outlet has taken the change."""

import time
from typing import NamedTuple

from sqlalchemy import Select, delete, func, select, update
from sqlalchemy.orm import aliased

from perdure.store import changes
from perdure.store.schema import ChangeRow, DeliveryRow
from perdure.store.transaction import Transaction
from perdure.types.changes import Change


class Delivery(NamedTuple):
    number: int
    outlet: str
    origin: str | None
    attempts: int
    change: Change


def any_due(tx: Transaction) -> bool:
    return tx.db.scalar(_due(tx).limit(1)) is not None


def claim(tx: Transaction, limit: int, lease: float) -> list[Delivery]:
    """If this worker dies, they come due again when the lease is over."""
    changes.place(tx)
    claimed = []
    for row in tx.db.scalars(_due(tx).limit(limit).with_for_update(skip_locked=True)).all():
        if (change := tx.db.get_one(ChangeRow, row.number)).position:
            row.due_at, row.attempts = time.time() + lease, row.attempts + 1
            claimed.append(Delivery(row.number, row.outlet, row.origin, row.attempts, changes.view(change)))
    return claimed


def finish(tx: Transaction, delivery: Delivery) -> None:
    tx.run(delete(DeliveryRow).where(DeliveryRow.number == delivery.number, DeliveryRow.outlet == delivery.outlet))


def postpone(tx: Transaction, delivery: Delivery, seconds: float, error: str) -> None:
    this = update(DeliveryRow).where(DeliveryRow.number == delivery.number, DeliveryRow.outlet == delivery.outlet)
    tx.run(this.values(due_at=time.time() + seconds, error=error))


def youngest(tx: Transaction) -> float:
    """When the newest undelivered change of this task queue was made; 0 if there is none."""
    ours = select(DeliveryRow.number).where(DeliveryRow.task_queue == tx.settings.task_queue)
    return tx.db.scalar(select(func.max(ChangeRow.created_at)).where(ChangeRow.number.in_(ours))) or 0


def _due(tx: Transaction) -> Select[DeliveryRow]:
    """Each turn's oldest for each outlet, where this worker can know the outlet's address."""
    row, earlier = DeliveryRow, aliased(DeliveryRow)
    ahead = select(earlier).where(earlier.turn_id == row.turn_id, earlier.outlet == row.outlet)
    ours = (row.task_queue == tx.settings.task_queue, row.origin.is_not(None) | row.outlet.in_(tx.settings.outlets))
    due = select(row).where(*ours, row.due_at <= time.time(), ~ahead.where(earlier.number < row.number).exists())
    return due.order_by(row.due_at, row.number)
