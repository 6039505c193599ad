"""A turn's journal: its entries in order, each written once. Their events are numbered from 1 with no gaps."""

import functools
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sqlalchemy import (
    ColumnElement,
    Executable,
    Select,
    and_,
    bindparam,
    delete,
    exists,
    func,
    or_,
    select,
    union_all,
    update,
)

from perdure.store import transcript, turns
from perdure.store.schema import TurnRow, journal, messages
from perdure.store.schema import turns as turn_table
from perdure.store.transaction import EACH_ROW, Transaction
from perdure.text import cut
from perdure.types.events import Event
from perdure.types.journal import (
    KINDS,
    Answered,
    Deferred,
    Delivered,
    Entries,
    Entry,
    Finished,
    Recapped,
    Received,
    Replied,
    Started,
    Streamed,
)
from perdure.types.messages import Message
from perdure.types.steps import INLINE_CHARS, CallResult
from perdure.types.waits import OpenWait, Resolution, answer_key

PAGE = 250
PAGE_SIZE = 32_768
"""Characters after which a page of events ends, since a reader that stalls keeps its page."""

_j, _t = journal.c, turn_table.c
_GIVEN = ("turn_id", "width", "kind", "key", "message", "body")
"""The columns of a new entry, less its place."""
_ORDER = (_j.last_event, _j.seq)


def newest(column: str, turn_id: Any) -> ColumnElement[int]:
    """Return the `seq` or the `last_event` of a turn's newest entry, as a part of a statement."""
    own = journal.alias()
    last = select(own.c[column]).where(own.c.turn_id == turn_id).order_by(own.c.last_event.desc(), own.c.seq.desc())
    return func.coalesce(last.limit(1).correlate_except(own).scalar_subquery(), 0)


def count(turn_id: Any, kind: str) -> ColumnElement[int]:
    """Count a turn's entries of one kind, as a part of a statement."""
    return (
        select(func.count()).where(_j.turn_id == turn_id, _j.kind == kind).correlate_except(journal).scalar_subquery()
    )


def _is(*kinds: type[Entry]) -> ColumnElement[bool]:
    return or_(*(_j.kind == kind.kind() for kind in kinds))


_entries = select(_j.turn_id, _j.kind, _j.body, *_ORDER, _j.width, messages.c.body.label("message")).outerjoin(
    messages, messages.c.hash == _j.message
)
_own = _entries.where(_j.turn_id == bindparam("turn"))
_among = _t.id.in_(bindparam("ids", expanding=True))
_delivered = journal.alias()
_is_unseen = ~exists().where(
    _delivered.c.turn_id == _j.turn_id, _delivered.c.kind == Delivered.kind(), _delivered.c.key == _j.key
)
_of_turns = _entries.join(turn_table, _t.id == _j.turn_id).where(_among)
_CURRENT = union_all(
    _of_turns.where(_j.last_event >= _t.step_from, ~_is(Streamed, Received)), _of_turns.where(_is(Received), _is_unseen)
).order_by("last_event", "seq")
_FIND = _own.where(_j.kind == bindparam("kind"), _j.key == bindparam("key"))
_AFTER = _own.where(_j.last_event > bindparam("after"), _j.width > 0).order_by(*_ORDER)
_PAGE = _AFTER.limit(PAGE)
_is_receipt = and_(
    _j.turn_id == _t.id,
    _is(Started, Deferred, Finished, Answered),
    or_(_j.key == bindparam("key"), _j.key == bindparam("answer_key")),
)
_RECEIPT = (
    select(_t.end_reason, _t.doubts, _j.kind, _j.body)
    .outerjoin_from(turn_table, journal, _is_receipt)
    .where(_t.id == bindparam("turn"))
)
_LOCK_RECEIPT = _RECEIPT.with_for_update(of=turn_table, key_share=True)
_STATES = select(_t.id, newest("last_event", _t.id), _t.end_reason).where(_among)
_has_batch = exists().where(_j.turn_id == _t.id, _is(Streamed), _j.key == bindparam("batch"))
_WANTING = select(_t.id, _t.asks, _t.attempts, _t.streaming).where(_among, _t.end_reason.is_(None), ~_has_batch)
_FREE = _WANTING.with_for_update(of=turn_table, key_share=True, skip_locked=True)
_CLAIM = update(turn_table).where(_t.id == EACH_ROW[0].as_string()).values(streaming=EACH_ROW[1].as_string())
_CLOSE = (
    update(turn_table)
    .where(_t.id == bindparam("turn"), _t.end_reason.is_(None))
    .where(_t.asks == bindparam("found_asks"), _t.attempts == bindparam("found_attempts"))
    .where(func.coalesce(_t.streaming, bindparam("mine")) == bindparam("mine"))
    .values(attempts=0, streaming=None, step_from=newest("last_event", bindparam("turn")))
)


