"""Putting the sources together. A flag beats the environment, then `.env`, `perdure.toml` and the user's own file.

No source drops another's `deny` rules.
"""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from perdure.errors import SettingsError, explain
from perdure.settings import sources
from perdure.settings.fields import EMBEDDED, ModelSettings, Settings
from perdure.settings.parsing import Entry, among, secret_file_variables, toml_entries, vendor_defaults
from perdure.settings.secrets import to_redact

_S = TypeVar("_S", bound=Settings)

_ADDED_TO_THE_USERS = {"allow", "approvals", "hooks", "protect", "models", "mcp_servers"}
_ONLY_FOR_A_TERMINAL = {
    *("tools", "builtin_tools", "mcp_servers", "mcp_config", "agents", "deps"),
    *("approval", "approvals", "allow", "workspace", "read_paths", "writable_paths", "allowed_hosts"),
}
"""Of the user's own settings. A service on the same machine gets neither the user's tools nor their reach."""
_BY_STRICTNESS = ["auto", "ask", "operator"]
_KEYS = {"api_key", "api_key_command"}


def load(kind: type[_S], flags: Mapping[str, Any], *, is_terminal: bool) -> _S:
    root = sources.projects(Path.cwd())[0]
    latest, variables = resolved(flags, is_terminal=is_terminal), _variables()
    values = {name: entry.value for name, entry in latest.items()}
    for name in [name for name in values if name.startswith("temporal_") and name not in kind.model_fields]:
        value = values.pop(name)
        text = value if isinstance(value, str) else json.dumps(value, default=str)
        values.setdefault("temporal_env", {})[name.upper()] = _from_here(latest[name], text, name.endswith("_path"))
    if "tools" in values:
        given = _parsed(latest["tools"])
        values["tools"] = [_from_here(latest["tools"], source, source.endswith(".py")) for source in given]
    if is_terminal:
        values.setdefault("workspace", sources.terminals_workspace())
    try:
        settings = kind.model_validate(values, context={name: entry.folder for name, entry in latest.items()})
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
        raise SettingsError(f"{latest[name].origin if name in latest else 'Missing'}: {explain(error)}") from None
    settings._folder, settings._is_terminal = root, is_terminal
    filed = [variable for folder in {root, Path.cwd()} for variable in secret_file_variables(folder)]
    settings._dotenv_secrets = list(to_redact(tuple(filed), tuple(settings.secret_variables)))
    for name, trigger in settings.triggers.items():
        if secret := variables.get(trigger.unset_variable or ""):  # only `serve` needs it
            if len(secret.value) < 8:
                raise SettingsError(f"triggers.{name}.secret: {secret.name} must have at least 8 characters.")
            settings.triggers[name] = trigger.model_copy(update={"secret": secret.value})
    if models := {name: _completed(name, each, variables) for name, each in settings.models.items()}:
        return settings.model_copy(update={"models": models})
    return settings


def resolved(flags: Mapping[str, Any], *, is_terminal: bool) -> dict[str, Entry]:
    """Give each setting that some source or a vendor's variable has, by name."""
    found = _combined(flags, is_terminal)
    model, url = (found[name].value if name in found else None for name in ("model", "base_url"))
    return found if model in (None, EMBEDDED) else vendor_defaults(str(model), url, _variables()) | found


def _combined(flags: Mapping[str, Any], is_terminal: bool) -> dict[str, Entry]:
    names, (root, *around) = Settings.names(), sources.projects(Path.cwd())
    nearer = [
        *sources.entries_in(root, names),
        *among(_environment(), names, strict=False),
        *(Entry(name, value, name) for name, value in flags.items() if value is not None),
    ]
    users = {each.name: each for each in _users() if is_terminal or each.name not in _ONLY_FOR_A_TERMINAL}
    has_workspace = any(entry.name == "workspace" for entry in (*users.values(), *nearer))
    if is_terminal and not has_workspace:
        here = Path.cwd().relative_to(sources.terminals_workspace())
        nearer = [entry if entry.folder else _given_in(here, entry) for entry in nearer]
    latest = {entry.name: entry for entry in nearer}
    denials = [entry for entry in (*users.values(), *nearer) if entry.name == "deny"]
    above = [entry for folder in around for entry in _denials_in(folder)]
    if root != Path.cwd() and not has_workspace:  # a service, or an older conversation, works in the subfolder
        above += [entry for entry in denials if entry.folder == root]
    denials += [
        entry._replace(value=[sources.anchored(rule, entry.folder or root) for rule in _parsed(entry)])
        for entry in above
    ]
    added = {name: _sum([users[name], latest[name]]) for name in _ADDED_TO_THE_USERS & users.keys() & latest.keys()}
    return _for_this_endpoint(users, latest) | latest | added | ({"deny": _sum(denials)} if denials else {})


def _given_in(here: Path, entry: Entry) -> Entry:
    """Make a variable's guard hold in the subfolder where it was given, though the workspace is the root."""
    match entry.name if here.parts else None:
        case "deny":
            return entry._replace(value=[*(rules := _parsed(entry)), *(sources.anchored(each, here) for each in rules)])
        case "protect":
            return entry._replace(value=[*(paths := _parsed(entry)), *(sources.path_in(here, each) for each in paths)])
        case "until":
            return entry._replace(value=sources.command_in(here, _parsed(entry)))
    return entry


