"""Connections to SQLite or PostgreSQL, the threads that use them, and what their errors mean."""

import asyncio
import os
import re
import shutil
import socket
import sqlite3
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from functools import cache, partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TypeVar
from weakref import WeakSet

from sqlalchemy import URL, Connection, Engine, create_engine, event, exc, make_url

from perdure import suspension
from perdure.errors import PerdureError, SettingsError, Unavailable
from perdure.settings import Settings
from perdure.store import migrations, search
from perdure.text import headline, redact

_T = TypeVar("_T")

THREADS = 4
TIMEOUT = 5
"""Seconds to wait for a connection or a lock, or with no transaction getting through, before the store is away."""
DEADLINE = 15
"""Seconds after which a transaction on PostgreSQL is given up: a frozen server keeps its connections open."""
# A process that freezes in a transaction must not keep its conversation's lock.
_TIMEOUTS = {"lock_timeout": f"{TIMEOUT}s", "idle_in_transaction_session_timeout": "30s"}
_READ_ONLY_TRANSACTION, _DEADLOCK = "25006", "40P01"

LEAST_ROOM = 1 << 20
_FULL = "its disk is full. Make room"
_READ_ONLY = "it is read-only. Check its disk and its permissions"
DAMAGED = "it is damaged. Restore a backup, and restart perdure"
_FAULTS: dict[int | str, str] = {
    **dict.fromkeys((sqlite3.SQLITE_FULL, "53100"), _FULL),
    **dict.fromkeys((sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, "XX001", "XX002"), DAMAGED),
    sqlite3.SQLITE_READONLY: _READ_ONLY,
    _READ_ONLY_TRANSACTION: "it allows only a read-only transaction. Connect to the primary",
    sqlite3.SQLITE_BUSY: "another process holds its write lock. Resume or end the one that is frozen",
}


class Fault(Unavailable):
    """The store answers, and cannot be used. The `cause` names no address, so anyone may be told it."""

    def __init__(self, where: str, cause: str) -> None:
        super().__init__(f"Cannot use the store at {where}: {cause}.")
        self.cause = cause


