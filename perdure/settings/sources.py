"""Where settings come from: the user's own file, the project's files, and those of a project around it."""

import glob
import os
import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import platformdirs

from perdure.settings.parsing import Entry, among, dotenv_entries, split_rule, toml_entries
from perdure.text import decode, digest

FILES = ("perdure.toml", ".env")
MCP_FILE = ".mcp.json"
_HAS_A_SETTING = re.compile(r"^\s*(export\s+)?(PERDURE|TEMPORAL)_", re.MULTILINE | re.IGNORECASE)


def config_home(environment: Mapping[str, str] = os.environ) -> Path:
    return Path(environment.get("XDG_CONFIG_HOME") or Path.home() / ".config")


def user_file() -> Path:
    return config_home() / "perdure/perdure.toml"


def projects(start: Path) -> list[Path]:
    """List the root of the project that `start` is in, and then those of the projects around it.

    A root is the top of a repository, or has settings of its own. With no root, `start` is the project.
    """
    return [folder for folder in _upwards(start) if _is_root(folder)] or [start]


def terminals_workspace() -> Path:
    """Give the project's root. A subfolder that has a home of its own stays the workspace of the jobs in that."""
    return Path.cwd() if _home_of(Path.cwd()).is_dir() else projects(Path.cwd())[0]


def default_home() -> Path:
    return _home_of(terminals_workspace())


def entries_in(folder: Path, names: list[str]) -> list[Entry]:
    """Read the settings in a folder's two files."""
    toml, dotenv = (Path(os.path.relpath(folder / name)) for name in FILES)
    found = [*toml_entries(toml, names), *among(list(dotenv_entries(dotenv)), names, strict=True)]
    return [entry._replace(folder=folder) for entry in found]


def dotenv_variables(root: Path) -> list[Entry]:
    """Read the project's `.env`, and then the current folder's, which may hold a vendor's key."""
    folders = dict.fromkeys([root, Path.cwd()])
    return [entry for folder in folders for entry in dotenv_entries(Path(os.path.relpath(folder / ".env")))]


def anchored(rule: str, folder: Path) -> str:
    """Give a rule that means the same in any workspace as this one does in `folder`."""
    tool, pattern = split_rule(rule)
    is_relative = pattern and tool != "shell" and not pattern.startswith(("/", "~"))
    return f"{tool}({Path(glob.escape(str(folder)), pattern or '')})" if is_relative else rule


def path_in(subfolder: Path, path: str) -> str:
    return os.path.normpath(subfolder / path) if subfolder.parts else path


def command_in(subfolder: Path, command: str) -> str:
    return f"cd {shlex.quote(f'./{subfolder}')} || exit; {command}" if subfolder.parts else command


def _upwards(start: Path) -> Iterator[Path]:
    """As git does, stop at a folder of somebody else's. A repository of dotfiles does not make the home a project."""
    yield start
    for folder in start.parents:
        status = folder.stat()
        if status.st_uid != os.geteuid() or status.st_mode & 0o002 or Path.home().resolve().is_relative_to(folder):
            return
        yield folder


def _is_root(folder: Path) -> bool:
    with suppress(OSError):
        if (folder / ".git/HEAD").is_file() or (folder / ".git").is_file() or (folder / "perdure.toml").is_file():
            return True
        return (folder / ".env").is_file() and bool(_HAS_A_SETTING.search(decode((folder / ".env").read_bytes())))
    return False


def _home_of(folder: Path) -> Path:
    return platformdirs.user_state_path("perdure") / f"{folder.name[:40]}-{digest(ascii(str(folder)))[:10]}"