class Attempt(NamedTuple):
    """An attempt at a model call, and its turn's `asks` and `attempts` as it found them.

    It takes no commit to begin one. The first that streams or replies shuts out any other that found the same.
    """

    message_id: str
    asks: int
    attempts: int

    def is_current(self, turn: Any) -> bool:
        return (turn.asks, turn.attempts) == (self.asks, self.attempts) and turn.streaming in (None, self.message_id)


class Batch(NamedTuple):
    """What one attempt, or one tool call, has streamed."""

    turn_id: str
    attempt: Attempt | None
    events: list[Event]


class Receipt(NamedTuple):
    """What a turn's row and its journal say about one tool call."""

    is_live: bool
    doubts: list[str]
    started: Started | None
    deferred: Deferred | None
    finished: Finished | None
    answer: Resolution | None
    """What has come from outside under the call's own key."""

    @property
    def outcome(self) -> CallResult | OpenWait | None:
        return self.finished.result if self.finished else self.deferred.wait if self.deferred else None


class News(NamedTuple):
    events: list[Event]
    last_event: int
    sealed: bool


@dataclass(frozen=True)
class Texts:
    """The texts that one turn's entries refer to."""

    tx: Transaction
    turn_id: str

    def restore(self, text: str, whole: str | None) -> str:
        return transcript.restore(self.tx, text, whole)

    def answer(self) -> str:
        return turns.get(self.tx, self.turn_id).answer or ""


def append(tx: Transaction, turn_id: str, entry: Entry, message: str | None = None) -> bool:
    """Add an entry to a turn that the caller has locked. Return False if one of its kind and key is there."""
    return bool(_append(tx, {turn_id: entry}, message))


def append_batch(tx: Transaction, name: str, batches: Sequence[Batch]) -> set[str]:
    """Append what many turns have streamed. `name` tells a repeat of this same transaction.

    No turn waits for another: those that are locked are passed over, and returned.
    """
    wanted = {"ids": list({batch.turn_id for batch in batches}), "batch": name}
    free, claims, entries = {row.id: row for row in tx.run(_FREE, wanted)}, {}, dict[str, Streamed]()
    for turn_id, attempt, events in batches:
        if (turn := free.get(turn_id)) is None or (attempt and (turn_id in claims or not attempt.is_current(turn))):
            continue
        if attempt and turn.streaming is None:
            claims[turn_id] = attempt.message_id
        entry = entries.setdefault(turn_id, Streamed(key=name))
        entry.events = [*entry.events, *events]
    if claims:
        tx.run(_CLAIM, {"rows": dict(enumerate(claims.items()))})
    if entries:
        _append(tx, entries)
    return set(tx.run(_WANTING, wanted).scalars()) - set(free) if tx.locks and len(free) < len(wanted["ids"]) else set()


def close_attempt(tx: Transaction, turn_id: str, attempt: Attempt, reply: Replied) -> bool:
    """Lock a live turn and move it on to its next model call. Return False if the attempt has been shut out."""
    found = {"turn": turn_id, "found_asks": attempt.asks, "found_attempts": attempt.attempts}
    moved = {"asks": reply.result.step.asks, "usage": reply.result.step.usage}
    return bool(tx.run(_CLOSE, found | moved | {"mine": attempt.message_id}).rowcount)


