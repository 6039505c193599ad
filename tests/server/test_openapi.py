"""The OpenAPI description, as a fuzzer and a person use it."""

import asyncio
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.project import eventually
from tests.scripted_model import say
from tests.server.service import finish
from tests.servers import Temporal


@pytest.fixture(scope="module")
def temporal(tmp_path_factory):
    """A turn's id is its workflow's id, and the fuzzer's must not meet those of other tests."""
    with Temporal(tmp_path_factory.mktemp("temporal")) as server:
        yield server


@pytest.mark.long
async def test_schemathesis_finds_no_server_error(http, model, tmp_path):
    model.respond = lambda request: say("Fine.")
    await finish(http, turn_id="0", conversation_id="0")
    command = [
        *(Path(sys.executable).with_name("schemathesis"), "run", f"{http.address.url}/openapi.json"),
        *("--header", f"Authorization: Bearer {http.address.token}"),
        *("--checks", "not_a_server_error,content_type_conformance,response_schema_conformance"),
        *("--seed", "1", "--phases", "examples,fuzzing", "--max-examples", "15", "--generation-database", "none"),
        *("--exclude-path", "/v1/changes", "--exclude-path", "/v1/updates"),  # their streams have no end
        *("--suppress-health-check", "all", "--request-timeout", "60", "--no-color"),
    ]

    done = await asyncio.to_thread(subprocess.run, command, cwd=tmp_path, capture_output=True, text=True)

    assert done.returncode == 0, done.stdout + done.stderr


async def test_every_reference_leads_to_a_schema(http):
    response = await http.get("/openapi.json")

    references = set(re.findall(r'"\$ref":"(.*?)"', response.text))

    assert "#/components/schemas/FilePlan" in references
    assert references <= {f"#/components/schemas/{name}" for name in response.json()["components"]["schemas"]}


async def test_the_chat_protocols_replies_are_described(http):
    described = (await http.get("/openapi.json")).json()

    def fields(path, method):
        schema = described["paths"][path][method]["responses"]["200"]["content"]["application/json"]["schema"]
        return described["components"]["schemas"][schema["$ref"].rpartition("/")[2]]["properties"].keys()

    assert fields("/v1/chat/completions", "post") == {"id", "object", "created", "model", "choices", "usage"}
    assert fields("/v1/models", "get") == {"object", "data"}


async def test_text_that_a_fuzzer_cannot_encode_causes_no_server_error(http, model):
    model.script(say("Wrong " * 20, cut=True, delay=0.01), *[say("Fine.")] * 4)
    odd = "half an emoji \ud83d and a \x00"
    user, reply = ({"id": odd + role, "role": role, "content": odd} for role in ("user", "assistant"))

    for path, body, words in [
        ("/ag-ui", {"threadId": "t", "runId": odd, "messages": [reply, user]}, "MESSAGES_SNAPSHOT"),
        ("/v1/chat/completions", {"messages": [user, reply, user]}, "Fine."),
        ("/v1/turns", {"message": odd}, "half an emoji"),
        ("/v1/turns", {"message": "Go.", "metadata": {odd: odd}}, '"status":422'),
        ("/v1/turns", {odd: odd}, '"status":422'),
    ]:
        response = await http.post(path, content=json.dumps(body), headers={"Content-Type": "application/json"})
        assert words in response.text


async def test_the_page_starts_a_turn_with_the_token_and_loads_nothing_from_elsewhere(http, model, page):
    model.script(say("Hello."))
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    await page.goto(f"{http.address.url}/docs#/turns/start_turn")

    await page.get_by_role("button", name="Authorize", exact=True).click()
    await page.locator(".modal-ux input").fill(http.address.token)
    for name in ("Apply credentials", "Close", "Try it out", "Execute"):
        await page.get_by_role("button", name=name, exact=True).last.click()

    await eventually(lambda: model.requests)
    assert model.requests[0].messages == [{"role": "user", "content": "Say hello."}]
    assert all(url.startswith((http.address.url, "data:")) for url in urls)
