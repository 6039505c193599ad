"""On PostgreSQL, a lost connection and the notifications lost with it are recovered from."""

import asyncio
import threading

import psycopg

from tests.project import first, log_of
from tests.scripted_model import say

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
