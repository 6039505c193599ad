"""One MCP server: a connection that is kept and remade, the tools that it offers, and a call of one."""

import asyncio
import logging
import os
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

import httpx2
import mcp
from mcp import types
from mcp.client.oauth import AuthorizationRequiredError, OAuthError, OAuthUnavailableError
from mcp.client.stdio import get_default_environment
from mcp.client.subscriptions import ListenNotSupportedError
from pydantic import ValidationError

from perdure.settings import Settings
from perdure.text import clean, cut, digest, headline, redact
from perdure.threads import in_thread
from perdure.tools import paths
from perdure.tools.base import Ask, Tool, ToolContext, ToolError, TransientError, describe
from perdure.tools.mcp import ServerSettings
from perdure.tools.mcp.elicitation import Calls, Reply, login_command
from perdure.tools.mcp.tool import McpTool, Unanswered, as_told
from perdure.tools.mcp.transport import Account, Transport, http_answers
from perdure.tools.shell import sandbox
from perdure.types.messages import ToolResult, ToolSpec

logger = logging.getLogger(__name__)

START_TIMEOUT = 15
"""How long a starting worker, or a call, waits for a server to come up."""
HANDSHAKE_TIMEOUT = 120
"""Generous, since `npx` and `uvx` download the server on its first start."""
LONGEST_PAUSE = 30
IDLE_SECONDS = 600
"""How long a copy's or a tenant's own connection is kept after its last call."""
LEAST_FRESH = 2
REFRESH_TIMEOUT = 2
"""How long a new turn waits for a stale listing to be made anew."""
LONGEST_INSTRUCTIONS = 4000
WATCH_INTERVAL = 1
_NEVER_SENT = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.PoolTimeout, httpx2.ProxyError)
_UNREADABLE = ("SSE stream failed", "Failed to parse", "Unexpected content type", "server answered a request with 202")
"""How the errors begin that the SDK makes up for an answer that it cannot use. They have no type of their own."""
_Owner = str | tuple[Path, int]
"""A tenant, or a copy's folder and its inode, since a rebuild makes a new folder at the same path."""


