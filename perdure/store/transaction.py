"""What each function of the store works with: a session, the locks, and what to do after the commit."""

import functools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar, cast

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Connection,
    CursorResult,
    Executable,
    Insert,
    Select,
    Sequence,
    Table,
    bindparam,
    func,
    inspect,
    select,
)
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.orm import InstrumentedAttribute, Session
from sqlalchemy.sql import visitors

from perdure.errors import Conflict, NotFound
from perdure.settings import Settings
from perdure.store.schema import ChangeRow, ConversationRow, Row, TurnRow
from perdure.text import digest
from perdure.types.changes import ChangeType
from perdure.types.events import Event
from perdure.types.messages import ToolResult
from perdure.types.payloads import TurnInput
from perdure.types.tenants import tenant_of
from perdure.types.turns import is_stored_id

_Row = TypeVar("_Row", bound=Row)

Salvage = Callable[[Settings, str], ToolResult | None]
"""Finds what a detached command has left on this machine, by its call's key."""

_SEAL = select(TurnRow.end_reason).where(TurnRow.id == bindparam("id")).with_for_update()
_LOCK = select(func.pg_advisory_xact_lock(bindparam("key", type_=BigInteger)))
_TRY_LOCK = select(func.pg_try_advisory_xact_lock(bindparam("key", type_=BigInteger)))


class Sealed(Conflict):
    """The turn has ended."""


class Signal(NamedTuple):
    turn_id: str
    name: str
    key: str
    payload: str | None


