"""The turns that need a person."""

import pytest
from playwright.async_api import expect

from tests.console.using import answered, button, sign_in, visit
from tests.project import finish
from tests.scripted_model import call, fail, say

pytestmark = pytest.mark.long


async def test_on_a_phone_a_paused_turn_is_retried_and_a_delegated_call_approved(client, address, page, model):
    model.script(fail(401, "Bad key."), call("delegate", task="Count."), call("shell", command="echo 3"))
    paused = await finish(client, "Write the notes.")
    waiting = await finish(client, "Have it counted.", approval="ask")
    model.script(say("The notes."), say("3"), say("Three."))
    await page.set_viewport_size({"width": 360, "height": 700})
    await sign_in(page, address.console_url)
    await page.get_by_role("button", name="Menu").click()
    await page.get_by_role("link", name="Inbox 2").click()

    entry = page.get_by_role("article").filter(has_text="Write the notes.")
    await expect(entry).to_contain_text("the provider refused the key")
    await expect(entry.get_by_role("link", name="Temporal UI")).to_have_attribute("href", paused.temporal_ui_url)
    await button(entry, "Retry").click()
    assert (await client.result(paused.id)).answer == "The notes."
    await expect(page.get_by_role("article").locator(".arguments")).to_have_text("$ echo 3")
    await expect(page.get_by_role("article").last).to_contain_text("delegated task Count.")
    await button(page, "Approve").click()
    assert (await client.result(waiting.id)).answer == "Three."
    await expect(page.get_by_text("Nothing needs you")).to_be_visible()

    await page.get_by_role("button", name="Menu").click()
    await page.get_by_role("link", name="Have it counted.").click()
    await page.get_by_role("link", name="Open the delegated task").click()
    await answered(page, "3")


async def test_a_turn_is_resumed_and_one_answer_covers_the_rest_of_its_calls(client, console, model):
    model.script(call("shell", command="echo 1"), call("shell", command="echo 2"), say("Both ran."))
    turn = await finish(client, "Run both.", approval="ask")
    await client.shutdown(turn.id)
    await console.get_by_role("link", name="Run both.").click()

    await button(console, "Resume").click()
    await expect(button(console, "Resume")).to_be_hidden()
    await expect(console.get_by_text("approves commands like echo *")).to_be_visible()
    await button(console, "Always in this turn").click()

    await answered(console, "Both ran.")


@pytest.mark.no_temporal
@pytest.mark.long
async def test_an_old_failure_is_found_behind_fifty_dismissed_ones(client, address, page, model):
    model.respond = lambda request: fail(400, "No such luck.")
    failed = [await finish(client, f"Task {n}.") for n in range(52)]
    await visit(page, address)
    await page.evaluate("ids => localStorage.dismissed = JSON.stringify(ids)", [each.id for each in failed[1:]])
    await page.goto(f"{address.url}/#/inbox")
    await page.reload()
    await expect(page.locator("article h2 .cut")).to_have_text(["Task 0."])


@pytest.mark.long
async def test_a_client_tools_call_shows_its_arguments(client, address, page, model):
    model.script(call("locate", city="Oslo"), say("Found."))
    tool = {"name": "locate", "description": "Find it.", "parameters": {"type": "object"}}
    turn = await finish(client, client_tools=[tool])
    await visit(page, address, "inbox")
    await expect(page.locator(".prompt .arguments")).to_have_text('city: "Oslo"')
    await page.get_by_label("Your answer").fill("59 N")
    await button(page, "Answer").click()
    assert (await client.result(turn.id)).answer == "Found."


@pytest.mark.long
async def test_an_answer_that_was_still_being_written_does_not_pass_for_the_one_that_stands(
    client, address, page, model
):
    model.script(call("ask_user", question="Which?"), say("Blue it is."))
    turn = await finish(client, tools=["ask_user"])
    await visit(page, address, "inbox")
    await page.get_by_label("Your answer").fill("Red")
    await client.answer(turn.id, turn.questions[0].key, "Blue")
    await expect(page.locator(".notice")).to_contain_text("settled before you sent your answer, which was: Red")
