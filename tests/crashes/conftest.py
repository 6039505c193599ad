from pathlib import Path

import pytest


@pytest.fixture
def project(project):
    project.values |= {"tools": str(Path(__file__).with_name("hazards.py")), "builtin_tools": "all"}
    return project


@pytest.fixture
async def client(project):
    """A client with no worker, so that every worker is a process to kill."""
    async with project.client(worker=False, tools=()) as client:
        yield client


@pytest.fixture
def ledger(project):
    path = project.folder / "ledger"
    return lambda: path.read_text().split() if path.exists() else []