@dataclass
class Transaction:
    """SQLite has one writer at a time, so the locks do something only on PostgreSQL.

    There, a step locks its turn's row and nothing else. Work that may touch other turns first locks their
    conversation, and a delegated turn's root's before its own. Nothing that two conversations share is waited for.
    """

    connection: Connection
    settings: Settings
    salvage: Salvage
    is_postgres: bool
    locks: bool
    tenant: str | None = None
    """If set, nothing that is not this tenant's is found."""
    by_end_user: bool = False
    unwritten: defaultdict[str, list[Event]] = field(default_factory=lambda: defaultdict(list))
    appended: defaultdict[str, list[Event]] = field(default_factory=lambda: defaultdict(list))
    to_start: list[tuple[TurnRow, TurnInput]] = field(default_factory=list)
    to_signal: list[Signal] = field(default_factory=list)
    changed: dict[str, ChangeType] = field(default_factory=dict)
    """By turn, for the feed of changes. A delegated turn's root speaks for it."""
    _turns: dict[str, TurnRow] = field(default_factory=dict)
    _kept: dict[tuple[type[Row], str], Row] = field(default_factory=dict)

    @functools.cached_property
    def db(self) -> Session:
        """Made on first use, since a step needs none."""
        return Session(self.connection, expire_on_commit=False)

    def flush(self) -> None:
        if "db" in vars(self):
            self.db.flush()

    def close(self) -> None:
        if "db" in vars(self):
            self.db.close()

    def run(self, statement: Executable, values: Any = None) -> CursorResult[*tuple[Any, ...]]:
        """Run a statement past the ORM. One that a step or every turn runs is built once, which halves its cost."""
        self._flush_for(statement)
        return self.connection.execute(statement, values)

    def rows(self, statement: Select[_Row], values: Any) -> list[_Row]:
        """The same, for a statement that gives rows to change."""
        self._flush_for(statement)
        return list(self.db.scalars(statement, values, execution_options={"autoflush": False}))

    def get(self, kind: type[_Row], key: str) -> _Row | None:
        """`db.get` for the rows that every turn needs, which would build its statement anew and read them again."""
        if (kind, key) not in self._kept and (found := self.rows(_by_key(kind), {"key": key})):
            self._kept[kind, key] = found[0]
        return cast(_Row | None, self._kept.get((kind, key)))

    def get_one(self, kind: type[_Row], key: str) -> _Row:
        return self.get(kind, key) or self.db.get_one(kind, key)

    def add(self, row: Row, key: str) -> None:
        """Have `get` find it before it is written, and so before it has its defaults."""
        self.db.add(row)
        self._kept[type(row), key] = row

    def _flush_for(self, statement: Executable) -> None:
        """A flush costs as much as four statements, so one on other tables does without."""
        if "db" in vars(self):
            changed = {row.__tablename__ for row in (*self.db.new, *self.db.dirty, *self.db.deleted)}
            if changed and changed & _tables(statement):
                self.db.flush()

    def may_see(self, id: str) -> bool:
        return is_stored_id(id) and self.tenant in (None, tenant_of(id))

    def ours(self, tenant: InstrumentedAttribute[str | None]) -> list[ColumnElement[bool]]:
        """The condition that confines a list."""
        return [tenant == self.tenant] if self.tenant else []

    def insert_new(self, kind: type[Row]) -> Insert:
        """An insert that leaves a row alone if it is there."""
        return _insert_new(kind, self.is_postgres)

    def lock(self, *name: object, wait: bool = True) -> bool:
        """Hold the lock of this name until the commit. False if another has it and `wait` is off."""
        return (
            not self.locks
            or self.connection.scalar(_LOCK if wait else _TRY_LOCK, {"key": int(digest(*map(ascii, name))[:15], 16)})
            is not False
        )

    def lock_conversation(self, id: str) -> None:
        if self.locks:
            self.lock("conversation", id)
            self._kept.pop((ConversationRow, id), None)  # it may have changed before the lock

    def check_live(self, turn_id: str) -> None:
        """Lock a turn for a step of its own."""
        found = self.run(_SEAL, {"id": turn_id}).first()
        if found is None or found.end_reason:
            self.live_turn(turn_id)

    def turn(self, turn_id: str, *, alone: bool = False) -> TurnRow:
        """Locked with its conversation, unless the work is on this turn `alone`."""
        if turn_id not in self._turns:
            turn = self.get(TurnRow, turn_id) if self.may_see(turn_id) else None
            if turn and self.locks:
                if not alone:
                    self.root(turn)
                    self.lock_conversation(turn.conversation_id)
                turn = self.db.get(TurnRow, turn_id, with_for_update=True, populate_existing=True)
            if turn is None:
                raise NotFound(f"There is no turn {turn_id[:200]!r}. `perdure turns list` shows the turns.")
            self._turns[turn_id] = turn
        return self._turns[turn_id]

    def live_turn(self, turn_id: str) -> TurnRow:
        turn = self.turn(turn_id)
        if turn.end_reason:
            raise Sealed(f"Turn {turn_id!r} has already ended as {turn.end_reason}.")
        return turn

    def root(self, turn: TurnRow) -> TurnRow:
        return self.turn(turn.root_id) if turn.root_id else turn

    def descendants(self, turn: TurnRow) -> list[TurnRow]:
        """The live turns that `turn` delegated, directly or not, oldest first."""
        if not turn.children:
            return []
        live = select(TurnRow.id, TurnRow.parent_id).where(TurnRow.end_reason.is_(None)).order_by(TurnRow.number)
        found = [turn.id]
        for id, parent_id in self.db.execute(live.where(TurnRow.root_id == (turn.root_id or turn.id))).all():
            found += [id] if parent_id in found else []
        return [self.turn(id) for id in found[1:]]

    def next_number(self, kind: type[TurnRow | ConversationRow | ChangeRow]) -> int:
        return int(self.run(_next_number(kind, self.is_postgres)).scalar_one())


@functools.lru_cache(256)
def _tables(statement: Any) -> set[str]:
    parts = (each for part in visitors.iterate(statement) for each in (part, getattr(part, "table", None)))
    return {part.name for part in parts if isinstance(part, Table)}


@functools.cache
def _by_key(kind: type[_Row]) -> Select[_Row]:
    return select(kind).where(inspect(kind).primary_key[0] == bindparam("key"))


@functools.cache
def _next_number(kind: type[TurnRow | ConversationRow | ChangeRow], is_postgres: bool) -> Select[int]:
    if is_postgres:
        return select(Sequence(f"{kind.__tablename__}_numbers").next_value())
    return select(func.coalesce(func.max(kind.number), 0) + 1)


@functools.cache
def _insert_new(kind: type[Row], is_postgres: bool) -> Insert:
    return (postgresql.insert(kind) if is_postgres else sqlite.insert(kind)).on_conflict_do_nothing()
