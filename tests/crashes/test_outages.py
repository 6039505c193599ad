"""Temporal or the store going away is waited out."""

import asyncio
import threading

import pytest

from perdure import Unavailable
from tests.project import eventually, is_gone, kinds_of, results_of, settled
from tests.scripted_model import call, say
from tests.servers import Postgres, Temporal


@pytest.mark.long
async def test_a_minute_without_temporal_or_the_store_repeats_nothing(project, model, ledger, tmp_path):
    release = threading.Event()
    replies = {"Act.": call("slow_write"), "Talk.": say("Said once.", hold=release), "held": say("Done.")}
    model.respond = lambda request: replies[request.messages[-1]["content"]]
    with Temporal(tmp_path / "temporal") as temporal, Postgres(tmp_path / "postgres") as postgres:
        project.values |= {"temporal_address": temporal.address, "database_url": postgres.new_database()}
        worker = project.worker()
        async with project.client(worker=False) as client:
            acting = await client.start("Act.")
            reader = asyncio.create_task(kinds_of(client, acting))
            await eventually(ledger)
            talking = await client.start("Talk.")
            await eventually(lambda: len(model.requests) == 2)

            temporal.kill()
            postgres.kill()
            (project.folder / "go").touch()
            release.set()
            with pytest.raises(Unavailable):
                await client.start("Refused.")
            await asyncio.sleep(55)
            postgres.start()
            await asyncio.sleep(5)
            temporal.start()

            assert (await reader)[-1] == "RUN_FINISHED"
            assert [(await settled(client, turn)).answer for turn in (acting, talking)] == ["Done.", "Said once."]
            assert await results_of(client, acting) == ["held"] and len(ledger()) == 1
            assert [request.messages[-1]["content"] for request in model.requests].count("Act.") == 1
            assert len((await client.turns()).items) == 2
    assert "Traceback" not in worker.log.read_text()


@pytest.mark.long
async def test_a_connection_that_temporal_renews_is_no_outage(project, tmp_path):
    with Temporal(tmp_path / "temporal", dynamic_config=['frontend.keepAliveMaxConnectionAge="200ms"']) as temporal:
        async with project.client(worker=False, temporal_address=temporal.address) as client:

            async def keep_checking():
                for _ in range(100):
                    await client.check()

            assert await asyncio.gather(*(keep_checking() for _ in range(32)), return_exceptions=True) == [None] * 32


async def test_a_stop_works_while_temporal_is_down_and_reaches_the_workflow_later(project, model, ledger, tmp_path):
    model.script(call("shell", command="echo $$ >> ledger; sleep 600"))
    with Temporal(tmp_path / "temporal") as temporal:
        async with project.client(temporal_address=temporal.address, shutdown_grace=0) as client:
            turn = await client.start("Go.")
            [pid] = await eventually(ledger)
            temporal.kill()
            assert await client.stop(turn.id)
            await eventually(lambda: is_gone(int(pid)))
            assert "interrupted" in (await results_of(client, turn))[0]
            temporal.start()
            project.values["temporal_address"] = temporal.address
            assert (await (await project.workflow(turn.id)).result())["end_reason"] == "stopped"
