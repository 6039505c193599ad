"""An agent's choices hold for its turns, its conversation and its children."""

import json

import pytest
from pydantic import BaseModel

import perdure
from perdure.testing import answer, call, calls, say
from perdure.text import redact
from perdure.tools import Toolbox
from tests.project import finish, results_of


@perdure.tool(read_only=True)
def whoami(context: perdure.ToolContext[str]) -> str:
    """Say who is served."""
    return f"{context.deps} {context.metadata}"


class Price(BaseModel):
    cents: int


pricer = perdure.Agent("pricer", description="Knows prices.", system_prompt="Price.", model="cheap", output=Price)
helper = perdure.Agent("helper", tools=[whoami], max_steps=1)
desk = perdure.Agent("desk", system_prompt="Help.", model="fast", tools=[whoami], delegates=[pricer, helper])


def tools_of(request):
    return {tool["function"]["name"]: tool["function"] for tool in request.body.get("tools", [])}


async def test_a_conversation_remembers_its_agent_and_so_does_its_fork(harness):
    harness.script(call("whoami"), say("One."), say("Two."), say("Three."), say("Plain."))
    async with harness.client(desk, deps="the shop") as client:
        assert await client.run(desk, "Hi.", conversation_id="c") == "One."
        await client.fork("c", into="fork")
        turns = [await finish(client, conversation_id=name) for name in ("c", "fork", "other")]
    assert [turn.agent for turn in turns] == ["desk", "desk", None]
    assert harness.requests[1].messages[-1]["content"] == "the shop {}"
    asked = [(each.body["model"], list(tools_of(each))) for each in harness.requests]
    assert asked == [("fast", ["delegate", "whoami"])] * 4 + [("scripted", [])]


async def test_an_agent_delegates_only_to_its_delegates_which_keep_their_own_choices(harness):
    wrong, right = ({"agent": name, "task": "A kettle?"} for name in ("desk", "pricer"))
    harness.script(calls(("delegate", wrong), ("delegate", right)), answer(cents=5))
    harness.script(call("delegate", agent="helper", task="Who?"), call("whoami"), say("Done."))
    async with harness.client(desk) as client:
        refused, priced, cut_short = await results_of(client, await finish(client, agent="desk", metadata={"a": 1}))
    assert "not one of" in refused and json.loads(priced) == {"cents": 5} and "limit of 1 step" in cut_short
    assert "pricer: Knows prices." in tools_of(harness.requests[0])["delegate"]["description"]
    assert (harness.requests[1].body["model"], list(tools_of(harness.requests[1]))) == ("cheap", ["final_answer"])


async def test_an_agent_in_the_settings_has_only_the_tools_that_it_names(harness):
    harness.script(call("shell", command="true"), say("No."))
    async with harness.client(agents={"reader": {"tools": ["read_file"], "system_prompt": "Read."}}) as client:
        assert "no tool 'shell'" in (await results_of(client, await finish(client, agent="reader")))[0]
        with pytest.raises(perdure.InvalidRequest, match="The agents are: reader"):
            await client.start("Go.", agent="writer")
    assert list(tools_of(harness.requests[0])) == ["read_file"]


async def test_a_turn_that_gives_no_answer_raises_with_the_turn(harness):
    harness.script(call("whoami"))
    async with harness.client(helper) as client:
        with pytest.raises(perdure.NotCompleted, match="limit of 1 step") as raised:
            await client.run(helper, "Go.")
    assert raised.value.turn.end_reason == "limit"


async def test_a_workflow_chooses_an_agent_and_gets_its_output(project, model):
    model.script(answer(cents=7))
    async with perdure.Client(project.settings(), agents=[pricer]):
        queue, temporal = project.values["task_queue"], await project.temporal()
        outcome = await temporal.execute_workflow(
            "Turn", {"message": "?", "agent": "pricer"}, id=queue, task_queue=queue
        )
    assert outcome["output"] == {"cents": 7}


@pytest.mark.parametrize(
    ("agents", "words"),
    [
        ([perdure.Agent("a", tools=["reed_file"])], "Did you mean 'read_file'"),
        ([perdure.Agent("a", delegates=["b"])], "delegates to 'b'"),
        ([perdure.Agent("a"), perdure.Agent("a")], "Two agents"),
    ],
)
def test_a_wrong_agent_is_named_at_start_up(agents, words):
    with pytest.raises(perdure.SettingsError, match=words):
        Toolbox(perdure.Settings(), agents=agents)


def test_ask_user_is_off_unless_named():
    offered = [Toolbox(perdure.Settings(builtin_tools=names)).names() for names in (None, ["all"], ["all", "ask_user"])]
    assert ["ask_user" in names for names in offered] == [False, False, True]


async def test_a_named_variable_and_a_password_in_any_url_never_reach_the_model(harness, monkeypatch):
    monkeypatch.setenv("SHOP_PIN", "s3same")

    @perdure.tool(read_only=True)
    def connect() -> str:
        raise RuntimeError("s3same opens mysql://shop:p@ss:w0rd@db/shop, not https://{user}:{password}@host")

    harness.script(call("connect"), say("Done."))
    async with harness.client(tools=[connect], secrets=["SHOP_PIN"]) as client:
        [told] = await results_of(client, await finish(client))
    assert told.endswith("[redacted] opens mysql://shop:[redacted]@db/shop, not https://{user}:{password}@host")


@pytest.mark.parametrize(
    "url", ["postgresql://u:%s@db/shop", "postgresql://db/shop?user=u&password=%s&ssl=1", "redis://:%s@db"]
)
def test_a_password_is_redacted_wherever_a_url_has_it(url):
    assert redact(url % "aB/3+x", []) == url % "[redacted]"
    assert redact(url % "${PASSWORD}", []) == url % "${PASSWORD}"


@pytest.mark.parametrize("url", ["http://host:port/@me", "redis://host:80/a@b", "git+ssh://git@host:org/repo.git@v1"])
def test_a_path_is_not_taken_for_a_password(url):
    assert redact(url, []) == url
