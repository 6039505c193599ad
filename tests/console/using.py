"""Using the console as a person would."""

from playwright.async_api import expect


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
