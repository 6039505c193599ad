"""What the sweep needs in order to find turns that a crash left between two writes."""

import time
from typing import NamedTuple

from sqlalchemy import Select, select

from perdure.store import inbox, queue, requests
from perdure.store.admission import Route
from perdure.store.schema import DeliveryRow, QueueRow, RequestRow, TurnRow
from perdure.store.transaction import Transaction
from perdure.types.payloads import TurnInput


class Suspect(NamedTuple):
    """A live turn that Temporal has not been asked about for a while."""

    id: str
    task_queue: str
    execution: str | None
    started_at: float | None
    parent_id: str | None


def repeat_lost(tx: Transaction, route: Route, limit: int) -> None:
    """Send the signals that never arrived, and grant any slot that two transactions each left to the other."""
    inbox.resend(tx, route.namespace_id, limit)
    queue.grant(tx, route.task_queue)


def suspects(tx: Transaction, namespace_id: str, limit: int) -> list[Suspect]:
    """Take the turns that are longest due a check."""
    due = select(QueueRow, *(getattr(TurnRow, name) for name in Suspect._fields)).where(
        TurnRow.id == QueueRow.turn_id, TurnRow.namespace_id == namespace_id, QueueRow.check_at < time.time()
    )
    rows = tx.db.execute(due.order_by(QueueRow.check_at).limit(limit).with_for_update(of=QueueRow, skip_locked=True))
    found = []
    for place, *turn in rows.all():
        place.check_at = time.time() + queue.CHECK_AFTER
        found.append(Suspect(*turn))
    return found


def start_again(tx: Transaction, turn_id: str) -> None:
    turn = tx.turn(turn_id)
    if turn.end_reason is None:
        tx.to_start.append((turn, TurnInput.preview(requests.row(tx, turn_id).body)))


def not_begun(tx: Transaction, route: Route) -> list[str]:
    """The live turns that no workflow of this format has begun, with children before their parents."""
    return list(tx.db.scalars(_live(route).where(TurnRow.execution.is_(None)).order_by(TurnRow.number.desc())))


def under_way(tx: Transaction, route: Route) -> list[str]:
    """The turns that any worker takes on. A killed one seems alive for a while, so none is counted."""
    query = _live(route).where(TurnRow.status.in_(("queued", "running")), TurnRow.parent_id.is_(None))
    return list(tx.db.scalars(query.order_by(TurnRow.number)))


def is_idle(tx: Transaction, route: Route) -> bool:
    return tx.db.scalar(_live(route).limit(1)) is None


def origins_in_use(tx: Transaction) -> set[str]:
    live = select(RequestRow.plan).join(QueueRow, QueueRow.turn_id == RequestRow.turn_id)
    unplanned = live.with_only_columns(RequestRow.body).where(RequestRow.plan.is_(None))
    found = [*tx.db.scalars(live), *tx.db.scalars(unplanned)]
    undelivered = tx.db.scalars(select(DeliveryRow.origin).distinct())
    return {origin for origin in (*(each.origin for each in found if each), *undelivered) if origin}


def _live(route: Route) -> Select[str]:
    ours = (TurnRow.namespace_id == route.namespace_id, QueueRow.task_queue == route.task_queue)
    return select(TurnRow.id).join(QueueRow, QueueRow.turn_id == TurnRow.id).where(*ours)


def at_work(tx: Transaction, route: Route) -> list[str]:
    """The turns that may have a call under way."""
    here = (QueueRow.task_queue == route.task_queue, QueueRow.place.in_(["running", "child"]))
    return list(tx.db.scalars(select(QueueRow.turn_id).where(*here)))