class Database:
    def __init__(self, settings: Settings) -> None:
        self.url = _parse(settings.store_url)
        self.where = _shown(self.url)
        self.is_postgres = self.url.get_backend_name() == "postgresql"
        self._secrets = settings.secrets
        self.is_damaged = False
        """Set once a query has met damage. The next may well miss it."""
        make = _postgres if self.is_postgres else _sqlite
        self.reader, self.writer = make(self.url, writes=False), make(self.url, writes=True)
        self._reading = _Threads(self.reader, THREADS)
        self._writing = _Threads(self.writer, THREADS if self.is_postgres else 1)
        self._driver_errors: tuple[type[Exception], ...] = (exc.DBAPIError, self.writer.dialect.loaded_dbapi.Error)
        self._mid_write = nullcontext() if self.is_postgres else suspension.lock()

    async def transact(self, work: Callable[[Connection], _T], *, writes: bool) -> _T:
        """Run `work` in a transaction, in a thread."""
        threads, in_use, is_given_up = self._writing if writes else self._reading, list[Any](), False

        def attempt(connection: Connection) -> _T:
            is_last = False  # a closure that called itself would hold `work` until a collection
            while True:
                try:
                    with connection.begin() as transaction:
                        in_use.append(connection.connection.dbapi_connection)
                        if is_given_up:  # while it connected, with nothing to hang up on
                            raise TimeoutError
                        try:
                            return work(connection)
                        except exc.DBAPIError as error:
                            if is_last or is_given_up or not _is_worth_repeating(error):
                                raise
                            transaction.rollback()
                finally:
                    in_use.clear()  # the connection goes on to other work
                is_last = True

        if not self.is_postgres:
            return await self._run(threads, attempt)
        queued_at = time.monotonic()
        try:
            async with threads.free, asyncio.timeout(DEADLINE):
                self._check_moving(threads, queued_at)
                return await self._run(threads, attempt)
        except TimeoutError:
            is_given_up = True
            self._reading.stale_before = self._writing.stale_before = time.monotonic()
            for connection in in_use.copy():
                _hang_up(connection)
            raise self._away(f"it has not answered for {DEADLINE} seconds") from None

    def migrate(self) -> None:
        """Make the tables, or bring them up to date. A store of a later format is refused before any write."""
        try:
            if migrations.is_current(self.reader):
                return
            from filelock import FileLock

            # SQLite fails a change of journal mode at once, with no wait, if another process has the file open.
            with nullcontext() if self.is_postgres else FileLock(f"{self.url.database}.lock"):
                if not self.is_postgres:
                    with self.writer.connect() as connection:
                        _pragma("journal_mode = WAL", connection)
                migrations.upgrade(self.reader, self.writer)
        except self._driver_errors as error:
            raise self._translated(error) from None

    async def scrub(self) -> None:
        """Clear SQLite's search index and its write-ahead log, which still hold the text of deleted rows."""
        if not self.is_postgres:
            await search.scrub(lambda work: self.transact(work, writes=True))
            await self._run(self._writing, partial(_pragma, "wal_checkpoint(TRUNCATE)"))

    async def data_version(self) -> object:
        """Return, on SQLite, a value that changes when another process commits. Our own leave it as it is."""
        return await self._run(self._writing, partial(_pragma, "data_version"))

    def close(self) -> None:
        self._reading.close()
        self._writing.close()

    def _run(self, threads: "_Threads", work: Callable[[Connection], _T]) -> asyncio.Future[_T]:
        queued_at = time.monotonic()

        def guarded(connect: Callable[[], Connection]) -> _T:
            self._check_moving(threads, queued_at)
            try:
                with self._mid_write if threads is self._writing else nullcontext():
                    result = work(connect())
            except self._driver_errors as error:
                raise self._translated(error) from None
            except PerdureError:  # a refusal, too, shows that the store answers
                threads.moved_at = time.monotonic()
                raise
            threads.moved_at = time.monotonic()
            return result

        return threads.submit(guarded)

    def _check_moving(self, threads: "_Threads", queued_at: float) -> None:
        """Give up on work whose queue has stood still. One that is merely long is waited for."""
        if time.monotonic() > max(queued_at, threads.moved_at) + TIMEOUT:
            why = "" if self.is_postgres else " If that lasts, another process holds its write lock."
            raise Unavailable(f"The store is too busy to answer within {TIMEOUT} seconds. Try again.{why}")

    def _translated(self, error: Exception) -> Exception:
        """Say what a driver's error means. One that is a bug of ours stays as it is."""
        driver, cause = self.writer.dialect.loaded_dbapi, error.orig if isinstance(error, exc.DBAPIError) else error
        code = getattr(cause, "sqlstate", None) or getattr(cause, "sqlite_errorcode", 0) & 0xFF
        if code in _FAULTS:
            self.is_damaged |= _FAULTS[code] == DAMAGED
            return Fault(self.where, _FAULTS[code])
        if code in (sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN) and (found := disk_fault(self.url)):
            return Fault(self.where, found)
        if isinstance(cause, driver.OperationalError | driver.InterfaceError) or type(cause) is driver.DatabaseError:
            return self._away(redact(headline(str(cause), 300), self._secrets))
        return error

    def _away(self, reason: str) -> Unavailable:
        return Unavailable(f"Cannot use the store at {self.where}: {reason}. `perdure doctor` checks it.")


