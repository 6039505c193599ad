"""The event log: each turn's events, numbered from 1 with no gaps until they are pruned."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from sqlalchemy import JSON, ColumnElement, bindparam, column, func, insert, select, update

from perdure.store.schema import AskRow, EventRow, TurnRow
from perdure.store.transaction import Transaction
from perdure.types.events import Event

PAGE = 500
PAGE_SIZE = 32_768
"""Characters after which a page ends, since a reader that stalls keeps its page."""


def last_id(turn_id: Any) -> ColumnElement[int]:
    newest = select(func.max(EventRow.id)).where(EventRow.turn_id == turn_id).correlate_except(EventRow)
    return func.coalesce(newest.scalar_subquery(), 0)


# Many rows go in as one JSON object: the driver gives up the GIL for each statement, and a busy loop then keeps it.
_row = func.json_each(bindparam("rows", type_=JSON)).table_valued(column("value", JSON)).c.value
_numbered = select(_row[0].as_string(), last_id(_row[0].as_string()) + _row[1].as_integer(), _row[2].as_string())
_INSERT = insert(EventRow).from_select(["turn_id", "id", "body"], _numbered).returning(EventRow.turn_id, EventRow.id)

_among = TurnRow.id.in_(bindparam("ids", expanding=True))
_STATES = select(TurnRow.id, last_id(TurnRow.id), TurnRow.end_reason).where(_among)
_WANTING = select(TurnRow.id).where(
    _among, TurnRow.end_reason.is_(None), TurnRow.last_batch.is_distinct_from(bindparam("batch"))
)
_TAKE = (
    update(TurnRow)
    .where(TurnRow.id.in_(_WANTING.with_for_update(skip_locked=True).correlate(None)))
    .values(last_batch=bindparam("batch"))
    .returning(TurnRow.id)
)
_ATTEMPTS = select(AskRow.attempt).where(
    AskRow.turn_id.in_(bindparam("ids", expanding=True)), AskRow.attempt.is_not(None)
)
_events = select(EventRow.id, EventRow.body).where(EventRow.turn_id == bindparam("turn"))
_AFTER = _events.where(EventRow.id > bindparam("after")).order_by(EventRow.id)
_LAST = select(last_id(bindparam("turn")))
_PAGE_AFTER = _AFTER.limit(PAGE // 2)


class Entry(NamedTuple):
    """Events for one turn. They are refused if `attempt` is set and a newer attempt has begun."""

    turn_id: str
    attempt: str | None
    events: list[Event]


class News(NamedTuple):
    events: list[Event]
    last_event: int
    sealed: bool


def append(tx: Transaction, turn_id: str, *events: Event) -> None:
    """The caller has locked the turn."""
    tx.unwritten[turn_id] += events


def announce(tx: Transaction, turn: TurnRow, event: Event) -> None:
    """Append an event that a person may have to act on, and so show it on the turns above too."""
    append(tx, turn.id, event)
    if turn.parent_id:
        announce(tx, tx.turn(turn.parent_id), event.model_copy())


def append_batch(tx: Transaction, name: str, batch: Sequence[Entry]) -> set[str]:
    """Append what many turns have streamed. `name` tells a repeat of this same batch.

    No turn waits for another: those that are locked are passed over, and returned.
    """
    ids = {"ids": list({entry.turn_id for entry in batch}), "batch": name}
    taken = set(tx.run(_TAKE, ids).scalars())
    attempts = {None, *tx.run(_ATTEMPTS, ids).scalars()}
    for turn_id, attempt, events in batch:
        if turn_id in taken and attempt in attempts:
            append(tx, turn_id, *events)
    return set(tx.run(_WANTING, ids).scalars()) if len(taken) < len(ids["ids"]) else set()


def flush(tx: Transaction) -> None:
    rows = [(id, at, each.to_json()) for id, events in tx.unwritten.items() for at, each in enumerate(events, 1)]
    for turn_id, id in sorted(tx.run(_INSERT, {"rows": dict(enumerate(rows))}), reverse=True) if rows else ():
        tx.unwritten[turn_id][-1].id = id
        tx.appended[turn_id].append(tx.unwritten[turn_id].pop())
    for events in tx.appended.values():
        events.sort(key=lambda event: event.id)


def last(tx: Transaction, turn_id: str) -> int:
    flush(tx)
    return int(tx.run(_LAST, {"turn": turn_id}).scalar_one())


def read(tx: Transaction, turn_id: str, after: int) -> list[Event]:
    return [_event(id, body) for id, body in tx.run(_AFTER, {"turn": turn_id, "after": after})]


def newest(tx: Transaction, turn_id: str, count: int = PAGE) -> list[Event]:
    rows = tx.run(_events.order_by(EventRow.id.desc()).limit(count), {"turn": turn_id}).all()
    return [_event(id, body) for id, body in reversed(rows)]


def news(tx: Transaction, cursors: Mapping[str, int | None]) -> dict[str, News]:
    """How each turn stands, with a page of its events after its cursor if it has one. Unknown turns are left out."""
    found = {}
    for id, last_event, end_reason in tx.run(_STATES, {"ids": list(cursors)}).all():
        after = cursors[id]
        events = _page(tx, id, after) if after is not None and after < last_event else []
        found[id] = News(events, last_event, end_reason is not None)
    return found


def _page(tx: Transaction, turn_id: str, after: int) -> list[Event]:
    events, size = [], 0
    with tx.run(_PAGE_AFTER, {"turn": turn_id, "after": after}) as rows:
        for id, body in rows:
            events.append(_event(id, body))
            if (size := size + len(body)) > PAGE_SIZE:
                break
    return events


def _event(id: int, body: str) -> Event:
    event = Event.model_validate_json(body)
    event.id = id
    return event
