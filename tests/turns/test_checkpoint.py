"""The workflow's state decides what a turn does. What the store shows of it is only a projection."""

import asyncio
import json
import threading
from collections import Counter
from functools import reduce
from operator import and_
from types import SimpleNamespace

import pytest
from sqlalchemy import event, text
from temporalio.client import WorkflowFailureError

import perdure
from perdure.store import feed, log, steering, transcript, turns
from tests.project import eventually, finish, first, log_of, messages_of, results_of, roles_of, settled
from tests.scripted_model import call, calls, say
from tests.turns.test_delegation import team


async def test_a_turn_carries_on_when_its_status_step_and_usage_are_overwritten(sql, client, project, model):
    release, look = threading.Event(), ("list_files", {})
    shell = ("shell", {"command": "until [ -e go ]; do sleep 0.02; done"})
    model.script(*(calls(each, prompt_tokens=100) for each in (look, shell, look)), say("Done.", hold=release))
    turn = await client.start("Go.", max_tokens=5000, max_steps=5)
    await eventually(lambda: len(model.requests) == 2)
    await first(client, turn, "tool_started", after=(await first(client, turn, "TOOL_CALL_RESULT")).id)
    wrong = {"usage": json.dumps({"prompt_tokens": 10**9}), "step": json.dumps({"iteration": 99, "head": "nowhere"})}
    with sql.begin() as connection:
        connection.execute(text("UPDATE turns SET status = 'paused', usage = :usage, first_step = :step"), wrong)
        connection.execute(text("DELETE FROM asks"))
    (project.folder / "go").touch()
    release.set()
    done = await client.result(turn.id)
    assert (done.status, done.answer, len(model.requests)) == ("completed", "Done.", 4)
    assert done.usage.prompt_tokens == 300 + len(model.requests[3].raw) // 4
    assert await roles_of(client, turn) == ["user", *["assistant", "tool"] * 3, "assistant"]


async def test_the_history_tells_the_model_the_head_the_usage_and_whether_a_tool_failed(client, project, model):
    model.script(calls(("read_file", {"path": "missing"}), prompt_tokens=77), call("shell", command="true"))
    turn = await finish(client, approval="ask")
    workflow = await project.workflow(turn.id)
    events = (await workflow.fetch_history()).events
    done = [each.activity_task_completed_event_attributes.result.payloads for each in events]
    reply, result, _ = (json.loads(payloads[0].data) for payloads in done if payloads)
    assert (reply["model"], reply["usage"]["prompt_tokens"], result["outcome"]) == ("scripted", 77, "error")
    state = await workflow.query("state")
    assert state["step"]["head"] == turn.checkpoint.head != reply["step"]["head"]
    assert list(state["waits"]["open"]) == [turn.approvals[0].id]


async def test_a_step_makes_few_statements(client, model, monkeypatch):
    """Those that every step makes: the worker's own chores come and go between them."""
    monkeypatch.setattr(feed, "POLL", 60)  # a call that is slow, as on a busy machine, looks for a stop
    steps = [Counter()]
    for engine in (client._store.database.reader, client._store.database.writer):
        event.listen(engine, "before_cursor_execute", lambda *args: steps[-1].update([args[2]]))

    def respond(request):
        steps.append(Counter())
        return call("read_file", path=f"{len(steps)}.txt") if len(steps) < 16 else say("Done.")

    model.respond = respond
    assert (await client.result((await client.start("Go.")).id)).answer == "Done."
    assert 4 < reduce(and_, steps[1:-1]).total() <= 13


@pytest.mark.parametrize(("module", "name"), [(transcript, "extension"), (steering, "unseen")])
async def test_an_unexpected_exception_pauses_the_turn_with_its_cause(client, model, monkeypatch, module, name):
    """The second breaks the beginning of the turn, and would break its ending."""
    model.script(say("Mended."))
    with monkeypatch.context() as patch:
        patch.setattr(turns, "steering", SimpleNamespace(unseen=steering.unseen))  # the turn can still be shown
        patch.setattr(module, name, lambda *args: 1 / 0)
        turn = await finish(client)
    assert (turn.status, turn.pause_reason) == ("paused", "internal") and "ZeroDivisionError" in turn.error
    assert (await settled(client, await client.retry(turn.id))).answer == "Mended."


