"""The routes of turns and conversations."""

import threading
from urllib.parse import quote

from prometheus_client.parser import text_string_to_metric_families

from tests.project import eventually
from tests.scripted_model import call, fail, say
from tests.server.service import detail, finish, path_of, replay, served, settled, start


async def test_a_turn_is_accepted_once_and_its_conversation_is_forked_and_deleted_under_any_id(http, model):
    model.script(say("Hello.", prompt_tokens=30, cached_tokens=20))
    id = "a b?c#d%41&é+\\ 🙂:."
    request = {"message": "Hi.", "turn_id": id, "conversation_id": id}

    turn = await finish(http, **request)
    assert (turn["id"], turn["status"], turn["answer"], turn["checkpoint"]) == (id, "completed", "Hello.", None)
    assert turn["usage"] == {"prompt_tokens": 30, "cached_tokens": 20, "completion_tokens": 1, "cost": None}
    assert await start(http, **request) == turn
    assert "different request" in detail(await http.post("/v1/turns", json=request | {"message": "Bye."}), 409)
    assert (await replay(http, turn))[0][1]["runId"] == id
    assert (await http.post(f"{path_of(turn)}/stop")).json() == {"stopped": False}

    path = f"/v1/conversations/{quote(id, safe='')}"
    messages = [{"role": "user", "content": "Hi."}, {"role": "assistant", "content": "Hello."}]
    assert (await http.get(path)).json()["messages"] == messages
    assert (await http.post(f"{path}/fork")).json()["parent_id"] == id
    assert (await http.post(f"{path}/fork", json={"into": "copy"})).status_code == 201
    detail(await http.post(f"{path}%2Ffork"), 404)
    assert (await http.delete(path)).status_code == 204
    detail(await http.get(path), 404)
    assert (await http.get("/v1/conversations/copy")).json()["messages"] == messages


async def test_lists_filter_and_page(http, model):
    model.script(say("One."), say("Two."), fail(401))
    await finish(http, "1", conversation_id="a", metadata={"customer": 42, "plan": "a=b"})
    await finish(http, "2", conversation_id="b", metadata={"customer": 42}, source="mail")
    await finish(http, "3", conversation_id="a")

    async def listed(query):
        return [item["title"] for item in (await http.get(f"/v1/{query}")).json()["items"]]

    assert await listed("turns?status=paused&status=completed") == ["3", "2", "1"]
    assert await listed("turns?status=completed&conversation_id=a") == ["1"]
    assert await listed("turns?status=&conversation_id=") == ["3", "2", "1"]
    assert await listed("turns?reason=auth") == ["3"]
    assert await listed("turns?metadata=customer=42") == ["2", "1"]
    assert await listed("turns?metadata=customer=42&metadata=plan=a=b") == ["1"]
    assert await listed(f"turns?after={(await http.get('/v1/turns?limit=2')).json()['next']}") == ["1"]
    assert await listed("conversations?source=mail") == await listed("conversations?limit=1") == ["2"]
    assert "staus" in detail(await http.get("/v1/turns?staus=paused"), 422)


async def test_a_turn_is_steered_shut_down_resumed_approved_and_retried(http, project, model):
    go = threading.Event()
    model.script(say("", hold=go), call("shell", command="touch made"), fail(400, "No."), say("Made."))
    turn = await start(http, approval="ask")
    path = path_of(turn)
    await eventually(lambda: model.requests)

    assert (await http.get(path, params={"wait": 0.05})).json()["status"] == "running"
    assert (await http.post(f"{path}/messages", json={"message": "Use touch."})).json()["id"] == turn["id"]
    await http.post(f"{path}/shutdown")
    go.set()
    assert (await settled(http, turn))["pause_reason"] == "shutdown"

    waiting = await settled(http, (await http.post(f"{path}/resume")).json())
    approval = f"{path}/approvals/{waiting['approvals'][0]['id']}"
    assert {"role": "user", "content": "Use touch."} in model.requests[1].messages
    failed = await settled(http, (await http.post(approval, json={"approved": True})).json())
    assert failed["status"] == "failed" and (project.folder / "made").exists()
    assert "already approved" in detail(await http.post(approval, json={"approved": False}), 409)

    retried = await settled(http, (await http.post(f"{path}/retry", json={"model": "other"})).json())
    assert (retried["retry_of"], retried["answer"], model.requests[-1].body["model"]) == (turn["id"], "Made.", "other")
    detail(await http.post(f"{path}/retry"), 409)


