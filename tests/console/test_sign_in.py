"""The token, and the page's policy."""

import re

import pytest
from playwright.async_api import expect

from tests.console.using import answered, button, send, sign_in, visit
from tests.project import finish
from tests.scripted_model import call, fail, say
from tests.server.service import caller

pytestmark = pytest.mark.long


async def test_the_token_leaves_the_address_and_a_refused_one_leads_to_the_form(address, page):
    response = await page.goto(address.console_url)
    await expect(page.get_by_text("None yet.")).to_be_visible()
    assert page.url == f"{address.url}/#/"
    policy = response.headers["content-security-policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy

    await page.goto(f"{address.url}/#/conversation=missing")
    await expect(page.get_by_text("There is no conversation 'missing'.")).to_be_visible()

    await page.evaluate("localStorage.setItem('token', 'expired')")
    await page.reload()
    await expect(page.get_by_text("The server refused that token.")).to_be_visible()
    await page.get_by_label("Token").fill(address.token)
    await page.keyboard.press("Enter")
    await expect(page.get_by_text("None yet.")).to_be_visible()


async def test_an_old_link_signs_nobody_out_and_signing_out_clears_every_tab(address, console):
    await console.get_by_label("Message").fill("A draft.")
    other = await console.context.new_page()
    await other.goto(f"{address.url}/#token=stale")
    await expect(other.locator(".notice")).to_contain_text("still signed in")
    await other.get_by_label("Message").fill("Another draft.")

    await button(other, "Sign out").click()
    for tab in (console, other):
        await expect(button(tab, "Sign in")).to_be_visible()
        assert await tab.evaluate("localStorage.length + sessionStorage.length") == 0


async def test_an_end_users_token_shows_only_their_chat(client, address, page, model):
    model.script(say("Hello, operator."), call("write_file", path="a", content="b"), say("Written."))
    await finish(client, "The operator's own.")
    async with caller(address.url, address.token) as http:
        token = (await http.post("/v1/tokens", json={"tenant": "ada"})).json()["token"]
    refused = []
    page.on("response", lambda response: response.status == 403 and refused.append(response.url))
    await sign_in(page, f"{address.url}/#token={token}")
    await send(page, "Write it.")
    await answered(page, "Written.")

    await expect(page.locator("#conversations .cut")).to_have_text(["Write it."])
    await expect(page.get_by_role("link", name=re.compile("Inbox|Jobs|Usage|Review|Temporal"))).to_have_count(0)
    await expect(page.get_by_label("Model")).to_be_hidden()
    assert refused == []


async def test_nothing_outlives_a_revoked_token_and_its_user_is_told_nothing_of_the_server(address, page, model):
    model.script(fail(401, "Bad key."))
    async with caller(address.url, address.token) as http:
        ada, bob = [(await http.post("/v1/tokens", json={"tenant": name})).json() for name in ("ada", "bob")]
        await sign_in(page, f"{address.url}/#token={ada['token']}")
        await page.get_by_label("Message").fill("Ada's draft.")
        other = await page.context.new_page()
        await other.goto(f"{address.url}/#/conversation=gone")
        await expect(other.locator(".empty p")).to_have_text("There is no conversation 'gone'.")
        await other.close()
        await send(page, "Ada's secret.")
        await expect(page.get_by_role("form", name="Paused")).to_contain_text("Your work is kept.")
        await page.get_by_label("Message").fill("Ada's draft.")
        await expect(page.locator("main")).not_to_contain_text(re.compile("perdure|PERDURE|key"))
        await http.delete(f"/v1/tokens/{ada['id']}")

    await expect(page.get_by_role("alert")).to_contain_text("Your session has ended.")
    await expect(page.locator("body")).not_to_contain_text("PERDURE_TOKEN")
    await page.get_by_label("Token").fill(bob["token"])
    await page.keyboard.press("Enter")
    await expect(page.get_by_label("Message")).to_have_value("")
    assert "ada" not in (page.url + await page.evaluate("JSON.stringify({ ...localStorage, token: 0 })")).lower()


@pytest.mark.long
async def test_another_tokens_link_clears_the_drafts_in_every_tab(address, console):
    await console.get_by_label("Message").fill("The operator's draft.")
    async with caller(address.url, address.token) as http:
        token = (await http.post("/v1/tokens", json={"tenant": "ada"})).json()["token"]
    other = await console.context.new_page()
    await other.goto(f"{address.url}/#token={token}")
    for tab in (other, console):
        await expect(tab.get_by_label("Message")).to_have_value("")


async def test_the_operator_writes_in_a_tenants_conversation(client, address, page, model):
    model.script(say("Hello."), say("Hello, operator."))
    await finish(client.tenant("acme"), conversation_id="c")
    await visit(page, address, conversation="acme/c")
    await answered(page, "Hello.")
    await send(page, "It is me.")
    await answered(page, "Hello.", "Hello, operator.")
    assert len((await client.tenant("acme").conversation("c")).messages) == 4
