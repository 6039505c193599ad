"""A turn, end to end."""

import asyncio
import json
import threading

import pytest

import perdure
from perdure.types.messages import unpaired
from tests.project import eventually, finish, first, kinds_of, log_of, messages_of, results_of, roles_of, settled
from tests.scripted_model import call, calls, plain, say

pytestmark = pytest.mark.no_temporal


async def activities(project, turn):
    history = await (await project.workflow(turn.id)).fetch_history()
    scheduled = [event for event in history.events if event.HasField("activity_task_scheduled_event_attributes")]
    return [
        (
            event.activity_task_scheduled_event_attributes.activity_type.name,
            json.loads(event.user_metadata.summary.data),
        )
        for event in scheduled
    ]


@pytest.mark.temporal
async def test_the_model_uses_a_tool_and_answers(each_database, client, project, model):
    (project.folder / "a.txt").write_text("hello")
    model.script(call("read_file", path="a.txt"), say("It says hello.", reasoning="Let me see.", cached_tokens=7))

    turn = await finish(client, "Read the file a.txt")

    assert (turn.status, turn.answer, turn.checkpoint) == ("completed", "It says hello.", None)
    assert turn.id.startswith("read-the-file-") and turn.usage.cached_tokens == 7
    assert "hello" in model.requests[1].messages[-1]["content"]
    assert await roles_of(client, turn) == ["user", "assistant", "tool", "assistant"]
    assert (await kinds_of(client, turn))[-7:] == [
        *("TEXT_MESSAGE_END", "model_replied", "final_response", "assistant_answer_phase"),
        *("stream_draining", "conversation_saved", "RUN_FINISHED"),
    ]
    assert await activities(project, turn) == [
        ("call_model", "model: step 1, on scripted"),
        ("run_tool", "read_file: a.txt"),
        ("call_model", "model: step 2, on scripted"),
    ]
    assert (await (await project.workflow(turn.id)).result())["answer"] == "It says hello."


@pytest.mark.temporal
async def test_each_request_extends_the_last_across_turns_and_a_restart(project, model):
    model.script(*[each for n in range(3) for each in (call("list_files"), say(f"Answer {n} é.", reasoning="Hm."))])
    async with project.client() as client:
        await finish(client, "One", conversation_id="c")
        await finish(client, "Two", conversation_id="c")
    async with project.client() as client:
        await finish(client, "Three", conversation_id="c")

    def sent(request, field):
        text = request.raw.decode()
        start = text.index(f'"{field}":') + len(field) + 3
        return text[start : json.JSONDecoder().raw_decode(text, start)[1]]

    assert len(model.requests) == 6
    for earlier, later in zip(model.requests, model.requests[1:], strict=False):
        assert sent(later, "messages").startswith(sent(earlier, "messages").removesuffix("]") + ",")
        assert sent(later, "tools") == sent(earlier, "tools")


async def test_reads_run_side_by_side_and_side_effects_in_order(project, model):
    together, order = asyncio.Barrier(3), []

    @perdure.tool(read_only=True)
    async def look(n: int) -> str:
        """Look."""
        await together.wait()
        return f"saw {order}"

    @perdure.tool
    async def act(n: int) -> None:
        """Act."""
        await asyncio.sleep(0.1 / n)
        order.append(n)

    looks = [("look", {"n": n}) for n in range(3)]
    model.script(calls(("act", {"n": 1}), ("act", {"n": 2}), *looks, ("act", {"n": 3})), say("Done."))
    async with project.client(tools=[look, act]) as client:
        turn = await finish(client)
        assert (await results_of(client, turn))[2:5] == ["saw [1, 2]"] * 3
    assert order == [1, 2, 3]


async def test_a_bad_call_goes_back_to_the_model_and_is_never_put_to_a_person(client, model):
    wrong = [("nope", {}), ("shell", {"cmd": "ls"}), ("shell", '{"command":'), ("read_file", {"path": "missing"})]
    model.script(calls(*wrong, ("shell", r'{"command": "\ud800"}')), say("Sorry."))

    turn = await finish(client, approval="ask")

    assert turn.status == "completed"
    unknown, misnamed, broken, missing, _ = await results_of(client, turn)
    assert "no tool 'nope'" in unknown and "command" in misnamed and "JSON" in broken and "missing" in missing
    assert model.requests[1].messages[1]["tool_calls"][2]["function"]["arguments"] == "{}"


