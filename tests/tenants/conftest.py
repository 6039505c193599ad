import pytest

from tests.server.service import served


@pytest.fixture
async def http(client):
    async with served(client) as http:
        yield http
