"""The built-in `shell` tool. A command runs under `runner.py`, detached, and each attempt at the call only watches."""

import asyncio
import codecs
import fcntl
import marshal
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from pydantic import Field

from perdure.errors import SettingsError
from perdure.settings import Settings
from perdure.settings.parsing import Host
from perdure.threads import in_thread
from perdure.tools.base import CHECK_FIRST, ToolContext, ToolError, Traits, calls_folder
from perdure.tools.function import built_in, tool
from perdure.tools.shell import commands, runner, sandbox
from perdure.tools.shell.commands import Terminal, is_running, read_output, salvage, with_note
from perdure.types.messages import ToolResult

DEFAULT_TIMEOUT = 120
LONGEST = 86_400
FIRST_LOOK = 1
"""Seconds for which a background command is watched, so that one which cannot start is an error."""
PROGRESS_INTERVAL = 0.05
REDRAW_INTERVAL = 1
PROGRESS_BYTES = 16_384

_NON_INTERACTIVE = {
    **dict.fromkeys(("EDITOR", "VISUAL", "GIT_EDITOR", "GIT_SEQUENCE_EDITOR", "HGEDITOR", "KUBE_EDITOR"), "false"),
    **dict.fromkeys(("PAGER", "GIT_PAGER", "GH_PAGER", "MANPAGER", "AWS_PAGER"), "cat"),
    "VIMINIT": "autocmd VimEnter * cquit",  # vim alone waits for keys even with no terminal
    "GIT_TERMINAL_PROMPT": "0",
    "GCM_INTERACTIVE": "never",
    "SSH_ASKPASS_REQUIRE": "never",
    "DEBIAN_FRONTEND": "noninteractive",
    "TERM": "dumb",
    "PYTHONUNBUFFERED": "1",  # or a server's log would stay empty
}
_WAYS_TO_THE_USER = ("GPG_TTY", "SSH_ASKPASS", "SUDO_ASKPASS")


@built_in(
    Traits(
        command="command",
        main="command",
        needs_shell=True,
        brief="Run a shell command in the workspace. Optional: timeout in seconds (default 120).",
    )
)
@tool(timeout=LONGEST + 60)
async def shell(
    command: str,
    timeout: Annotated[float, Field(gt=0, le=LONGEST)] | None = None,
    background: bool = False,
    unsandboxed: bool = False,
    hosts: Annotated[list[Host], Field(max_length=20)] | None = None,
    *,
    context: ToolContext,
) -> ToolResult:
    """Run a bash command, and get its output. Each call is a new shell in the workspace: cd and variables do not \
last. There is no terminal or input, so editors and prompts fail. timeout is in seconds (default 120). Long output is \
cut for you. For a server or watcher, set background instead of using &: you get an id and a log to read. \
Once a sandbox has got in the way, ask for the hosts that it refused, or else set unsandboxed."""
    if "\0" in command:
        raise ToolError("A command cannot hold a NUL character.")
    folder = calls_folder(context.settings) / context.idempotency_key
    # An attempt on another machine has nothing to list.
    listed = commands.record(command, context) if background and (folder.exists() or not context.resumed) else None
    is_sandboxed = context.settings.approval == "sandbox" and not unsandboxed
    if not context.resumed:
        timeout = timeout or (LONGEST if background else DEFAULT_TIMEOUT)
        try:
            launch = await in_thread(lambda: _prepare(context, is_sandboxed, hosts or []))
            _launch(folder, command, timeout, context, background=background, launch=launch)
        except SettingsError as error:
            raise ToolError(f"The command did not run: {error}") from None
        except OSError as error:
            raise ToolError(f"The command did not run: perdure could not start it ({error.strerror}).") from None
    if commands.was_launched(folder):
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(FIRST_LOOK if background else None):
                    await _attach(folder, context)
        except asyncio.CancelledError:
            if context.stopping.is_set():
                (folder / "wanted").unlink(missing_ok=True)
            raise
    goes_on = is_running(folder)
    result = await in_thread(lambda: salvage(context.settings, context.idempotency_key))
    if result is None:
        lost = "The outcome is unknown: its worker was lost, and either ran it on another machine or never started it."
        return ToolResult(content=f"{lost} {CHECK_FIRST}", outcome="unknown")
    if commands.has_left_some(folder):
        left = commands.record(command, context)
        note = f"What it started runs on with the id {left.id}, and only stop_command can end it. Its log: {left.log}"
        result = _noted(result, note)
    if result.outcome == "error" and is_sandboxed:
        return _noted(result, sandbox.MAY_BE_WHY)
    if result.outcome != "interrupted":
        return result
    if listed and goes_on:
        note = f"Running in the background with the id {listed.id}. read_file shows its log: {listed.log}"
        return _noted(result, note, outcome="ok")
    return _noted(result, f"The command was cut off before it gave an exit code. {CHECK_FIRST}", outcome="unknown")


