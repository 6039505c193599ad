"""A long turn moves to a new run between steps, and nobody notices. This server suggests it after every step."""

import asyncio

import pytest

from tests.project import eventually, finish, kinds_of, messages_of, results_of, settled
from tests.scripted_model import call, fail, say
from tests.servers import Temporal
from tests.turns.test_delegation import team


@pytest.fixture(scope="module")
def temporal(tmp_path_factory):
    eager = [
        "limit.historyCount.suggestContinueAsNew=10",
        # By default, no new run and no timer comes sooner than a second.
        'history.workflowIdReuseMinimalInterval="100ms"',
        'history.timerProcessorMaxTimeShift="100ms"',
    ]
    with Temporal(tmp_path_factory.mktemp("temporal"), dynamic_config=eager) as server:
        yield server


async def is_a_later_run(project, turn):
    history = await (await project.workflow(turn.id)).fetch_history()
    return bool(history.events[0].workflow_execution_started_event_attributes.continued_execution_run_id)


async def test_the_turn_keeps_its_id_stream_approvals_and_step_limit(client, project, model):
    model.respond = lambda request: call("write_file", path="n", content="x" * len(request.messages))

    turn = await finish(client, approval="ask", max_steps=6)
    for always in (False, False, True):
        turn = await settled(client, await client.approve(turn.id, turn.approvals[0].id, always=always))

    assert turn.end_reason == "limit" and len(await results_of(client, turn)) == len(model.requests) == 6
    kinds = await kinds_of(client, turn)
    assert [kinds.count(kind) for kind in ("RUN_STARTED", "approval_requested", "RUN_FINISHED")] == [1, 3, 1]
    assert await is_a_later_run(project, turn)


async def test_no_signal_is_lost_at_a_boundary(client, project, model):
    model.respond = lambda request: say("Over.") if "Enough." in str(request.messages) else call("list_files")
    turn = await client.start("Go.")
    workflow = await project.workflow(turn.id)

    for n in range(12):
        await workflow.signal("steer", f"Message {n}.")
        await asyncio.sleep(0.013 * n)
        if n % 3 == 0:
            await workflow.signal("shutdown")
            assert (await settled(client, turn)).pause_reason == "shutdown"
            await client.resume(turn.id)
    await workflow.signal("steer", "Enough.")

    assert (await settled(client, turn)).answer == "Over." and await is_a_later_run(project, turn)
    said = [message.content for message in await messages_of(client, turn) if message.role == "user"]
    said = [text for text in said if not text.startswith("[perdure] You have made the same calls")]
    assert sorted(said) == sorted(["Go.", "Enough.", *(f"Message {n}." for n in range(12))])


async def test_a_bare_stop_signal_is_never_lost_at_a_boundary(client, project, model):
    model.respond = lambda request: call("list_files")

    async def stop_after(seconds):
        turn = await client.start("Go.", max_steps=0)
        await asyncio.sleep(seconds)
        await (await project.workflow(turn.id)).signal("stop")
        return (await settled(client, turn)).status

    assert await asyncio.gather(*(stop_after(0.5 + 0.13 * n) for n in range(8))) == ["stopped"] * 8


async def test_a_turn_that_only_pauses_and_retries_also_moves_to_new_runs(project, model):
    model.respond = lambda request: fail(503, "down")
    async with project.client(retry_for=0, retry_paused_after=0.1) as client:
        turn = await client.start("Go.")
        await eventually(lambda: len(model.requests) > 5)
        assert len((await (await project.workflow(turn.id)).fetch_history()).events) < 40
        model.respond = lambda request: say("Back.")
        assert (await client.result(turn.id)).answer == "Back." and await is_a_later_run(project, turn)


async def test_a_child_outlives_its_parents_run(client, project, model):
    team(model, lambda request: call("shell", command="true") if len(request.messages) == 1 else say("Helped."))
    turn = await finish(client, approval="ask")
    assert await is_a_later_run(project, turn)
    assert (await settled(client, await client.approve(turn.id, turn.approvals[0].id))).answer == "All done."
    assert await results_of(client, turn) == ["Helped."]


async def test_a_question_and_a_sleep_are_carried_to_the_next_run(client, project, model):
    model.script(call("ask_user", question="Which?"), call("sleep", seconds=1), say("Done."))
    turn = await finish(client, tools=["ask_user", "sleep"])
    workflow = await project.workflow(turn.id)
    asked_in = (await workflow.describe()).run_id

    async def has_moved():
        await workflow.signal("wake")
        return (await workflow.describe()).run_id != asked_in

    await eventually(has_moved)
    await workflow.signal("answer", {"value": "That one."})
    assert await results_of(client, await client.result(turn.id)) == ["That one.", "Slept for 1 s."]
