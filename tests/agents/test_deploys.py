"""Old and new workers run side by side, and no call is dropped or run with other arguments."""

import asyncio

import pytest

import perdure
from tests.project import finish, first, results_of, settled
from tests.scripted_model import answer, call, say


@perdure.tool(name="refund")
def old_refund(order: str, amount: int = 1) -> str:
    return f"old {amount}"


@perdure.tool(name="refund")
def new_refund(order: str, cents: int = 50_000) -> str:
    return f"new {cents}"


@perdure.tool
def novel() -> str:
    return "ran"


@pytest.fixture
def worker(project):
    return lambda *tools, agents=(): perdure.Client(project.settings(shutdown_grace=0), tools=tools, agents=agents)


async def test_a_worker_leaves_a_tool_or_an_agent_that_it_lacks_to_one_that_has_it(worker, model):
    counter = perdure.Agent("counter", tools=[novel, new_refund], output=int)
    replies = [call("novel"), call("refund", order="A", cents=5), answer(2)]
    model.respond = lambda request: replies[len(request.messages) // 2]
    async with worker(old_refund) as old, worker(new_refund, agents=[counter]):
        turns = await asyncio.gather(*(finish(old, agent="counter") for _ in range(6)))
        assert [(turn.output, (await results_of(old, turn))[:2]) for turn in turns] == [(2, ["ran", "new 5"])] * 6
    assert len({str(request.body["tools"]) for request in model.requests}) == 1


@pytest.mark.parametrize("deployed", [novel, new_refund])
async def test_an_approved_call_that_no_worker_fits_pauses_until_one_does(worker, model, deployed):
    model.script(call("refund", order="A", amount=7), say("Done."))
    async with worker(old_refund) as client:
        turn = await finish(client, approval="ask")
    async with worker(deployed) as client:
        paused = await settled(client, await client.approve(turn.id, turn.approvals[0].id))
        assert (paused.pause_reason, bool(paused.next_retry_at)) == ("tool_changed", True) and "refund" in paused.error
    async with worker(old_refund) as client:
        await settled(client, await client.retry(turn.id))
        assert await results_of(client, turn) == ["old 7"]


async def test_a_turn_whose_agent_is_not_yet_deployed_pauses(worker, project, model):
    model.script(say("Here."))
    async with project.client(worker=False) as client:
        turn = await client.start("Go.", agent="late")
    async with worker(novel) as client:
        assert (await first(client, turn, "paused")).value["reason"] == "tool_changed"
    async with worker(agents=[perdure.Agent("late")]) as client:
        assert (await settled(client, await client.retry(turn.id))).answer == "Here."
