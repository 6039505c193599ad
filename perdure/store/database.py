"""Connections to SQLite or PostgreSQL, the threads that use them, and migrations."""

import asyncio
import os
import re
import socket
import sqlite3
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock
from sqlalchemy import URL, Connection, Engine, create_engine, event, exc, func, inspect, make_url, select, text

from perdure.errors import SettingsError, Unavailable
from perdure.settings import Settings
from perdure.text import headline, redact

_T = TypeVar("_T")

MIGRATIONS = Path(__file__).parent / "migrations"
PATIENCE = 5
"""Seconds to wait for a thread, a connection or a lock before the store counts as away."""
DEADLINE = 15
"""Seconds after which a transaction on PostgreSQL is given up: a frozen server keeps its connections open."""
_MIGRATION_LOCK = 0x70657264  # "perd", which format 1 also holds for its writes
_READ_ONLY = "25006"
_THREADS = 4


class Database:
    def __init__(self, settings: Settings) -> None:
        self.url = _parse(settings)
        self.is_postgres = self.url.get_backend_name() == "postgresql"
        self._secrets = settings.secrets
        make = _postgres if self.is_postgres else _sqlite
        self.reader, self.writer = make(self.url, writes=False), make(self.url, writes=True)
        self._reading = ThreadPoolExecutor(_THREADS, "perdure-read")
        self._writing = ThreadPoolExecutor(_THREADS if self.is_postgres else 1, "perdure-write")

    async def transact(self, work: Callable[[Connection], _T], *, writes: bool) -> _T:
        """Run `work` in a transaction, in a thread."""
        engine, in_use = self.writer if writes else self.reader, list[Connection]()

        def attempt(is_last: bool = False) -> _T:
            with engine.connect() as connection, connection.begin():
                in_use[:] = [connection]
                try:
                    return work(connection)
                except exc.DBAPIError as error:
                    # A pooled connection may have outlived its server. Nothing is committed yet.
                    if is_last or not error.connection_invalidated or not in_use:
                        raise
                    connection.rollback()
            return attempt(is_last=True)

        try:
            async with asyncio.timeout(DEADLINE if self.is_postgres else None):
                return await self.run(attempt, writes=writes)
        except TimeoutError:
            if in_use:
                _hang_up(in_use.pop())
            raise self._away(f"it has not answered for {DEADLINE} seconds") from None

    async def run(self, work: Callable[[], _T], *, writes: bool) -> _T:
        deadline = time.monotonic() + PATIENCE

        def guarded() -> _T:
            if time.monotonic() > deadline:
                raise Unavailable(f"The store is too busy to answer within {PATIENCE} seconds. Try again.")
            with self._translating():
                return work()

        return await asyncio.get_running_loop().run_in_executor(self._writing if writes else self._reading, guarded)

    def migrate(self) -> None:
        """Bring the schema up to date. A store that is more than one release ahead is refused before any write."""
        with self._translating():
            if self._is_current():
                return
            if self.is_postgres:
                self._upgrade()
                return
            # SQLite fails a change of journal mode at once, with no wait, if another process has the file open.
            with FileLock(f"{self.url.database}.lock"):
                self._outside_transaction("PRAGMA journal_mode = WAL")
                self._upgrade()

    def scrub(self) -> None:
        """Empty SQLite's write-ahead log, which still holds the text of deleted rows."""
        if not self.is_postgres:
            self._outside_transaction("PRAGMA wal_checkpoint(TRUNCATE)")

    async def data_version(self) -> object:
        """On SQLite, a value that changes when another process commits. Our own commits leave it as it is."""
        return await self.run(lambda: self._outside_transaction("PRAGMA data_version"), writes=True)

    def close(self) -> None:
        for threads, engine in ((self._reading, self.reader), (self._writing, self.writer)):
            threads.shutdown(cancel_futures=True)
            engine.dispose()

    def _is_current(self) -> bool:
        known = sorted(path.name.partition("_")[0] for path in (MIGRATIONS / "versions").glob("*.py"))
        with self.reader.connect() as connection:
            if not inspect(connection).has_table("perdure_version"):
                return False
            version = connection.scalar(text("SELECT version_num FROM perdure_version"))
        # Migrations only add, so that the release before can go on running during a deploy.
        if version not in (*known, next_release := f"{len(known) + 1:04}"):
            raise SettingsError(
                f"The store is at version {version}, and this perdure knows only up to {known[-1]}. "
                "Upgrade perdure. The store was not changed."
            )
        return version in (known[-1], next_release)

    def _upgrade(self) -> None:
        from alembic import command
        from alembic.config import Config

        with self.writer.begin() as connection:
            if self.is_postgres:
                connection.execute(text("SET LOCAL lock_timeout = 0"))
                connection.execute(select(func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
            config = Config(attributes={"connection": connection})
            config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
            command.upgrade(config, "head")

    def _outside_transaction(self, statement: str) -> object:
        with closing(self.writer.raw_connection()) as connection:
            cursor = connection.cursor()
            cursor.execute(statement)
            return cursor.fetchall()

    @contextmanager
    def _translating(self) -> Iterator[None]:
        driver = self.writer.dialect.loaded_dbapi
        try:
            yield
        except (exc.DBAPIError, driver.Error) as error:
            cause = error.orig if isinstance(error, exc.DBAPIError) else error
            away = isinstance(cause, driver.OperationalError | driver.InterfaceError) or _is_read_only(cause)
            if not away and type(cause) is not driver.DatabaseError:  # the bare class is SQLite's for a damaged file
                raise
            raise self._away(redact(headline(str(cause), 300), self._secrets)) from None

    def _away(self, reason: str) -> Unavailable:
        where = self.url.set(query={}).render_as_string(hide_password=True)
        return Unavailable(f"Cannot use the store at {where}: {reason}. `perdure doctor` checks it.")


def _is_read_only(error: BaseException | None) -> bool:
    return getattr(error, "sqlstate", None) == _READ_ONLY


def _hang_up(connection: Connection) -> None:
    """Free the thread that waits on this connection."""
    with suppress(Exception), socket.socket(fileno=os.dup(connection.connection.fileno())) as line:
        line.shutdown(socket.SHUT_RDWR)


def _parse(settings: Settings) -> URL:
    if settings.store_url.startswith("sqlite:///"):
        return URL.create("sqlite", database=settings.store_url.removeprefix("sqlite:///"))
    try:
        if re.match("postgres(ql)?://", settings.store_url):
            return make_url(settings.store_url).set(drivername="postgresql+psycopg")
    except (exc.ArgumentError, ValueError):
        pass
    raise SettingsError("PERDURE_DATABASE_URL must look like postgresql://user:password@host:5432/database.")


def _sqlite(url: URL, *, writes: bool) -> Engine:
    engine = create_engine(url, connect_args={"timeout": PATIENCE}, hide_parameters=True)

    @event.listens_for(engine, "connect")
    def configure(connection: sqlite3.Connection, _: Any) -> None:
        connection.isolation_level = None
        # FULL, because a receipt that a power cut can undo would let a side effect run twice.
        connection.executescript("PRAGMA synchronous = FULL; PRAGMA secure_delete = ON")

    @event.listens_for(engine, "begin")
    def begin(connection: Connection) -> None:
        connection.connection.cursor().execute("BEGIN IMMEDIATE" if writes else "BEGIN")

    return engine


def _postgres(url: URL, *, writes: bool) -> Engine:
    # A process that freezes in a transaction must not keep its conversation's lock.
    options = f"-c lock_timeout={PATIENCE}s -c idle_in_transaction_session_timeout=30s {url.query.get('options', '')}"
    try:
        engine = create_engine(
            url,
            isolation_level="READ COMMITTED" if writes else "REPEATABLE READ",
            pool_size=_THREADS,
            hide_parameters=True,
            connect_args={"connect_timeout": PATIENCE, "tcp_user_timeout": 15_000, "options": options},
        )
    except ImportError:
        raise SettingsError("PostgreSQL needs a driver: install perdure with its `postgres` extra.") from None

    @event.listens_for(engine, "handle_error")
    def reconnect_after_a_failover(context: Any) -> None:
        context.is_disconnect = context.is_disconnect or _is_read_only(context.original_exception)

    return engine
