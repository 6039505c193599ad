"""A transaction's rows: each is loaded once, changed as a plain object, and written back if it has changed.

SQLAlchemy's `Session` does the same, but at more than twice the CPU for each step of a turn. So SQLAlchemy declares
the tables and builds the SQL, and the statements that every step runs are compiled once and go straight to the driver.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar, cast

from sqlalchemy import Boolean, ClauseElement, Connection, Dialect, Executable, Table, bindparam, inspect
from sqlalchemy.sql.compiler import SQLCompiler

from perdure.store.schema import Row

_Row = TypeVar("_Row", bound=Row)
_Values = dict[str, Any]


class _Compiled(NamedTuple):
    sql: str
    constants: Mapping[str, object]
    tables: list[str]


class Prepared:
    """A statement that is compiled once. What varies is a `bindparam`, which takes one value, never a list."""

    def __init__(self, statement: ClauseElement) -> None:
        self._statement = statement
        self._compiled: dict[str, _Compiled] = {}

    def compile(self, dialect: Dialect) -> _Compiled:
        if dialect.name not in self._compiled:
            compiler = cast(SQLCompiler, self._statement.compile(dialect=dialect))
            state = compiler.construct_expanded_state({bind.key: None for bind in compiler.bind_names if bind.required})
            tables = [name for name in Row.metadata.tables if name in state.statement]
            constants = dict(state.parameters)
            for name, value in constants.items():
                if value is not None and name in compiler.binds:
                    encode = compiler.binds[name].type.dialect_impl(dialect).bind_processor(dialect)
                    constants[name] = encode(value) if encode else value
            self._compiled[dialect.name] = _Compiled(state.statement, constants, tables)
        return self._compiled[dialect.name]


class Rows:
    """A statement sees every change made before it: the changed rows of its tables are written first."""

    def __init__(self, connection: Connection) -> None:
        self.dialect = connection.dialect
        self._connection = connection
        self._cursor = connection.connection.cursor()
        # By table and key: each row, and its values as the database has them (None for a new row).
        self._held: defaultdict[str, dict[tuple[Any, ...], tuple[Row, _Values | None]]] = defaultdict(dict)

    def get(self, kind: type[_Row], *key: object, lock: bool = False) -> _Row | None:
        if held := self._held[kind.__tablename__].get(key):
            return cast(_Row, held[0])
        shape = _shape(kind)
        self._run(shape.lock if lock else shape.select, dict(zip(shape.key, key, strict=True)))
        return next((self._hold(kind, record) for record in self._cursor.fetchall()), None)

    def one(self, kind: type[_Row], *key: object) -> _Row:
        if (row := self.get(kind, *key)) is None:
            raise LookupError(f"The table {kind.__tablename__} has no row {key}.")
        return row

    def all(self, kind: type[_Row], query: Prepared | Executable, **values: object) -> list[_Row]:
        """The rows of a query that selects `kind`."""
        return [self._hold(kind, record) for record in self.query(query, **values)]

    def add(self, row: Row) -> None:
        shape = _shape(type(row))
        vars(row).update({name: getattr(row, name) for name in shape.columns})  # defaults live on the class
        self._held[row.__tablename__][tuple(getattr(row, name) for name in shape.key)] = (row, None)

    def query(self, query: Prepared | Executable, **values: object) -> Sequence[Sequence[Any]]:
        if isinstance(query, Prepared):
            self.flush(query.compile(self.dialect).tables)
            self._run(query, values)
            return self._cursor.fetchall()
        self.flush()
        return self._connection.execute(query, values).all()

    def column(self, query: Prepared | Executable, **values: object) -> list[Any]:
        return [record[0] for record in self.query(query, **values)]

    def value(self, query: Prepared | Executable, **values: object) -> Any:
        return next(iter(self.column(query, **values)), None)

    def execute(self, statement: Prepared | Executable, **values: object) -> None:
        """Rows that are already held do not learn what `statement` did to them."""
        if isinstance(statement, Prepared):
            self.flush(statement.compile(self.dialect).tables)
            self._run(statement, values)
        else:
            self.flush()
            self._connection.execute(statement, values)

    def flush(self, tables: Iterable[str] | None = None) -> None:
        for table in self._held if tables is None else tables:
            held = self._held[table]
            for key, (row, stored) in held.items():
                if (values := vars(row)) == stored:
                    continue
                kind = type(row)
                if stored is None:
                    self._run(_shape(kind).insert, values)
                else:
                    changed = tuple(name for name, value in values.items() if value != stored[name])
                    self._run(_update(kind, changed), values)
                held[key] = (row, dict(values))

    def _run(self, statement: Prepared, values: Mapping[str, object]) -> None:
        sql, constants, _ = statement.compile(self.dialect)
        self._cursor.execute(sql, {**constants, **values})

    def _hold(self, kind: type[_Row], record: Sequence[Any]) -> _Row:
        shape, held = _shape(kind), self._held[kind.__tablename__]
        values = dict(zip(shape.columns, record, strict=True))
        key = tuple(values[name] for name in shape.key)
        if key not in held:
            row = shape.blank()
            vars(row).update(values, **{name: bool(values[name]) for name in shape.flags})
            held[key] = (row, dict(vars(row)))
        return cast(_Row, held[key][0])


class _Shape:
    """What is worked out once for each kind of row."""

    def __init__(self, kind: type[Row]) -> None:
        Row.registry.configure()  # until then, a row that is read before any is made has no attributes
        self.table = table = cast(Table, kind.__table__)
        self.blank: Callable[[], Row] = inspect(kind).class_manager.new_instance
        self.columns = table.columns.keys()
        self.flags = [column.name for column in table.columns if isinstance(column.type, Boolean)]
        self.key = table.primary_key.columns.keys()
        self.by_key = [column == bindparam(column.name) for column in table.primary_key]
        self.select = Prepared(table.select().where(*self.by_key))
        self.lock = Prepared(table.select().where(*self.by_key).with_for_update())
        self.insert = Prepared(table.insert().values({name: bindparam(name) for name in self.columns}))


_shape: Callable[[type[Row]], _Shape] = functools.cache(_Shape)


@functools.cache
def _update(kind: type[Row], columns: tuple[str, ...]) -> Prepared:
    shape = _shape(kind)
    return Prepared(shape.table.update().where(*shape.by_key).values({name: bindparam(name) for name in columns}))
