import asyncio
import json
import re
import sqlite3
import subprocess
import sys
from contextlib import closing

import psutil
import psycopg
import pytest

from perdure.tools import forget, prune, salvage
from perdure.tools.base import calls_folder
from perdure.tools.shell import shell

GATED = "echo ran >> ledger; echo before; echo $$ > pid; until [ -e go ]; do sleep 0.02; done; echo after"
STUBBORN = "trap '' TERM; echo before; sleep 60 & echo $! > pid; wait"


@pytest.fixture(autouse=True)
def no_command_is_left(settings):
    yield
    forget(settings, ["key"])


@pytest.fixture
def begin(context, workspace, until):
    """Start a command, and wait for it to write a process id into the file `pid`."""

    async def begin(command, timeout=60, **fields):
        given = context(idempotency_key="key", turn_id="turn", **fields)
        task = asyncio.create_task(shell.run(json.dumps({"command": command, "timeout": timeout}), given))
        return task, given, await written_pid(workspace, until)

    return begin


@pytest.fixture
def resume(context):
    return lambda: shell.run(json.dumps({"command": GATED}), context(idempotency_key="key", resumed=True))


async def written_pid(workspace, until):
    return int(await until(lambda: (workspace / "pid").exists() and (workspace / "pid").read_text()))


async def cancel(task):
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("command", "outcome", "content"),
    [
        ("cat; yes | head -1", "ok", "y\n"),
        ("echo out; echo err >&2; exit 3", "error", "out\nerr\n[Exit code 3.]"),
        (r"printf 'a\0\377'", "ok", "a\ufffd\ufffd"),
        ("kill -9 $$", "error", "[Killed by signal 9.]"),
        ("echo \0", "error", "A command cannot hold a NUL character."),
    ],
)
async def test_a_command_gives_its_output_and_how_it_ended(call, command, outcome, content):
    result = await call("shell", command=command)
    assert (result.outcome, result.content) == (outcome, content)


async def test_a_command_that_cannot_be_recorded_says_so_and_does_not_run(call, settings):
    settings.home.mkdir(exist_ok=True)
    calls_folder(settings).touch()
    result = await call("shell", command="touch ran")
    assert result.content.startswith("The command did not run") and not (settings.workspace / "ran").exists()


async def test_a_command_does_not_get_our_secrets(call, monkeypatch):
    variables = {
        "PERDURE_X": "1",
        "OPENAI_X": "1",
        "ANTHROPIC_X": "1",
        "TEMPORAL_X": "1",
        "COPY": "Bearer sk-very-secret-key",
        "KEPT": "1",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert (await call("shell", command="echo " + "".join(f"${name}" for name in variables))).content == "1\n"


async def test_output_is_progress_as_it_comes(context, workspace, until):
    seen = []
    command = "printf 'one '; until [ -e go ]; do sleep 0.02; done; echo two"
    given = context(idempotency_key="key", progress=seen.append)
    task = asyncio.create_task(shell.run(json.dumps({"command": command}), given))
    await until(lambda: seen)
    (workspace / "go").touch()
    assert (await task).content == "".join(seen) == "one two\n"


async def test_the_middle_of_long_output_can_be_read(call):
    path = re.search(r"is in (\S+)\. ", (await call("shell", command="seq 100000")).content)[1]
    assert (await call("shell", command=f"sed -n 50000p {path}")).content == "50000\n"


async def test_a_flood_of_output_takes_little_disk(call, settings):
    result = await call("shell", command="echo first; yes | head -c 100000000; echo last")
    assert result.content.startswith("first\n") and result.content.endswith("last\n") and len(result.content) < 30_000
    assert sum(path.stat().st_size for path in settings.home.rglob("*")) < 13_000_000


async def test_a_background_child_neither_hangs_the_call_nor_dies_with_it(call, workspace, until):
    command = "(for i in $(seq 999); do [ -e go ] && break; sleep 0.03; done; echo late; touch lived) & echo now"
    assert (await call("shell", command=command)).content == "now\n"
    (workspace / "go").touch()
    await until((workspace / "lived").exists)


async def test_a_stop_ends_the_whole_group_and_keeps_the_output(begin, settings, until):
    task, context, child = await begin(STUBBORN)
    context.stopping.set()
    await cancel(task)
    await until(lambda: gone(child))
    result = salvage(settings, "key")
    assert (result.outcome, result.content) == ("interrupted", "before\n")


async def test_the_timeout_holds_with_no_worker(begin, resume, until):
    task, _, child = await begin(STUBBORN, timeout=1)
    await cancel(task)
    await until(lambda: gone(child))
    assert "Timed out after 1 s" in (await resume()).content


async def test_a_command_outlives_a_killed_worker_and_the_next_attempt_reattaches(resume, settings, workspace, until):
    script = f"""
import asyncio, json
from perdure.settings import Settings
from perdure.tools import ToolContext
from perdure.tools.shell import shell
context = ToolContext(idempotency_key="key", settings=Settings(home={str(settings.home)!r}))
asyncio.run(shell.run(json.dumps(dict(command={GATED!r})), context))
"""
    with subprocess.Popen([sys.executable, "-c", script]) as worker:
        await written_pid(workspace, until)
        worker.kill()
    second = asyncio.create_task(resume())
    (workspace / "go").touch()
    assert (await second).content == (await resume()).content == "before\nafter\n"
    assert (workspace / "ledger").read_text() == "ran\n"


async def test_attempts_at_once_start_the_command_once(context, workspace):
    def attempt():
        arguments = '{"command": "echo ran >> ledger; echo done"}'
        return asyncio.run(shell.run(arguments, context(idempotency_key="key")))

    results = await asyncio.gather(*(asyncio.to_thread(attempt) for _ in range(6)))
    assert {result.content for result in results} == {"done\n"}
    assert (workspace / "ledger").read_text() == "ran\n"


async def test_with_no_trace_of_a_command_the_outcome_is_unknown(resume, settings, workspace):
    result = await resume()
    assert result.outcome == "unknown" and "on another machine or never started it" in result.content
    assert salvage(settings, "key") is None and not (workspace / "ledger").exists()


async def test_a_killed_runner_leaves_the_outcome_unknown(begin, workspace):
    task, _, pid = await begin(GATED)
    psutil.Process(pid).parent().kill()
    assert (await task).outcome == "unknown"
    (workspace / "go").touch()


async def test_with_no_worker_the_seal_in_the_store_stops_the_command(begin, settings, until):
    task, _, child = await begin(STUBBORN)
    await cancel(task)
    assert not gone(child)
    with closing(sqlite3.connect(settings.home / "perdure.db")) as store:
        store.executescript("CREATE TABLE turns (id, end_reason); INSERT INTO turns VALUES ('turn', 'stopped')")
    await until(lambda: gone(child))


async def test_with_no_worker_the_seal_in_postgresql_stops_the_command(begin, settings, postgres, until):
    url = postgres.new_database()
    task, _, child = await begin(STUBBORN, settings=settings.model_copy(update={"database_url": url}))
    await cancel(task)
    assert not gone(child)
    with psycopg.connect(url) as store:
        store.execute("CREATE TABLE turns AS SELECT 'turn' AS id, 'stopped' AS end_reason")
    await until(lambda: gone(child))


async def test_pruning_spares_what_is_recent_or_still_running(begin, settings, workspace):
    task, _, _ = await begin(GATED)
    prune(settings, older_than=0)
    (workspace / "go").touch()
    await task
    prune(settings, older_than=3600)
    assert salvage(settings, "key").content == "before\nafter\n"
    prune(settings, older_than=0)
    assert salvage(settings, "key") is None