@pytest.mark.temporal
async def test_the_store_shows_the_same_checkpoint_as_the_query(project, model):
    (project.folder / "a.txt").write_text("hello")
    model.script(calls(("read_file", {"path": "a.txt"}), ("shell", {"command": "true"}), text="First this."))
    async with project.client(approval="ask") as client:
        turn = await finish(client)
        queried = await (await project.workflow(turn.id)).query("checkpoint")

    assert queried == turn.checkpoint.model_dump()
    assert (queried["phase"], queried["iteration"]) == ("awaiting_tools", 0)
    assert [each["function"]["name"] for each in queried["pending_tool_calls"]] == ["shell"]
    assert "hello" in queried["completed_tool_results"][0]["content"]


async def test_an_answer_that_was_never_streamed_gets_its_frames_once(client, model):
    model.script(plain("Whole.", reasoning_content="Hm."))
    events = await log_of(client, await finish(client))
    assert [(event.kind, event.delta) for event in events[1:10]] == [
        *(("REASONING_START", None), ("REASONING_MESSAGE_START", None), ("REASONING_MESSAGE_CONTENT", "Hm.")),
        *(("REASONING_MESSAGE_END", None), ("REASONING_END", None), ("TEXT_MESSAGE_START", None)),
        *(("TEXT_MESSAGE_CONTENT", "Whole."), ("TEXT_MESSAGE_END", None), ("model_replied", None)),
    ]


@pytest.mark.temporal
async def test_huge_and_strange_results_are_bounded(each_database, client, project, model):
    (project.folder / "big.txt").write_text("line\n" * 2_000_000)
    (project.folder / "binary").write_bytes(bytes(range(256)) * 1000)
    model.script(
        calls(
            ("read_file", {"path": "big.txt"}),
            ("read_file", {"path": "binary"}),
            ("shell", {"command": "yes | head -c 100000000"}),
            ("shell", {"command": r"printf 'a\0b \355\240\200'"}),
            ("write_file", {"path": "out.txt", "content": "é" * 2_000_000}),
        ),
        say("Done \x00 \ud800."),
    )

    turn = await finish(client, "x" * 2**20)

    assert turn.status == "completed", turn.error
    assert all(0 < len(result) < 32_000 for result in await results_of(client, turn))
    assert (project.folder / "out.txt").read_text() == "é" * 2_000_000
    history = await (await project.workflow(turn.id)).fetch_history()
    assert sum(event.ByteSize() for event in history.events) < 300_000


@pytest.fixture(autouse=True)
def a_large_window(project):
    project.values["context_tokens"] = 10_000_000


@pytest.mark.parametrize(("asked", "answered"), [(200, 200), pytest.param(3000, 256, marks=pytest.mark.long)])
async def test_hundreds_of_calls_in_one_reply_each_get_a_result(client, project, model, asked, answered):
    (project.folder / "a.txt").write_text("word\n" * 4000)
    model.script(calls(*[("read_file", {"path": "a.txt"})] * asked), say("Done."))

    turn = await finish(client)

    results = await results_of(client, turn)
    assert turn.status == "completed" and len(results) == answered and unpaired(await messages_of(client, turn)) is None
    assert ("did not run" in results[-1]) == (asked > answered)


@pytest.mark.parametrize(
    ("fields", "error", "words"),
    [
        ({"message": "é" * (2**19 + 1)}, perdure.TooLarge, "1 MiB"),
        ({"message": " \n"}, perdure.InvalidRequest, "is empty"),
        ({"turn_id": "a/b"}, perdure.InvalidRequest, "turn_id"),
        ({"conversation_id": "a\nb"}, perdure.InvalidRequest, "conversation_id"),
        ({"tools": ["nope"]}, perdure.InvalidRequest, "read_file"),
        ({"workspace": ".."}, perdure.InvalidRequest, "inside"),
        ({"metadata": {"a": "x" * 20_000}}, perdure.TooLarge, "16 KiB"),
    ],
)
async def test_a_bad_request_is_refused_and_leaves_nothing(client, fields, error, words):
    with pytest.raises(error, match=words):
        await client.start(**{"message": "Go.", **fields})
    assert (await client.turns()).items == (await client.conversations()).items == []


