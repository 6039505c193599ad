"""The built-in `shell` tool. A command runs under `runner.py`, detached, and each attempt at the call only watches."""

import asyncio
import codecs
import fcntl
import marshal
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import Annotated

from pydantic import Field

from perdure.settings import Settings
from perdure.tools import runner
from perdure.tools.base import CHECK_FIRST, ToolContext
from perdure.tools.commands import read_output, salvage, with_note
from perdure.tools.function import tool
from perdure.tools.output import calls_folder
from perdure.tools.threads import in_thread
from perdure.types.messages import ToolResult

DEFAULT_TIMEOUT = 120
LONGEST = 86_400
PROGRESS_INTERVAL = 0.05
PROGRESS_BYTES = 16_384


@tool(timeout=LONGEST + 60)
async def shell(
    command: str, timeout: Annotated[float, Field(gt=0, le=LONGEST)] | None = None, *, context: ToolContext
) -> ToolResult:
    """Run a shell command in the workspace. Optional: timeout in seconds (default 120)."""
    folder = calls_folder(context.settings) / context.idempotency_key
    if not context.resumed:
        _start_once(folder, command, timeout or DEFAULT_TIMEOUT, context)
    if (folder / "running").exists():
        try:
            await _attach(folder, context)
        except asyncio.CancelledError:
            if context.stopping.is_set():
                (folder / "wanted").unlink(missing_ok=True)
            raise
    result = salvage(context.settings, context.idempotency_key)
    if result is None:
        lost = f"The outcome is unknown: the command was started on another machine, by a lost worker. {CHECK_FIRST}"
        return ToolResult(content=lost, outcome="unknown")
    if result.outcome == "interrupted":
        note = f"The command was cut off before it gave an exit code. {CHECK_FIRST}"
        return ToolResult(content=with_note(result.content, note), outcome="unknown")
    return result


shell.detached = True


def _start_once(folder: Path, command: str, timeout: float, context: ToolContext) -> None:
    """Nothing here awaits, so no cancellation can come between claiming the folder and starting the runner."""
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(prefix=".", dir=folder.parent))
    (draft / "wanted").touch()
    (draft / "attached").touch()
    with (draft / "running").open("wb") as running:
        # The folder appears with its lock already held, so no other attempt can take the runner for dead.
        fcntl.flock(running, fcntl.LOCK_EX)
        try:
            draft.rename(folder)
        except OSError:
            shutil.rmtree(draft)
            if folder.exists():
                return
            raise
        process = subprocess.Popen(
            [sys.executable, "-I", "-S", runner.__file__, str(running.fileno())],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=_environment(context.settings),
            pass_fds=[running.fileno()],
            start_new_session=True,
        )
    argv = [shutil.which("bash") or "/bin/sh", "-c", command]
    store_url, import_path = context.settings.store_url, [os.path.realpath(entry) for entry in sys.path]
    job = (str(folder), str(context.workspace), argv, timeout, store_url, context.turn_id, import_path)
    assert process.stdin
    with process.stdin:
        process.stdin.write(marshal.dumps(job))
    threading.Thread(target=process.wait, name="perdure-reaper", daemon=True).start()


def _environment(settings: Settings) -> dict[str, str]:
    secrets = settings.secrets
    return {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("PERDURE_", "OPENAI_", "TEMPORAL_"))
        and value != settings.database_url
        and not any(secret in value for secret in secrets)
    }


async def _attach(folder: Path, context: ToolContext) -> None:
    """Pass the output on as progress until the runner lets go of its lock, by finishing or by dying."""

    def wait_for_runner() -> None:
        with (folder / "running").open("rb") as running:
            fcntl.flock(running, fcntl.LOCK_SH)

    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    position = 0
    with (folder / "attached").open("rb") as attached:
        fcntl.flock(attached, fcntl.LOCK_SH)
        ended = asyncio.create_task(in_thread(wait_for_runner))
        try:
            done = False
            while not done:
                await asyncio.wait([ended], timeout=PROGRESS_INTERVAL)
                done = ended.done()
                data, position = read_output(folder, position, PROGRESS_BYTES)
                if text := decoder.decode(data, done):
                    context.progress(text)
        finally:
            ended.cancel()
