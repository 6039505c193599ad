"""One transaction: the one place where statements are executed, its locks, and what follows its commit."""

import dataclasses
import functools
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar, cast

from sqlalchemy import (
    JSON,
    BigInteger,
    Column,
    ColumnElement,
    Connection,
    CursorResult,
    Executable,
    Row,
    Select,
    Table,
    bindparam,
    column,
    func,
    literal,
    select,
    tuple_,
    update,
)
from sqlalchemy.dialects import postgresql, sqlite

from perdure.errors import InvalidRequest
from perdure.settings import Settings
from perdure.store import schema
from perdure.store.schema import ConversationRow, OutboxRow, TurnRow
from perdure.text import digest
from perdure.types.events import Event
from perdure.types.payloads import TurnInput
from perdure.types.requests import is_stored_id
from perdure.types.tenants import Reach, tenant_of
from perdure.types.turns import MAX_PAGE

_Record = TypeVar("_Record", TurnRow, ConversationRow)
_TABLES = {TurnRow: schema.turns, ConversationRow: schema.conversations}
_FIELDS = {kind: tuple(each.name for each in dataclasses.fields(kind)) for kind in _TABLES}
_LOCK = select(func.pg_advisory_xact_lock(bindparam("key", type_=BigInteger)))
_TRY_LOCK = select(func.pg_try_advisory_xact_lock(bindparam("key", type_=BigInteger)))
_CURSOR = {int: "([0-9]{1,18})", float: r"([0-9]{1,18}\.[0-9]{1,18})"}

EACH_ROW = func.json_each(bindparam("rows", type_=JSON)).table_valued(column("value", JSON)).c.value
"""Many rows go in as one JSON object: the driver gives up the GIL for each statement, and a busy loop then keeps it."""


class WorkflowStart(NamedTuple):
    turn_id: str
    task_queue: str
    input: TurnInput


