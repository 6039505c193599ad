"""`delegate` runs sub-agents as child workflows."""

import threading

import pytest

from tests.project import eventually, finish, first, results_of, roles_of, settled
from tests.scripted_model import call, calls, fail, say

pytestmark = pytest.mark.no_temporal


def team(model, child, tasks=("Help.",)):
    """The parent, whose task is "Go.", delegates `tasks`. `child` answers for the children."""

    def respond(request):
        if request.messages[0]["content"] != "Go.":
            return child(request)
        if len(request.messages) == 1:
            return calls(*[("delegate", {"task": task}) for task in tasks], prompt_tokens=1)
        return say("All done.", prompt_tokens=1)

    model.respond = respond


async def children_of(client):
    conversations = (await client.conversations(source="tool")).items
    return [(await client.turns(conversation_id=each.id)).items[0] for each in conversations]


@pytest.mark.temporal
async def test_three_children_run_side_by_side_in_their_parents_one_slot(each_database, project, model):
    together = threading.Event()
    team(model, lambda request: say(f"Did {request.messages[0]['content']}", hold=together, prompt_tokens=100), "abc")
    async with project.client(max_concurrent=1) as client:
        turn = await client.start("Go.", metadata={"customer": "acme"})
        await eventually(lambda: model.peak == 3)
        together.set()
        turn = await settled(client, turn)

        assert await results_of(client, turn) == ["Did a", "Did b", "Did c"]
        assert (turn.answer, turn.usage.prompt_tokens) == ("All done.", 302)
        children = await children_of(client)
        assert [(each.parent_id, each.metadata) for each in children] == [(turn.id, {"customer": "acme"})] * 3
        assert (await (await project.workflow(children[0].id)).describe()).parent_id == turn.id
        assert [each.id for each in (await client.turns()).items] == [turn.id]


async def test_a_childs_approval_shows_on_its_parent_which_gives_up_its_slot(each_database, project, model):
    def child(request):
        needs_shell = request.messages[-1]["content"] == "Help."
        return call("shell", command="true") if needs_shell else say("Fine.")

    team(model, child)
    async with project.client(max_concurrent=1, approval="ask") as client:
        turn = await finish(client)
        assert (turn.status, turn.approvals[0].tool) == ("waiting", "shell")
        assert [each.id for each in (await client.turns(status="waiting")).items] == [turn.id]
        assert (await finish(client, "Another turn.")).answer == "Fine."

        assert (await settled(client, await client.approve(turn.id, turn.approvals[0].id))).answer == "All done."


@pytest.mark.temporal
async def test_a_stop_reaches_the_children_and_keeps_their_work(client, project, model):
    team(model, lambda request: say("Half", hold=threading.Event()))
    turn = await client.start("Go.")
    [child] = await eventually(lambda: children_of(client))
    await first(client, child, "TEXT_MESSAGE_CONTENT")

    await (await project.workflow(turn.id)).signal("stop")

    assert (await client.result(child.id)).status == "stopped" and await roles_of(client, child) == [
        "user",
        "assistant",
    ]
    assert "interrupted" in (await results_of(client, await client.result(turn.id)))[0]
    workflow = await project.workflow(child.id)

    async def closed():
        return (await workflow.describe()).status.name != "RUNNING"

    await eventually(closed)


async def test_a_shutdown_and_a_resume_reach_the_children(client, project, model):
    team(model, lambda request: call("sleep", seconds=3600) if len(request.messages) == 1 else say("Helped."))
    turn = await client.start("Go.")
    [child] = await eventually(lambda: children_of(client))
    await first(client, child, "tool_started")

    await client.shutdown(turn.id)
    assert (await settled(client, turn)).pause_reason == (await client.turn(child.id)).pause_reason == "shutdown"

    await client.resume(turn.id)
    await client.send(child.id, "Wake up.")
    assert (await client.result(turn.id)).answer == "All done."


async def test_a_childs_pause_is_mended_through_its_parent(client, model):
    team(model, lambda request: say("Helped.") if request.body["model"] == "other" else fail(401))
    turn = await finish(client)
    assert [each.id for each in (await client.turns(reason="auth")).items] == [turn.id]

    assert (await settled(client, await client.retry(turn.id, model="other"))).answer == "All done."


@pytest.mark.temporal
async def test_a_terminated_child_is_an_error_result_for_its_parent(prompt_sweep, client, project, model):
    team(model, lambda request: say("Half", hold=threading.Event()))
    turn = await client.start("Go.")
    [child] = await eventually(lambda: children_of(client))
    await first(client, child, "TEXT_MESSAGE_CONTENT")

    await (await project.workflow(child.id)).terminate()

    assert (await settled(client, turn)).answer == "All done." and "terminated" in (await results_of(client, turn))[0]


async def test_depth_and_number_are_bounded(project, model):
    def respond(request):
        offered = "delegate" in [tool["function"]["name"] for tool in request.body["tools"]]
        if len(request.messages) > 1 or not offered:
            return say("Done.")
        return calls(*[("delegate", {"task": "Deeper."})] * 3)

    model.respond = respond
    async with project.client(max_children=2, max_depth=2) as client:
        turn = await finish(client)
        assert len(await children_of(client)) == 2 + 4
        assert sum("at most 2" in result for result in await results_of(client, turn)) == 1