def receipt(tx: Transaction, turn_id: str, key: str) -> Receipt:
    """Lock a turn, and read how far one of its tool calls has got."""
    values = {"turn": turn_id, "key": key, "answer_key": answer_key(key)}
    rows = tx.run(_LOCK_RECEIPT if tx.locks else _RECEIPT, values).all()
    found = Entries(_entry(row) for row in rows if row.kind)
    answer = next((entry.answer for entry in found.of(Answered) if entry.key != key), None)
    is_live, doubts = (rows[0].end_reason is None, rows[0].doubts or []) if rows else (False, [])
    return Receipt(is_live, doubts, found.last(Started), found.last(Deferred), found.last(Finished), answer)


def find(tx: Transaction, turn_id: str, kind: type[Entry], key: str) -> Entries:
    return Entries(map(_entry, tx.run(_FIND, {"turn": turn_id, "kind": kind.kind(), "key": key})))


def read(tx: Transaction, turn_id: str, *kinds: type[Entry]) -> Entries:
    return Entries(map(_entry, tx.run(_own.where(_is(*kinds)).order_by(*_ORDER), {"turn": turn_id})))


def current(tx: Transaction, turn_ids: Collection[str]) -> defaultdict[str, Entries]:
    """Read each turn's newest reply, the facts since, and the steering messages that it has yet to see."""
    found = defaultdict[str, Entries](Entries)
    for row in tx.run(_CURRENT, {"ids": list(turn_ids)}) if turn_ids else ():
        found[row.turn_id].append(_entry(row))
    return found


def replies(tx: Transaction, turn_id: str) -> Sequence[Any]:
    """Return the hash of each of a turn's replies, with its last event."""
    query = select(_j.message, _j.last_event).where(_j.turn_id == turn_id, _is(Replied), _j.message.is_not(None))
    return tx.run(query).all()


def facts(
    tx: Transaction, turn_ids: Collection[str], bounds: Mapping[str, tuple[int, int | None]], names: Collection[str]
) -> defaultdict[str, Entries]:
    """Read these turns' entries, some only between two events. What they streamed must have an event of these names."""
    ranges: list[ColumnElement[bool]] = [_j.turn_id.in_([id for id in turn_ids if id not in bounds])]
    for id, (after, until) in bounds.items():
        ranges.append(and_(_j.turn_id == id, _j.last_event > after, *([_j.last_event < until] if until else [])))
    is_wanted = or_(~_is(Streamed), *(_j.body.contains(f'"name":"{name}"') for name in names))
    found = defaultdict[str, Entries](Entries)
    for row in (row for each in ranges for row in tx.run(_entries.where(each, is_wanted).order_by(*_ORDER))):
        found[row.turn_id].append(_entry(row))
    return found


def streamed(tx: Transaction, turn: TurnRow) -> list[Event]:
    """Read the tokens and the tools' output since the turn's newest reply."""
    rows = tx.run(_AFTER.where(_is(Streamed)), {"turn": turn.id, "after": turn.step_from})
    return [event for entry in Entries(map(_entry, rows)).of(Streamed) for event in entry.events]


def news(tx: Transaction, cursors: Mapping[str, int | None]) -> dict[str, News]:
    """Say how each turn stands, with a page of events after its cursor if it has one. Unknown turns are left out."""
    found = {}
    for id, last_event, end_reason in tx.run(_STATES, {"ids": list(cursors)}).all():
        after = cursors[id]
        events = _page(tx, id, after) if after is not None and after < last_event else []
        found[id] = News(events, last_event, end_reason is not None)
    return found


