"""The token, and the page's policy."""

from playwright.async_api import expect

from tests.console.using import button


async def test_the_token_leaves_the_address_and_a_refused_one_leads_to_the_form(address, page):
    response = await page.goto(address.console_url)
    await expect(page.get_by_text("None yet.")).to_be_visible()
    assert page.url == f"{address.url}/#/"
    policy = response.headers["content-security-policy"]
    assert "default-src 'none'" in policy and "unsafe" not in policy

    await page.goto(f"{address.url}/#token=stale")
    await expect(page.get_by_text("The server refused that token.")).to_be_visible()
    await page.get_by_label("Token").fill(address.token)
    await page.keyboard.press("Enter")
    await expect(page.get_by_text("None yet.")).to_be_visible()

    await page.goto(f"{address.url}/#/conversation=missing")
    await expect(page.get_by_text("There is no conversation 'missing'.")).to_be_visible()

    await button(page, "Sign out").click()
    await expect(button(page, "Sign in")).to_be_visible()
    assert await page.evaluate("localStorage.length") == 0
