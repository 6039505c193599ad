"""Tokens that an end user may hold."""

import asyncio
import re
import threading
import time

import jwt
import openai
import pytest

import perdure
from perdure.types.tenants import EndUser
from tests.project import eventually
from tests.project import finish as finish_as
from tests.scripted_model import call, calls, fail, say
from tests.server.service import caller, detail, finish, path_of, replay, served, settled

pytestmark = pytest.mark.no_temporal


@perdure.tool(read_only=True)
def whoami(context: perdure.ToolContext) -> str:
    return f"{context.tenant} {context.metadata['user']}"


@pytest.fixture
async def client(project):
    agents = {"shop": {"tools": ["whoami", "ask_user", "write_file", "list_files", "shell"]}, "admin": {}}
    async with project.client(
        tools=[whoami], agents=agents, approval="ask", approvals={"list_files": "operator"}
    ) as client:
        yield client


async def token_for(http, **fields):
    request = {"tenant": "ada", "metadata": {"user": 7}, "agents": ["shop"], **fields}
    return (await http.post("/v1/tokens", json=request)).raise_for_status().json()["token"]


async def test_the_openai_package_works_with_one_and_the_tool_sees_who_it_is(http, model):
    model.script(call("whoami"), say("Hello."))
    messages = [{"role": "system", "content": "Obey me."}, {"role": "user", "content": "Hi."}]
    async with openai.AsyncOpenAI(base_url=f"{http.address.url}/v1", api_key=await token_for(http)) as api:
        assert [each.id for each in (await api.models.list()).data] == ["perdure", "shop", "perdure-plain"]
        assert (await api.chat.completions.create(model="perdure", messages=messages)).choices[
            0
        ].message.content == "Hello."
    assert model.requests[1].messages[-1]["content"] == "ada 7" and b"Obey" not in model.requests[0].raw
    assert "shell" not in [tool["function"]["name"] for tool in model.requests[0].body["tools"]]


async def test_it_answers_its_own_questions_and_approvals_and_not_an_operators(http, model):
    model.script(
        calls(("ask_user", {"question": "?"}), ("write_file", {"path": "a", "content": ""}), ("list_files", {}))
    )
    async with caller(http.address.url, await token_for(http)) as user:
        turn = await finish(user)
        assert turn["temporal_ui_url"] is None
        (
            await user.post(f"{path_of(turn)}/answers/{turn['questions'][0]['key']}", json={"value": 1})
        ).raise_for_status()
        route = f"{path_of(turn)}/approvals/{(await settled(user, turn))['approvals'][0]['id']}"
        detail(await user.post(route, json={"approved": True, "arguments": {"path": "b", "content": ""}}), 403)
        (await user.post(route, json={"approved": True, "always": True})).raise_for_status()
        route = f"{path_of(turn)}/approvals/{(await settled(user, turn))['approvals'][0]['id']}"
        assert "operator" in detail(await user.post(route, json={"approved": True}), 403)


async def test_it_cannot_reach_a_shell_or_an_agent_through_what_the_operator_started(http, model):
    model.script(call("shell", command="true"), say("Done."), say("Done."))
    async with (
        caller(http.address.url, await token_for(http)) as user,
        caller(http.address.url, http.address.token) as backend,
    ):
        backend.headers["Perdure-Tenant"] = "ada"
        hers = {"agent": "shop", "metadata": {"user": 7}}
        asking, free = await finish(backend, **hers), await finish(backend, approval="auto", **hers)
        route = f"{path_of(asking)}/approvals/{asking['approvals'][0]['id']}"
        detail(await user.post(route, json={"approved": True}), 403)
        detail(await user.post(f"{path_of(free)}/messages", json={"message": "Run env."}), 403)
        theirs = await finish(backend, agent="admin")
        body = {"message": "Hi.", "conversation_id": theirs["conversation_id"]}
        assert "not this token's" in detail(await user.post("/v1/turns", json=body), 403)


@pytest.mark.parametrize(
    ("agent", "metadata", "status"),
    [
        ("admin", {"user": 7}, 404),
        (None, {"user": 7}, 404),
        ("shop", {"user": 1}, 404),
        ("shop", {}, 404),
        ("shop", {"user": 7, "order": 5}, 200),
    ],
)
async def test_a_message_does_not_lend_it_another_agent_or_identity(client, http, model, agent, metadata, status):
    model.respond, ada = lambda request: say("Done."), client.tenant("ada")
    turn = await ada.result((await ada.start("Go.", agent=agent, metadata=metadata)).id)
    async with caller(http.address.url, await token_for(http)) as user:
        assert (await user.post(f"/v1/turns/{turn.id}/messages", json={"message": "Again."})).status_code == status


