"""Finding bubblewrap, telling it how to confine a command, and clearing up after a conversation's commands.

`mounts.py` has the files, `network.py` and `proxy.py` the network, and `git.py` and `packages.py` the rest.
"""

import functools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from perdure.embedded.programs import find_program
from perdure.errors import SettingsError, Unavailable
from perdure.proxies import proxy_for
from perdure.settings import Settings
from perdure.text import digest, headline
from perdure.tools import paths
from perdure.tools.paths import TMP, remove_folder
from perdure.tools.shell import git, mounts, network, packages, proxy

MAY_BE_WHY = (
    "This ran in a sandbox: only allowed hosts can be reached, and only the workspace and /tmp can be written, but not "
    "git's settings. If that is why it failed, call again with unsandboxed=true, which waits for the user's approval."
)
_MARK = "STARTED_BY_PERDURE"
_ROUNDS = 100
"""How often processes are looked for and killed, since they may be starting more."""
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


class Launch(NamedTuple):
    """How to start one of a turn's processes."""

    argv: list[str]
    """What goes before its own."""
    environment: dict[str, str]
    prelude: str = ""
    """What the shell runs before the command."""
    not_to_make: Sequence[str] = ()
    """Read-only paths that do not exist. Nothing can be mounted on them, so the runner sets aside what appears."""
    hosts_log: str | None = None
    """In the sandbox, the proxy's log."""


def confine(
    settings: Settings, workspace: Path, id: str, given: Mapping[str, str], hosts: Sequence[str] = ()
) -> Launch:
    """Say how to start a command in the sandbox, with `hosts` allowed besides those of the settings.

    A conversation's commands share a network and a temporary folder, since its servers outlive its turns.
    """
    assert settings.bwrap_binary, "the worker finds it before any call of a sandboxed turn"
    folder, workspace = _folder(settings, id), paths.real(workspace)
    at = seen_at(settings, workspace)
    mark(settings, id)
    layout = mounts.confined(settings, workspace, at, folder)
    argv = [sys.executable, "-I", "-S", network.__file__, str(folder), str(settings.bwrap_binary)]
    argv += ["--unshare-user", "--unshare-pid", "--unshare-ipc", "--unshare-uts", "--cap-drop", "ALL"]
    argv += [*layout.options, "--chdir", str(at), "--"]

    job = _proxy_job(settings, workspace, [*settings.allowed_hosts, *hosts], folder / "hosts")
    variables = environment(_relocated(settings, workspace, given) if at == workspace else given, settings)
    variables = git.environment(variables, settings, layout.excludes)
    variables |= packages.environment(settings, workspace) | {network.JOB: json.dumps(job._asdict())}
    return Launch(argv, variables, layout.prelude + packages.seeding(settings, workspace), layout.absent, job.log)


def unconfined(settings: Settings, workspace: Path, given: Mapping[str, str], cwd: Path | None = None) -> Launch:
    """Say how to start a process with all the user's rights. In an isolated turn, it still works on the copy."""
    at = seen_at(settings, workspace)
    if at == workspace:
        return Launch([], _relocated(settings, workspace, given))
    argv = [str(find_bubblewrap(settings.bwrap_binary)), *mounts.unconfined(workspace, at)]
    return Launch([*argv, "--chdir", str(cwd or at), "--"], dict(given))


def relocate(settings: Settings, workspace: Path, text: str) -> str:
    """Point each path in a text that lies in the original at the copy. This is for where it cannot be mounted."""
    if (original := paths.original(settings, workspace)) == workspace:
        return text
    either = "|".join(re.escape(str(path)) for path in (workspace, original))
    before, after = r"(?<![\w./-])|(?<=://)|(?<=-[IL])", r"""$|[/:;,\s"']"""
    return re.sub(f"(?:{before})(?:{either})(?={after})", lambda _: str(workspace), text)


def _relocated(settings: Settings, workspace: Path, given: Mapping[str, str]) -> dict[str, str]:
    if paths.original(settings, workspace) == workspace:
        return dict(given)
    return {name: relocate(settings, workspace, value) for name, value in given.items()}


def environment(given: Mapping[str, str], settings: Settings) -> dict[str, str]:
    """Strip an environment of its secrets, and of the user's proxies, which only the sandbox's own can reach."""
    kept = {
        name: value
        for name, value in given.items()
        if not (settings.is_secret_variable(name, value) or name.lower().endswith("_proxy"))
    }
    return kept | dict.fromkeys(("TMPDIR", "TMP", "TEMP"), str(TMP))


def tmp_of(settings: Settings, id: str) -> Path:
    """Give the folder that is /tmp to a conversation's sandboxed commands."""
    return paths.real(_folder(settings, id)) / "tmp"


def mark(settings: Settings, id: str) -> dict[str, str]:
    """Note that a conversation runs a command, confined or not. Give the variable by which its processes are known."""
    folder = _folder(settings, id)
    (folder / "tmp").mkdir(mode=0o700, parents=True, exist_ok=True)
    (folder / "empty").touch()
    return {_MARK: digest(ascii(folder))}