async def test_a_request_that_only_the_worker_can_check_fails_visibly(project, client):
    async with project.client(worker=False) as remote:
        turn = await finish(remote, tools=["nope"])
    assert turn.end_reason == "failed" and "no tool 'nope'" in turn.error


async def test_the_same_turn_id_gives_the_same_turn(client, model):
    model.script(say("Once."))
    id = f"an id, with spaces & é {client.settings.task_queue}"
    turn = await finish(client, "Go.", turn_id=id)

    assert await client.start("Go.", turn_id=id) == turn
    with pytest.raises(perdure.Conflict, match="different request"):
        await client.start("Stop.", turn_id=id)
    assert len(model.requests) == 1


async def test_a_turn_chooses_its_model_prompt_and_tools_and_keeps_its_workspace(client, project, model):
    (project.folder / "sub").mkdir()
    model.script(say("Hi."), call("shell", command="pwd"), say("There."))
    choices = {"model": "other", "system_prompt": "Be brief.", "tools": ["shell"], "metadata": {"customer": "acme"}}

    await finish(client, conversation_id="c", workspace="sub", **choices)
    turn = await finish(client, conversation_id="c")

    body = model.requests[0].body
    assert (body["model"], body["messages"][0]["content"]) == ("other", "Be brief.")
    assert [tool["function"]["name"] for tool in body["tools"]] == ["shell"] and b"acme" not in model.requests[0].raw
    assert str(project.folder / "sub") in (await results_of(client, turn))[0]


async def test_text_reaches_a_reader_in_another_client_while_the_model_still_talks(
    each_database, client, project, model
):
    more = threading.Event()
    model.script(say("Streaming", hold=more))
    async with project.client(worker=False) as reader:
        turn = await reader.start("Go.")
        assert (await first(reader, turn, "TEXT_MESSAGE_CONTENT")).delta == "Streaming"
        more.set()
        assert (await reader.result(turn.id)).answer == "Streaming"


@pytest.mark.temporal
async def test_a_turn_started_with_temporals_own_command_line_works(client, project, temporal, model):
    model.script(say("Hello."))
    id, queue = f"cli-{project.values['task_queue']}", project.values["task_queue"]
    start = ("workflow", "execute", "--type=Turn", f"--task-queue={queue}")

    good = await asyncio.to_thread(temporal.cli, *start, f"--workflow-id={id}", '--input={"message": "Hi"}')
    bad = await asyncio.to_thread(temporal.cli, *start, '--input={"mesage": "Hi"}', check=False)

    assert "Hello." in good.stdout and (await client.turn(id)).answer == "Hello."
    assert bad.returncode and "mesage" in bad.stdout
    query = f"WorkflowId = '{id}' AND PerdureStatus = 'completed'"
    temporal_client = await project.temporal()

    async def found():
        return (await temporal_client.count_workflows(query)).count

    assert await eventually(found) == 1


@pytest.mark.temporal
async def test_a_schedule_starts_recurring_turns_in_one_conversation(client, project, temporal, model):
    model.respond = lambda request: say(f"Report {len(request.messages)}.")
    queue = project.values["task_queue"]
    schedule = f"--schedule-id={queue}"
    action = ("--type=Turn", f"--task-queue={queue}", f"--workflow-id={queue}")
    input = '--input={"message": "Report.", "conversation_id": "reports"}'

    await asyncio.to_thread(
        temporal.cli, "schedule", "create", schedule, "--interval=1s", "--remaining-actions=2", *action, input
    )

    async def both():
        turns = (await client.turns(status="completed")).items
        return len(turns) == 2 and turns

    assert [(await settled(client, turn)).answer for turn in await eventually(both)] == ["Report 3.", "Report 1."]
