"""The provider client against real Ollama."""

import json
from contextlib import aclosing, asynccontextmanager, closing

import pytest

from perdure.embedded import Parts
from perdure.errors import SettingsError
from perdure.provider import Ask, Models, ProviderError
from perdure.settings import Settings
from perdure.tools import specs_for
from perdure.tools.base import BUILT_IN
from perdure.types.messages import Function, Message, ToolCall

pytestmark = pytest.mark.timeout(900)

TASK = Message(role="user", content="Read the file examples/launch.txt and tell me the launch code.")


@asynccontextmanager
async def embedded(**settings):
    settings = Settings(**settings)
    with closing(Parts(settings)) as parts:
        async with aclosing(Models(settings, embedded_url=await parts.model())) as endpoint:
            yield endpoint


async def ask(endpoint, messages, tools=(), model="embedded"):
    deltas = []
    request = Ask(model, Settings().system_prompt, messages, tools, "scope")
    reply = await endpoint.ask(request, deltas.append)
    assert "".join(delta.text for delta in deltas) == reply.message.content
    return reply


def result(call):
    return Message(role="tool", tool_call_id=call.id, content="The launch code is 7421-MAPLE.\n")


@pytest.mark.long
async def test_the_wire_works_and_a_second_use_is_silent(tmp_path, capfd):
    small = {"home": tmp_path, "embedded_model": "HuggingFaceTB/SmolLM2-135M-Instruct", "extra_body": {"max_tokens": 4}}
    call = ToolCall(id="a", function=Function(name="read_file", arguments='{"path":"examples/launch.txt"}'))
    step = [TASK, Message(role="assistant", tool_calls=[call]), result(call)]

    async with embedded(**small) as endpoint:
        story = await ask(endpoint, [Message(role="user", content="Tell me a long story.")])
        bare = await ask(endpoint, step)
        equipped = await ask(endpoint, step, [BUILT_IN["read_file"].spec])
        with pytest.raises(ProviderError) as unknown:
            await ask(endpoint, [TASK], model="missing")

    assert story.message.content
    assert (story.cut_off, story.usage.completion_tokens) == (True, 4)
    assert story.usage.prompt_tokens < bare.usage.prompt_tokens < equipped.usage.prompt_tokens
    assert unknown.value.kind == "model"
    capfd.readouterr()
    async with embedded(**small) as endpoint:
        assert await endpoint.offered("embedded") == ["embedded:latest"]
    assert capfd.readouterr() == ("", "")


async def test_a_wrong_repository_names_the_setting(tmp_path):
    with pytest.raises(SettingsError, match="PERDURE_EMBEDDED_MODEL"):
        await Parts(Settings(home=tmp_path, embedded_model="not a/repository/name")).model()


@pytest.mark.optin
async def test_the_default_model_reads_a_file_and_answers_from_it(tmp_path):
    tools = specs_for("embedded", [BUILT_IN[name].spec for name in sorted(BUILT_IN)])

    async with embedded(home=tmp_path) as endpoint:
        first = (await ask(endpoint, [TASK], tools)).message
        [call] = first.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)["path"]) == ("read_file", "examples/launch.txt")
        second = (await ask(endpoint, [TASK, first, result(call)], tools)).message
        another = Message(role="user", content="Read the file docs/notes.txt and tell me who wrote it.")
        [call] = (await ask(endpoint, [another], tools)).message.tool_calls
        assert json.loads(call.function.arguments)["path"] == "docs/notes.txt"

    assert "7421-MAPLE" in second.content
    assert not second.tool_calls
