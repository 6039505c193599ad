from contextlib import AsyncExitStack
from pathlib import Path

import pytest


@pytest.fixture
def project(project):
    project.values |= {"tools": str(Path(__file__).with_name("hazards.py")), "builtin_tools": "all"}
    return project


@pytest.fixture
async def client(project):
    """A client with no worker, so that its turns go to a process that can be killed."""
    async with project.client(worker=False, tools=()) as client:
        yield client


@pytest.fixture
async def next_worker(project):
    """Starts the worker that carries on. Nothing kills it, so it can be in this process, which costs far less."""
    async with AsyncExitStack() as stack:
        yield lambda **changes: stack.enter_async_context(project.client(shutdown_grace=0, **changes))


@pytest.fixture
def ledger(project):
    path = project.folder / "ledger"
    return lambda: path.read_text().split() if path.exists() else []
