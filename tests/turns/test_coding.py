"""What a conversation keeps for work on a code base: its prompt, its steering, and what the model has seen."""

import itertools

import pytest

import perdure
from perdure.settings import SYSTEM_PROMPT
from tests.project import finish, results_of, settled
from tests.scripted_model import call, say

pytestmark = pytest.mark.no_temporal


def prompts(model):
    return [request.body["messages"][0]["content"] for request in model.requests]


async def test_the_project_is_in_the_prompt_of_a_turn_and_its_children(project, client, model):
    (project.folder / "AGENTS.md").write_text("Use tabs.")
    model.script(
        call("shell", command="echo Use spaces. > AGENTS.md"), call("delegate", task="Help."), say("A."), say("B.")
    )
    await finish(client)
    [prompt] = set(prompts(model))
    assert len(model.requests) == 4 and "Use tabs." in prompt and str(project.folder) in prompt


async def test_the_prompt_is_pinned_for_the_conversation(project, client, model):
    model.respond = lambda request: say("Done.")
    for name, note in (("c", "Use tabs."), ("c", "Use spaces."), ("new", "Use spaces.")):
        (project.folder / "AGENTS.md").write_text(note)
        await finish(client, conversation_id=name)
    first, second, new = prompts(model)
    assert first == second and "Use spaces." in new


async def test_the_users_prompt_stands_and_the_embedded_model_keeps_its_short_one(project, client, model):
    model.respond = lambda request: say("Done.")
    await finish(client, system_prompt="Be terse.")
    await finish(client, model="embedded")
    assert prompts(model) == ["Be terse.", SYSTEM_PROMPT]
    full, brief = (str(request.body["tools"]) for request in model.requests)
    assert "read_file" in brief and all(name in full and name not in brief for name in ("background", "hosts"))


async def test_a_file_that_changes_while_the_approval_waits_is_kept(project, client, model):
    (project.folder / "a").write_text("old")
    model.script(call("read_file", path="a"), call("write_file", path="a", content="the model's"), say("Done."))
    turn = await finish(client, approval="ask")

    (project.folder / "a").write_text("the user's")
    await client.approve(turn.id, turn.approvals[0].id)

    assert "changed since you read it" in (await results_of(client, await client.result(turn.id)))[-1]
    assert (project.folder / "a").read_text() == "the user's"


async def test_a_file_that_a_child_changed_is_kept(project, client, model):
    (project.folder / "a").write_text("old")
    child = [call("read_file", path="a"), call("write_file", path="a", content="the child's"), say("Done.")]
    write = call("write_file", path="a", content="the parent's")
    model.script(call("read_file", path="a"), call("delegate", task="Help."), *child, write, say("Done."))
    assert "changed since you read it" in (await results_of(client, await finish(client)))[-1]
    assert (project.folder / "a").read_text() == "the child's"


async def test_a_read_holds_for_a_later_turn_on_a_worker_with_another_home(project, model, postgres):
    project.values["database_url"] = postgres.new_database()
    (project.folder / "a").write_text("old")
    model.script(call("read_file", path="a"), say("Read."), call("write_file", path="a", content="new"), say("Done."))
    for home in ("one", "two"):
        async with project.client(home=project.root / home, shutdown_grace=0) as client:
            await finish(client, conversation_id="c")
    assert (project.folder / "a").read_text() == "new"


async def test_steering_survives_compactions_word_for_word(project, model):
    @perdure.tool(read_only=True)
    async def page(n: int, context: perdure.ToolContext) -> str:
        if n < 2:
            await client.send(context.turn_id, f"Rule {n}: never touch  vendor/.")
        return f"page {n} " + "word " * 400

    def respond(request):
        if "tools" not in request.body:
            return say("The story so far.")
        return call("page", n=n) if (n := next(numbers)) < 16 else say("The end.")

    numbers, model.respond = itertools.count(), respond
    async with project.client(tools=[page], builtin_tools=[], context_tokens=4000) as client:
        await settled(client, await client.start("Read the book."))

    assert sum("tools" not in request.body for request in model.requests) >= 2
    said = [message["content"] for message in model.requests[-1].messages if message["role"] == "user"]
    assert said[1:] == ["Read the book.", "Rule 0: never touch  vendor/.", "Rule 1: never touch  vendor/."]