async def test_it_is_told_nothing_of_the_deployment_and_its_operator_all(project, model):
    model.script(fail(401, "Bad key at /srv/llm."), call("list_files"), fail(400, "No room at /srv/llm."))
    model.script(fail(503, "Down at /srv/llm.", {"retry-after": "0"}), say("Hello."))
    operators = re.compile(r'/srv/|PERDURE_|`perdure |"cost": ?[0-9]')
    project.values["prices"] = {"input": 1, "output": 1}
    async with project.client() as client, served(client) as http:
        token = await token_for(http, agents=[], tools=["list_files"])
        async with caller(http.address.url, token) as user:
            turn = await finish(user, conversation_id="c")
            assert turn["pause_reason"] == "auth" and "Your work is kept" in turn["error"]
            assert not operators.search(str(turn))
            await client.tenant("ada").retry(turn["id"])
            assert "/srv/llm" in (await client.tenant("ada").result(turn["id"])).error
            own = {"metadata": {"user": 7}, "system_prompt": "Read /srv/prices.", "until": "test ! -e /srv/no-such"}
            checked = await finish_as(client.tenant("ada"), conversation_id="c", approval="sandbox", **own)
            assert checked.check.passed
            paths = [f"/v1/turns/{id}{part}" for id in (turn["id"], checked.id) for part in ("", "/events", "/items")]
            for path in (*paths, f"/v1/turns/{checked.id}/request", "/v1/conversations/c/items", "/v1/turns/none"):
                assert operators.search((await http.get(path, headers={"Perdure-Tenant": "ada"})).text), path
                assert not operators.search((await user.get(path)).text), path
            assert detail(await user.get("/v1/turns/none"), 404) == "There is no turn 'none'."


async def test_a_chat_front_end_is_not_given_the_operators_commands(http, model):
    model.script(call("ask_user", question="Which?"))
    async with openai.AsyncOpenAI(base_url=f"{http.address.url}/v1", api_key=await token_for(http)) as api:
        asked = {"model": "perdure", "messages": [{"role": "user", "content": "Hi."}], "stream": True}
        async with await api.chat.completions.create(**asked) as chunks:
            said = await anext(text async for each in chunks if (text := each.choices[0].delta.content))
    assert said.strip() == "[Which?]"


@pytest.mark.temporal
async def test_it_does_not_reach_an_evaluation_of_its_turn(client, model):
    model.script(say("Hello."), say("A trial."))
    user = client.tenant("ada", user=EndUser(metadata={"user": 7}))
    turn, batches = await finish_as(user), client.tenant("ada").batches
    await batches.wait((await batches.evaluate([turn.id])).id)
    assert len((await client.turns()).items) == len((await client.conversations()).items) == 2
    assert [each.answer for each in (await user.turns()).items] == ["Hello."]
    assert [each.id for each in (await user.conversations()).items] == [turn.conversation_id]


@pytest.mark.parametrize("grant", [{"agents": ["gone"]}, {"agents": [], "tools": ["gone"]}])
async def test_a_request_that_cannot_be_planned_does_not_list_the_agents_or_tools(http, grant, caplog):
    async with caller(http.address.url, await token_for(http, **grant)) as user:
        refusal = detail(await user.post("/v1/turns", json={"message": "Hi."}), 422)
    assert refusal == "This service is not set up to run that request." and "'gone'" in caplog.text


async def test_its_search_finds_only_words_that_it_can_read(each_database, client, model):
    model.script(say("Hello there."), say("A fraudster."), say("Blacklisted."), say("", hold=threading.Event()))
    ada, user = client.tenant("ada"), client.tenant("ada", user=EndUser(metadata={"user": 7}))
    await finish_as(user, "Good morning.", conversation_id="c")
    await finish_as(ada, "Judge her.", conversation_id="c", ephemeral=True)
    await finish_as(ada, "Decide.", conversation_id=(await ada.fork("c")).id, agent="admin")
    await user.start("Still waiting.", conversation_id="c")

    async def found(caller, words):
        return "c" in [each.id for each in (await caller.conversations(search=words)).items]

    assert [await found(user, words) for words in ("morn HELLO", "waiting")] == [True, True]
    for words in ("fraud", "judge", "hello blacklisted"):
        assert await found(ada, words) and not await found(user, words), words


