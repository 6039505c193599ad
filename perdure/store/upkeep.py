"""What the sweeper needs to find turns that a crash left between two writes."""

import time
from typing import NamedTuple

from sqlalchemy import select

from perdure.store import line, requests
from perdure.store.admission import CHECK_AFTER
from perdure.store.schema import TurnRow
from perdure.store.transaction import Transaction
from perdure.types.payloads import TurnInput


class Suspect(NamedTuple):
    """A live turn that Temporal has not been asked about for a while."""

    id: str
    has_started: bool
    is_child: bool


def suspects(tx: Transaction, namespace_id: str, limit: int) -> list[Suspect]:
    """Take the turns that are longest due a check, and repeat the hint for each turn that has not claimed its slot."""
    tx.lock_line()
    line.grant(tx)
    ours = TurnRow.namespace_id == namespace_id
    granted = select(TurnRow).where(ours, TurnRow.place.in_(("running", "child")), TurnRow.status == "queued")
    for turn in tx.db.all(TurnRow, granted):
        if tx.root(turn).place == "running":
            tx.to_wake.add(turn.id)
    due = select(TurnRow).where(ours, TurnRow.check_at < time.time()).order_by(TurnRow.check_at).limit(limit)
    turns = tx.db.all(TurnRow, due)
    for turn in turns:
        turn.check_at = time.time() + CHECK_AFTER
    return [Suspect(turn.id, turn.started_at is not None, turn.parent_id is not None) for turn in turns]


def start_again(tx: Transaction, turn_id: str) -> None:
    turn = tx.turn(turn_id)
    if turn.end_reason is None:
        tx.to_start.append((turn, TurnInput.preview(requests.body(tx, turn_id))))


def under_way(tx: Transaction, namespace_id: str, task_queue: str) -> list[str]:
    """The turns that any worker takes on. A killed one seems alive for a while, so none is counted."""
    query = select(TurnRow.id).where(
        TurnRow.status.in_(("queued", "running")),
        TurnRow.namespace_id == namespace_id,
        TurnRow.task_queue == task_queue,
        TurnRow.place != "child",
    )
    return tx.db.column(query.order_by(TurnRow.number))