def forget(settings: Settings, id: str) -> None:
    """End every process that a conversation's commands have left, and delete its temporary folder."""
    folder = _folder(settings, id)
    for _ in range(_ROUNDS if folder.exists() else 0):
        if not (left := _processes(folder)):
            break
        for process in left:
            with suppress(ProcessLookupError, PermissionError):
                os.kill(process, signal.SIGKILL)
        time.sleep(0.01)
    with suppress(OSError):  # There is none, or another worker is removing it too.
        remove_folder(folder)


def prune(settings: Settings, older_than: float) -> None:
    """Delete the temporary folders in which no command has run for that many seconds, and no process is left."""
    for path in settings.home.glob("sandboxes/*/empty"):
        with suppress(OSError):  # Another worker is pruning too.
            if path.stat().st_mtime < time.time() - older_than and not _processes(path.parent):
                remove_folder(path.parent)


def _processes(folder: Path) -> set[int]:
    """Find the processes with a conversation's mark. One that has dropped it is known by its session or its parent."""
    import psutil

    wanted, sessions, found = digest(ascii(folder)), {}, set()
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            sessions[process.pid] = os.getsid(process.pid)
            if process.environ().get(_MARK) == wanted:
                found |= {process.pid, *(child.pid for child in process.children(recursive=True))}
    theirs = {sessions[pid] for pid in found & sessions.keys()} - {os.getsid(0)}
    return {pid for pid, session in sessions.items() if session in theirs}


def _folder(settings: Settings, id: str) -> Path:
    return settings.home / "sandboxes" / id


def reachable(settings: Settings, workspace: Path, hosts: list[str]) -> tuple[list[str], list[str]]:
    """Split entries of `allowed_hosts` into the hosts that they name, and those that their presets stand for."""
    allowed = [each for each in hosts if each not in packages.PRESETS]
    indexes = [host for each in packages.PRESETS if each in hosts for host in packages.hosts(each, settings, workspace)]
    return allowed, indexes


def _proxy_job(settings: Settings, workspace: Path, hosts: list[str], log: Path) -> proxy.Job:
    allowed, indexes = reachable(settings, workspace, hosts)
    upstream: dict[str, str] = {}
    forwarded: dict[str, str] = {}
    for entry in (*allowed, *indexes):
        name, ports = proxy.split(entry)
        if name in _LOOPBACK:
            forwarded |= {str(port): name for port in ports}
        url = f"{entry.replace('*', 'any')}/"
        if via := proxy_for(f"https://{url}", settings.environment) or proxy_for(f"http://{url}", settings.environment):
            upstream[entry] = via
    return proxy.Job(allowed, indexes, upstream, forwarded, str(log))


def can_mount(settings: Settings) -> bool:
    """Say whether a copy can be mounted at its original's path here. The first call tries it, so use a thread."""
    return _working_bubblewrap(settings.bwrap_binary) is not None


def seen_at(settings: Settings, workspace: Path) -> Path:
    """Give the path at which a turn's processes see its folder. For a copy, that is the original's if it can be."""
    original = paths.original(settings, workspace)
    return paths.real(original) if original != workspace and original.is_dir() and can_mount(settings) else workspace


@functools.cache
def _working_bubblewrap(setting: Path | None) -> Path | None:
    with suppress(SettingsError):
        return find_bubblewrap(setting)
    return None


@functools.cache
def find_bubblewrap(setting: Path | None) -> Path:
    """Find bubblewrap, and prove that it can confine a command here. Nothing falls back to running without it."""
    if sys.platform != "linux":
        raise SettingsError("The sandbox needs Linux. Run perdure in a container, or leave the sandbox out.")
    # The system's own comes first: a sandboxed command can put a `bwrap` into an activated virtual environment.
    system = shutil.which("bwrap", path=os.defpath)
    try:
        program = find_program("bubblewrap", "bwrap", setting or (Path(system) if system else None))
    except Unavailable as error:
        raise SettingsError(f"The sandbox cannot start. {error}") from None
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        settings = Settings(home=Path(scratch, "home"), workspace=Path(scratch), bwrap_binary=program)
        launch = confine(settings, settings.workspace, "trial", {})
        argv = [*launch.argv, "/bin/sh", "-c", "echo confined"]
        done = subprocess.run(argv, env=launch.environment, input="", capture_output=True, text=True, errors="replace")
    if done.stdout != "confined\n":
        raise SettingsError(
            f"The sandbox cannot start here: {headline(done.stderr, 300) or f'{program} ran nothing'}\n"
            "It needs user namespaces, which a container may forbid. Allow them, or leave the sandbox out. On Ubuntu, "
            "install bubblewrap and give it an AppArmor profile, as docs/security.md shows."
        )
    return program
