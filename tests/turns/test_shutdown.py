"""A shutdown keeps the checkpoint, and leaves the conversation alone."""

import threading

from tests.project import eventually, first, kinds_of, settled
from tests.scripted_model import calls, say


async def test_a_finished_answer_waits_uncommitted_and_is_not_asked_for_again(each_database, project, model):
    release = threading.Event()
    model.script(say("The answer.", hold=release))
    async with project.client() as client:
        turn = await client.start("Go.")
        await eventually(lambda: model.requests)
        await client.shutdown(turn.id)
        release.set()
        turn = await settled(client, turn)
        conversation = await client.conversation(turn.conversation_id)

    assert (turn.status, turn.pause_reason, turn.checkpoint.phase) == ("paused", "shutdown", "final_response")
    assert turn.checkpoint.assistant_message.content == "The answer."
    assert (conversation.revision, conversation.messages) == (0, [])

    async with project.client() as client:
        assert (await client.turn(turn.id)).status == "paused"
        assert (await settled(client, await client.resume(turn.id))).answer == "The answer."
        kinds = await kinds_of(client, turn)
    assert len(model.requests) == 1
    assert [kinds.count(kind) for kind in ("paused", "resumed", "final_response", "TEXT_MESSAGE_START")] == [1, 1, 1, 1]


async def test_the_running_tool_finishes_and_the_next_does_not_start(client, project, model):
    waits = "until [ -e go ]; do sleep 0.02; done; echo one >> ledger"
    model.script(calls(("shell", {"command": waits}), ("shell", {"command": "echo two >> ledger"})), say("Done."))
    turn = await client.start("Go.")
    await first(client, turn, "tool_started")
    workflow = await project.workflow(turn.id)

    await workflow.signal("shutdown")
    (project.folder / "go").touch()
    checkpoint = (await settled(client, turn)).checkpoint

    assert (len(checkpoint.completed_tool_results), len(checkpoint.pending_tool_calls)) == (1, 1)
    assert (project.folder / "ledger").read_text() == "one\n" and (await client.status()).running == 0

    await workflow.signal("resume")
    assert (await client.result(turn.id)).answer == "Done."
    assert (project.folder / "ledger").read_text() == "one\ntwo\n"


async def test_a_queued_turn_pauses_and_keeps_its_place_in_its_conversation(client, model):
    release = threading.Event()
    model.script(say("One.", hold=release), say("Two."), say("Three."))
    one, two, three = [await client.start(text, conversation_id="c") for text in ("1", "2", "3")]

    await client.shutdown(two.id)
    await first(client, two, "paused")
    release.set()
    await client.result(one.id)
    assert [(await client.turn(turn.id)).status for turn in (two, three)] == ["paused", "queued"]

    await client.resume(two.id)
    assert (await client.result(three.id)).answer == "Three."
