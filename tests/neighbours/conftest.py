import pytest

from tests.server.service import served


@pytest.fixture
async def http(client):
    """A signed-in HTTP client of a server and a worker in this process."""
    async with served(client) as http:
        yield http