@dataclass
class Transaction:
    """SQLite has one writer at a time, so the locks do something only on PostgreSQL.

    There, a step locks its turn's row and nothing else. Work that may touch other turns first locks their
    conversation, and a delegated turn's root's before its own. Nothing that two conversations share is waited for.
    """

    connection: Connection
    settings: Settings
    reach: Reach
    now: float
    is_postgres: bool
    locks: bool
    at_commit: dict[str, Callable[[], None]] = field(default_factory=dict)
    """Work that must see the transaction's end. A later piece with the same name replaces an earlier one."""
    appended: defaultdict[str, list[Event]] = field(default_factory=lambda: defaultdict(list))
    starts: list[WorkflowStart] = field(default_factory=list)
    signals: list[OutboxRow] = field(default_factory=list)
    _records: dict[tuple[type, str], tuple[Any, dict[str, Any]]] = field(default_factory=dict)
    _locked: set[tuple[object, ...]] = field(default_factory=set)

    def run(self, statement: Executable, values: Any = None) -> CursorResult[*tuple[Any, ...]]:
        """Execute a statement. Build one that every turn runs only once, which halves its cost."""
        return self.connection.execute(statement, values)

    def insert(self, table: Table) -> postgresql.Insert | sqlite.Insert:
        """Return this database's insert, which gives a numbered table's row its number."""
        return _insert(table, self.is_postgres)

    def insert_new(self, table: Table) -> postgresql.Insert | sqlite.Insert:
        """Return an insert that leaves a row alone if it is there."""
        return _insert_new(table, self.is_postgres)

    def lock(self, *name: object, wait: bool = True) -> bool:
        """Hold the lock of this name until the commit. Return False if another has it and `wait` is off."""
        if self.locks and name not in self._locked:
            key = int(digest(*map(ascii, name))[:15], 16)
            if self.run(_LOCK if wait else _TRY_LOCK, {"key": key}).scalar() is False:
                return False
            self._locked.add(name)
        return True

    def may_see(self, id: str) -> bool:
        return is_stored_id(id) and self.reach.tenant in (None, tenant_of(id))

    def ours(self, table: Table) -> list[ColumnElement[bool]]:
        """Return the condition that confines a list to the caller's tenant."""
        return [table.c.tenant == self.reach.tenant] if self.reach.tenant else []

    def quoted(self, id: str) -> str:
        """Spell an id for an error, as the caller knows it."""
        return repr(self.reach.shown(id)[:200])

    def page(
        self, query: Select[*tuple[Any, ...]], keys: Sequence[Column[Any]], limit: int, after: str | None
    ) -> tuple[Sequence[Row[*tuple[Any, ...]]], str | None]:
        """Read a page, newest first, and the cursor for the next. Its cost does not grow with the list."""
        check_limit(limit)
        if after is not None:
            kinds = [key.type.python_type for key in keys]
            if not (given := re.fullmatch("_".join(_CURSOR[kind] for kind in kinds), after)):
                raise InvalidRequest("after: must be the `next` of an earlier page.")
            start = (literal(kind(text), key.type) for key, kind, text in zip(keys, kinds, given.groups(), strict=True))
            query = query.where(tuple_(*keys) < tuple_(*start))
        rows = self.run(query.order_by(*(key.desc() for key in keys)).limit(limit + 1)).all()
        return rows[:limit], "_".join(str(getattr(rows[limit - 1], key.name)) for key in keys) if rows[limit:] else None

    # A turn or a conversation is one object in a transaction. `save` writes it, and the commit saves them all.

    def known(self, kind: type[_Record], id: str) -> _Record | None:
        return cast(_Record | None, self._records.get((kind, id), [None])[0])

    def record(self, kind: type[_Record], row: Sequence[Any]) -> _Record:
        """Return the object for a row that begins with `columns(kind)`."""
        if (kind, row[0]) not in self._records:
            values = dict(zip(_FIELDS[kind], row, strict=False))
            self._records[kind, row[0]] = kind(**values), values
        return cast(_Record, self._records[kind, row[0]][0])

    def add(self, record: _Record) -> _Record:
        self._records[type(record), record.id] = record, {}
        return record

    def forget(self, record: TurnRow | ConversationRow) -> None:
        self._records.pop((type(record), record.id), None)

    def save(self, record: TurnRow | ConversationRow, **more: object) -> None:
        """Insert a new record, or update the columns that have changed. `more` sets those that it lacks."""
        table, stored = _TABLES[type(record)], self._records[type(record), record.id][1]
        if not stored:
            values = {name: value for name, value in vars(record).items() if name != "number"}
            record.number = self.run(self.insert(table), values | more).scalar_one()
        elif changed := {name: value for name, value in vars(record).items() if value != stored[name]} | more:
            self.run(_update(table), changed | {"which": record.id})
        stored.update(vars(record))

    def save_all(self) -> None:
        for record, _ in self._records.values():
            self.save(record)

    def finish(self) -> None:
        self.save_all()
        for work in self.at_commit.values():
            work()


def columns(kind: type[TurnRow | ConversationRow]) -> Select[*tuple[Any, ...]]:
    return select(*_TABLES[kind].c[_FIELDS[kind]])


def check_limit(limit: int) -> None:
    if not 1 <= limit <= MAX_PAGE:
        raise InvalidRequest(f"limit: must be from 1 to {MAX_PAGE}.")


@functools.cache
def _update(table: Table) -> Executable:
    return update(table).where(table.c.id == bindparam("which"))


@functools.cache
def _insert(table: Table, is_postgres: bool) -> postgresql.Insert | sqlite.Insert:
    insert = postgresql.insert(table) if is_postgres else sqlite.insert(table)
    if table not in schema.NUMBERS:
        return insert
    after_the_last = select(func.coalesce(func.max(table.c.number), 0) + 1).scalar_subquery()
    number = schema.NUMBERS[table].next_value() if is_postgres else after_the_last
    return cast(postgresql.Insert | sqlite.Insert, insert.values(number=number).returning(table.c.number))


@functools.cache
def _insert_new(table: Table, is_postgres: bool) -> postgresql.Insert | sqlite.Insert:
    return _insert(table, is_postgres).on_conflict_do_nothing()
