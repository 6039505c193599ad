"""A stop keeps the work, in every state and whoever sends it."""

import asyncio
import threading

import pytest

import perdure
from perdure.types.messages import unpaired
from tests.project import eventually, finish, first, is_gone, kinds_of, log_of, messages_of, results_of, roles_of
from tests.scripted_model import call, calls, fail, say

NEVER = threading.Event()


@pytest.fixture(params=["client", "signal", "cancel"])
def stop(request, project):
    async def stop(client, turn):
        if request.param == "client":
            assert await client.stop(turn.id)
        else:
            workflow = await project.workflow(turn.id)
            await (workflow.signal("stop") if request.param == "signal" else workflow.cancel())
        turn = await client.result(turn.id)
        assert (turn.status, turn.checkpoint, turn.answer) == ("stopped", None, None)
        assert (await log_of(client, turn))[-1].outcome == {"type": "cancelled"}
        return turn

    return stop


async def test_a_stop_after_the_tool_has_returned_leaves_user_assistant_tool(client, project, model, stop):
    model.script(call("list_files"), say("", hold=NEVER))
    turn = await client.start("Go.")
    await eventually(lambda: len(model.requests) == 2)

    await stop(client, turn)

    assert await roles_of(client, turn) == ["user", "assistant", "tool"]
    await eventually(lambda: model.requests[1].closed)
    workflow = await project.workflow(turn.id)

    async def closed():
        return (await workflow.describe()).status.name in ("COMPLETED", "CANCELED")

    await eventually(closed)
    assert await workflow.query("checkpoint") is None
    assert await client.stop(turn.id) is False


async def test_the_text_so_far_is_kept_and_the_next_turn_sees_it(each_database, client, model):
    model.script(say("Half", reasoning="Hm.", hold=NEVER), say("The rest."))
    turn = await client.start("Go.", conversation_id="c")
    await first(client, turn, "TEXT_MESSAGE_CONTENT")

    await client.stop(turn.id)
    await finish(client, "Go on.", conversation_id="c")

    assert [message["content"] for message in model.requests[1].messages] == ["Go.", "Half", "Go on."]
    assert (await kinds_of(client, turn))[-4:] == [
        "TEXT_MESSAGE_END",
        "stream_draining",
        "conversation_saved",
        "RUN_FINISHED",
    ]


async def test_each_call_says_how_far_it_got_and_the_whole_process_group_ends(client, project, model, stop):
    command = "sleep 600 & echo $! > pid; echo so far; wait"
    model.script(calls(*[("shell", {"command": each}) for each in ("echo done", command, "touch late")]))
    turn = await client.start("Go.")
    async for event in client.events(turn.id):
        if event.kind == "tool_progress" and "so far" in event.value["text"]:
            break

    await stop(client, turn)

    finished, interrupted, never = await results_of(client, turn)
    assert "done" in finished and "interrupted" in interrupted and "so far" in interrupted and "never started" in never
    await eventually(lambda: is_gone(int((project.folder / "pid").read_text())))
    assert not (project.folder / "late").exists()


async def test_a_waiting_turn_stops(client, model, stop):
    model.script(call("shell", command="true"))
    turn = await stop(client, await finish(client, approval="ask"))
    assert turn.approvals == [] and "never started" in (await results_of(client, turn))[0]


async def test_a_paused_turn_stops(client, model, stop):
    model.script(call("list_files"), fail(401))
    turn = await stop(client, await finish(client))
    assert (turn.pause_reason, turn.error) == (None, None)
    assert await roles_of(client, turn) == ["user", "assistant", "tool"]


async def test_a_turn_between_retries_stops_without_its_withdrawn_text(client, model, stop):
    model.script(say("Withdrawn words", cut=True, delay=0.05), fail(429, headers={"retry-after": "60"}))
    turn = await client.start("Go.")
    await first(client, turn, "retrying", after=(await first(client, turn, "retrying")).id)
    assert await roles_of(client, await stop(client, turn)) == ["user"]