async def test_a_conversation_is_compacted_into_a_new_one_with_the_same_cache_scope(http, model):
    model.respond = lambda request: say("Noted.")
    await finish(http, "Remember this. " * 200, conversation_id="old")

    accepted = await http.post("/v1/conversations/old/compact", json={"into": "new"})

    assert accepted.status_code == 202 and (await settled(http, accepted.json()))["status"] == "completed"
    assert (await http.get("/v1/conversations/old")).json()["continued_in"] == "new"
    assert (await http.get("/v1/conversations/new?context=true")).json()["cache_scope"] == "old"


async def test_each_mistake_is_a_problem_that_names_it(http):
    json = {"content-type": "application/json"}
    for status, words, response in [
        (404, "no turn 'nope'", await http.get("/v1/turns/nope/events")),
        (404, "no turn", await http.post("/v1/turns/a%00b/stop")),
        (404, "no route GET '/v2'", await http.get("/v2")),
        (405, "no route PUT", await http.put("/v1/turns")),
        (413, "1 MiB", await http.post("/v1/turns", json={"message": "x" * (2**20 + 1)})),
        (415, "Content-Type", await http.post("/v1/turns", data={"message": "Hi."})),
        (422, "not JSON", await http.post("/v1/turns", content="{", headers=json)),
        (422, "not UTF-8", await http.post("/v1/turns", content=b'{"message": "caf\xe9"}', headers=json)),
        (422, "message: is empty", await http.post("/v1/turns", json={"message": " "})),
        (422, "mesage", await http.post("/v1/turns", json={"mesage": "Hi."})),
        (422, "metadata", await http.post("/v1/turns", content='{"message":"a","metadata":{"a":NaN}}', headers=json)),
        (422, "no tool 'x'", await http.post("/v1/turns", json={"message": "Hi.", "tools": ["x"]})),
        (422, "workspace", await http.post("/v1/turns", json={"message": "Hi.", "workspace": ".."})),
        (422, "last-event-id", await http.get("/v1/turns/a/events", headers={"Last-Event-ID": "x"})),
    ]:
        assert words in detail(response, status)
    assert (await http.get("/v1/turns")).json() == {"items": [], "next": None}


async def test_metrics_show_the_queue_the_reasons_and_the_calls_even_on_a_lone_worker(project, model):
    model.script(call("list_files"), say("Done."), fail(401))
    async with project.client(shutdown_grace=0) as client, served(client) as http, served(client, api=False) as lone:
        for _ in range(2):
            await finish(http, conversation_id="c")
        await start(http, conversation_id="c")

        families = text_string_to_metric_families((await lone.get("/metrics")).text)
        assert (await http.get("/v1/status")).json()["pending"] == 1
        assert (await lone.get("/readyz")).status_code == 200
        detail(await lone.get("/v1/turns"), 404)

    values = {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}
    assert values["perdure_queue_pending",] == values["perdure_turns_paused", "auth"] == 1
    assert (values["perdure_turns_ended", "completed"], values["perdure_turns_ended", "limit"]) == (1, 0)
    assert values["perdure_queue_oldest_wait_seconds",] > 0 and values["perdure_model_seconds_count",] >= 2
    assert ("perdure_tool_seconds_count", "ok", "list_files") in values and ("perdure_tokens_total", "prompt") in values
