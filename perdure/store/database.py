"""Connections to SQLite or PostgreSQL, the threads that use them, and migrations."""

import asyncio
import os
import socket
import sqlite3
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TypeVar

from filelock import FileLock
from sqlalchemy import Connection, exc, func, inspect, select, text

from perdure import suspension
from perdure.errors import SettingsError, Unavailable
from perdure.settings import Settings
from perdure.store import engines
from perdure.store.engines import PATIENCE, THREADS
from perdure.text import headline, redact

_T = TypeVar("_T")

MIGRATIONS = Path(__file__).parent / "migrations"
DEADLINE = 15
"""Seconds after which a transaction on PostgreSQL is given up: a frozen server keeps its connections open."""
_MIGRATION_LOCK = 0x70657264  # "perd", which format 1 also holds for its writes

FULL = "its disk is full. Make room"
DAMAGED = "it is damaged. Restore a backup, and restart perdure"
_FAULTS: dict[int | str, str] = {
    **dict.fromkeys((sqlite3.SQLITE_FULL, "53100"), FULL),
    **dict.fromkeys((sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, "XX001", "XX002"), DAMAGED),
    sqlite3.SQLITE_READONLY: "it is read-only. Check its disk and its permissions",
    engines.READ_ONLY: "it allows only a read-only transaction. Connect to the primary",
    sqlite3.SQLITE_BUSY: "another process holds its write lock. Resume or end the one that is frozen",
}


class Fault(Unavailable):
    """The store answers, and cannot be used. The `cause` names no address, so anyone may be told it."""

    def __init__(self, where: str, cause: str) -> None:
        super().__init__(f"Cannot use the store at {where}: {cause}.")
        self.cause = cause


class Database:
    def __init__(self, settings: Settings) -> None:
        self.url = engines.parse(settings.store_url)
        self.where = engines.shown(self.url)
        self.is_postgres = self.url.get_backend_name() == "postgresql"
        self._secrets = settings.secrets
        self.is_damaged = False
        """Once a query has met damage. The next may well miss it."""
        self._mid_write = nullcontext() if self.is_postgres else suspension.lock()
        make = engines.postgres if self.is_postgres else engines.sqlite
        self.reader, self.writer = make(self.url, writes=False), make(self.url, writes=True)
        self._reading = ThreadPoolExecutor(THREADS, "perdure-read")
        self._writing = ThreadPoolExecutor(THREADS if self.is_postgres else 1, "perdure-write")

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
                why = "" if self.is_postgres else " If that lasts, another process holds its write lock."
                raise Unavailable(f"The store is too busy to answer within {PATIENCE} seconds. Try again.{why}")
            with self._translating(), self._mid_write if writes else nullcontext():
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
            code = getattr(cause, "sqlstate", None) or getattr(cause, "sqlite_errorcode", 0) & 0xFF
            if code in _FAULTS:
                self.is_damaged |= _FAULTS[code] == DAMAGED
                raise Fault(self.where, _FAULTS[code]) from None
            away = isinstance(cause, driver.OperationalError | driver.InterfaceError)
            if not away and type(cause) is not driver.DatabaseError:
                raise
            raise self._away(redact(headline(str(cause), 300), self._secrets)) from None

    def _away(self, reason: str) -> Unavailable:
        return Unavailable(f"Cannot use the store at {self.where}: {reason}. `perdure doctor` checks it.")


def _hang_up(connection: Connection) -> None:
    """Free the thread that waits on this connection."""
    with suppress(Exception), socket.socket(fileno=os.dup(connection.connection.fileno())) as line:
        line.shutdown(socket.SHUT_RDWR)
