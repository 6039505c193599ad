"""The tools that a worker offers: built-in ones, the user's own, and those of MCP servers."""

import asyncio
import difflib
import fnmatch
import importlib
import importlib.util
import logging
import sys
import traceback
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from perdure.agent import Agent
from perdure.errors import SettingsError
from perdure.settings import Settings, split_rule
from perdure.settings.loading import may_be_for_another_tool
from perdure.text import digest, redact
from perdure.tools import permissions, shell  # noqa: F401 - `shell` and `search` enter their tools in BUILT_IN
from perdure.tools.base import BUILT_IN, Tool, describe
from perdure.tools.builtin import ask_user, delegate, sleep
from perdure.tools.files import search  # noqa: F401
from perdure.tools.mcp import read_servers
from perdure.tools.skills import use_skill
from perdure.tools.web import web_fetch
from perdure.types.agents import AgentSpec, Catalogue

if TYPE_CHECKING:
    from perdure.tools.mcp.server import Server

logger = logging.getLogger(__name__)

MAX_TOOLS = 127
"""Providers take 128, and one is kept for a typed answer."""


class Toolbox:
    """Loads the tools and agents that `settings` names, and these. Whatever is wrong is a SettingsError at once."""

    def __init__(self, settings: Settings, tools: Sequence[Tool] = (), agents: Sequence[Agent[Any]] = ()) -> None:
        configs = read_servers(settings)
        loaded = [(source, each) for source in settings.tools for each in _load(source, settings)]
        own = [(source, each) for source, each in loaded if isinstance(each, Tool)]
        own += [("the program's own tools", each) for each in tools]
        self.agents = _with_delegates([*(each for _, each in loaded if isinstance(each, Agent)), *agents])
        self._specs = _specs(settings, self.agents)
        built_in = _choose_built_in(settings, has_own=bool(own or configs or self.agents))
        self._defaults = {each.name for each in (*built_in, *(each for _, each in own)) if isinstance(each, Tool)}
        is_mcp_alone = settings.adds_built_in_tools and not (own or self.agents)
        built_in = _choose_built_in(settings, has_own=False) if is_mcp_alone else built_in
        self._terminals = self._defaults | {each.name for each in built_in}
        theirs = [(f"the agent {name}", each) for name, agent in self.agents.items() for each in agent.all_tools]
        own += [(source, each) for source, each in theirs if isinstance(each, Tool)]
        self._tools = _by_name([*(("the built-in tools", each) for each in built_in), *own])
        named = {"ask_user", use_skill.name, *(name for spec in self._specs.values() for name in spec.tools)}
        self._tools = {name: BUILT_IN[name] for name in named & BUILT_IN.keys()} | self._tools
        self._servers: list[Server] = []
        self._left_out: list[str] = []
        if configs:
            from perdure.tools.mcp import server

            self._servers = [server.Server(name, config, settings) for name, config in configs.items()]
        self._check_names(settings)

    def _check_names(self, settings: Settings) -> None:
        """Refuse a setting that names no tool. A server may be down, so any name with its prefix passes."""
        prefixes = tuple(server.prefix for server in self._servers)
        if taken := [name for name in self._tools if name.startswith(prefixes)]:
            raise SettingsError(f"The name {taken[0]!r} belongs to an MCP server. Rename the tool or the server.")
        known = {*self._tools, *BUILT_IN}
        for name in settings.approvals:
            if not (name in known or name.startswith(prefixes) or may_be_for_another_tool(settings, name)):
                _require_known("approvals", [name], known)
        for setting, rules in (("allow", settings.allow), ("deny", settings.deny)):
            for rule in rules:
                permissions.check_rule(setting, rule)
                name = split_rule(rule)[0]
                is_served = _may_be_served(name, prefixes) if "*" in name else name.startswith(prefixes)
                if not (is_served or fnmatch.filter(known, name) or may_be_for_another_tool(settings, rule)):
                    _require_known(setting, [name], known)
        for name, spec in self._specs.items():
            needed = [each for each in spec.tools if not each.startswith(prefixes)]
            _require_known(f"the agent {name}", needed, known)

    async def start(self) -> None:
        """Connect to the MCP servers. One that is down is logged, and tried again in the background."""
        await asyncio.gather(*(server.start() for server in self._servers))
        self.names()

    async def refresh(self) -> None:
        """List anew the tools of each MCP server whose listing is stale. Call this before a turn is planned."""
        if self._servers:
            await asyncio.gather(*(server.refresh() for server in self._servers))

    def instructions(self, names: Collection[str]) -> str | None:
        """Give what the MCP servers of these tools say about using them."""
        used = [each for each in self._servers if each.instructions and not each.tools.keys().isdisjoint(names)]
        said = (f"The MCP server of the tools {each.prefix}* says of them:\n{each.instructions}" for each in used)
        return "\n\n".join(said) or None

    async def aclose(self) -> None:
        await asyncio.gather(*(server.aclose() for server in self._servers))

    def names(self, *, for_terminal: bool = False) -> list[str]:
        """The tools of a turn that names neither an agent nor tools. Of too many, the largest server gives way."""
        served = [name for tools in sorted((each.tools for each in self._servers), key=len) for name in sorted(tools)]
        room = max(MAX_TOOLS - len(self._terminals), 0)
        if served[room:] and served[room:] != self._left_out:
            logger.warning(
                "A model takes %d tools at most, so %d are left out, from %s on. List `tools` in that server's entry.",
                *(MAX_TOOLS, len(served) - room, served[room]),
            )
        self._left_out = served[room:]
        return sorted({*(self._terminals if for_terminal else self._defaults), *served[:room]})

    def catalogue(self, *, for_terminal: bool = False) -> Catalogue:
        """A terminal's worker may also plan a service's turn, which must not gain `shell` by that."""
        sources = [self._tools, *(server.tools for server in self._servers)]
        specs = {name: each.spec for tools in sources for name, each in tools.items()}
        return Catalogue(tools=specs, defaults=self.names(for_terminal=for_terminal), agents=self._specs)

    def get(self, name: str) -> Tool | None:
        sources = [self._tools, *(server.tools for server in self._servers)]
        return next((tools[name] for tools in sources if name in tools), None)


