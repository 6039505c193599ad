"""`perdure.Plugin` in a team's own worker. `examples/ticket.py` covers a turn as a child workflow."""

import asyncio
from contextlib import asynccontextmanager

import pytest
from temporalio.client import Client
from temporalio.common import WorkerDeploymentVersion
from temporalio.worker import Worker, WorkerDeploymentConfig

import perdure
from tests.project import eventually, finish, settled
from tests.scripted_model import call, say


async def teams_worker(project, tools=(), deployment=None, **changes):
    plugin = perdure.Plugin(project.settings(**changes), tools=tools)
    client = await Client.connect(project.values["temporal_address"], plugins=[plugin])
    return Worker(client, task_queue=project.values["task_queue"], deployment_config=deployment)


async def test_a_client_starts_and_approves_a_turn_in_the_teams_worker(project, model):
    model.script(call("write_file", path="a.txt", content="hello"), say("Written."))

    async with await teams_worker(project, approval="ask"), project.client(worker=False) as client:
        turn = await finish(client)
        turn = await settled(client, await client.approve(turn.id, turn.approvals[0].id))

        assert (turn.answer, (await client.status()).workers) == ("Written.", 1)
    assert (project.folder / "a.txt").read_text() == "hello"


async def test_the_teams_shutdown_waits_for_a_side_effect_and_the_next_worker_goes_on(project, model):
    payments, may_finish = [], asyncio.Event()

    @perdure.tool
    async def pay() -> str:
        payments.append("paid")
        await may_finish.wait()
        return "Paid."

    model.script(call("pay"), say("Done."))
    async with project.client(worker=False) as client:
        async with await teams_worker(project, [pay]):
            turn = await client.start("Pay.")
            await eventually(lambda: payments)
            asyncio.get_running_loop().call_later(0.5, may_finish.set)
        async with await teams_worker(project, [pay]):
            assert (await settled(client, turn)).answer == "Done."

    assert (payments, model.requests[-1].messages[-1]["content"]) == (["paid"], "Paid.")


@pytest.mark.timeout(30)
async def test_wrong_settings_end_the_teams_block_with_the_reason(project):
    with pytest.raises(perdure.SettingsError, match="is not a folder"):
        async with await teams_worker(project, workspace=project.root / "missing"):
            await asyncio.Future()


async def test_under_worker_versioning_a_waiting_turn_goes_on_at_the_next_version(project, temporal, model):
    name = project.values["task_queue"]
    model.script(call("write_file", path="a.txt", content="hello"), say("Written."))

    @asynccontextmanager
    async def current(build):
        deployment = WorkerDeploymentConfig(version=WorkerDeploymentVersion(name, build), use_worker_versioning=True)
        promote = f"worker deployment set-current-version --deployment-name {name} --build-id {build} --yes".split()
        async with await teams_worker(project, deployment=deployment, approval="ask"):
            await eventually(lambda: asyncio.to_thread(lambda: temporal.cli(*promote, check=False).returncode == 0))
            yield

    async with project.client(worker=False) as client:
        async with current("one"):
            turn = await finish(client)
        async with current("two"):
            assert (await settled(client, await client.approve(turn.id, turn.approvals[0].id))).answer == "Written."