class Server:
    def __init__(self, name: str, config: ServerSettings, settings: Settings, tenant: str | None = None) -> None:
        self.name, self.config = name, config
        self.prefix = _fit(name, 24, "[A-Za-z0-9-]+(_[A-Za-z0-9-]+)*") + "__"
        """No server's prefix starts another's, so the tools of two servers cannot clash."""
        self.tools: dict[str, Tool] = {}
        """As last listed. They stay while the server is down, so that an outage does not change the model's prompt."""
        self.instructions = ""
        self.account = Account(name, config, settings, tenant) if config.may_sign_in else None
        self.secrets = sorted([*config.secrets, *settings.secrets], key=len, reverse=True)
        self._approvals = [each for each in settings.approvals if each.startswith(self.prefix)]
        self._client: mcp.Client | None = None
        self._task: asyncio.Task[None] | None = None
        self._tried, self._up, self._lost, self._needed, self._changed = (asyncio.Event() for _ in range(5))
        self._transport = Transport(name, config, self.secrets, self._drop, self.account.auth if self.account else None)
        self._calls, self._login = Calls(name), login_command(name, tenant)
        self._is_signed_out = False
        self._fresh_until, self._listed = 0.0, asyncio.Event()
        self._reported = ""
        """Said once for each outage, since a warning lands in the middle of a chat."""
        self._others: dict[_Owner, _Other] = {}

    async def start(self) -> None:
        self._task = self._task or asyncio.create_task(self._stay_connected())
        if not await _comes(self._tried, START_TIMEOUT):
            logger.warning("The MCP server %s is slow to start. Its tools will be offered once it is up.", self.name)

    async def aclose(self) -> None:
        if keepers := [each.keeper for each in self._others.values()]:
            for keeper in keepers:
                keeper.cancel()
            await asyncio.wait(keepers)
        if task := self._task:
            self._task = None
            task.cancel()
            await asyncio.wait([task])

    async def refresh(self) -> None:
        """List the tools again if the listing is stale. A server that tells of its changes is not asked."""
        tools = self._client.server_capabilities.tools if self._client else None
        if tools and not tools.list_changed and time.monotonic() > self._fresh_until:
            self._fresh_until = time.monotonic() + LEAST_FRESH
            self._listed.clear()
            self._changed.set()
        if self._client:
            await _comes(self._listed, REFRESH_TIMEOUT)
            self._listed.set()

    async def call(self, name: str, arguments: dict[str, Any], context: ToolContext) -> ToolResult:
        """Call a tool. Raise TransientError only if the server cannot have acted, and Unanswered if it may have."""
        settings, copy, config = context.settings, context.workspace, self.config
        if self.account and context.tenant:
            owner: _Owner = context.tenant
        elif config.command and paths.original(settings, copy) != copy:
            config, is_mounted = await in_thread(lambda: _in_copy(self.config, settings, copy))
            owner, arguments = _identity(copy), arguments if is_mounted else _relocated(arguments, context)
        else:
            return await self._call(name, arguments, context)
        if owner not in self._others:
            server = Server(self.name, config, settings, context.tenant)
            self._others[owner] = _Other(server, asyncio.create_task(self._keep(owner, server)))
        own = self._others[owner]
        own.calls += 1
        try:
            return await own.server._call(name, arguments, context)
        finally:
            own.calls, own.used_at = own.calls - 1, time.monotonic()

    async def _keep(self, owner: _Owner, server: "Server") -> None:
        """Keep a copy's or a tenant's own connection until it is idle, or the copy is gone."""
        own = self._others[owner]

        def is_wanted() -> bool:
            is_there = isinstance(owner, str) or _identity(owner[0]) == owner
            return is_there and (bool(server._calls.open) or time.monotonic() < own.used_at + IDLE_SECONDS)

        server._task = asyncio.create_task(server._stay_connected())
        try:
            while own.calls or is_wanted():
                await asyncio.sleep(WATCH_INTERVAL)
        finally:
            del self._others[owner]
            await server.aclose()

    async def _call(self, name: str, arguments: dict[str, Any], context: ToolContext) -> ToolResult:
        try:
            result = await self._calls.make(partial(self._send, name, arguments, context), context)
        except Ask as ask:
            if context.is_evaluation:
                raise ToolError(f"The MCP server {self.name} needs a person, and an evaluation asks nobody.") from None
            ask.prompt = redact(ask.prompt, self.secrets)
            raise
        except (Unanswered, TransientError, ToolError):
            raise
        except Exception as error:
            raise ToolError(redact(describe(error), self.secrets)) from None
        return await as_told(result, self.secrets)

    async def _send(
        self,
        name: str,
        arguments: dict[str, Any],
        context: ToolContext,
        responses: types.InputResponses | None,
        state: str | None,
    ) -> Reply:
        async def report(progress: float, total: float | None, message: str | None) -> None:
            text = message or (f"{progress:g} of {total:g}" if total else f"{progress:g}")
            context.progress(redact(f"{text}\n", self.secrets))

        for is_last in (False, True):
            if not (client := await self._connected()):
                break
            with http_answers() as answers:
                try:
                    return await client.session.call_tool(
                        *(name, arguments, None, report),
                        input_responses=responses,
                        request_state=state,
                        allow_input_required=True,
                    )
                except OAuthError as error:
                    if answers:
                        raise Unanswered(f"The MCP server {self.name} refused its token in mid-call.") from None
                    if isinstance(error, OAuthUnavailableError):
                        raise TransientError(f"{error}, so the call was not made.") from None
                    raise
                except (mcp.MCPError, ValidationError) as error:
                    # With an answer begun, it is the attempt to resume it that could not connect.
                    if not answers and isinstance(error.__cause__, _NEVER_SENT):
                        break
                    if why := _why_unanswered(error, answers):
                        raise Unanswered(f"The MCP server {self.name} {why}.") from None
                    if getattr(error, "code", None) == types.HEADER_MISMATCH and not is_last:  # its schema has changed
                        await self._list(client)
                        continue
                    if not await _has_lost_session(client, error, answers):
                        raise
            if client is self._client:
                self._drop()
        raise TransientError(f"The MCP server {self.name} is down, so the call was not made.")

    async def _connected(self) -> mcp.Client | None:
        if not self._client:
            self._needed.set()
            await _comes(self._up, min(START_TIMEOUT, self.config.timeout / 2))
        if self._is_signed_out and not self._client:
            raise AuthorizationRequiredError
        return self._client

    def _drop(self) -> None:
        self._client = None
        self._up.clear()
        self._lost.set()

    async def _stay_connected(self) -> None:
        """Connect again whenever the connection is lost. One task opens and closes each, as anyio requires."""
        pause, clock = 0.25, asyncio.get_running_loop().time
        while self._task:
            began, problem = clock(), "it closed the connection"
            try:
                await self._hold_connection()
            except* AuthorizationRequiredError:
                self._is_signed_out, problem = True, "it needs a sign-in"
                self._up.set()  # no call need wait any longer
            except* Exception as error:
                self._is_signed_out, problem = False, describe(error)
            finally:
                self._drop()
            problem = headline(redact(f"{problem}. {self._transport.last_words}", self.secrets), 500)
            if problem != self._reported and not self._is_signed_out:
                logger.warning("The MCP server %s is down, and will be tried again: %s", self.name, problem)
            elif problem != self._reported:
                logger.warning("The MCP server %s needs a sign-in. Run: %s", self.name, self._login)
            self._reported = problem
            self._tried.set()
            pause = 0.25 if clock() - began > LONGEST_PAUSE else min(pause * 2, LONGEST_PAUSE)
            await _comes(self._needed, pause)

    async def _hold_connection(self) -> None:
        self._lost.clear()
        self._needed.clear()
        client = mcp.Client(
            self._transport.streams(),
            mode="legacy" if self.config.type == "sse" else "auto",
            message_handler=self._notice,
            elicitation_callback=self._calls.elicit,
            cache=None,
            # A result that breaks its own output schema is still the result of a call that was made.
            validate_tool_results=False,
        )
        async with asyncio.timeout(HANDSHAKE_TIMEOUT) as handshake, client, asyncio.TaskGroup() as group:
            await self._list(client)
            handshake.reschedule(None)
            for name in sorted(set(self._approvals) - set(self.tools)):
                logger.warning("approvals: the MCP server %s has no tool %s.", self.name, name)
            self._client, self._reported, self._is_signed_out = client, "", False
            self.instructions = cut(redact(clean(client.instructions or ""), self.secrets), LONGEST_INSTRUCTIONS)
            self._up.set()
            self._tried.set()
            watchers = [group.create_task(each(client)) for each in (self._relist, self._subscribe)]
            await self._lost.wait()
            for watcher in watchers:
                watcher.cancel()

    async def _notice(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._changed.set()

    async def _subscribe(self, client: mcp.Client) -> None:
        """Ask for notices of changed tools. From the protocol of 2026 on, a server tells only those who ask."""
        tools = client.server_capabilities.tools
        while tools and tools.list_changed:
            try:
                async with client.listen(tools_list_changed=True) as changes:
                    self._changed.set()  # nothing is replayed
                    async for _ in changes:
                        self._changed.set()
            except ListenNotSupportedError:
                return
            except Exception as error:
                logger.debug("%s: %s", self.name, redact(describe(error), self.secrets))
            await asyncio.sleep(START_TIMEOUT)

    async def _relist(self, client: mcp.Client) -> None:
        """List the tools again at each notice. A failure leaves the connection alone, since calls may be under way."""
        while await self._changed.wait():
            self._changed.clear()
            try:
                async with asyncio.timeout(HANDSHAKE_TIMEOUT):
                    await self._list(client)
            except Exception:
                self._changed.set()
                await asyncio.sleep(START_TIMEOUT)

    async def _list(self, client: mcp.Client) -> None:
        (listed, fresh_for), wanted = await _list_tools(client), self.config.tools
        taken = [each for each in listed if any(fnmatchcase(each.name, pattern) for pattern in wanted)]
        self.tools = {each.name: each for each in map(self._tool, taken)}
        self._fresh_until = time.monotonic() + max(fresh_for, LEAST_FRESH)
        self._listed.set()
        for pattern in wanted if not self._up.is_set() else ():
            if pattern != "*" and not any(fnmatchcase(each.name, pattern) for each in listed):
                logger.warning("tools: the MCP server %s has no tool %s.", self.name, pattern)

    def _tool(self, listed: types.Tool) -> Tool:
        hints = (self.config.trusted and listed.annotations) or types.ToolAnnotations()
        spec = ToolSpec(
            name=self.prefix + _fit(listed.name, 64 - len(self.prefix), "[A-Za-z0-9_-]+"),
            description=redact(clean(listed.description or ""), self.secrets),
            parameters=listed.input_schema,
        )
        return McpTool(
            spec=spec,
            read_only=bool(hints.read_only_hint),
            idempotent=bool(hints.idempotent_hint),
            timeout=self.config.timeout,
            call=partial(self.call, listed.name),
        )


@dataclass
class _Other:
    """The process of a stdio server that works on one isolated copy, or the connection that has one tenant's token."""

    server: Server
    keeper: asyncio.Task[None]
    calls: int = 0
    used_at: float = 0


async def _comes(event: asyncio.Event, seconds: float) -> bool:
    """Wait for an event, and say whether it came in time."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            return await event.wait()
    return False


def _identity(folder: Path) -> tuple[Path, int]:
    with suppress(OSError):
        return folder, folder.stat().st_ino
    return folder, 0


def _in_copy(config: ServerSettings, settings: Settings, copy: Path) -> tuple[ServerSettings, bool]:
    """Give the entry that starts a server on a copy, and say whether the copy is mounted at the original's path."""
    cwd, words = (config.cwd or Path()).absolute(), [str(config.command), *config.args]
    launch = sandbox.unconfined(settings, copy, get_default_environment() | config.env, cwd)
    if launch.argv:
        words, cwd = [*launch.argv, *words], copy
    else:
        original = paths.original(settings, copy)
        if not cwd.is_relative_to(original):  # then a relative path may lead into the original
            words = [
                path if Path(path := os.path.normpath(cwd / each)).is_relative_to(original) else each for each in words
            ]
        words = [sandbox.relocate(settings, copy, each) for each in words]
        cwd = Path(sandbox.relocate(settings, copy, str(cwd)))
    changes = {"command": words[0], "args": words[1:], "env": launch.environment, "cwd": cwd}
    return config.model_copy(update=changes), bool(launch.argv)


def _relocated(value: Any, context: ToolContext) -> Any:
    """Point each argument that is a path in the original at the copy. Text that only mentions one stays as it is."""
    if isinstance(value, dict):
        return {name: _relocated(each, context) for name, each in value.items()}
    if isinstance(value, list):
        return [_relocated(each, context) for each in value]
    is_path = isinstance(value, str) and value.startswith(("/", "file://")) and "\n" not in value
    return sandbox.relocate(context.settings, context.workspace, value) if is_path else value


def _why_unanswered(error: Exception, answers: list[httpx2.Response]) -> str | None:
    """Say why a call got no answer. Give None if the error is the server's own word on the call."""
    if answers and answers[-1].is_server_error:
        return f"or a gateway before it answered {answers[-1].status_code} in place of a result"
    if isinstance(error, mcp.ConnectionClosedError):
        return "went away in the middle of the call"
    if not isinstance(error, mcp.MCPError) or error.message.startswith(_UNREADABLE):
        return "gave an answer that cannot be read"
    return None


async def _has_lost_session(client: mcp.Client, error: Exception, answers: list[httpx2.Response]) -> bool:
    """Whether a restarted server turned the request away unread. Many say 400 for the spec's 404, to any request."""
    if answers and answers[-1].status_code == 400 and "mcp-session-id" in answers[-1].request.headers:
        with suppress(mcp.MCPError):
            await client.list_tools()
        return answers[-1].status_code == 400
    return isinstance(error, mcp.SessionNotFoundError)


async def _list_tools(client: mcp.Client) -> tuple[list[types.Tool], float]:
    """Give the tools, and the seconds for which the listing is fresh."""
    pages = [await client.list_tools()]
    while cursor := pages[-1].next_cursor:
        pages.append(await client.list_tools(cursor=cursor))
    return [each for page in pages for each in page.tools], min(page.ttl_ms for page in pages) / 1000


def _fit(name: str, length: int, pattern: str) -> str:
    """A name that providers accept. One that has to change gets a hash, so that it stays distinct."""
    if len(name) <= length and re.fullmatch(pattern, name):
        return name
    return f"{re.sub('[^A-Za-z0-9]+', '-', name)[: length - 7]}-{digest(ascii(name))[:6]}"