def _choose_built_in(settings: Settings, *, has_own: bool) -> list[Tool]:
    names = settings.builtin_tools
    if names is None:
        names = [] if has_own else ["all"]
    _require_known("builtin_tools", names, [*BUILT_IN, "all"])
    left_out = (ask_user, use_skill)
    chosen = [each for each in BUILT_IN.values() if each.name in names or ("all" in names and each not in left_out)]
    return [each for each in chosen if each is not web_fetch or settings.allowed_hosts]


def _with_delegates(agents: list[Agent[Any]]) -> dict[str, Agent[Any]]:
    found: dict[str, Agent[Any]] = {}
    for agent in agents:
        if not isinstance(agent, Agent):
            raise SettingsError(f"{agent!r} is not an agent. Make one with perdure.Agent(name, ...).")
        if found.setdefault(agent.name, agent) is not agent:
            raise SettingsError(f"Two agents are named {agent.name!r}. Rename one.")
        agents += [each for each in agent.delegates if isinstance(each, Agent) and each not in agents]
    return found


def _specs(settings: Settings, agents: dict[str, Agent[Any]]) -> dict[str, AgentSpec]:
    if twice := agents.keys() & settings.agents.keys():
        raise SettingsError(f"The agent {min(twice)!r} is both in the settings and in code. Rename one.")
    specs: dict[str, AgentSpec] = {name: agent.spec for name, agent in agents.items()} | settings.agents
    for name, spec in specs.items():
        if unknown := [each for each in spec.delegates if each not in specs]:
            raise SettingsError(
                f"The agent {name} delegates to {unknown[0]!r}, and the agents are: {', '.join(specs)}."
            )
    return specs


def _require_known(setting: str, names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            nearest = difflib.get_close_matches(name, known, n=1, cutoff=0)[0]
            raise SettingsError(f"{setting}: there is no tool {name!r}. Did you mean {nearest!r}?")


def _may_be_served(glob: str, prefixes: Iterable[str]) -> bool:
    start = glob.partition("*")[0]
    return any(start.startswith(prefix) or prefix.startswith(start) for prefix in prefixes)


def _by_name(found: list[tuple[str, Tool]]) -> dict[str, Tool]:
    tools: dict[str, Tool] = {}
    sources: dict[str, str] = {}
    for source, each in found:
        if not isinstance(each, Tool):
            raise SettingsError(f"{each!r} is not a tool. Put @perdure.tool on the function.")
        if each.name in (sleep.name, delegate.name) and each not in (sleep, delegate):
            raise SettingsError(f"The name {each.name!r}, in {source}, is reserved. Rename the tool.")
        if tools.setdefault(each.name, each) is not each:
            places = f"in {sources[each.name]} and in {source}"
            raise SettingsError(f"Two tools are named {each.name!r}: {places}. Rename one with @tool(name=...).")
        sources[each.name] = source
    return tools


def _load(source: str, settings: Settings) -> list[Tool | Agent[Any]]:
    make_importable(settings.folder, settings.started_in)
    try:
        module = _import_file(Path(source)) if source.endswith(".py") else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        problem = redact(f"{_place(error)}{describe(error)}", settings.secrets)
        raise SettingsError(f"tools: cannot load {source}: {problem}") from None
    tools = [value for value in vars(module).values() if isinstance(value, Tool | Agent)]
    if not tools:
        where = getattr(module, "__file__", None) or source
        raise SettingsError(f"tools: {where} defines no tools. Put @perdure.tool on a function in it.")
    return tools


def _import_file(path: Path) -> ModuleType:
    path = path.expanduser().resolve(strict=True)
    make_importable(path.parent)
    # Under its own name where that leads to this file, so that a module which imports it gets the same tools.
    found = importlib.util.find_spec(path.stem) if path.stem.isidentifier() else None
    if found and found.origin and Path(found.origin).resolve() == path:
        return importlib.import_module(path.stem)
    name = f"perdure_tools_{digest(ascii(path))}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def make_importable(*folders: Path) -> None:
    # Last, so that a user's `mcp.py` or `queue.py` cannot stand in for a module that perdure needs.
    sys.path += [folder for folder in dict.fromkeys(map(str, folders)) if folder not in sys.path]
    importlib.invalidate_caches()


def _place(error: BaseException) -> str:
    """The line of the innermost module that was loading, since a settings error shows no traceback."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
    return f"{frames[-1].filename}, line {frames[-1].lineno}: " if frames else ""
