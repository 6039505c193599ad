"""/ag-ui with the official `@ag-ui/client`, which fails a run whose events are out of order."""

import asyncio
import json
import os
import subprocess
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from perdure.types.requests import new_id
from tests.scripted_model import call, calls, fail, say
from tests.server.service import detail, kinds

pytestmark = pytest.mark.no_temporal

SCRIPT = Path(__file__).with_name("agui_agent.mjs")


@pytest.fixture(autouse=True)
def asking(project):
    project.values |= {"approval": "ask", "approvals": {"write_file": "operator"}}
    project.values["agents"] = {"painter": {"tools": ["ask_user"]}}


@pytest.fixture
async def run(http):
    """Makes one run of an agent in Node. The first needs `open`, the agent's options."""
    env = os.environ | {"URL": http.address.url, "TOKEN": http.address.token}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    node = await asyncio.create_subprocess_exec("node", SCRIPT, env=env, limit=2**24, **pipes)

    async def run(may_fail=False, **order):
        node.stdin.write(json.dumps(order).encode() + b"\n")
        done = SimpleNamespace(**{"error": None} | json.loads(await node.stdout.readline()))
        assert may_fail or (done.error, done.warnings) == (None, [])
        done.said = [(message["role"], message.get("content")) for message in done.messages]
        return done

    yield run
    node.kill()
    await node.wait()


def answer(done, status="resolved", **payload):
    return [
        {"interruptId": each["id"], "status": status, **({"payload": payload} if payload else {})}
        for each in done.interrupts
    ]


def asked(request):
    return [message["content"] for message in request.messages if message["role"] == "user"]


async def test_text_tools_and_a_stop_and_each_message_is_taken_once(run, project, model):
    (project.folder / "a.txt").write_text("hello")
    model.script(calls(("read_file", {"path": "a.txt"}), reasoning="Look first."), say("It says hello."))
    earlier = [{"id": "1", "role": "user", "content": "Hi."}, {"id": "2", "role": "assistant", "content": "Yes?"}]

    done = await run(open={"threadId": "t", "initialMessages": earlier}, say="Read it.", runId="mine")
    assert [role for role, _ in done.said[2:]] == ["user", "reasoning", "assistant", "tool", "assistant"]
    assert done.said[-1] == ("assistant", "It says hello.") and "hello" in done.said[-2][1]
    assert done.events[0]["runId"] == done.events[-1]["runId"] == "mine"

    model.script(say("Once upon", hold=threading.Event()), fail(400, "No."), say("Bye."))
    stopped = await run(say="A story.", at={"delta": " upon", "do": "stop"})
    assert (stopped.events[-1]["outcome"], stopped.said[-1][1]) == ({"type": "cancelled"}, "Once upon")

    assert kinds((await run(say="Fail.")).events)[-1] == "RUN_ERROR"
    await run(say="Enough.")
    assert asked(model.requests[-1]) == ["Hi.", "Read it.", "A story.", "Fail.", "Enough."]


async def test_a_retry_in_mid_stream_leaves_only_the_second_text(run, model):
    wrong = say("Wrong words " * 20, reasoning="Bad idea.", cut=True, delay=0.01)
    model.script(wrong, calls(("list_files", {}), text="Looking.", reasoning="Good idea."), wrong, say("Right."))

    done = await run(open={}, say="Go.")

    assert kinds(done.events).count("MESSAGES_SNAPSHOT") == 2
    assert [text for role, text in done.said if text and role != "tool"] == ["Go.", "Good idea.", "Looking.", "Right."]
    assert done.messages[-3]["toolCalls"][0]["function"] == {"name": "list_files", "arguments": "{}"}


async def test_approvals_and_a_pause_are_interrupts_of_one_turn(run, client, project, model):
    model.script(calls(*[("shell", {"command": f"touch {name}"}) for name in "abc"]), fail(401), say("Done."))

    first = await run(open={"threadId": "t"}, say="Go.", forwardedProps={"approval": "auto"})
    assert [each["toolCallId"] for each in first.interrupts] == [first.messages[-1]["toolCalls"][0]["id"]]
    waived = await run(resume=answer(first, approved=True, always=True), may_fail=True)
    assert "HTTP 422" in waived.error and not list(project.folder.iterdir())

    second = await run(resume=answer(first, approved=True))
    third = await run(resume=answer(second, approved=False, reason="not b"))
    paused = await run(resume=answer(third, "cancelled"))
    assert [(each["reason"], each["metadata"]) for each in paused.interrupts] == [("paused", {"reason": "auth"})]
    done = await run(resume=answer(paused))

    assert [role for role, _ in done.said] == ["user", "assistant", "tool", "tool", "tool", "assistant"]
    assert "not b" in done.said[3][1] and [path.name for path in project.folder.iterdir()] == ["a"]
    assert [turn.answer for turn in (await client.turns()).items] == ["Done."]


