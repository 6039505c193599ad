"""The one place where a command is started: its folder, its environment and its runner."""

import fcntl
import marshal
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from perdure.settings import Settings
from perdure.tools import runner, sandbox
from perdure.tools.base import ToolContext

_NOBODY_THERE = {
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


def launch(
    folder: Path,
    command: str,
    timeout: float,
    context: ToolContext,
    *,
    background: bool,
    confined: sandbox.Confinement | None,
) -> None:
    """Start the command, unless another attempt has.

    Nothing here awaits, so no cancellation can come between claiming the folder and starting the runner.
    """
    settings = context.settings
    environment = {name: value for name, value in without_our_own(settings).items() if name not in _WAYS_TO_THE_USER}
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(prefix=".", dir=folder.parent))
    (draft / "wanted").touch()
    (draft / "attached").touch()
    # The shell reads this on stdin. As an argument, the command would be found by its own `pgrep -f`.
    (draft / "script").write_text(f"eval {shlex.quote(command)} </dev/null\n", encoding="utf-8")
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
            env=(sandbox.environment(environment, settings) if confined else environment) | _NOBODY_THERE,
            pass_fds=[running.fileno()],
            start_new_session=True,
        )
    prefix, not_to_make = confined or ([], [])
    argv = [*prefix, shutil.which("bash") or "/bin/sh"]
    store_url, import_path = context.settings.store_url, [os.path.realpath(entry) for entry in sys.path]
    turn_id = context.stored(context.turn_id)
    job = (str(folder), str(context.workspace), argv, timeout, background, store_url, turn_id, import_path)
    secrets = [os.fsencode(secret) for secret in context.settings.secrets]
    assert process.stdin
    with process.stdin:
        process.stdin.write(marshal.dumps((*job, secrets, not_to_make)))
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
