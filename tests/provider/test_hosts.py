"""The least settings that the docs give for each provider make a turn that obeys that provider's rules.

Each request is turned to the scripted model on loopback before it leaves, with its host and path as they were.
"""

import re
from pathlib import Path

import httpx
import pytest

from perdure.provider import Ask, Models, connection
from perdure.settings import Settings
from perdure.types.messages import ToolSpec
from tests.provider.test_apis import results, stored, user
from tests.samples import scan
from tests.scripted_model import ScriptedModel, calls, chunk, fail, raw, say
from tests.vendor_rules import broken, tool_faults

KEY = "the-only-valid-key"
ODD = {"type": "object", "properties": {"$filter": {"type": "string"}, "box": {"type": "array"}}}
THOUGHT = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm"}]}
SIGNATURE = {"google": {"thought_signature": "c2ln"}}
DETAILS = [{"type": "reasoning.text", "text": "Hm", "signature": "c2ln"}]


def replies(request):
    return [message for message in request.messages if message["role"] == "assistant"]


def claude(request):
    assert broken(request) is None and request.headers["anthropic-version"]
    assert request.body["max_tokens"] >= 64_000
    assert request.body["thinking"] == {"type": "adaptive", "display": "summarized"}
    assert all(tool["eager_input_streaming"] for tool in request.body["tools"])


def gpt(request):
    assert broken(request) is None


def openrouter(request):
    assert request.body["cache_control"] == {"type": "ephemeral"}
    assert all(each["reasoning_details"] == DETAILS for each in replies(request))


def deepseek(request):
    assert all(each["reasoning_content"] == "Hm" for each in replies(request))


def mistral(request):
    assert request.body.keys() <= {"model", "stream", "messages", "tools", "prompt_cache_key"}
    for reply in replies(request):
        assert reply.keys() == {"role", "content", "tool_calls"} and reply["content"] == [THOUGHT | {"closed": True}]
        assert re.fullmatch("[A-Za-z0-9]{9}", reply["tool_calls"][0]["id"])


def gemini(request):
    assert request.body.keys() <= {"model", "stream", "stream_options", "messages", "tools"}
    assert [part["type"] for part in request.messages[0]["content"]] == ["image_url", "text"]
    assert all(each["tool_calls"][0]["extra_content"] == SIGNATURE for each in replies(request))


BEARER, X_API_KEY = {"authorization": f"Bearer {KEY}"}, {"x-api-key": KEY}
# For each provider: how its URL ends, how it takes a key, its rules, and its reasoning in chat/completions.
PROVIDERS = {
    "Anthropic": ("api.anthropic.com/v1/messages", X_API_KEY, claude, None),
    "OpenAI": ("api.openai.com/v1/responses", BEARER, gpt, None),
    "OpenRouter": ("/api/v1/chat/completions", BEARER, openrouter, {"reasoning_details": DETAILS}),
    "DeepSeek": ("/v1/chat/completions", BEARER, deepseek, {"reasoning_content": "Hm"}),
    "Mistral": ("/v1/chat/completions", BEARER, mistral, {"content": [THOUGHT]}),
    "Gemini": ("/v1beta/openai/chat/completions", BEARER, gemini, {}),
    "Azure OpenAI": ("/openai/v1/responses", BEARER, gpt, None),
    "Claude on Microsoft Foundry": ("/anthropic/v1/messages", X_API_KEY, claude, None),
    "Claude on Bedrock": ("/anthropic/v1/messages", X_API_KEY, claude, None),
    "GPT on Bedrock": ("/openai/v1/responses", BEARER, gpt, None),
    "Gemini on Vertex": ("/endpoints/openapi/chat/completions", BEARER, gemini, {}),
    "Claude on Google Cloud": ("/invoke/v1/messages", BEARER, claude, None),
    "Ollama": (":11434/v1/chat/completions", {}, gpt, {"reasoning": "Hm"}),
}


def documented():
    page = (Path(__file__).parents[2] / "docs/providers.md").read_text()
    table = page.partition("## The least settings")[2].partition("###")[0]
    rows = [[cell.strip(" `") for cell in line.split("|")[1:-1]] for line in table.splitlines() if line[:2] == "| "]
    return {name: cells for name, *cells in rows[1:]}


@pytest.fixture
def model(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    make_transport = connection._transport
    with ScriptedModel() as model:
        loopback = httpx.URL(model.url)

        def to_loopback(url):
            transport = make_transport(loopback)
            send = transport.handle_async_request

            async def redirected(request):
                request.headers["x-meant-for"] = str(request.url)
                route = re.search("(chat/completions|responses|messages|)$", request.url.path)[1]
                request.url = loopback.copy_with(path=f"/v1/{route}" if route else request.url.path)
                return await send(request)

            transport.handle_async_request = redirected
            return transport

        monkeypatch.setattr(connection, "_transport", to_loopback)
        yield model


def calling(reasoning):
    if reasoning is None:
        return calls(("f", {}), reasoning="Hm")
    call = {"id": "call_of_another_length", "function": {"name": "f", "arguments": "{}"}, "extra_content": SIGNATURE}
    return raw(chunk(reasoning), chunk({"tool_calls": [call]}, "tool_calls"))


@pytest.mark.parametrize("provider", PROVIDERS | documented())
async def test_the_least_settings_make_a_turn_of_three_steps(model, monkeypatch, provider):
    (name, url, key), (ending, key_headers, rules, reasoning) = documented()[provider], PROVIDERS[provider]
    monkeypatch.setenv("PERDURE_MODEL", name)
    monkeypatch.setenv("PERDURE_BASE_URL", url.lower())
    if key:
        monkeypatch.setenv(key if key.isupper() else f"PERDURE_{key.upper()}", "echo " * ("command" in key) + KEY)
    accepted = []

    def check(request):
        if {each: request.headers[each] for each in BEARER | X_API_KEY if each in request.headers} != key_headers:
            return fail(401)
        return accepted.append(request)

    async def load(hash):
        return scan().data

    model.check = check
    model.script(calling(reasoning), calling(reasoning), say("Done."))
    models, messages = Models(Settings.load()), [user("Read it", scan())]
    for _ in range(3):
        ask = Ask(name, "Be brief.", messages, [ToolSpec(name="f", description="", parameters=ODD)], "scope", load)
        reply = (await models.ask(ask, lambda delta: None)).message
        messages = [*messages, stored(reply), *results(reply)]
    await models.aclose()

    assert (reply.content, len(accepted)) == ("Done.", 3)
    for request in accepted:
        assert request.headers["x-meant-for"].endswith(ending) and not list(tool_faults(request))
        rules(request)


@pytest.mark.parametrize("provider", [name for name in PROVIDERS if re.search("Anthropic|OpenAI|Claude|GPT", name)])
async def test_the_newest_models_have_a_window_and_a_price_at_each_host(model, provider):
    name, url, _ = documented()[provider]
    models = Models(Settings(model=name, base_url=url.lower() or None))

    [known] = models.chain(name)

    assert (known.window >= 1_000_000, known.window_is_guess, known.priced) == (True, False, True)
    await models.aclose()