async def test_only_an_operator_answers_an_operators_approval(run, client, project, model):
    model.script(call("write_file", path="a", content=""), say("Written."), call("write_file", path="b", content=""))
    waiting = await run(open={}, say="Go.")
    [interrupt] = waiting.interrupts
    assert interrupt["reason"] == "operator_approval"

    assert "HTTP 403" in (await run(resume=answer(waiting, approved=True), may_fail=True)).error
    assert (await run(resume=answer(waiting))).interrupts == [interrupt]
    assert not (project.folder / "a").exists()

    await client.approve(waiting.events[0]["metadata"]["turnId"], interrupt["toolCallId"])
    assert (await run(resume=answer(waiting))).said[-1] == ("assistant", "Written.")

    given_up = await run(resume=answer(await run(say="Again."), "cancelled"))
    assert given_up.events[-1]["result"] == {"end_reason": "stopped"} and not (project.folder / "b").exists()


async def test_a_run_sent_again_after_a_dropped_connection_joins_its_turn(run, model):
    rest = threading.Event()
    model.script(say("One two", reasoning="Count up.", hold=rest))
    await run(open={}, say="Count.", at={"delta": " two", "do": "drop"}, may_fail=True)
    rest.set()

    done = await run()

    assert done.said == [("user", "Count."), ("reasoning", "Count up."), ("assistant", "One two")]
    assert len(model.requests) == 1


async def test_a_reloaded_page_is_asked_a_childs_question_again_before_its_new_message_runs(run, project, model):
    model.script(
        call("delegate", task="Touch."), call("shell", command="touch a"), *map(say, ["Ok.", "Made.", "Here."])
    )
    lost = await run(open={"threadId": "t"}, say="Go.")

    again = await run(open={"threadId": "t"}, say="Hello?")
    assert again.interrupts == lost.interrupts and again.interrupts[0]["metadata"]["tool"] == "shell"
    done = await run(resume=answer(again, approved=True))

    assert [text for role, text in done.said if role == "assistant"] == ["Made.", "Here."]
    assert asked(model.requests[-1]) == ["Go.", "Hello?"] and (project.folder / "a").exists()


async def test_a_run_needs_something_new_and_only_its_own_threads_interrupts(http, model):
    model.script(call("shell", command="true"))
    body = {"threadId": "t", "runId": "r", "messages": [{"id": new_id(), "role": "user", "content": "Go."}]}
    last = json.loads((await http.post("/ag-ui", json=body)).text.rpartition("data: ")[2])
    resume = [{"interruptId": last["outcome"]["interrupts"][0]["id"], "status": "cancelled"}]
    other = body | {"threadId": "other"}

    assert "no such interrupt" in detail(await http.post("/ag-ui", json=other | {"resume": resume}), 404)
    assert "once" in detail(await http.post("/ag-ui", json=body | {"resume": resume * 2}), 422)
    assert "nothing is new" in detail(await http.post("/ag-ui", json=other | {"messages": []}), 422)
    assert "threadId" in detail(await http.post("/ag-ui", json=body | {"threadId": "a/b"}), 422)
    assert [turn["status"] for turn in (await http.get("/v1/turns")).json()["items"]] == ["waiting"]


async def test_a_front_end_runs_its_own_tool_and_answers_a_question(run, project, model):
    tools = [{"name": "pick_colour", "description": "Show a picker.", "parameters": {"type": "object"}}]
    model.script(call("pick_colour", hint="warm"), call("ask_user", question="Matt or gloss?"), say("Red gloss."))

    done = await run(open={"threadId": "t"}, agent="painter", say="Paint it.", tools=tools)
    [asked] = done.messages[-1]["toolCalls"]
    assert done.events[-1]["outcome"] == {"type": "success", "pendingToolCallIds": [asked["id"]]}
    assert done.events[0]["protocolVersion"] == "1.0"

    done = await run(result={"toolCallId": asked["id"], "content": "red"}, tools=tools)
    assert [(each["reason"], each["message"]) for each in done.interrupts] == [("input_required", "Matt or gloss?")]
    done = await run(resume=[{"interruptId": done.interrupts[0]["id"], "status": "resolved", "payload": "gloss"}])
    assert [content for role, content in done.said if role == "tool"] == ["red", "gloss"]
    assert done.said[-1] == ("assistant", "Red gloss.") and model.requests[1].messages[-1]["content"] == "red"


async def test_a_front_end_tool_that_is_never_run_does_not_block_the_thread(run, model):
    tools = [{"name": "confetti", "description": "Celebrate."}]
    model.script(call("confetti"), say("Well."), say("Next."))
    await run(open={"threadId": "t"}, say="Party.", tools=tools)
    assert (await run(say="Never mind.", tools=tools)).said[-1] == ("assistant", "Next.")


async def test_it_works_with_an_end_users_token(run, http, project, model):
    grant = {"tenant": "ada", "tools": ["list_files", "edit_file"]}
    token = (await http.post("/v1/tokens", json=grant)).json()["token"]
    (project.folder / "tenants/ada").mkdir(parents=True)
    (project.folder / "tenants/ada/hers.txt").touch()
    model.script(calls(("list_files", {}), ("edit_file", {"path": "hers.txt", "old": "a", "new": "b"})), say("Done."))
    done = await run(open={"threadId": "t", "headers": {"Authorization": f"Bearer {token}"}}, say="Look.")
    done = await run(resume=answer(done, approved=False))
    assert done.said[-1] == ("assistant", "Done.") and model.requests[1].messages[-2]["content"].strip() == "hers.txt"