class _Threads:
    """Threads that each keep a connection. An executor and a pool would cost more than a short transaction does."""

    def __init__(self, engine: Engine, most: int) -> None:
        self.free = asyncio.Semaphore(most)
        self.moved_at = 0.0
        """When a transaction last got through."""
        self.stale_before = 0.0
        """When the server last failed to answer. Another may have taken over, so older connections are made anew."""
        self._engine, self._most = engine, most
        self._queue = SimpleQueue[tuple[Callable[[Callable[[], Connection]], Any], asyncio.Future[Any]] | None]()
        self._threads: list[threading.Thread] = []
        self._unfinished, self._is_closed, self._closing = 0, False, threading.Lock()

    def submit(self, work: Callable[[Callable[[], Connection]], _T]) -> asyncio.Future[_T]:
        """Have a thread call `work` with a function that gives its connection."""
        with self._closing:
            if self._is_closed:
                raise RuntimeError("The store is closed.")
            self._unfinished += 1
            if len(self._threads) < min(self._unfinished, self._most):
                self._threads.append(threading.Thread(target=self._serve, name="perdure-store", daemon=True))
                self._threads[-1].start()
            self._queue.put((work, future := asyncio.get_running_loop().create_future()))
        return future

    def close(self) -> None:
        """Wait for the work in hand, and cancel the rest."""
        with self._closing:
            self._is_closed = True
        for _ in self._threads:
            self._queue.put(None)
        for thread in self._threads:
            thread.join()
        self._engine.dispose()

    def _serve(self) -> None:
        with ExitStack() as stack:
            kept, used_at = cache(lambda: stack.enter_context(self._engine.connect())), time.monotonic()

            def connect() -> Connection:
                nonlocal used_at
                if used_at < self.stale_before and kept.cache_info().currsize:
                    kept().invalidate()
                used_at = time.monotonic()
                return kept()

            while order := self._queue.get():
                self._carry_out(*order, connect)
                del order  # it may hold a large result

    def _carry_out(self, work: Callable[..., _T], future: asyncio.Future[_T], connect: object) -> None:
        settle: Callable[[], object] = future.cancel
        if not (self._is_closed or future.cancelled()):
            try:
                settle = partial(future.set_result, work(connect))
            except BaseException as error:
                settle = partial(future.set_exception, error)
        with suppress(RuntimeError):  # its loop has closed
            future.get_loop().call_soon_threadsafe(self._finish, future, settle)

    def _finish(self, future: asyncio.Future[Any], settle: Callable[[], object]) -> None:
        self._unfinished -= 1
        if not future.cancelled():
            settle()


def _is_worth_repeating(error: exc.DBAPIError) -> bool:
    """Say whether a transaction that has committed nothing may get through at a second attempt.

    A kept connection may have outlived its server. And a stop locks a parent and then its child, where a child's news
    goes the other way, so the two can deadlock.
    """
    return error.connection_invalidated or getattr(error.orig, "sqlstate", None) == _DEADLOCK


def _pragma(text: str, connection: Connection) -> object:
    """Run it on SQLite's own connection, since some cannot be in a transaction."""
    return connection.connection.execute(f"PRAGMA {text}").fetchall()


def disk_fault(url: URL) -> str | None:
    """Say what is wrong with the disk under a SQLite file, which SQLite itself may call a mere I/O error."""
    folder = Path(url.database or "").parent
    with suppress(OSError):
        if shutil.disk_usage(folder).free < LEAST_ROOM:
            return _FULL
        if not os.access(folder, os.W_OK):
            return _READ_ONLY
    return None


def _hang_up(connection: Any) -> None:
    """Free the thread that waits on this connection of the driver's."""
    with suppress(Exception), socket.socket(fileno=os.dup(connection.fileno())) as line:
        line.shutdown(socket.SHUT_RDWR)


def _parse(given: str) -> URL:
    if given.startswith("sqlite:///"):
        return URL.create("sqlite", database=given.removeprefix("sqlite:///"))
    try:
        if found := re.fullmatch("postgres(?:ql)?://([^/]*@)?([^/?]*)(.*)", given):
            user, hosts, rest = found.groups("")
            if "," not in hosts:
                return make_url(given).set(drivername="postgresql+psycopg")
            # SQLAlchemy takes several hosts only as parameters. Of those, the primary is the one to use.
            url = make_url(f"postgresql+psycopg://{user}{rest}")
            each = [make_url(f"postgresql://{host}") for host in hosts.split(",")]
            where = {"host": ",".join(e.host or "" for e in each), "port": ",".join(str(e.port or 5432) for e in each)}
            return url.set(query={"target_session_attrs": "read-write", **url.query, **where})
    except (exc.ArgumentError, ValueError):
        pass
    raise SettingsError("PERDURE_DATABASE_URL must look like postgresql://user:password@host:5432/database.")


