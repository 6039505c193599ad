"""Talking to the agent."""

import re
import threading

import pytest
from playwright.async_api import expect

from tests.console.using import answered, button, in_both_browsers, send, sign_in
from tests.scripted_model import call, calls, fail, say

UNTIL_GO = "echo early; until [ -e go ]; do sleep 0.1; done; echo late"


@in_both_browsers
async def test_a_turn_shows_its_reasoning_its_calls_and_a_message_that_steers_it(console, model, project):
    model.script(calls(("shell", {"command": UNTIL_GO}), reasoning="Let me look."), say("It is **done**."))
    await send(console, "Run it.")

    card = console.locator(".card")
    await expect(card.locator(".output")).to_have_text("early", use_inner_text=True)
    await expect(card.locator(".arguments")).to_have_text(f"$ {UNTIL_GO}")
    await expect(console.get_by_text("Let me look.")).to_be_hidden()
    await console.get_by_text("Reasoning").press("Enter")
    await expect(console.get_by_text("Let me look.")).to_be_visible()

    async with console.expect_response("**/messages"):
        await send(console, "Be brief.")
    (project.folder / "go").touch()

    for _ in ("live", "saved"):
        await answered(console, "It is done.")
        await expect(console.locator(".prose strong")).to_have_text("done")
        await expect(console.locator(".user")).to_have_text(["Run it.", "Be brief."])
        await card.locator("summary").click()
        await expect(card.locator(".output")).to_contain_text("late")
        await expect(card.locator(".state")).to_have_text(re.compile(r"^[\d.]+ m?s$"))
        await console.reload()
    assert model.requests[1].messages[-1] == {"role": "user", "content": "Be brief."}


@in_both_browsers
async def test_calls_are_approved_and_denied_with_their_command_or_diff_in_view(project, address, page, model, client):
    (project.folder / "a.txt").write_text("old\n")
    model.script(
        call("edit_file", path="a.txt", old="old", new="new"), call("shell", command="rm a.txt #\u202e"), say("Kept.")
    )
    await client.start("Tidy up.", approval="ask")
    await sign_in(page, address.console_url)
    await page.get_by_role("link", name="Tidy up.").click()

    edit = page.get_by_role("form", name="edit_file needs your approval")
    await expect(edit.locator("del, ins")).to_have_text(["- old↵", "+ new↵"])
    await button(edit, "Approve").click()
    shell = page.get_by_role("form", name="shell needs your approval")
    await expect(shell.locator(".arguments")).to_have_text(r"$ rm a.txt #\u{202e}")
    await shell.get_by_label("Reason to deny").fill("I need it.")
    await page.keyboard.press("Enter")

    await answered(page, "Kept.")
    await expect(page.locator(".card .state").last).to_have_text("denied")
    assert (project.folder / "a.txt").read_text() == "new\n"
    assert "I need it." in model.requests[2].messages[-1]["content"]


@in_both_browsers
async def test_a_stop_keeps_the_text_so_far_and_a_failed_turn_can_be_retried(console, model):
    model.script(say("Once upon a", hold=threading.Event()), fail(400, "No such luck."), say("The end."))
    await send(console, "Tell a story.")
    await expect(console.locator(".prose")).to_have_text("Once upon a")

    await button(console, "Stop").click()
    await expect(console.get_by_text("Stopped.")).to_be_visible()
    await send(console, "Go on.")
    await expect(console.get_by_role("form", name="The turn failed")).to_contain_text("No such luck.")
    await button(console, "Retry").click()

    await answered(console, "Once upon a", "The end.")
    await expect(console.locator(".user")).to_have_text(["Tell a story.", "Go on."])


@pytest.mark.long
async def test_markdown_that_is_nested_too_deeply_is_shown_as_it_is(console, model):
    texts = [">" * 5000 + "a", ">" * 900 + "b"]
    for n, text in enumerate(texts, 1):
        model.script(say(text))
        await send(console, "Go.")
        await answered(console, *texts[:n])


async def test_html_stays_text_and_no_image_is_fetched(console, address, model, project):
    html = f'<img src="{address.url}/tag.png" onerror="document.title = 1"><script>document.title = 2</script>'
    text = f"{html}\n\nAlso {html} ![a chart]({address.url}/chart.png) [run](javascript:void(0)) [notes](a/b.md)"
    (project.folder / "page.html").write_text(text)
    model.script(calls(("read_file", {"path": "page.html"}), reasoning=text), say(text))
    urls = []
    console.on("request", lambda request: urls.append(request.url))

    await send(console, html)

    for _ in ("live", "saved"):
        await expect(console.locator(".footer")).to_be_visible()
        for folded in await console.locator("#view summary").all():
            await folded.click()
        for place in (".user", ".reasoning", ".output", ".prose"):
            await expect(console.locator(place)).to_contain_text(html)
        await expect(console.get_by_role("link", name="[image: a chart]")).to_be_visible()
        await expect(console.locator(".prose")).to_contain_text("notes (a/b.md)")
        await expect(console.locator("#view :is(img, script, [href^=javascript]), #conversations img")).to_have_count(0)
        await expect(button(console, "Send")).to_be_visible()
        await console.reload()
    assert [url for url in urls if url.endswith(".png") or not url.startswith(address.url)] == []
