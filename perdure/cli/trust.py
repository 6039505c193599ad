"""Asking before a folder's settings load code, move an endpoint or lower a guard."""

import json
import os
import re
import shlex
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

import platformdirs
from cyclopts import Parameter

from perdure.cli import screen
from perdure.errors import SettingsError
from perdure.settings import Settings, read_text
from perdure.settings.loading import load, project_entries
from perdure.settings.parsing import Entry
from perdure.settings.sources import MCP_FILE, projects
from perdure.text import digest, headline, redact
from perdure.tools.mcp import read_servers

_RISKY = re.compile(
    r"tools|notify|api_key_command|home|models|mcp_(servers|config)|\w+_binary|(\w+_)?base_url|(database|webhook)_url"
    r"|temporal_(address|plugins|profile|config_file|env)|approvals?|allow|workspace|(read|writable)_paths"
    r"|allowed_hosts|setup|triggers|hooks|until|deps"
)
_CAUTIOUS = [("approval", "ask"), ("approval", "sandbox")]
_MAY_HOLD_SECRETS = {"models", "triggers", "mcp_servers", "database_url", "webhook_url", "temporal_env"}


def trust(
    *,
    yes: Annotated[bool, Parameter(alias="-y", help="Do not ask first.")] = False,
    json: Annotated[bool, Parameter(help="Print JSON, for scripts.")] = False,
) -> None:
    """Let this folder's settings load code, move an endpoint or lower a guard."""
    risky = _risky()
    _obtain(risky, yes=yes)
    names = [entry.name for entry in risky]
    if (shared := _readable_shared_file()) and _offer(shared, yes=yes, again=True):
        names.append(shared.name)
    said = "This folder's settings are trusted until they change." if names else "Nothing here needs trust."
    screen.report({"folder": str(_root()), "trusted": [*names]}, json, said)


def require(*, offer: bool = False) -> None:
    """Raise `SettingsError` unless the folder's risky settings are trusted. A person at a terminal is asked.

    A command that starts turns will also `offer` the servers of the project's `.mcp.json`.
    """
    if not _is_waived():
        _obtain(_risky(), yes=False)
    if offer and (shared := _readable_shared_file()) and not _is_waived():
        _offer(shared, yes=False, again=False)


def settings(*, is_asked: bool = True, **flags: object) -> Settings:
    """Load a terminal's settings, once they are trusted. They have the project's `.mcp.json` if that is too."""
    if is_asked:
        require()
    found = load(Settings, flags, is_terminal=True)
    shared = _shared_file(found)
    if shared and not _problem_with(shared, found) and (_is_waived() or _answer_on(shared)):
        return load(Settings, {**flags, "mcp_config": shared}, is_terminal=True)
    return found


def _is_waived() -> bool:
    return os.environ.get("PERDURE_TRUST") == "1"


def _root() -> Path:
    return projects(Path.cwd())[0]


def _record(path: Path) -> Path:
    """It is not in the home, which the folder's own settings can move."""
    return platformdirs.user_state_path("perdure") / "trusted" / digest(ascii(path))


def _remember(path: Path, mark: str) -> None:
    _record(path).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    _record(path).write_text(mark)


def _risky() -> list[Entry]:
    return [entry for entry in project_entries() if _is_risky(entry) and entry[:2] not in _CAUTIOUS]


def _is_risky(entry: Entry) -> bool:
    """An agent is only if it has hooks. Its JSON could spell that word with escapes."""
    return bool(_RISKY.fullmatch(entry.name) or (entry.name == "agents" and re.search(r"hooks|\\u", str(entry.value))))


def _obtain(risky: list[Entry], *, yes: bool) -> None:
    named = [_root() / Path(str(entry.value)).expanduser() for entry in risky if entry.name == "mcp_config"]
    content = [[entry[:2] for entry in risky], [read_text(path) for path in named if path.is_file()]]
    mark, record = digest(json.dumps(content, default=str, sort_keys=True)), _record(_root())
    if not risky or (record.exists() and record.read_text() == mark):
        return
    changed = "have changed, and " * record.exists()
    screen.note(f"The settings in {_root()} {changed}can run code as you, or send your key elsewhere:", "yellow")
    for entry in risky:
        value = "…" if entry.name in _MAY_HOLD_SECRETS else re.sub("//[^/]*@", "//…@", headline(str(entry.value), 200))
        screen.note(f"  {entry.origin}: {entry.name} = {value}", "")
    if not (yes or screen.can_ask()):
        raise SettingsError(
            "Nothing was run: this folder's settings are not trusted, and there is no terminal to ask at. "
            "Run `perdure trust` here. In a script, run `perdure trust --yes` or set PERDURE_TRUST=1."
        )
    if not (yes or screen.agrees("Trust this folder?")):
        raise SettingsError("Nothing was run. To ignore them, run perdure from elsewhere with PERDURE_WORKSPACE set.")
    _remember(_root(), mark)


# A project's `.mcp.json` was written for other programs. So perdure works without it, if it is unwanted or unreadable.


def _shared_file(found: Settings) -> Path | None:
    path = found.folder / MCP_FILE
    return path if path.is_file() and not found.mcp_config else None


def _readable_shared_file() -> Path | None:
    shared = _shared_file(found := load(Settings, {}, is_terminal=True))
    if shared and (problem := _problem_with(shared, found)):
        screen.note(f"The servers of {shared.name} are left out. {problem}", "yellow")
        return None
    return shared


def _problem_with(shared: Path, found: Settings) -> str | None:
    try:
        read_servers(found.model_copy(update={"mcp_config": shared, "mcp_servers": {}}))
    except SettingsError as error:
        return str(error)
    return None


def _answer_on(shared: Path) -> bool | None:
    """Give the user's answer about the file as it is now, if they have given one."""
    answer, _, mark = (_record(shared).read_text() if _record(shared).exists() else "").partition(" ")
    return answer == "True" if mark == digest(read_text(shared)) else None


def _offer(shared: Path, *, yes: bool, again: bool) -> bool:
    if (answer := _answer_on(shared)) or (answer is False and not again):
        return answer
    if not (yes or screen.can_ask()):
        screen.note(f"The servers of {shared.name} are left out until you run `perdure trust`.", "yellow")
        return False
    text, found = read_text(shared), load(Settings, {"mcp_config": shared}, is_terminal=True)
    secrets = {name: value for name, value in os.environ.items() if value and found.is_secret_variable(name, value)}
    screen.note(f"{shared} has MCP servers, which run as you:", "yellow")
    for name, server in read_servers(found.model_copy(update={"mcp_servers": {}})).items():
        runs = urlsplit(server.url).hostname if server.url else shlex.join([str(server.command), *server.args])
        given = "\n".join([server.url or "", *server.args, *server.headers.values(), *server.env.values()])
        yours = [f"your ${variable}" for variable, value in secrets.items() if value in given]
        variables = f", with {', '.join([*server.env, *yours])}" * bool(server.env or yours)
        screen.note(f"  {name}: {redact(f'{runs}{variables}', [*server.secrets, *found.secrets])}", "")
    _remember(shared, f"{(answer := yes or screen.agrees('Use them?'))} {digest(text)}")
    return answer
