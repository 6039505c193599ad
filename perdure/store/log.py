"""The event log: each turn's events, numbered from 1 with no gaps until they are pruned."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from sqlalchemy import bindparam, select

from perdure.store.schema import EventRow, Row, TurnRow
from perdure.store.transaction import Transaction
from perdure.types.events import Event

PAGE = 500

# Streaming turns pass through these many times a second, so they skip the ORM and are built once.
_turns, _events = Row.metadata.tables["turns"], Row.metadata.tables["events"]
_INSERT = _events.insert()
_ADVANCE = _turns.update().where(_turns.c.id == bindparam("turn"))
_STATES = (
    select(_turns.c.id, _turns.c.last_event, _turns.c.end_reason, _turns.c.attempt, _turns.c.last_batch)
    .where(_turns.c.id.in_(bindparam("ids", expanding=True)))
    .order_by(_turns.c.id)
)
_AFTER = (
    select(_events.c.id, _events.c.body)
    .where(_events.c.turn_id == bindparam("turn"), _events.c.id > bindparam("after"))
    .order_by(_events.c.id)
)
_PAGE_AFTER = _AFTER.limit(PAGE)


class Entry(NamedTuple):
    """Events for one turn. They are refused if `attempt` is set and a newer attempt has begun."""

    turn_id: str
    attempt: str | None
    events: list[Event]


class News(NamedTuple):
    events: list[Event]
    last_event: int
    sealed: bool


def append(tx: Transaction, turn: TurnRow, *events: Event) -> None:
    for event in events:
        turn.last_event += 1
        tx.appended[turn.id].append(event.model_copy(update={"id": turn.last_event}))


def announce(tx: Transaction, turn: TurnRow, event: Event) -> None:
    """Append an event that a person may have to act on, and so show it on the turns above too."""
    append(tx, turn, event)
    while turn.parent_id:
        turn = tx.turn(turn.parent_id)
        append(tx, turn, event)


def append_batch(tx: Transaction, name: str, batch: Sequence[Entry]) -> None:
    """Append what many turns have streamed. `name` tells a repeat of this same batch."""
    tx.share_line()
    connection = tx.db.connection()
    query = _STATES.with_for_update() if tx.locks else _STATES
    turns = {turn.id: turn for turn in connection.execute(query, {"ids": [entry.turn_id for entry in batch]})}
    for turn_id, attempt, events in batch:
        turn = turns.get(turn_id)
        if turn is None or turn.end_reason or turn.last_batch == name or attempt not in (None, turn.attempt):
            continue
        for event in events:
            event.id = turn.last_event + len(tx.appended[turn_id]) + 1
            tx.appended[turn_id].append(event)
    if tx.appended:
        ends = [{"turn": id, "last_event": events[-1].id, "last_batch": name} for id, events in tx.appended.items()]
        connection.execute(_ADVANCE, ends)


def flush(tx: Transaction) -> None:
    rows = [
        {"turn_id": id, "id": each.id, "body": each.to_json()} for id, events in tx.appended.items() for each in events
    ]
    if rows:
        tx.db.connection().execute(_INSERT, rows)


def read(tx: Transaction, turn_id: str, after: int, *, paged: bool = False) -> list[Event]:
    rows = tx.db.connection().execute(_PAGE_AFTER if paged else _AFTER, {"turn": turn_id, "after": after})
    return [_event(id, body) for id, body in rows]


def newest(tx: Transaction, turn_id: str, after: int) -> list[Event]:
    """The last page of events after `after`."""
    query = select(EventRow.id, EventRow.body).where(EventRow.turn_id == turn_id, EventRow.id > after)
    return [_event(id, body) for id, body in tx.db.execute(query.order_by(EventRow.id.desc()).limit(PAGE))][::-1]


def news(tx: Transaction, cursors: Mapping[str, int | None]) -> dict[str, News]:
    """How each turn stands, with a page of its events after its cursor if it has one. Unknown turns are left out."""
    found = {}
    for turn in tx.db.connection().execute(_STATES, {"ids": list(cursors)}).all():
        after = cursors[turn.id]
        events = read(tx, turn.id, after, paged=True) if after is not None and after < turn.last_event else []
        found[turn.id] = News(events, turn.last_event, turn.end_reason is not None)
    return found


def _event(id: int, body: str) -> Event:
    event = Event.model_validate_json(body)
    event.id = id
    return event
