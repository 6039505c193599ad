"""What the release of format 1 left unfinished goes on under this code, with nothing repeated."""

import asyncio
import subprocess
import sys
import threading
from collections import Counter

import httpx
import pytest
from temporalio import workflow
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from perdure.types.messages import unpaired
from tests.project import OFFLINE, PIP, ROOT, eventually, kinds_of, messages_of, settled
from tests.scripted_model import call, calls, fail, say
from tests.servers import free_port, until

FORMAT_1 = "8b0f71185b4bd8e2431b8c0f216581bbc0451de5"
TOKEN = "for-the-upgrade-test"


@workflow.defn
class Ticket:
    @workflow.run
    async def run(self, turn_id: str, task_queue: str) -> str:
        input = {"message": "ticket", "approval": "ask"}
        policy = workflow.ParentClosePolicy.REQUEST_CANCEL
        child = workflow.execute_child_workflow(
            "Turn", input, id=turn_id, task_queue=task_queue, parent_close_policy=policy
        )
        return (await child)["answer"]


@pytest.fixture(scope="module")
def format_1(tmp_path_factory):
    """The folder in which that release is installed."""
    source, installed = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("installed")
    archive = subprocess.run(["git", "archive", FORMAT_1], cwd=ROOT, check=True, capture_output=True).stdout
    subprocess.run(["tar", "-x"], input=archive, cwd=source, check=True)
    subprocess.run([*PIP, "install", *OFFLINE, "--target", installed, source], check=True, capture_output=True)
    return installed


def start_old(project, format_1, *args):
    log = project.root / f"old-{args[0]}.log"
    command = [sys.executable, "-c", "from perdure.cli import main; main()", *args]
    environment = project.environment(token=TOKEN) | {"PYTHONPATH": str(format_1)}
    with log.open("wb") as output:
        process = subprocess.Popen(command, cwd=project.folder, env=environment, stdout=output, stderr=output)
    project.adopt(process, log)
    until(lambda: "ready" in log.read_text())
    return process


def stories(upgraded):
    """Each turn first marks the ledger, and then gets stuck in its own way."""

    def respond(request):
        task = [each["content"] for each in request.messages if each["role"] == "user" and " " not in each["content"]][
            -1
        ]
        step = [each["role"] for each in request.messages[::-1]].index("user") // 2
        if " " in request.messages[-1]["content"] and request.messages[-1]["role"] == "user":
            return say(f"Done {task}.")
        if step == 0:
            return call("shell", command=f"echo {task} >> ledger")
        if step > 1 or task in ("ended", "queued", "ticket", "approval", "helper", "approved"):
            return say(f"Done {task}.")
        return {
            "asleep": call("sleep", seconds=3600),
            "refused": say("Done refused.") if upgraded.is_set() else fail(401),
            "shut": call("sleep", seconds=6),
            "parent": call("delegate", task="helper"),
            "command": call(
                "shell", command=f"echo inside >> ledger; until [ -e go ]; do sleep 0.05; done # {'x' * 9000}"
            ),
            "talking": say("Half a") if upgraded.is_set() else calls(text="Half a", hold=threading.Event()),
        }[task]

    return respond


@pytest.mark.timeout(400)
async def test_every_kind_of_unfinished_turn_goes_on(each_database, project, model, format_1):
    upgraded, port, queue = threading.Event(), free_port(), project.values["task_queue"]
    model.respond = stories(upgraded)
    old = start_old(project, format_1, "serve", f"--port={port}")
    http = httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}/v1", headers={"authorization": f"Bearer {TOKEN}"})
    ledger, temporal = project.folder / "ledger", await project.temporal()

    async def leave(task, status, **fields):
        id = f"{task}-{queue}"
        if task != "ticket":
            (await http.post("/turns", json={"message": task, "turn_id": id, **fields})).raise_for_status()

        async def has_it():
            turn = (await http.get(f"/turns/{id}")).json()
            return (status(turn) if callable(status) else turn["status"] == status) and turn

        return await eventually(has_it)

    async def approve(turn):
        await http.post(f"/turns/{turn['id']}/approvals/{turn['approvals'][0]['id']}", json={"approved": True})

    def in_step_2(turn):
        return turn["checkpoint"]["iteration"] == 1 and turn["checkpoint"]["pending_tool_calls"]

    runner = UnsandboxedWorkflowRunner()
    async with http, Worker(temporal, task_queue=f"team-{queue}", workflows=[Ticket], workflow_runner=runner):
        ticket = await temporal.start_workflow(
            Ticket.run, args=[f"ticket-{queue}", queue], id=f"team-{queue}", task_queue=f"team-{queue}"
        )
        await leave("ended", "completed", conversation_id="old")
        before = (await http.get("/conversations/old")).json()["messages"]
        await leave("ticket", "waiting")
        await leave("approval", "waiting", approval="ask", conversation_id="busy")
        await leave("queued", "queued", conversation_id="busy")
        await leave("asleep", in_step_2)
        await leave("refused", "paused")
        await approve(await leave("parent", "waiting", approval="ask"))
        await leave("parent", lambda turn: in_step_2(turn) and turn["approvals"], approval="ask")
        await leave("command", lambda turn: "inside" in ledger.read_text())
        await leave(
            "talking", lambda turn: turn["checkpoint"]["iteration"] == 1 and "talking" in str(model.requests[-1].raw)
        )
        await http.post(f"/turns/talking-{queue}/messages", json={"message": "Mind this."})
        await leave("shut", in_step_2)
        await http.post(f"/turns/shut-{queue}/shutdown")
        await leave("shut", "paused")
        # On PostgreSQL the operator gets it wrong, and an old worker stays up through the migration.
        straggler = start_old(project, format_1, "worker") if each_database == "postgres" else old
        old.kill()
        upgraded.set()

        async with project.client() as client:
            assert [each.model_dump() for each in (await client.conversation("old")).messages] == before
            new = await client.start("ended")
            await asyncio.sleep(3 if straggler is not old else 0)
            straggler.kill()
            turns = {turn.title: turn for turn in (await client.turns()).items if turn.id != new.id}
            assert [turns[task].pause_reason for task in ("refused", "shut")] == ["auth", "shutdown"]
            for task in ("ticket", "approval", "parent"):
                await client.approve(turns[task].id, (await settled(client, turns[task])).approvals[0].id)
            await client.send(turns["asleep"].id, "Wake up.")
            await client.retry(turns["refused"].id)
            await client.resume(turns["shut"].id)
            (project.folder / "go").touch()

            for task, turn in [*turns.items(), ("ended", new)]:
                done = await client.result(turn.id)
                assert (done.answer, done.error) == (f"Done {task}.", None)
                assert unpaired(await messages_of(client, done)) is None
                kinds = Counter(await kinds_of(client, done))
                assert kinds["TOOL_CALL_START"] == kinds["TOOL_CALL_RESULT"] and kinds["RUN_FINISHED"] == 1
                assert kinds["TEXT_MESSAGE_START"] == kinds["TEXT_MESSAGE_END"]
            assert await ticket.result() == "Done ticket."
    assert sorted(ledger.read_text().split()) == sorted([*turns, "ended", "helper", "inside"])
    asked = Counter(str(request.messages) for request in model.requests)
    assert all(
        "refused" in messages or "ended" in messages or "talking" in messages for messages, n in asked.items() if n > 1
    )
