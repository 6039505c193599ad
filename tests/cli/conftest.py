import asyncio
import io

import pexpect
import pytest

from perdure.types.turns import new_id
from tests.project import PERDURE


@pytest.fixture
def embedded(project):
    """The project has no cluster, so its commands start their own Temporal, and `run` hosts a worker."""
    project.values |= {"temporal_address": None, "temporal_ui_url": None}


@pytest.fixture
def turn_id():
    """Tests share one Temporal, where a turn's id is its workflow's."""
    return new_id()


@pytest.fixture
def perdure(project):
    """`project.run` for a test whose own event loop has a worker to keep going."""

    async def run(*args, code=0, **changes):
        done = await asyncio.to_thread(project.run, *args, **changes)
        assert done.returncode == code, done.stderr
        assert "Traceback" not in done.stderr
        return done

    return run


class Terminal:
    def __init__(self, project, args):
        environment = project.environment() | {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
        self.child = pexpect.spawn(
            PERDURE, list(args), cwd=project.folder, env=environment, encoding="utf-8", dimensions=(50, 200), timeout=90
        )
        self.child.logfile_read = self._written = io.StringIO()

    @property
    def written(self):
        return self._written.getvalue()

    async def sees(self, text):
        await asyncio.to_thread(self.child.expect_exact, text)

    def types(self, line):
        self.child.send(f"{line}\r")

    async def exit_code(self):
        await self.sees(pexpect.EOF)
        return await asyncio.to_thread(self.child.wait)


@pytest.fixture
def terminal(project):
    """Starts `perdure ARGS` on a pseudo-terminal."""
    opened = []

    def start(*args):
        opened.append(Terminal(project, args))
        return opened[-1]

    yield start
    for each in opened:
        each.child.close(force=True)
        print(repr(each.written[-3000:]))
