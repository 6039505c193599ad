"""When a workflow task times out, the SDK cancels its local activities, and the rebuilt workflow may get that result.

That race cannot be brought about at will, so here the result is put in. tests/replay has a history of a real one.
"""

import asyncio

import pytest
from temporalio import activity, workflow
from temporalio.exceptions import ActivityError, CancelledError
from temporalio.worker import Worker

from perdure.workflows import effects
from tests.project import eventually
from tests.scripted_model import call, say
from tests.turns.test_from_temporal import start


@pytest.mark.parametrize("name", ["begin", "report", "receive", "end"])
async def test_bookkeeping_that_the_sdk_cancels_is_repeated(client, project, model, monkeypatch, name):
    execute, cancelled_in = workflow.execute_local_activity, []

    async def cancelled_once(called, *args, **options):
        if called == f"perdure.{name}" and workflow.instance() not in cancelled_in:
            cancelled_in.append(workflow.instance())
            raise CancelledError("Cancelled")
        return await execute(called, *args, **options)

    async def waiting(*steering):
        return [turn for turn in (await client.turns(status="waiting")).items if turn.steering == [*steering]]

    monkeypatch.setattr(workflow, "execute_local_activity", cancelled_once)
    model.script(call("shell", command="true"), say("Done."))
    handle = await start(project, {"message": "Go.", "approval": "ask"})
    await eventually(waiting)
    await handle.signal("steer", "Be brief.")
    [turn] = await eventually(lambda: waiting("Be brief."))
    await client.approve(turn.id, turn.approvals[0].id)

    assert (await client.result(turn.id)).answer == "Done."
    assert cancelled_in and model.requests[1].messages[-1]["content"] == "Be brief."


@workflow.defn(sandboxed=False)
class Impatient:
    @workflow.run
    async def run(self) -> str:
        slow = asyncio.create_task(effects.stop_batch("a batch"))
        await effects.occur("a schedule", 0)
        slow.cancel()
        try:
            await slow
        except (ActivityError, CancelledError):
            return "cancelled"
        return "repeated"


async def test_bookkeeping_that_the_workflow_cancels_is_not_repeated(project):
    began = asyncio.Event()

    @activity.defn(name="perdure.stop_batch")
    async def endless_at_first(_: str) -> None:
        if not began.is_set():
            began.set()
            await asyncio.Future()

    @activity.defn(name="perdure.occur")
    async def until_that_runs(_: dict) -> None:
        await began.wait()

    temporal, queue = await project.temporal(), project.values["task_queue"]
    async with Worker(
        temporal, task_queue=queue, workflows=[Impatient], activities=[endless_at_first, until_that_runs]
    ):
        assert await temporal.execute_workflow(Impatient.run, id=queue, task_queue=queue) == "cancelled"
