"""GET /v1/turns/{id}/events"""

import asyncio
import socket
import threading
from contextlib import aclosing

from ag_ui.core import Event
from pydantic import TypeAdapter

from perdure import server
from perdure.server import responses
from perdure.types.requests import new_id
from tests.project import eventually
from tests.scripted_model import calls, fail, say
from tests.server.service import detail, finish, kinds, path_of, replay, served, settled, start

ENDING = ["final_response", "assistant_answer_phase", "stream_draining", "conversation_saved", "RUN_FINISHED"]


async def test_every_event_is_valid_ag_ui_and_readers_early_and_late_see_the_same(http, model):
    shell = calls(("shell", {"command": "echo hi"}), text="Let me see.", reasoning="Try echo.")
    model.script(say("Wrong " * 20, cut=True, delay=0.01), shell, fail(401), say("It said\nhi.\u2028"), fail(400))
    turn = await start(http, approval="ask")
    readers = asyncio.gather(*(replay(http, turn) for _ in range(5)))
    [approval] = (await settled(http, turn))["approvals"]
    await http.post(f"{path_of(turn)}/messages", json={"message": "Be quick."})
    await http.post(f"{path_of(turn)}/approvals/{approval['id']}", json={"approved": True})
    await settled(http, turn)
    await http.post(f"{path_of(turn)}/resume")

    early, late = await readers, await replay(http, turn)

    ids, events = zip(*late, strict=True)
    assert early == [late] * 5 and ids == tuple(range(1, len(ids) + 1))
    assert await replay(http, turn, **{"Last-Event-ID": "7"}) == late[7:]
    assert await replay(http, turn, **{"Last-Event-ID": str(ids[-1])}) == []
    assert kinds(events)[0] == "RUN_STARTED" and kinds(events)[-5:] == ENDING
    on_the_way = "message_discarded retrying REASONING_END approval_answered TOOL_CALL_RESULT steered paused resumed"
    assert set(on_the_way.split()) < set(kinds(events))

    failed = [event for _, event in await replay(http, await start(http))]
    assert kinds(failed)[-1] == "RUN_ERROR"
    for event in (*events, *failed):
        parsed = TypeAdapter(Event).validate_python(event)
        assert not parsed.model_extra and parsed.model_dump(mode="json", by_alias=True, exclude_unset=True) == event


async def test_an_idle_stream_is_kept_alive_and_dropping_it_stops_nothing(http, client, model, monkeypatch):
    monkeypatch.setattr(responses, "KEEP_ALIVE", 0.05)
    rest = threading.Event()
    model.script(say("Still here.", hold=rest))
    turn = await start(http)

    async with http.stream("GET", f"{path_of(turn)}/events") as response, aclosing(response.aiter_lines()) as lines:
        while await anext(lines) != ": keep-alive":
            pass

    await eventually(lambda: not [task for task in asyncio.all_tasks() if "_pour" in repr(task.get_coro())])
    rest.set()
    assert (await settled(http, turn))["answer"] == "Still here."


async def test_a_leaving_server_ends_what_waits_on_it_and_says_so_in_each_protocol(client, http, model):
    model.respond = lambda request: say("Busy", hold=threading.Event())
    user = {"id": new_id(), "role": "user", "content": "Go."}
    turn = await start(http)

    async with served(client) as leaving:
        url = leaving.address.url
        waiting = asyncio.gather(
            http.get(f"{url}{path_of(turn)}/events"),
            http.get(f"{url}{path_of(turn)}?wait=1000"),
            http.post(f"{url}/ag-ui", json={"threadId": "t", "runId": "r", "messages": [user]}),
            http.post(f"{url}/v1/chat/completions", json={"messages": [user], "stream": True}),
            http.post(f"{url}/v1/chat/completions", json={"messages": [user]}),
        )
        await eventually(lambda: len(model.requests) == 4)
    events, wait, agui, chunks, chat = await waiting

    assert events.text.endswith(": reconnect with Last-Event-ID\n\n")
    assert "shutting down" in detail(wait, 503) and "shutting down" in detail(chat, 503)
    assert chat.headers["x-should-retry"] == "false"
    assert "RUN_ERROR" in agui.text.splitlines()[-2] and '"error"' in chunks.text.splitlines()[-2]
    assert (await client.status()).running == 4


async def test_a_reader_that_has_stopped_reading_does_not_hold_up_the_exit(client, http, model, monkeypatch, caplog):
    monkeypatch.setattr(server, "GRACE", 1)
    model.script(say("x" * 2_000_000))
    turn = await finish(http)

    with socket.socket() as stuck:
        # With so small a window, what the server has to send cannot all go into the kernel's buffers.
        stuck.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        stuck.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 536)
        async with served(client) as leaving:
            stuck.connect((leaving.base_url.host, leaving.base_url.port))
            headers = f"Host: localhost\r\nAuthorization: {http.headers['authorization']}"
            stuck.sendall(f"GET {path_of(turn)}/events HTTP/1.1\r\n{headers}\r\n\r\n".encode())
            while b"xxxx" not in await asyncio.to_thread(stuck.recv, 1024):
                pass

    assert "timeout graceful shutdown exceeded" not in caplog.text
