"""How a connection to SQLite or PostgreSQL is made and set up."""

import re
import sqlite3
from typing import Any

from sqlalchemy import URL, Connection, Engine, create_engine, event, exc, make_url

from perdure.errors import SettingsError

PATIENCE = 5
"""Seconds to wait for a thread, a connection or a lock before the store counts as away."""
THREADS = 4
READ_ONLY = "25006"
# A process that freezes in a transaction must not keep its conversation's lock.
_TIMEOUTS = {"lock_timeout": f"{PATIENCE}s", "idle_in_transaction_session_timeout": "30s"}


def parse(given: str) -> URL:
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


def shown(url: URL) -> str:
    """With no password, and no parameter, since one may be a password."""
    where = {name: url.query[name] for name in ("host", "port") if name in url.query}
    return url.set(query=where).render_as_string(hide_password=True).replace("%2C", ",")


def sqlite(url: URL, *, writes: bool) -> Engine:
    engine = create_engine(url, connect_args={"timeout": PATIENCE}, hide_parameters=True)

    @event.listens_for(engine, "connect")
    def configure(connection: sqlite3.Connection, _: Any) -> None:
        connection.isolation_level = None
        # FULL, because a receipt that a power cut can undo would let a side effect run twice.
        connection.executescript("PRAGMA synchronous = FULL; PRAGMA secure_delete = ON")

    # Not the "begin" event: with any listener, every statement pays for dispatching events.
    begin = "BEGIN IMMEDIATE" if writes else "BEGIN"
    engine.dialect.do_begin = lambda connection: connection.cursor().execute(begin)  # type: ignore[method-assign,assignment]
    return engine


def postgres(url: URL, *, writes: bool) -> Engine:
    try:
        engine = create_engine(
            url,
            isolation_level="READ COMMITTED" if writes else "REPEATABLE READ",
            pool_size=THREADS,
            hide_parameters=True,
            connect_args={"connect_timeout": PATIENCE, "tcp_user_timeout": 15_000},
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
        is_read_only = getattr(context.original_exception, "sqlstate", None) == READ_ONLY
        context.is_disconnect = context.is_disconnect or is_read_only

    return engine


def backend_of(connection: Connection) -> int | None:
    """PostgreSQL's process for this connection. Behind a pooler there is none: each transaction may get another."""
    return connection.info.get("backend")