async def test_a_queued_turn_stops_and_saves_nothing(client, model, stop):
    release = threading.Event()
    model.script(say("First.", hold=release))
    ahead = await client.start("One", conversation_id="c")

    turn = await stop(client, await client.start("Two", conversation_id="c"))
    release.set()

    assert await kinds_of(client, turn) == ["RUN_STARTED", "stream_draining", "RUN_FINISHED"]
    assert await roles_of(client, await client.result(ahead.id)) == ["user", "assistant"]


async def test_a_stop_that_races_the_last_token_saves_the_text_once(client, model):
    async def race(delay):
        release = holds[delay] = threading.Event()
        turn = await client.start(str(delay))
        await first(client, turn, "TEXT_MESSAGE_CONTENT")
        release.set()
        await asyncio.sleep(delay)
        stopped = await client.stop(turn.id)
        assert (await client.result(turn.id)).status == ("stopped" if stopped else "completed")
        assert [message.content for message in await messages_of(client, turn)] == [str(delay), "All"]
        kinds = await kinds_of(client, turn)
        assert (kinds.count("TEXT_MESSAGE_END"), kinds.count("RUN_FINISHED")) == (1, 1)

    holds = {}
    model.respond = lambda request: say("All", hold=holds[float(request.messages[0]["content"])])
    for n in range(12):
        await race(n * 0.004)


async def test_a_tool_hears_of_the_stop(project, model):
    heard = threading.Event()

    @perdure.tool
    def patient(context: perdure.ToolContext) -> None:
        """Wait."""
        context.progress("begun")
        if context.stopping.wait(60):
            heard.set()

    model.script(call("patient"))
    async with project.client(tools=[patient]) as client:
        turn = await client.start("Go.")
        await first(client, turn, "tool_progress")
        await client.stop(turn.id)
        await eventually(heard.is_set)
        assert "begun" in (await results_of(client, turn))[0]


async def test_a_terminated_turn_is_swept_up(prompt_sweep, each_database, client, project, model):
    model.script(call("list_files"), say("Half", hold=NEVER), say("Free."))
    turn = await client.start("Go.", conversation_id="c")
    await first(client, turn, "TEXT_MESSAGE_CONTENT")
    behind = await client.start("Next.", conversation_id="c")

    await (await project.workflow(turn.id)).terminate()

    assert "terminated" in (await client.result(turn.id)).error
    assert (await kinds_of(client, turn))[-1] == "RUN_ERROR"
    assert (await client.result(behind.id)).answer == "Free."
    messages = await messages_of(client, turn)
    assert messages[3].content == "Half" and unpaired(messages) is None


async def test_a_sync_tool_that_runs_on_past_a_stop_has_its_result_recorded(project, model):
    may_finish = threading.Event()

    @perdure.tool
    def pay(context: perdure.ToolContext) -> str:
        """Pay."""
        context.progress("begun")
        context.stopping.wait(60)
        may_finish.wait(60)
        return "Paid."

    async def late_results():
        return (await client.turn(turn.id)).late_results

    model.script(call("pay"))
    async with project.client(tools=[pay]) as client:
        turn = await client.start("Go.")
        await first(client, turn, "tool_progress")
        await client.stop(turn.id)
        may_finish.set()
        assert [(late.tool, late.content) for late in await eventually(late_results)] == [("pay", "Paid.")]


async def test_a_background_command_is_listed_on_its_turn_and_ends_with_a_stop(client, model, stop):
    model.script(call("shell", command="sleep 600", background=True), call("sleep", seconds=3600))
    turn = await client.start("Go.")
    await first(client, turn, "TOOL_CALL_RESULT")
    assert [(each.command, each.running) for each in (await client.turn(turn.id)).commands] == [("sleep 600", True)]
    await stop(client, turn)

    async def has_ended():
        return not (await client.turn(turn.id)).commands[0].running

    await eventually(has_ended)