shell.detached = True


@built_in(Traits(needs_shell=True))
@tool(idempotent=True, approval="auto", timeout=60)
def stop_command(id: str, *, context: ToolContext) -> str:
    """Stop a background command of this conversation. Until then it goes on, even after your answer."""
    turns = commands.turns_by_command(context.settings, context.stored(context.conversation_id))
    if id not in turns:
        raise ToolError(f"There is no such command on this machine. The ids are: {', '.join(turns) or 'none'}.")
    if commands.stop_command(context.settings, turns[id], id).running:
        raise ToolError(f"{id} was told to stop, but has not yet.")
    return f"{id} has ended."


def _noted(result: ToolResult, note: str, **changes: str) -> ToolResult:
    return result.model_copy(update={"content": with_note(result.content, note), **changes})


def _prepare(context: ToolContext, is_sandboxed: bool, hosts: list[str]) -> sandbox.Launch:
    settings = context.settings
    environment = {name: value for name, value in without_our_own(settings).items() if name not in _WAYS_TO_THE_USER}
    environment |= sandbox.mark(settings, context.sandbox_id)
    if is_sandboxed:
        return sandbox.confine(settings, context.workspace, context.sandbox_id, environment, hosts)
    return sandbox.unconfined(settings, context.workspace, environment)


async def _attach(folder: Path, context: ToolContext) -> None:
    """Pass the output on as progress until the runner lets go of its lock, by finishing or by dying."""

    def wait_for_runner() -> None:
        with (folder / "running").open("rb") as running:
            fcntl.flock(running, fcntl.LOCK_SH)

    decoder, terminal = codecs.getincrementaldecoder("utf-8")(errors="replace"), Terminal()
    position, told_at = 0, 0.0
    with (folder / "attached").open("rb") as attached:
        fcntl.flock(attached, fcntl.LOCK_SH)
        ended = asyncio.create_task(in_thread(wait_for_runner))
        try:
            done = False
            while not done:
                await asyncio.wait([ended], timeout=PROGRESS_INTERVAL)
                done = ended.done()
                data, position = read_output(folder, position, PROGRESS_BYTES)
                terminal.feed(decoder.decode(data, done))
                if news := terminal.news(redrawn=done or time.monotonic() > told_at + REDRAW_INTERVAL):
                    context.progress(news)
                    told_at = time.monotonic()
        finally:
            ended.cancel()


def _launch(
    folder: Path, command: str, timeout: float, context: ToolContext, *, background: bool, launch: sandbox.Launch
) -> None:
    """Start the command, unless another attempt has.

    Nothing here awaits, so no cancellation can come between claiming the folder and starting the runner.
    """
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(prefix=".", dir=folder.parent))
    (draft / "wanted").touch()
    (draft / "attached").touch()
    # The shell reads this on stdin. As an argument, the command would be found by its own `pgrep -f`.
    (draft / "script").write_text(f"{launch.prelude}eval {shlex.quote(command)} </dev/null\n", encoding="utf-8")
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
            env=launch.environment | _NON_INTERACTIVE,
            pass_fds=[running.fileno()],
            start_new_session=True,
        )
    argv = [*launch.argv, shutil.which("bash") or "/bin/sh"]
    store_url, import_path = context.settings.store_url, [os.path.realpath(entry) for entry in sys.path]
    turn_id = context.stored(context.turn_id)
    job = (str(folder), str(context.workspace), argv, timeout, background, store_url, turn_id, import_path)
    secrets = [os.fsencode(secret) for secret in context.settings.secrets]
    assert process.stdin
    with process.stdin:
        process.stdin.write(marshal.dumps((*job, secrets, list(launch.not_to_make), launch.hosts_log)))
    threading.Thread(target=process.wait, name="perdure-reaper", daemon=True).start()


def without_our_own(settings: Settings) -> dict[str, str]:
    """The environment, less perdure's settings and secrets."""
    secrets = settings.credentials
    return {
        name: value
        for name, value in settings.environment.items()
        if not name.startswith(("PERDURE_", "OPENAI_", "ANTHROPIC_", "TEMPORAL_"))
        and value != settings.database_url
        and not any(secret in value for secret in secrets)
    }
