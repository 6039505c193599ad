"""A kept connection is fit for its next transaction, whatever befell the last one or the server."""

import asyncio
import gc
import socket
import sqlite3
import threading
import weakref
from contextlib import closing
from functools import partial

import psutil
import psycopg
import pytest
from sqlalchemy import event, exc, text

from perdure import Conflict, Unavailable
from perdure.store import database
from perdure.store.turns import Route
from perdure.turns import admission
from perdure.types.requests import TurnRequest
from tests.project import eventually, finish, first, log_of
from tests.scripted_model import say
from tests.servers import Postgres

pytestmark = pytest.mark.no_temporal

OTHERS = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = current_database() AND pid <> %s"


async def test_a_reader_misses_nothing_when_every_connection_is_cut(project, postgres, model):
    url = project.values["database_url"] = postgres.new_database()
    release = threading.Event()
    model.script(say("One two three.", hold=release))
    async with project.client() as worker, project.client(worker=False) as client:
        turn = await worker.start("Go.")
        reader = asyncio.create_task(log_of(client, turn))
        await first(client, turn, "TEXT_MESSAGE_CONTENT")

        with psycopg.connect(url, autocommit=True) as connection:
            assert connection.execute(OTHERS, [connection.info.backend_pid]).rowcount > 2
        release.set()

        assert await reader == await log_of(worker, turn)
        assert (await client.turn(turn.id)).answer == "One two three." and len(model.requests) == 1


async def test_a_frozen_server_gives_callers_an_error_and_is_used_again_once_it_thaws(project, tmp_path, monkeypatch):
    monkeypatch.setattr(database, "DEADLINE", 1)
    with Postgres(tmp_path / "postgres") as postgres:
        project.values["database_url"] = postgres.new_database()
        async with project.client(worker=False) as client:
            turn = await client.start("Go.")
            await client.turn(turn.id)
            server = psutil.Process(postgres.process.pid)
            frozen = [server, *server.children()]
            try:
                for each in frozen:
                    each.suspend()
                for call in (client.turn(turn.id), client.start("More.")):
                    with pytest.raises(Unavailable, match="has not answered"):
                        await call
            finally:
                for each in frozen:
                    each.resume()
            monkeypatch.undo()
            assert (await client.turn(turn.id)).id == turn.id
        async with project.client(worker=False) as later:  # the first has waited for its threads
            assert [each.id for each in (await later.turns()).items] == [turn.id]


async def test_a_primary_that_is_read_only_for_a_while_is_waited_out(project, postgres, model, caplog):
    url = project.values["database_url"] = postgres.new_database()
    release = threading.Event()
    model.script(say("Said once.", hold=release))
    async with project.client() as client:
        turn = await client.start("Go.")
        await first(client, turn, "TEXT_MESSAGE_CONTENT")
        with psycopg.connect(url, autocommit=True) as connection:
            alter = f"ALTER DATABASE {connection.info.dbname} SET default_transaction_read_only = "
            connection.execute(alter + "on")
            connection.execute(OTHERS, [connection.info.backend_pid])
            release.set()
            await eventually(lambda: "read-only transaction" in caplog.text)
            connection.execute(alter + "off")
        assert (await client.result(turn.id)).answer == "Said once." and len(model.requests) == 1


async def test_a_transaction_that_is_stuck_in_one_conversation_holds_up_no_other(project, postgres, model):
    project.values["database_url"] = postgres.new_database()
    model.respond = lambda request: say("A few words.", delay=0.03)
    stuck, release = threading.Event(), threading.Event()

    def accept_and_freeze(tx):
        to = admission.Admission(Route("", project.values["task_queue"]), lambda *_: None)
        admission.accept(tx, to, TurnRequest(message="Frozen."))
        stuck.set()
        release.wait(60)
        raise Conflict

    async with project.client() as client, project.client(worker=False) as other:
        frozen = asyncio.create_task(other._store.write(accept_and_freeze))
        await eventually(stuck.is_set)
        try:
            assert (await finish(client)).answer == "A few words." and not frozen.done()
        finally:
            release.set()
            await asyncio.gather(frozen, return_exceptions=True)


async def test_the_loser_of_a_deadlock_runs_again(project, postgres):
    both_hold_one, attempts = threading.Barrier(2, timeout=60), []

    def lock_in_order(connection, mine, theirs):
        attempts.append(mine)
        connection.execute(text(f"SELECT pg_advisory_xact_lock({mine})"))
        if len(attempts) <= 2:
            both_hold_one.wait()
        connection.execute(text(f"SELECT pg_advisory_xact_lock({theirs})"))
        return mine

    with closing(database.Database(project.settings(database_url=postgres.new_database()))) as store:
        racing = [store.transact(partial(lock_in_order, mine=n, theirs=3 - n), writes=True) for n in (1, 2)]
        assert await asyncio.gather(*racing) == [1, 2] and len(attempts) == 3


