"""A reset from the Temporal UI finds the past as it was."""

import asyncio
import threading

from tests.project import eventually, finish, first, log_of, messages_of, settled
from tests.scripted_model import call, say


async def reset(temporal, turn):
    command = ("workflow", "reset", f"--workflow-id={turn.id}", "--type=FirstWorkflowTask", "--reason=test")
    await asyncio.to_thread(temporal.cli, *command)


async def test_a_reset_in_mid_turn_repeats_no_call_reply_or_message(client, project, temporal, model):
    model.script(call("shell", command="echo once >> ledger"), say("Lost", hold=threading.Event()), say("Done."))
    turn = await finish(client, approval="ask")
    await (await project.workflow(turn.id)).signal("steer", "Mind this.")
    await client.approve(turn.id, turn.approvals[0].id)
    await first(client, turn, "TEXT_MESSAGE_CONTENT")

    await reset(temporal, turn)

    assert (await settled(client, turn)).answer == "Done."
    assert (project.folder / "ledger").read_text() == "once\n" and len(model.requests) == 3
    said = [(each.role, each.content) for each in await messages_of(client, turn) if each.role != "tool"]
    assert said == [("user", "Go."), ("assistant", ""), ("user", "Mind this."), ("assistant", "Done.")]


async def test_a_reset_under_a_running_command_waits_for_it(client, project, temporal, model):
    model.script(
        call("shell", command="echo once >> ledger; until [ -e go ]; do sleep 0.02; done; echo fine"), say("Ok.")
    )
    turn = await client.start("Go.")
    await eventually((project.folder / "ledger").exists)

    await reset(temporal, turn)
    (project.folder / "go").touch()

    assert (await settled(client, turn)).answer == "Ok." and "fine" in model.requests[1].messages[-1]["content"]
    assert (project.folder / "ledger").read_text() == "once\n"


async def test_a_reset_of_an_ended_turn_just_returns_its_outcome(client, project, temporal, model):
    model.script(call("list_files"), say("First."), say("Second."))
    turn = await finish(client, conversation_id="c")
    await finish(client, conversation_id="c")
    before = await client.conversation("c"), await log_of(client, turn)

    await reset(temporal, turn)

    assert (await (await project.workflow(turn.id)).result())["answer"] == "First."
    assert (await client.conversation("c"), await log_of(client, turn)) == before and len(model.requests) == 3
