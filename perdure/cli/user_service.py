"""`perdure service`: having the system carry the user's unfinished jobs and schedules on, in every project.

The service is a timer, and no process of its own stays. It starts each waiting home's background worker.
"""

import getpass
import os
import plistlib
import subprocess
import sys
from pathlib import Path
from typing import Annotated

from cyclopts import App, Parameter

from perdure import unfinished
from perdure.cli import hosting, screen
from perdure.cli.options import Json
from perdure.errors import Unavailable
from perdure.text import headline

EVERY = 120
"""Seconds between looks for work whose worker has died."""

_PERDURE = [sys.executable, "-P", "-m", "perdure.cli"]

app = App(name="service")


@app.command(sort_key=1)
def install(
    *,
    only_print: Annotated[bool, Parameter(name="--print", help="Print its files, and change nothing.")] = False,
    json: Json = False,
) -> None:
    """Install and start a user service that carries your jobs and schedules on after a crash or a reboot.

    It is a systemd user timer, or a launchd agent on macOS. At boot and every two minutes, it starts the background
    worker of each project that has unfinished work or a schedule, and no worker. That includes what a `serve` or a
    `worker` on the embedded Temporal has left. The project's settings must still be trusted.
    """
    files = _files()
    if only_print:
        text = "\n".join(f"# {path}\n{text}" for path, text in files.items())
        screen.report({str(path): text for path, text in files.items()}, json, text)
        return
    for path, text in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    if sys.platform == "darwin":
        _ask("launchctl", "bootout", f"gui/{os.getuid()}/perdure")
        problem = _ask("launchctl", "bootstrap", f"gui/{os.getuid()}", str(unfinished.service_file()))
    else:
        problem = _ask("systemctl", "--user", "daemon-reload") or _ask(
            "systemctl", "--user", "enable", "--now", "perdure.timer"
        )
    if problem:
        for path in files:
            path.unlink()
        raise Unavailable(
            f"The service could not be started: {problem} Have cron run this instead: perdure service run"
        )
    if sys.platform != "darwin" and _ask("loginctl", "--no-ask-password", "enable-linger"):
        screen.note(
            f"It runs only while you are logged in, until: sudo loginctl enable-linger {getpass.getuser()}", "yellow"
        )
    screen.note("While a project has work, its terminal's keys are kept in a file that only you can read.")
    screen.report({"installed": [*map(str, files)]}, json, "Installed.")


@app.command(sort_key=2)
def uninstall(*, json: Json = False) -> None:
    """Remove the service. Workers that are running go on."""
    if sys.platform == "darwin":
        _ask("launchctl", "bootout", f"gui/{os.getuid()}/perdure")
    else:
        _ask("systemctl", "--user", "disable", "--now", "perdure.timer")
    removed = [path for path in _files() if path.exists()]
    for path in removed:
        path.unlink()
    unfinished.forget_secrets()
    said = "Uninstalled." if removed else "The service was not installed."
    screen.report({"removed": [*map(str, removed)]}, json, said)


@app.command(sort_key=3)
def run() -> int:
    """Start a worker for each home whose work has none, as the service does.

    Run it where the projects' keys are set. It passes on those that are the same as before, and names any that it
    lacks.
    """
    failed = False
    for each in unfinished.waiting():
        is_woken = _wake(each)
        screen.note(f"{'Carrying on' if is_woken else 'No worker could be started'} in {each.folder}")
        failed |= not is_woken
    return int(failed)


@app.command(show=False)
async def wake() -> None:
    """Start this folder's worker. Its settings may have changed since, so they must be trusted now."""
    async with hosting.connect() as client:
        if not await client.ensure_worker():  # a service has its work now
            (note := unfinished.Note(client.settings)).keep()
            note.drop()


def _wake(work: unfinished.Waiting) -> bool:
    if work.withheld:
        screen.note(
            f"The last worker in {work.folder} had {', '.join(work.withheld)}, not set the same here.", "yellow"
        )
    if "PERDURE_DATABASE_URL" in work.withheld:  # a worker would open another store, and find nothing to do
        return False
    try:
        command = [*_PERDURE, "service", "wake"]
        return not subprocess.call(command, cwd=work.folder, env=work.environment, stdin=subprocess.DEVNULL)
    except OSError as error:
        screen.problem(f"Cannot go on in {work.folder}: {error.strerror}.")
        return False


def _files() -> dict[Path, str]:
    path, command = unfinished.service_file(), [*_PERDURE, "service", "run"]
    variables = {name: os.environ[name] for name in ("XDG_STATE_HOME", "XDG_CONFIG_HOME") if name in os.environ}
    if sys.platform == "darwin":
        agent = {"Label": "perdure", "ProgramArguments": command, "EnvironmentVariables": variables}
        when = {"RunAtLoad": True, "StartInterval": EVERY, "AbandonProcessGroup": True}
        return {path: plistlib.dumps(agent | when).decode()}
    service = f"""\
[Unit]
Description=Carry on perdure's unfinished jobs and schedules
ConditionDirectoryNotEmpty={str(unfinished.folder()).replace("%", "%%")}

[Service]
Type=oneshot
ExecStart={" ".join(_quoted(each).replace("$", "$$") for each in command)}
Environment={" ".join(_quoted(f"{name}={value}") for name, value in variables.items())}
# The workers that it starts outlive it, and leave by themselves.
KillMode=process
"""
    timer = f"""\
[Unit]
Description=Look for perdure's unfinished work

[Timer]
OnActiveSec=5
OnCalendar=*:0/{EVERY // 60}

[Install]
WantedBy=timers.target
"""
    return {path: service, path.with_suffix(".timer"): timer}


def _quoted(word: str) -> str:
    return '"' + word.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%").replace("\n", "\\n") + '"'


def _ask(*command: str) -> str | None:
    """Run one of the system's commands, and say why it failed, if it did."""
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    except FileNotFoundError:
        return f"there is no {command[0]} here."
    return f"{headline(done.stderr, 300).removesuffix('.')}." if done.returncode else None
