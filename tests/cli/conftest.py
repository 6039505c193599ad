import asyncio
import io
import os
import subprocess
import sys
from contextlib import chdir
from unittest.mock import patch

import pexpect
import pytest

from perdure import logs
from perdure.cli import run_command, screen
from perdure.types.requests import new_id
from tests.project import PERDURE


@pytest.fixture
def embedded(project):
    """The project has no cluster, so its commands start their own Temporal, and `run` hosts a worker."""
    project.values |= {"temporal_address": None, "temporal_ui_url": None}


@pytest.fixture
def turn_id():
    """Tests share one Temporal, where a turn's id is its workflow's."""
    return new_id()


def run_here(project, args, input, changes):
    """Run `perdure ARGS` in this thread, with the folder, variables and streams that its own process would have."""
    stdin, stdout, stderr = (io.TextIOWrapper(io.BytesIO(each), "utf-8") for each in (input.encode(), b"", b""))
    with (
        chdir(project.folder),
        patch.dict(os.environ, project.environment(**changes), clear=True),
        patch.multiple(sys, stdin=stdin, stdout=stdout, stderr=stderr, argv=[PERDURE, *args], path=sys.path.copy()),
        patch.object(screen, "stdout", stdout),
        patch.object(logs, "configure"),
        patch.object(asyncio.SelectorEventLoop, "add_signal_handler"),  # only the main thread can have one
        pytest.raises(SystemExit) as ended,
    ):
        run_command(args)
    stdout.seek(0)
    stderr.seek(0)
    return subprocess.CompletedProcess(args, ended.value.code or 0, stdout.read(), stderr.read())


@pytest.fixture
def perdure(project):
    """Runs a command in this process, while the test's event loop keeps its worker going. `project.run` starts one."""

    async def run(*args, code=0, input="", **changes):
        done = await asyncio.to_thread(run_here, project, list(args), input, changes)
        assert done.returncode == code, done.stderr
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