async def test_of_several_hosts_the_one_that_is_up_is_used(project, postgres, model):
    model.script(say("Done."))
    with socket.socket() as down:
        down.bind(("127.0.0.1", 0))
        url = postgres.new_database().replace("@", f":a-long%40password@127.0.0.1:{down.getsockname()[1]},")
        async with project.client(database_url=f"{url}?application_name=ours") as client:
            assert (await finish(client)).answer == "Done."
            assert "password" not in client._store.database.where
            assert await client._store.write(lambda tx: tx.run(text("SHOW lock_timeout")).scalar()) == "5s"


@pytest.fixture
def on_sqlite(project, tmp_path):
    store = database.Database(project.settings(home=tmp_path))
    with closing(store), closing(sqlite3.connect(store.url.database, timeout=0, isolation_level=None)) as other:
        other.execute("PRAGMA journal_mode = WAL")
        other.execute("CREATE TABLE t (id INTEGER PRIMARY KEY, up REFERENCES t DEFERRABLE INITIALLY DEFERRED)")
        other.execute("INSERT INTO t (id) VALUES (1), (2), (3)")
        yield store, other


async def test_a_commit_that_fails_keeps_no_lock(on_sqlite):
    store, other = on_sqlite
    with pytest.raises(exc.IntegrityError):
        await store.transact(lambda db: db.execute(text("INSERT INTO t VALUES (4, 99)")), writes=True)
    other.execute("INSERT INTO t (id) VALUES (4)")


@pytest.mark.parametrize("writes", [False, True])
async def test_work_that_fails_among_its_rows_leaves_no_old_snapshot(on_sqlite, writes):
    def fail_at_the_first_row(connection):
        rows = connection.execute(text("SELECT id FROM t"))
        raise ValueError(rows.fetchone())

    store, other = on_sqlite
    with pytest.raises(ValueError, match="1") as _holds_the_rows:
        await store.transact(fail_at_the_first_row, writes=writes)
    other.execute("INSERT INTO t (id) VALUES (4)")
    assert await store.transact(lambda db: db.scalar(text("SELECT count(*) FROM t")), writes=writes) == 4


async def test_what_a_transaction_was_given_is_freed_without_the_collector(on_sqlite):
    work = partial(lambda db: None)
    given = weakref.ref(work)
    gc.disable()
    try:
        await on_sqlite[0].transact(work, writes=True)
        del work
        await eventually(lambda: given() is None)
    finally:
        gc.enable()


async def test_once_one_connection_has_not_answered_the_others_are_made_anew(project, postgres, monkeypatch):
    all_busy = threading.Barrier(database.THREADS, timeout=60)

    def backend(connection, wait=lambda: None):
        wait()
        return connection.scalar(text("SELECT pg_backend_pid()"))

    with closing(database.Database(project.settings(database_url=postgres.new_database()))) as store:
        each = [store.transact(partial(backend, wait=all_busy.wait), writes=False) for _ in range(database.THREADS)]
        frozen = [psutil.Process(pid) for pid in await asyncio.gather(*each)]
        try:
            for process in frozen:
                process.suspend()
            with monkeypatch.context() as patch, pytest.raises(Unavailable, match="has not answered"):
                patch.setattr(database, "DEADLINE", 0.5)
                await store.transact(backend, writes=False)
            assert await store.transact(backend, writes=False) not in [process.pid for process in frozen]
        finally:
            for process in frozen:
                process.resume()


async def test_giving_up_on_a_reconnection_does_not_connect_on_the_event_loop(project, postgres, monkeypatch):
    url, connecting, release = postgres.new_database(), [], threading.Event()

    def stall(*_):
        connecting.append(threading.current_thread().name)
        if len(connecting) == 1:
            release.wait(60)

    with closing(database.Database(project.settings(database_url=url))) as store:
        ask = partial(store.transact, lambda db: db.scalar(text("SELECT 1")), writes=False)
        await ask()
        with psycopg.connect(url, autocommit=True) as connection:
            connection.execute(OTHERS.replace("(pid)", "(pid, 60000)"), [connection.info.backend_pid])
        event.listen(store.reader, "do_connect", stall)
        monkeypatch.setattr(database, "DEADLINE", 0.5)
        with pytest.raises(Unavailable, match="has not answered"):
            await ask()
        release.set()
    assert connecting == ["perdure-store"]


async def test_work_that_comes_as_the_store_closes_is_not_left_waiting(on_sqlite, monkeypatch):
    store, start = on_sqlite[0], threading.Thread.start
    closer = threading.Thread(target=store.close)

    def start_and_be_overtaken(thread):
        start(thread)
        start(closer)
        closer.join(0.1)

    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", start_and_be_overtaken)
        work = asyncio.create_task(store.transact(lambda db: None, writes=False))
        await asyncio.sleep(0)
    assert work in (await asyncio.wait([work], timeout=20))[0]