async def test_a_delegated_task_may_hold_what_postgresql_cannot(each_database, client, model):
    team(model, lambda request: say("Helped."), ["A NUL: \x00."])
    assert await results_of(client, await finish(client)) == ["Helped."]


async def test_what_a_newer_release_wrote_is_read(sql, project, model):
    model.respond = lambda request: say("Done.")
    async with project.client(worker=False) as client:
        stored = await client.start("Go.")
    with sql.begin() as connection:
        connection.execute(text("""UPDATE requests SET body = '{"message": "Go.", "newer": 1}'"""))
        connection.execute(text("UPDATE perdure_version SET version_num = '000' || (CAST(version_num AS integer) + 1)"))
    async with project.client() as client:
        temporal, queue = await project.temporal(), project.values["task_queue"]
        outcome = await temporal.execute_workflow("Turn", {"message": "Go.", "newer": 1}, id=queue, task_queue=queue)
        assert outcome["answer"] == (await client.result(stored.id)).answer == "Done."


async def test_a_workflow_id_that_is_used_again_fails_and_leaves_the_old_turn_alone(client, project, model):
    model.script(say("The old answer."))
    temporal, id = await project.temporal(), project.values["task_queue"]
    await temporal.execute_workflow("Turn", {"message": "One."}, id=id, task_queue=id)
    with pytest.raises(WorkflowFailureError) as failure:
        await temporal.execute_workflow("Turn", {"message": "Two."}, id=id, task_queue=id)
    assert "already a turn" in failure.value.cause.message and (await client.turn(id)).answer == "The old answer."


async def test_late_messages_of_any_size_go_on_to_the_next_turn(each_database, project, model):
    release, texts = threading.Event(), ["a" * 600_000, "b" * 600_000]
    model.script(say("Done.", hold=release), say("Half", hold=threading.Event()))
    async with project.client(context_tokens=10**7) as client:
        turn = await client.start("Go.")
        await eventually(lambda: model.requests)
        for each in texts:
            await client.send(turn.id, each)
        release.set()
        follower = await client.turn((await client.result(turn.id)).followed_by)
        await first(client, follower, "TEXT_MESSAGE_CONTENT")
        assert await client.stop(follower.id)
        assert [each["content"] for each in model.requests[1].messages[-2:]] == texts
        assert [each.content for each in await messages_of(client, turn)] == ["Go.", "Done.", *texts, "Half"]


async def test_unseen_steering_is_bounded(client, model, monkeypatch):
    monkeypatch.setattr(steering, "MAX_UNSEEN", 2)
    model.script(call("shell", command="true"))
    turn = await finish(client, approval="ask")
    for _ in range(2):
        await client.send(turn.id, "More.")
    with pytest.raises(perdure.QueueFull, match="yet to see 2 messages"):
        await client.send(turn.id, "More.")


async def test_children_together_keep_to_their_parents_budget(client, model):
    team(model, lambda request: calls(("read_file", {"path": str(len(request.raw))}), prompt_tokens=200), "abcdef")
    turn = await finish(client, max_tokens=5000)
    # Each child is checked between its steps, so it can pass its share by less than one.
    assert turn.end_reason == "limit" and 5000 <= turn.usage.total < 5000 + 6 * 201


async def test_one_log_that_cannot_be_read_ends_no_stream(project, client, model, monkeypatch):
    release, news, faults = threading.Event(), log.news, []

    def news_that_fails_at_first(tx, cursors):
        if len(faults) < 2:
            faults.append(cursors)
            raise ValueError("unexpected")
        return news(tx, cursors)

    model.script(say("Half", hold=release))
    async with project.client(worker=False) as reader:
        turn = await reader.start("Go.")
        events = reader.events(turn.id)
        while (await anext(events)).kind != "TEXT_MESSAGE_CONTENT":
            pass
        monkeypatch.setattr(log, "news", news_that_fails_at_first)
        await eventually(lambda: len(faults) == 2)
        release.set()
        async with asyncio.timeout(60):
            assert [event async for event in events][-1] == (await log_of(client, turn))[-1]