def _shown(url: URL) -> str:
    """Spell the address with no password, and no parameter, since one may be a password."""
    where = {name: url.query[name] for name in ("host", "port") if name in url.query}
    return url.set(query=where).render_as_string(hide_password=True).replace("%2C", ",")


class _Sqlite(sqlite3.Connection):
    """Ends a transaction wholly. A half-read cursor would keep its snapshot, and a commit that fails its lock."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._cursors = WeakSet[sqlite3.Cursor]()

    def cursor(self, factory: Any = sqlite3.Cursor) -> Any:
        self._cursors.add(cursor := super().cursor(factory))
        return cursor

    def commit(self) -> None:
        try:
            super().commit()
        finally:
            self.rollback()

    def rollback(self) -> None:
        for cursor in list(self._cursors) if self._cursors else ():
            cursor.close()
        super().rollback()


def _sqlite(url: URL, *, writes: bool) -> Engine:
    engine = create_engine(url, connect_args={"timeout": TIMEOUT, "factory": _Sqlite}, hide_parameters=True)

    @event.listens_for(engine, "connect")
    def configure(connection: sqlite3.Connection, _: Any) -> None:
        connection.isolation_level = None
        # FULL, because a receipt that a power cut can undo would let a side effect run twice. On macOS only
        # `fullfsync` makes the drive write it.
        for pragma in ("synchronous = FULL", "fullfsync = ON", "secure_delete = ON", "foreign_keys = ON"):
            connection.execute(f"PRAGMA {pragma}")
        if writes:  # Each stream dirties two pages a commit. Hundreds would overflow the cache and the log every time.
            connection.executescript("PRAGMA cache_size = -16000; PRAGMA wal_autocheckpoint = 4000")

    # Not the "begin" event: with any listener, every statement pays for dispatching events.
    begin = "BEGIN IMMEDIATE" if writes else "BEGIN"
    engine.dialect.do_begin = lambda connection: connection.cursor().execute(begin)  # type: ignore[method-assign,assignment]
    return engine


def _postgres(url: URL, *, writes: bool) -> Engine:
    try:
        engine = create_engine(
            url,
            isolation_level="READ COMMITTED" if writes else "REPEATABLE READ",
            pool_size=THREADS,
            hide_parameters=True,
            connect_args={"connect_timeout": TIMEOUT, "tcp_user_timeout": 15_000},
        )
    except ImportError:
        raise SettingsError("PostgreSQL needs a driver: install perdure with its `postgres` extra.") from None
    timeouts = [f"{name} = '{value}'" for name, value in _TIMEOUTS.items() if name not in url.query.get("options", "")]

    @event.listens_for(engine, "connect", insert=True)
    def configure(connection: Any, record: Any) -> None:
        # A pooler makes up the process id that it greets a client with.
        backend = connection.execute("SELECT pg_backend_pid()").fetchone()[0]
        if backend == connection.info.backend_pid:
            record.info["backend"] = backend
            connection.execute("; ".join(f"SET {each}" for each in timeouts))
        else:
            connection.prepare_threshold = None
        connection.commit()

    @event.listens_for(engine, "before_cursor_execute")
    def configure_a_pooled_transaction(connection: Connection, cursor: Any, *_: Any) -> None:
        if backend_of(connection) is None and cursor.connection.info.transaction_status.name == "IDLE":
            cursor.execute("; ".join(f"SET LOCAL {each}" for each in timeouts))

    @event.listens_for(engine, "handle_error")
    def reconnect_after_a_failover(context: Any) -> None:
        is_read_only = getattr(context.original_exception, "sqlstate", None) == _READ_ONLY_TRANSACTION
        context.is_disconnect = context.is_disconnect or is_read_only

    return engine


def backend_of(connection: Connection) -> int | None:
    """Return PostgreSQL's process for this connection. Behind a pooler, each transaction may get another: None."""
    return connection.info.get("backend")
