"""Reloads, restarts and pruned logs."""

import threading

import pytest
from playwright.async_api import expect

from perdure.server import serving
from tests.console.using import answered, button, send, sign_in, visit
from tests.project import eventually, finish, kinds_of
from tests.scripted_model import call, calls, say
from tests.server.service import spawn
from tests.servers import free_port


async def test_a_reload_in_mid_stream_carries_on_and_withdrawn_text_disappears(console, model):
    cut, message = threading.Event(), "A message longer than a title. " * 5
    model.script(say("Hello."), say("A false start", reasoning="Hmm.", hold=cut, cut=True), say("The answer."))
    await send(console, "Hi.")
    await answered(console, "Hello.")
    await send(console, message)
    await expect(console.locator(".prose")).to_have_text(["Hello.", "A false start"])
    await console.get_by_label("Message").fill("Half a thought")

    await console.reload()

    await expect(console.locator(".prose")).to_have_text(["Hello.", "A false start"])
    await expect(console.locator(".user")).to_have_text(["Hi.", message])
    await expect(console.get_by_label("Message")).to_have_value("Half a thought")
    cut.set()
    await answered(console, "Hello.", "The answer.")
    await expect(console.locator(".reasoning")).to_have_count(0)


async def test_the_page_carries_on_through_a_kill_of_the_server_and_shows_nothing_twice(project, page, model):
    project.values["token"], port = "a-token-for-tests", free_port()
    command = "echo early; until [ -e go ]; do sleep 0.1; done; echo late"
    model.script(calls(("shell", {"command": command}), text="Wait."), say("Done."))
    server = await spawn(project, port)
    await sign_in(page, f"http://127.0.0.1:{port}/#token=a-token-for-tests")
    await send(page, "Run it.")
    await expect(page.locator(".output")).to_have_text("early")

    server.kill()
    server.wait()
    await expect(page.locator("#banner")).to_contain_text("The server cannot be reached.")
    (project.folder / "go").touch()
    await spawn(project, port)

    await answered(page, "Wait.", "Done.")
    await page.locator(".card summary").click()
    await expect(page.locator(".output")).to_have_text("early late")
    await expect(page.locator("#banner")).to_be_empty()


@pytest.mark.long
async def test_a_conversation_whose_events_were_pruned_still_shows_its_messages(project, page, model):
    (project.folder / "a.txt").write_text("In the file.")
    model.script(call("read_file", path="a.txt"), say("Read."))
    async with project.client(event_retention=0) as client, serving(client, "127.0.0.1", 0) as address:
        turn = await finish(client, "Read it.")

        async def is_pruned():
            return "TOOL_CALL_RESULT" not in await kinds_of(client, turn)

        await eventually(is_pruned)
        await sign_in(page, address.console_url)
        await page.get_by_role("link", name="Read it.").click()

        await answered(page, "Read.")
        await expect(page.locator(".user")).to_have_text("Read it.")
        await page.locator(".card summary").click()
        await expect(page.locator(".output")).to_contain_text("In the file.")


async def test_an_idle_page_asks_for_nothing_and_still_hears_of_a_change(client, address, page, model):
    model.script(call("shell", command="echo hi"), say("Done."))
    turn = await finish(client, approval="ask")
    await page.clock.install()
    await visit(page, address, conversation=turn.conversation_id)
    await expect(button(page, "Approve")).to_be_enabled()
    asked = []
    page.on("request", lambda request: asked.append(request.url))

    async def is_quiet():
        asked.clear()
        for _ in range(4):  # twenty seconds of the page's time, which is less than the streams' patience
            await page.clock.run_for(5000)
        return asked == []

    assert any([await is_quiet() for _ in range(5)]), asked
    await client.approve(turn.id, turn.approvals[0].id)
    await answered(page, "Done.")
