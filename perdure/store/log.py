"""The event log: each turn's events, numbered from 1 with no gaps until they are pruned."""

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from sqlalchemy import JSON, bindparam, column, func, insert, select, update

from perdure.store.rows import Prepared
from perdure.store.schema import EventRow, TurnRow
from perdure.store.transaction import Transaction
from perdure.types.events import Event

PAGE = 500

# Many rows go in as one JSON object: the driver gives up the GIL for each statement, and a busy loop then keeps it.
_key, _value = func.json_each(bindparam("rows", type_=JSON)).table_valued("key", column("value", JSON)).columns
_INSERT = Prepared(
    insert(EventRow).from_select(
        ["turn_id", "id", "body"], select(_value[0].as_string(), _value[1].as_integer(), _value[2].as_string())
    )
)
_ADVANCE = Prepared(
    update(TurnRow).where(TurnRow.id == _key).values(last_event=_value[0].as_integer(), last_batch=bindparam("batch"))
)
_STATES = (
    select(TurnRow.id, TurnRow.last_event, TurnRow.end_reason, TurnRow.attempt, TurnRow.last_batch)
    .where(TurnRow.id.in_(bindparam("ids", expanding=True)))
    .order_by(TurnRow.id)
)
_after = select(EventRow.id, EventRow.body).where(
    EventRow.turn_id == bindparam("turn"), EventRow.id > bindparam("after")
)
_AFTER = Prepared(_after.order_by(EventRow.id))
_PAGE_AFTER = Prepared(_after.order_by(EventRow.id).limit(PAGE))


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
    states = tx.db.query(_STATES.with_for_update() if tx.locks else _STATES, ids=[entry.turn_id for entry in batch])
    live = {id: (last, newest) for id, last, ended, newest, last_batch in states if not ended and last_batch != name}
    for turn_id, attempt, events in batch:
        if turn_id not in live:
            continue
        last_event, newest = live[turn_id]
        for event in events if attempt in (None, newest) else ():
            event.id = last_event + len(tx.appended[turn_id]) + 1
            tx.appended[turn_id].append(event)
    ends = {id: [events[-1].id] for id, events in tx.appended.items()}
    tx.db.execute(_ADVANCE, batch=name, rows=json.dumps(ends))


def flush(tx: Transaction) -> None:
    if rows := [(id, each.id, each.to_json()) for id, events in tx.appended.items() for each in events]:
        tx.db.execute(_INSERT, rows=json.dumps(dict(enumerate(rows))))


def read(tx: Transaction, turn_id: str, after: int, *, paged: bool = False) -> list[Event]:
    rows = tx.db.query(_PAGE_AFTER if paged else _AFTER, turn=turn_id, after=after)
    return [_event(id, body) for id, body in rows]


def newest(tx: Transaction, turn_id: str, after: int) -> list[Event]:
    """The last page of events after `after`."""
    rows = tx.db.query(_after.order_by(EventRow.id.desc()).limit(PAGE), turn=turn_id, after=after)
    return [_event(id, body) for id, body in reversed(rows)]


def news(tx: Transaction, cursors: Mapping[str, int | None]) -> dict[str, News]:
    """How each turn stands, with a page of its events after its cursor if it has one. Unknown turns are left out."""
    found = {}
    for id, last_event, end_reason, *_ in tx.db.query(_STATES, ids=list(cursors)):
        after = cursors[id]
        events = read(tx, id, after, paged=True) if after is not None and after < last_event else []
        found[id] = News(events, last_event, end_reason is not None)
    return found


def _event(id: int, body: str) -> Event:
    event = Event.model_validate_json(body)
    event.id = id
    return event
