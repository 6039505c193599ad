import pytest

from perdure.server import serving
from tests.console.using import sign_in


@pytest.fixture
async def page(page):
    """A tab whose test fails if a script throws, or if the page tries what its own policy forbids."""
    faults = []
    page.on("pageerror", lambda error: faults.append(error.stack))
    page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
    yield page
    assert faults == []


@pytest.fixture
async def address(client):
    async with serving(client, "127.0.0.1", 0) as address:
        yield address


@pytest.fixture
async def console(address, page):
    """The console, opened by the link that `perdure serve` prints."""
    await sign_in(page, address.console_url)
    return page
