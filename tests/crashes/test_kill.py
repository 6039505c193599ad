"""After `kill -9`, a turn goes on from its last receipt."""

import asyncio
import signal
import threading

import psutil
import pytest
from temporalio.activity import ActivityCancellationDetails
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.testing import ActivityEnvironment

from perdure.activities.services import attempting
from tests.project import eventually, first, is_gone, kinds_of, messages_of, results_of, settled
from tests.scripted_model import call, calls, say
from tests.turns.test_delegation import team

BUILD = "echo $$ >> ledger; echo started; until [ -e go ]; do sleep 0.05; done; echo finished"


async def test_finished_steps_stay_and_the_cut_off_text_is_withdrawn(client, project, model, ledger):
    model.script(call("shell", command="echo once >> ledger"), say("Lost words", hold=threading.Event()), say("Done."))
    worker = project.worker()
    turn = await client.start("Go.")
    await first(client, turn, "TEXT_MESSAGE_CONTENT")

    worker.kill()
    assert turn.id in project.worker().log.read_text()

    assert (await settled(client, turn)).answer == "Done." and ledger() == ["once"]
    assert len(model.requests) == 3 and model.requests[2].raw == model.requests[1].raw
    assert "message_discarded" in await kinds_of(client, turn)
    assert "Lost" not in str(await messages_of(client, turn))


async def test_a_command_outlives_its_worker_and_the_next_one_attaches(client, project, next_worker, model, ledger):
    model.script(call("shell", command=BUILD), say("Built."))
    worker = project.worker()
    turn = await client.start("Go.")
    await eventually(ledger)

    worker.kill()
    await next_worker()
    (project.folder / "go").touch()

    assert (await settled(client, turn)).answer == "Built." and len(ledger()) == 1
    assert "started\nfinished" in (await results_of(client, turn))[0]


async def test_a_worker_on_another_machine_reports_the_command_as_unknown(client, project, next_worker, model, ledger):
    model.script(call("shell", command=BUILD), say("I will check."))
    worker = project.worker()
    turn = await client.start("Go.")
    await eventually(ledger)

    worker.kill()
    await next_worker(home=project.root / "elsewhere", database_url=project.settings().store_url)

    assert (await settled(client, turn)).answer == "I will check." and len(ledger()) == 1
    assert "unknown" in (await results_of(client, turn))[0]


async def test_a_stop_reaches_a_command_whose_worker_is_dead(client, project, model, ledger):
    model.script(call("shell", command=BUILD))
    worker = project.worker()
    turn = await client.start("Go.")
    await first(client, turn, "tool_progress")
    worker.kill()

    assert await client.stop(turn.id)

    [result] = await results_of(client, turn)
    assert "interrupted" in result and "started" in result
    await eventually(lambda: is_gone(int(ledger()[0])))


async def test_an_idempotent_tool_runs_again_with_the_same_key(client, project, model, ledger):
    model.script(call("fatal_once"), say("Done."))
    worker = project.worker()
    turn = await client.start("Go.")
    await asyncio.to_thread(worker.wait)

    project.worker()

    assert (await settled(client, turn)).answer == "Done." and await results_of(client, turn) == ["survived"]
    assert len(ledger()) == 2 and len(set(ledger())) == 1


async def test_a_tool_that_kills_its_host_never_runs_twice_and_three_pause_the_turn(client, project, model, ledger):
    model.script(call("fatal", n=1), calls(("fatal", {"n": 2}), ("fatal", {"n": 3})), say("Gave up."))
    turn = await client.start("Go.")
    for _ in range(3):
        await asyncio.to_thread(project.spawn("worker").wait, 60)

    project.worker()

    assert (await settled(client, turn)).pause_reason == "unknown_outcome"
    assert len(ledger()) == len(set(ledger())) == 3 and len(model.requests) == 2
    assert "unknown" in model.requests[1].messages[-1]["content"]
    assert (await settled(client, await client.retry(turn.id))).answer == "Gave up."


