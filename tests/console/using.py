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
    await expect(page.locator(".prose:not(.asked)")).to_have_text(list(texts))
    await expect(button(page, "Send")).to_be_visible()


async def sign_in(page, link):
    """Follow a link with a token, and wait out the reload. Chromium may drop a route that is added during one."""
    await page.goto(link)
    await expect(page.locator("#app")).to_be_visible()


async def visit(page, address, view="", **ids):
    """Sign in, and open a view, such as `inbox` or `conversation=id`."""
    await sign_in(page, address.console_url)
    await page.goto(f"{address.url}/#/{view or urlencode(ids)}")


async def go_ahead(page, name, *files):
    """Press a button that changes files, see that its plan lists just these, and agree to it."""
    await button(page, name).click()
    await expect(page.get_by_role("list", name="Files").get_by_role("listitem")).to_contain_text(list(files))
    await expect(page.get_by_role("list", name="Files").get_by_role("listitem")).to_have_count(len(files))
    await button(page, "Go ahead").click()


async def another_tab(page):
    tab = await page.context.new_page()
    await tab.goto(page.url)
    return tab


async def refreshed(page):
    """The page has asked for the inbox twice more, and so has drawn it at least once."""
    for _ in range(2):
        async with page.expect_response("**/turns?status=waiting*"):
            await page.evaluate("dispatchEvent(new Event('changed'))")


async def lose_replies(page, pattern, times=3):
    """The next such POSTs reach the server, and their answers do not come back. The page tries three times."""
    left = [*range(times)]

    async def lose(route):
        if route.request.method != "POST" or not left:
            return await route.continue_()
        left.pop()
        await route.fetch()
        return await route.abort()

    await page.route(pattern, lose)


async def hold(page, pattern):
    """The next such request waits in the browser. Gives an event that lets it go."""
    go = asyncio.Event()

    async def wait(route):
        await go.wait()
        await route.continue_()

    await page.route(pattern, wait, times=1)
    return go
