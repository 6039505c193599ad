"""SIGTERM moves turns to the next worker. It never stops one."""

import asyncio
import threading

import pytest

from perdure.tools import shell
from tests.project import eventually, finish, first, results_of, settled
from tests.scripted_model import call, say

BUILD = "echo once >> ledger; until [ -e go ]; do sleep 0.05; done; echo finished"


async def drain(client, worker):
    """Send SIGTERM, and wait until the worker has stopped taking work."""
    worker.terminate()

    async def is_draining():
        return (await client.status()).workers == 0

    await eventually(is_draining)


async def test_repeatable_calls_get_the_grace_and_the_next_worker_says_what_it_picked_up(
    client, project, model, ledger
):
    model.script(say("Lost", hold=threading.Event()), call("slow_read"), say("Done."), say("Done."))
    worker = project.worker(shutdown_grace=0.5)
    talking = await client.start("Talk.")
    await first(client, talking, "TEXT_MESSAGE_CONTENT")
    reading = await client.start("Read.")
    await eventually(ledger)

    worker.terminate()

    assert await asyncio.to_thread(worker.wait) == 0
    assert [(await client.turn(turn.id)).status for turn in (talking, reading)] == ["running", "running"]
    (project.folder / "go").touch()
    said = project.worker().log.read_text()
    assert talking.id in said and reading.id in said
    assert [(await settled(client, turn)).answer for turn in (talking, reading)] == ["Done.", "Done."]
    assert len(ledger()) == 2 and await results_of(client, reading) == ["held"]


async def test_a_tool_with_side_effects_is_waited_for_and_nothing_new_starts(
    client, project, next_worker, model, ledger
):
    model.script(call("slow_write"), say("Done."))
    worker = project.worker(shutdown_grace=0)
    turn = await client.start("Go.")
    await eventually(ledger)

    await drain(client, worker)
    await asyncio.sleep(1)
    assert worker.poll() is None
    (project.folder / "go").touch()

    assert await asyncio.to_thread(worker.wait) == 0 and len(model.requests) == 1
    await next_worker()
    assert (await settled(client, turn)).answer == "Done."
    assert len(ledger()) == 1 and await results_of(client, turn) == ["held"]


async def test_a_second_sigterm_leaves_at_once(client, project, model, ledger):
    model.script(call("slow_write"))
    worker = project.worker()
    turn = await client.start("Go.")
    await eventually(ledger)
    await drain(client, worker)
    await asyncio.sleep(0.2)  # an instant repeat counts as the same signal

    worker.terminate()

    await asyncio.to_thread(worker.wait, 30)
    assert (await client.turn(turn.id)).status == "running"


async def test_a_command_is_left_running_for_the_next_worker(client, project, next_worker, model, ledger):
    model.script(call("shell", command=BUILD), say("Done."))
    worker = project.worker()
    turn = await client.start("Go.")
    await eventually(ledger)

    worker.terminate()
    assert await asyncio.to_thread(worker.wait) == 0
    (project.folder / "go").touch()
    await next_worker()

    assert (await settled(client, turn)).answer == "Done."
    assert ledger() == ["once"] and "finished" in (await results_of(client, turn))[0]


async def test_a_command_that_is_about_to_start_is_started_before_it_is_left(
    client, project, next_worker, model, ledger, monkeypatch
):
    prepare, is_preparing, may_go_on = shell._prepare, threading.Event(), threading.Event()

    def slowly(*args):
        is_preparing.set()
        may_go_on.wait()
        return prepare(*args)

    monkeypatch.setattr(shell, "_prepare", slowly)
    model.script(call("shell", command=BUILD), say("Done."))
    async with project.client(shutdown_grace=0):
        turn = await client.start("Go.")
        await eventually(is_preparing.is_set)
        asyncio.get_running_loop().call_later(1, may_go_on.set)
    (project.folder / "go").touch()
    await next_worker()

    assert (await settled(client, turn)).answer == "Done."
    assert (await results_of(client, turn), ledger()) == (["finished\n"], ["once"])


async def test_in_a_container_a_drain_waits_for_commands(client, project, model, ledger):
    model.script(call("shell", command=BUILD))
    worker = project.worker(shutdown_grace=0, drain_waits_for_commands=True)
    turn = await client.start("Go.")
    await eventually(ledger)

    await drain(client, worker)
    await asyncio.sleep(1)
    assert worker.poll() is None
    (project.folder / "go").touch()

    assert await asyncio.to_thread(worker.wait) == 0
    assert "finished" in (await first(client, turn, "TOOL_CALL_RESULT")).content


@pytest.mark.long
async def test_a_sync_tool_that_blocks_for_a_minute_runs_once_while_other_turns_go_on(client, project, model, ledger):
    model.script(call("slow_read"), say("Meanwhile."), say("At last."))
    project.worker()
    blocked = await client.start("Block.")
    await eventually(ledger)

    assert (await finish(client)).answer == "Meanwhile."
    await asyncio.sleep(60)
    [activity] = (await (await project.workflow(blocked.id)).describe()).raw_description.pending_activities
    (project.folder / "go").touch()

    assert (await settled(client, blocked)).answer == "At last." and len(ledger()) == activity.attempt == 1