async def test_a_turn_accepted_just_before_its_caller_died_is_started_by_the_sweeper(
    prompt_sweep, client, next_worker, model
):
    model.script(say("Found."))
    client._store.after_commit = None  # the process dies between its commit and its word to Temporal
    turn = await client.start("Go.")

    await next_worker()

    assert (await settled(client, turn)).answer == "Found."


async def test_a_frozen_workers_call_may_still_be_running_and_its_late_result_is_shown(
    client, project, next_worker, model, ledger
):
    model.script(call("slow_write"), call("sleep", seconds=3600), say("It went through."))
    frozen = project.worker()
    turn = await client.start("Pay.")
    await eventually(ledger)
    frozen.send_signal(signal.SIGSTOP)
    await next_worker()
    told = await first(client, turn, "TOOL_CALL_RESULT")
    assert "may still be running" in told.content and "do not repeat" in told.content
    await first(client, turn, "tool_started", after=told.id)
    (project.folder / "go").touch()
    frozen.send_signal(signal.SIGCONT)
    done = await client.result(turn.id)
    assert [(late.tool, late.content) for late in done.late_results] == [("slow_write", "held")]
    assert "has now finished" in model.requests[2].messages[-1]["content"] and len(ledger()) == 1


async def test_a_worker_that_thaws_does_not_ask_for_a_stored_reply(client, project, next_worker, model):
    model.respond = lambda request: call("sleep", seconds=3600)
    frozen = project.worker(variables={"FREEZE": "1"})
    turn = await client.start("Go.", agent="freezer")
    await eventually(lambda: psutil.Process(frozen.pid).status() == psutil.STATUS_STOPPED)
    await next_worker()
    await first(client, turn, "tool_started")

    frozen.send_signal(signal.SIGCONT)
    frozen.terminate()
    await eventually(lambda: frozen.poll() is not None)

    assert len(model.requests) == 1 and "Traceback" not in frozen.log.read_text()


@pytest.mark.parametrize("why", ["worker_shutdown", "timed_out", "not_found"])
async def test_an_attempt_that_temporal_has_given_up_on_ends_as_no_crash(why):
    async def attempt():
        async with attempting(None):
            env.cancel(ActivityCancellationDetails(**{why: True}))
            await asyncio.Future()

    env = ActivityEnvironment()
    with pytest.raises(ApplicationError) as raised:
        await env.run(attempt)
    assert raised.value.category == ApplicationErrorCategory.BENIGN


async def test_each_kind_of_wait_survives_a_kill_inside_a_child(client, project, next_worker, model, ledger):
    waits = {"tool": call("start_and_wait"), "sleep": call("sleep", seconds=5), "approval": call("list_files")}
    team(
        model,
        lambda request: waits[request.messages[0]["content"]] if len(request.messages) == 1 else say("Over."),
        waits,
    )
    worker = project.worker(approvals={"list_files": "ask"})
    turn = await client.start("Go.")

    async def all_wait():
        found = await client.turn(turn.id)
        return found.questions and len(model.requests) == 4 and found.approvals

    [approval] = await eventually(all_wait)
    worker.kill()
    await client.answer(turn.id, "done", "Yes.")
    await client.approve(turn.id, approval.id)
    await next_worker()
    assert await results_of(client, await client.result(turn.id)) == ["Over."] * 3 and len(ledger()) == 1


async def test_a_killed_workers_call_is_handed_on_without_waiting_for_a_timeout(
    each_database, client, project, next_worker, model
):
    model.script(say("Lost words", hold=threading.Event()), say("Done."))
    worker = project.worker()
    turn = await client.start("Go.")
    await first(client, turn, "TEXT_MESSAGE_CONTENT")
    await next_worker(**({"home": project.root / "elsewhere"} if each_database == "postgres" else {}))

    worker.kill()

    assert (await settled(client, turn)).answer == "Done."
    history = await (await project.workflow(turn.id)).fetch_history()
    failures = [event.activity_task_started_event_attributes.last_failure.message for event in history.events]
    assert [each for each in failures if each] == ["The worker was lost."]
