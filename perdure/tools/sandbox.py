"""How bubblewrap is told to confine a command. `bounds.py` has the paths, and `network.py` the network."""

import os
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from perdure.settings import Settings
from perdure.text import digest
from perdure.tools import bounds, network
from perdure.tools.removal import remove_folder

MAY_BE_WHY = (
    "This ran in a sandbox: no network, and only the workspace and /tmp can be written. "
    "If that is why it failed, call again with unsandboxed=true, which waits for the user's approval."
)
_TMP = Path("/tmp")
_REPLACED = (_TMP, Path("/var/tmp"), Path("/run"))
"""Other programs keep their sockets and scratch files here."""


class Confinement(NamedTuple):
    argv: list[str]
    """What goes before the shell's own."""
    not_to_make: list[str]
    """Read-only paths that do not exist. Nothing can be mounted on them, so the runner sets aside what appears."""


def confine(settings: Settings, workspace: Path, id: str) -> Confinement:
    """A conversation's commands share a network and a temporary folder, since its servers outlive its turns."""
    assert settings.bwrap_binary, "the worker finds it before any call of a sandboxed turn"
    folder, workspace = _folder(settings, id), bounds.real(workspace)
    (folder / "tmp").mkdir(mode=0o700, parents=True, exist_ok=True)
    (folder / "empty").touch()
    writable = [workspace, *filter(Path.exists, settings.writable_paths)]
    hidden = [*filter(os.path.exists, bounds.hidden(settings, workspace)), *_sockets()]
    fixed = [path for path in bounds.read_only(settings, workspace) if _holder(path, writable)]
    for path in fixed:
        if path.name == "hooks" and not os.path.lexists(path):
            path.mkdir(parents=True)

    # Each path gets what the nearest entry at or above it says.
    mounts: dict[Path, list[str]] = {path: ["--tmpfs"] for path in _REPLACED if path == bounds.real(path)}
    mounts[_TMP] = ["--bind", str(folder / "tmp")]
    for path in _needed(settings, workspace):
        if _holder(path, _REPLACED) not in (None, path) and not _holder(path, [*writable, *hidden]):
            mounts[path] = ["--ro-bind", str(path)]
    mounts |= {path: ["--bind", str(path)] for path in writable}
    for path in sorted({*filter(os.path.exists, fixed), *hidden}):
        above = _holder(path.parent, list(mounts))
        if path in writable or (above and mounts[above][1:] != [str(above)]):
            continue  # it is wanted, or out of sight already
        if above and mounts[above][0] == "--bind":
            # A mount cannot be renamed. Or `mv .git old; cp -r old .git` would leave the hooks writable.
            mounts |= {each: ["--bind", str(each)] for each in path.parents if above in each.parents}
        mounts[path] = _cover(path, workspace, folder) if path in hidden else ["--ro-bind", str(path)]
    _remove_links(folder / "tmp", [path.relative_to(_TMP) for path in mounts if _TMP in path.parents])

    argv = [sys.executable, "-I", "-S", network.__file__, str(folder), str(settings.bwrap_binary)]
    argv += ["--unshare-user", "--unshare-pid", "--unshare-ipc", "--unshare-uts", "--cap-drop", "ALL"]
    argv += ["--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc"]
    argv += [word for path in sorted(mounts) for word in (*mounts[path], str(path))]
    argv += [word for path in hidden if mounts.get(path) == ["--tmpfs"] for word in ("--remount-ro", str(path))]
    absent = [str(path) for path in fixed if not os.path.lexists(path)]
    return Confinement([*argv, "--chdir", str(workspace), "--"], absent)


def environment(given: Mapping[str, str], settings: Settings) -> dict[str, str]:
    """Less its secrets, and its proxies, which would keep a command from its own servers."""
    kept = {
        name: value
        for name, value in given.items()
        if not (
            bounds.looks_secret(name, value) or name in settings.secret_variables or name.lower().endswith("_proxy")
        )
    }
    cache = Path(given.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    if not any(path.is_relative_to(cache) or cache.is_relative_to(path) for path in settings.writable_paths):
        kept["XDG_CACHE_HOME"] = str(_TMP / ".cache")
    return kept | dict.fromkeys(("TMPDIR", "TMP", "TEMP"), str(_TMP))


def forget(settings: Settings, id: str) -> None:
    with suppress(OSError):  # There is none, or another worker is removing it too.
        remove_folder(_folder(settings, id))


def prune(settings: Settings, older_than: float) -> None:
    """Delete the temporary folders in which no command has run for that many seconds."""
    for mark in settings.home.glob("sandboxes/*/empty"):
        with suppress(FileNotFoundError):  # Another worker is pruning too.
            if mark.stat().st_mtime < time.time() - older_than and not network.members(str(mark.parent)):
                forget(settings, mark.parent.name)


def _folder(settings: Settings, id: str) -> Path:
    return settings.home / "sandboxes" / id


def _cover(path: Path, workspace: Path, folder: Path) -> list[str]:
    """A tracked file shows what git would tell anyway. Were it empty, `git commit -a` would commit it so."""
    if path.is_dir():
        return ["--tmpfs"]
    is_inside = path.is_relative_to(workspace)
    tracked = bounds.git_bytes(workspace, "cat-file", "blob", f":./{path.relative_to(workspace)}") if is_inside else b""
    cover = folder / (f"tracked-{digest(tracked.hex())}" if tracked else "empty")
    if not cover.exists():
        cover.write_bytes(tracked)
    return ["--ro-bind", str(cover)]


def _holder(path: Path, folders: list[Path] | tuple[Path, ...]) -> Path | None:
    """The nearest of `folders` that is `path` or holds it."""
    return max((each for each in folders if path.is_relative_to(each)), default=None)


def _needed(settings: Settings, workspace: Path) -> list[Path]:
    """What must stay readable even if it is in a folder that the sandbox replaces."""
    on_path = map(Path, os.get_exec_path(settings.environment))
    programs = [each.parent if each.name == "bin" else each for each in on_path]
    repository = bounds.git(workspace, "rev-parse", "--show-toplevel", "--git-common-dir").splitlines()
    if (original := bounds.original(settings, workspace)) != workspace:  # a copy borrows its objects
        repository += bounds.git(original, "rev-parse", "--path-format=absolute", "--git-path", "objects").splitlines()
    python = [sys.prefix, sys.base_prefix, *sys.path]  # an editable install has its source elsewhere
    paths: list[Path | str] = [*settings.read_paths, *programs, *python, *repository]
    return [bounds.real(workspace / path) for path in paths if os.path.isdir(workspace / path)]  # noqa: PTH112


def _sockets() -> list[Path]:
    """Those that this machine's programs listen on. A read-only mount does not keep a command from connecting."""
    rows = (line.split(maxsplit=7) for line in os.fsdecode(Path("/proc/net/unix").read_bytes()).splitlines())
    named = {bounds.real(Path(row[7])) for row in rows if len(row) == 8 and row[7].startswith("/")}
    return [path for path in named if os.path.exists(path) and path.parts[1] != "dev"]  # noqa: PTH110


def _remove_links(tmp: Path, mount_points: list[Path]) -> None:
    """bubblewrap makes each mount point, and would follow a link that an earlier command left in its way."""
    for point in mount_points:
        for part in (*reversed(point.parents), point):
            if (tmp / part).is_symlink():
                (tmp / part).unlink()