def keys(tx: Transaction, turn_ids: Sequence[str], *kinds: type[Entry]) -> defaultdict[str, list[str]]:
    found = defaultdict(list)
    for turn_id, key in tx.run(select(_j.turn_id, _j.key).where(_j.turn_id.in_(turn_ids), _is(*kinds))):
        found[turn_id].append(key)
    return found


def cut_down(tx: Transaction, turn: TurnRow) -> None:
    """Keep only a turn's first event and its ending, and put its answer between them. No id changes."""
    ending = 2 + (turn.answer is not None) * 2  # its last event, `stream_draining`, and those that give an answer
    last = news(tx, {turn.id: None})[turn.id].last_event
    before = last - ending - any(event.kind == "conversation_saved" for event in _page(tx, turn.id, last - 2))
    tx.run(delete(journal).where(_j.turn_id == turn.id, _j.last_event.between(2, before) | (_j.width == 0)))
    if turn.answer:  # whose own frames took at least these three ids
        place = {"turn_id": turn.id, "last_event": before, "seq": 0, "width": 3, "kind": Recapped.kind(), "key": ""}
        tx.run(tx.insert(journal), place | {"body": Recapped(at=turn.ended_at or 0).model_dump_json()})


def _append(tx: Transaction, entries: Mapping[str, Entry], message: str | None = None) -> list[str]:
    events, rows = {}, []
    for turn_id, entry in entries.items():
        entry.at = entry.at or tx.now
        events[turn_id] = _expand(tx, turn_id, entry)
        body = entry.model_dump_json(by_alias=True, exclude_none=True)
        rows.append((turn_id, len(events[turn_id]), entry.kind(), entry.key, message, body))
    values = (
        {"rows": dict(enumerate(rows))}
        if rows[1:]
        else {f"new_{name}": value for name, value in zip(_GIVEN, rows[0], strict=True)}
    )
    added = tx.run(_appending(tx.insert_new(journal), is_many=len(rows) > 1), values).all()
    for turn_id, last_event in added:
        if events[turn_id]:
            tx.appended[turn_id] += _numbered(events[turn_id], last_event)
    return [turn_id for turn_id, _ in added]


@functools.cache
def _appending(insert_new: Any, *, is_many: bool) -> Executable:
    given: list[Any] = [bindparam(f"new_{name}", type_=_j[name].type) for name in _GIVEN]
    if is_many:
        given = [
            EACH_ROW[at].as_integer() if name == "width" else EACH_ROW[at].as_string() for at, name in enumerate(_GIVEN)
        ]
    turn_id, width, *rest = given
    place = (turn_id, newest("last_event", turn_id) + width, newest("seq", turn_id) + 1, width)
    rows: Select[*tuple[Any, ...]] = select(*place, *rest).where(width >= 0)
    statement: Executable = insert_new.from_select(list(_j), rows).returning(_j.turn_id, _j.last_event)
    return statement


def _page(tx: Transaction, turn_id: str, after: int) -> list[Event]:
    events, size = [], 0
    with tx.run(_PAGE, {"turn": turn_id, "after": after}) as rows:
        for row in rows:
            for event in _numbered(_expand(tx, turn_id, _entry(row)), row.last_event):
                if event.id > after:
                    events.append(event)
                    size += 100 + len(event.delta or event.content or str(event.value or event.result))
                if size > PAGE_SIZE:
                    return events
    return events


def _expand(tx: Transaction, turn_id: str, entry: Entry) -> list[Event]:
    events = entry.expand(Texts(tx, turn_id))
    for event in events:
        if "timestamp" not in event.model_fields_set:
            event.timestamp = int(entry.at * 1000)
    return events


def _numbered(events: list[Event], last: int) -> list[Event]:
    for id, event in enumerate(events, last - len(events) + 1):
        event.id = id
    return events


def _entry(row: Any) -> Entry:
    entry = KINDS.get(row.kind, Entry).model_validate_json(row.body)
    if isinstance(entry, Replied) and row.message:
        entry.result = entry.result.saying(cut(Message.model_validate_json(row.message).content, INLINE_CHARS))
    return entry