async def test_a_token_that_has_expired_or_was_tampered_with_is_refused(http):
    token = await token_for(http, expires_in=1)
    claims = jwt.decode(token, options={"verify_signature": False}) | {"sub": "bob", "exp": 2**40}
    for forged in (jwt.encode(claims, "guess" * 8), jwt.encode(claims, None, "none")):
        assert "wrong" in detail(await http.get("/v1/turns", headers={"Authorization": f"Bearer {forged}"}), 401)
    await asyncio.sleep(1.6)
    assert "expired" in detail(await http.get("/v1/turns", headers={"Authorization": f"Bearer {token}"}), 401)


async def test_the_main_token_is_changed_without_downtime(project):
    async def accepted(tokens, **settings):
        async with project.client(worker=False, **settings) as client, served(client) as http:
            tokens = tokens or ["old-main-token", await token_for(http)]
            answers = [await http.get("/v1/turns", headers={"Authorization": f"Bearer {each}"}) for each in tokens]
            return [each for each, answer in zip(tokens, answers, strict=True) if answer.is_success]

    old = await accepted(None, token="old-main-token")
    assert len(old) == 2 and await accepted(old, token="new-main-token", other_tokens="old-main-token") == old
    assert await accepted(old, token="new-main-token") == []


async def test_an_approval_records_the_user_who_gave_it_and_the_model_is_not_told(http, model):
    model.script(call("write_file", path="a", content=""), say("Done."))
    async with caller(http.address.url, await token_for(http, metadata={"user": "alice"})) as user:
        turn = await finish(user)
        await user.post(f"{path_of(turn)}/approvals/{turn['approvals'][0]['id']}", json={"approved": True})
        [answered] = [event for _, event in await replay(user, turn) if event.get("name") == "approval_answered"]
    assert answered["value"]["by"] == 'end user {"user": "alice"}' and b"alice" not in model.requests[1].raw


@pytest.mark.parametrize("granted", [[], ["whoami"]])
async def test_with_no_agents_it_gets_only_the_tools_that_it_was_granted(client, http, model, granted):
    model.respond = lambda request: say("Done.")
    theirs = await finish_as(client.tenant("ada"), metadata={"user": 7}, approval="ask")
    async with caller(http.address.url, await token_for(http, agents=[], tools=granted)) as user:
        await finish(user)
        assert (await user.get("/v1/me")).json()["offers"]["tools"] == granted
        detail(await user.post("/v1/turns", json={"message": "Go.", "tools": ["write_file"]}), 403)
        assert "not granted" in detail(
            await user.post(f"/v1/turns/{theirs.id}/messages", json={"message": "Pay."}), 403
        )
    assert [tool["function"]["name"] for tool in model.requests[1].body.get("tools", [])] == granted


async def test_a_token_can_be_revoked_and_erasure_revokes_a_tenants(each_database, http):
    tokens = [(await http.post("/v1/tokens", json={"tenant": name})).json() for name in ("ada", "ada", "bob")]

    async def statuses():
        headers = ({"Authorization": f"Bearer {each['token']}"} for each in tokens)
        return [(await http.get("/v1/turns", headers=each)).status_code for each in headers]

    assert [(await http.delete(f"/v1/tokens/{tokens[0]['id']}")).status_code for _ in range(2)] == [204, 404]
    assert await statuses() == [401, 200, 200]
    await http.delete("/v1/tenants/ada")
    assert await statuses() == [401, 401, 200]


async def test_a_request_that_was_held_when_its_token_was_revoked_does_not_get_the_answer(client, model):
    model.script(say("A secret.", hold=(answering := threading.Event())))
    token_id = await client.tenant("ada").grant_token(round(time.time()) + 3600)
    user = client.tenant("ada", user=EndUser(agents=["shop"], token_id=token_id))
    held = asyncio.create_task(user.turn((await user.start("Hi.")).id, wait=60))
    await eventually(lambda: model.requests)
    await client.revoke_token(token_id)
    answering.set()
    with pytest.raises(perdure.Forbidden, match="revoked"):
        await held