def may_be_for_another_tool(settings: Settings, rule: str) -> bool:
    """Say whether a rule, a hook's `match` or a name in `approvals` may be about a tool that these settings lack.

    It may if it holds in other projects too, or if the project's `.mcp.json` is left out.
    """
    shared = settings.folder / sources.MCP_FILE
    if "__" in rule and shared.is_file() and settings.mcp_config != shared.resolve():
        return True
    around = [entry for folder in sources.projects(settings.started_in)[1:] for entry in _denials_in(folder)]
    guards = (entry for entry in (*_users(), *around) if entry.name in ("allow", "deny", "approvals", "hooks"))
    return any(rule == (each.match if entry.name == "hooks" else each) for entry in guards for each in _parsed(entry))


def project_entries() -> list[Entry]:
    """Give what the project's files set, with the vendors' own variables in lower case."""
    root = sources.projects(Path.cwd())[0]
    vendors = [each for each in sources.dotenv_variables(root) if each.name.startswith(("OPENAI_", "ANTHROPIC_"))]
    return [*sources.entries_in(root, Settings.names()), *(each._replace(name=each.name.lower()) for each in vendors)]


def _environment() -> list[Entry]:
    return [Entry(name, value.strip(), name) for name, value in os.environ.items() if value.strip()]


def _variables() -> dict[str, Entry]:
    filed = sources.dotenv_variables(sources.projects(Path.cwd())[0])
    return {entry.name: entry for entry in [*filed, *_environment()]}


def _users() -> list[Entry]:
    path = sources.user_file()
    return [entry._replace(folder=path.parent) for entry in toml_entries(path, Settings.names())]


def _denials_in(folder: Path) -> list[Entry]:
    return [entry for entry in sources.entries_in(folder, Settings.names()) if entry.name == "deny"]


def _for_this_endpoint(users: dict[str, Entry], nearer: dict[str, Entry]) -> dict[str, Entry]:
    """Leave out what the user's file says of its endpoint if another is chosen, so that its key goes to no other."""

    def url(entries: dict[str, Entry], variables: Mapping[str, Entry]) -> str | None:
        if "model" in entries:
            entries = vendor_defaults(str(entries["model"].value), None, variables) | entries
        return str(entries["base_url"].value).rstrip("/") if "base_url" in entries else None

    unfit = _KEYS if _KEYS & nearer.keys() else set()
    model = {"model": nearer["model"]} if "model" in nearer else {}
    if users and url(model | users, {}) != url(users | nearer, _variables()):
        unfit = ModelSettings.model_fields.keys() - {"model"}
    return {name: entry for name, entry in users.items() if name not in unfit}


def _sum(entries: list[Entry]) -> Entry:
    """Add lists up, or tables, in which a later entry wins unless it is a laxer approval."""
    first, *rest = map(_parsed, entries)
    for more in rest:
        if entries[0].name == "approvals":
            more |= {tool: max(first[tool], more[tool], key=_BY_STRICTNESS.index) for tool in first.keys() & more}
        first = first | more if isinstance(first, dict) else [*first, *(each for each in more if each not in first)]
    return Entry(entries[0].name, first, " and ".join(dict.fromkeys(entry.origin for entry in entries)))


def _parsed(entry: Entry) -> Any:
    try:
        return getattr(Settings.model_validate({entry.name: entry.value}), entry.name)
    except ValidationError as error:
        raise SettingsError(f"{entry.origin}: {explain(error)}") from None


def _from_here(entry: Entry, value: str, is_path: bool) -> str:
    """Make a path mean the same from the project's root and from the current folder."""
    folder = entry.folder or Path.cwd()
    is_plain = not is_path or folder == Path.cwd() == sources.projects(Path.cwd())[0]
    return value if is_plain else str(folder / Path(value).expanduser())


def _completed(name: str, table: ModelSettings, variables: Mapping[str, Entry]) -> ModelSettings:
    """Return a `[models.NAME]` with its vendor's defaults, and with the key that `${VARIABLE}` stands for."""
    given = {"model": name} | table.model_dump(exclude_unset=True)
    if wanted := re.fullmatch(r"\$\{(\w+)\}", table.api_key or ""):
        if wanted[1] not in variables:
            raise SettingsError(f"models.{name}.api_key: set the variable {wanted[1]}, in the environment or in .env.")
        given["api_key"] = variables[wanted[1]].value
    if _KEYS & given.keys() and any(each.name == "models" and _parsed(each).get(name) == table for each in _users()):
        variables = {}  # a project's OPENAI_BASE_URL must not draw the user's key to itself
    defaults = {
        field: entry.value for field, entry in vendor_defaults(given["model"], table.base_url, variables).items()
    }
    try:
        return ModelSettings.model_validate(defaults | given)
    except ValidationError as error:
        raise SettingsError(f"models.{name}.{explain(error)}") from None
