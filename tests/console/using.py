"""Using the console as a person would."""

import asyncio
from urllib.parse import urlencode

import pytest
from playwright.async_api import expect

in_both_browsers = pytest.mark.parametrize(
    "browser_name", ["chromium", pytest.param("firefox", marks=pytest.mark.long)]
)


async def send(page, message):
    box = page.get_by_role("textbox", name="Message")
    await box.fill(message)
    await box.press("Enter")


def button(where, name):
    return where.get_by_role("button", name=name, exact=True)


async def answered(page, *texts):
    """The model has said just these things, and no turn is under way."""
    await expect(page.locator(".prose")).to_have_text(list(texts))
    await expect(button(page, "Send")).to_be_visible()


async def visit(page, address, view="", **ids):
    """Sign in, and open a view, such as `inbox` or `conversation=id`."""
    await page.goto(address.console_url)
    await expect(page.locator("#app")).to_be_visible()
    await page.goto(f"{address.url}/#/{view or urlencode(ids)}")


async def another_tab(page):
    tab = await page.context.new_page()
    await tab.goto(page.url)
    return tab


async def refreshed(page):
    """The page has asked for the inbox twice more, and so has drawn it at least once."""
    for _ in range(2):
        async with page.expect_response("**/turns?status=waiting*"):
            await page.evaluate("dispatchEvent(new Event('changed'))")


async def lose_reply(page, pattern):
    """The next such POST reaches the server, and its answer does not come back."""

    async def lose(route):
        await route.fetch()
        await route.abort()

    await page.route(pattern, lose, times=1)


async def hold(page, pattern):
    """The next such request waits in the browser. Gives an event that lets it go."""
    go = asyncio.Event()

    async def wait(route):
        await go.wait()
        await route.continue_()

    await page.route(pattern, wait, times=1)
    return go
