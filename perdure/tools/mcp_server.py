"""One MCP server: a connection that is kept and remade, and the tools that it offers."""

import asyncio
import json
import logging
import os
import re
import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TextIO

import anyio
import httpx2
import jsonschema
import mcp
import referencing
from mcp import types
from mcp.client.streamable_http import streamable_http_client

from perdure.settings import Settings
from perdure.text import clean, cut, digest, headline, redact
from perdure.tools.arguments import mend
from perdure.tools.base import CHECK_FIRST, Tool, ToolContext, ToolError, TransientError, describe
from perdure.tools.mcp_settings import ServerSettings
from perdure.types.messages import ToolResult, ToolSpec

logger = logging.getLogger(__name__)

PATIENCE = 15
"""How long a starting worker, or a call, waits for a server to come up."""
HANDSHAKE_TIMEOUT = 120
"""Generous, since `npx` and `uvx` download the server on its first start."""
LONGEST_PAUSE = 30
LARGEST_EVENT = 64 * 1024 * 1024


class Server:
    def __init__(self, name: str, config: ServerSettings, settings: Settings) -> None:
        self.name, self.config = name, config
        self.prefix = _fit(name, 24, "[A-Za-z0-9-]+(_[A-Za-z0-9-]+)*") + "__"
        """No server's prefix starts another's, so the tools of two servers cannot clash."""
        self.tools: dict[str, Tool] = {}
        """As last listed. They stay while the server is down, so that an outage does not change the model's prompt."""
        self.secrets = sorted([*config.secrets, *settings.secrets], key=len, reverse=True)
        self._approvals = [each for each in settings.approvals if each.startswith(self.prefix)]
        self._client: mcp.Client | None = None
        self._task: asyncio.Task[None] | None = None
        self._tried, self._up, self._lost, self._needed = (asyncio.Event() for _ in range(4))
        self._last_words = ""
        self._reported = ""
        """Said once for each outage, since a warning lands in the middle of a chat."""

    async def start(self) -> None:
        self._task = self._task or asyncio.create_task(self._stay_connected())
        try:
            await asyncio.wait_for(self._tried.wait(), PATIENCE)
        except TimeoutError:
            logger.warning("The MCP server %s is slow to start. Its tools will be offered once it is up.", self.name)

    async def aclose(self) -> None:
        if task := self._task:
            self._task = None
            task.cancel()
            await asyncio.wait([task])

    async def call(self, name: str, arguments: dict[str, Any], context: ToolContext) -> types.CallToolResult:
        """Raises TransientError only if the server cannot have acted."""

        async def report(progress: float, total: float | None, message: str | None) -> None:
            text = message or (f"{progress:g} of {total:g}" if total else f"{progress:g}")
            context.progress(redact(f"{text}\n", self.secrets))

        for _ in range(2):
            if not (client := await self._connected()):
                break
            try:
                return await client.call_tool(name, arguments, progress_callback=report)
            except mcp.SessionNotFoundError:
                # The server was restarted, and turned the request away unread.
                if client is self._client:
                    self._drop()
            except mcp.ConnectionClosedError as error:
                if not isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout):
                    raise
                break
        raise TransientError(f"The MCP server {self.name} is down, so the call was not made.")

    async def _connected(self) -> mcp.Client | None:
        if not self._client:
            self._needed.set()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._up.wait(), min(PATIENCE, self.config.timeout / 2))
        return self._client

    def _drop(self) -> None:
        self._client = None
        self._up.clear()
        self._lost.set()

    async def _stay_connected(self) -> None:
        """One task opens and closes each connection, as anyio requires."""
        pause, clock = 0.25, asyncio.get_running_loop().time
        while self._task:
            began, problem = clock(), "it closed the connection"
            try:
                await self._hold_connection()
            except Exception as error:
                problem = describe(error)
            finally:
                self._drop()
            problem = headline(redact(f"{problem}. {self._last_words}", self.secrets), 500)
            if problem != self._reported:
                logger.warning("The MCP server %s is down, and will be tried again: %s", self.name, problem)
            self._reported = problem
            self._tried.set()
            pause = 0.25 if clock() - began > LONGEST_PAUSE else min(pause * 2, LONGEST_PAUSE)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._needed.wait(), pause)

    async def _hold_connection(self) -> None:
        self._lost.clear()
        self._needed.clear()
        self._last_words = ""
        transport = self._http(self.config.url) if self.config.url else self._stdio()
        # A result that breaks its own output schema is still the result of a call that was made.
        client = mcp.Client(transport, cache=None, validate_tool_results=False)
        async with asyncio.timeout(HANDSHAKE_TIMEOUT) as handshake, client:
            self.tools = {each.name: each for each in map(self._tool, await _list_tools(client))}
            handshake.reschedule(None)
            for name in sorted(set(self._approvals) - set(self.tools)):
                logger.warning("approvals: the MCP server %s has no tool %s.", self.name, name)
            self._client, self._reported = client, ""
            self._up.set()
            self._tried.set()
            await self._lost.wait()

    def _tool(self, listed: types.Tool) -> Tool:
        hints = (self.config.trusted and listed.annotations) or types.ToolAnnotations()
        spec = ToolSpec(
            name=self.prefix + _fit(listed.name, 64 - len(self.prefix), "[A-Za-z0-9_-]+"),
            description=redact(clean(listed.description or ""), self.secrets),
            parameters={"type": "object", "properties": {}, **listed.input_schema},
        )
        return McpTool(
            spec=spec,
            read_only=bool(hints.read_only_hint),
            idempotent=bool(hints.idempotent_hint),
            timeout=self.config.timeout,
            server=self,
            remote_name=listed.name,
        )

    @asynccontextmanager
    async def _http(self, url: str) -> AsyncIterator[Any]:
        timeout = httpx2.Timeout(PATIENCE, read=None)
        async with (
            httpx2.AsyncClient(headers=self.config.headers, timeout=timeout) as http,
            streamable_http_client(
                url, http_client=http, max_sse_event_size=LARGEST_EVENT, keep_open_on_network_error=True
            ) as streams,
        ):
            yield streams

    @asynccontextmanager
    async def _stdio(self) -> AsyncIterator[Any]:
        """The package gives the server a session of its own, and of our environment only PATH, HOME and the like."""
        parameters = mcp.StdioServerParameters(**self.config.model_dump(include={"command", "args", "env", "cwd"}))
        async with AsyncExitStack() as stack:
            with self._logged() as stderr:
                replies, requests = await stack.enter_async_context(mcp.stdio_client(parameters, errlog=stderr))
            sender, relayed = anyio.create_memory_object_stream[Any]()

            # The package tells of a death only by failing the next call, whose outcome would then look unknown.
            async def relay() -> None:
                with sender, suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                    async for reply in replies:
                        await sender.send(reply)
                    self._drop()

            stack.callback(asyncio.create_task(relay()).cancel)
            yield stack.enter_context(relayed), requests

    @contextmanager
    def _logged(self) -> Iterator[TextIO]:
        """A stderr that goes to our log, redacted, instead of into the middle of a chat."""
        reader, writer = os.pipe()

        def log_lines() -> None:
            with os.fdopen(reader, errors="replace") as lines:
                while line := lines.readline(65536):
                    self._last_words = redact(line.strip(), self.secrets) or self._last_words
                    logger.debug("%s: %s", self.name, redact(line.rstrip(), self.secrets))

        threading.Thread(target=log_lines, name="perdure-mcp-log", daemon=True).start()
        with os.fdopen(writer, "w") as stderr:
            yield stderr


@dataclass(kw_only=True, eq=False)
class McpTool(Tool):
    server: Server
    remote_name: str

    def check(self, arguments: str) -> str | None:
        return self._problem(self._mended(arguments))

    def _mended(self, arguments: str) -> str:
        return mend(arguments, self.spec.parameters) if self._problem(arguments) else arguments

    def _problem(self, arguments: str) -> str | None:
        try:
            parsed = json.loads(arguments.strip() or "{}")
            # What cannot be sent, such as a lone surrogate, would take the connection down with it.
            json.dumps(parsed, ensure_ascii=False, allow_nan=False).encode()
        except (ValueError, RecursionError) as error:
            return f"Wrong arguments: invalid JSON: {error}."
        if not isinstance(parsed, dict):
            return "Wrong arguments: give a JSON object."
        # A schema that is itself broken says nothing about the arguments. The server will judge them.
        with suppress(Exception):
            if problem := jsonschema.exceptions.best_match(self._validator.iter_errors(parsed)):
                return f"Wrong arguments: {problem.json_path}: {cut(problem.message, 500)}."
        return None

    @cached_property
    def _validator(self) -> jsonschema.protocols.Validator:
        schema = self.spec.parameters
        # Unknown arguments are wrong, unless the schema may be naming more of them in one of its parts.
        if not schema.keys() & {"allOf", "anyOf", "oneOf", "$ref", "if"}:
            schema = {"additionalProperties": False, **schema}
        # With a registry of its own, a validator does not fetch the URLs that a schema refers to.
        return jsonschema.validators.validator_for(schema)(schema, registry=referencing.Registry())

    async def _call(self, arguments: str, context: ToolContext) -> ToolResult:
        arguments = self._mended(arguments)
        try:
            result = await self.server.call(self.remote_name, json.loads(arguments.strip() or "{}"), context)
        except mcp.ConnectionClosedError:
            died = f"The MCP server {self.server.name} went away in the middle of the call."
            if self.repeatable:
                raise TransientError(died) from None
            return ToolResult(content=f"{died} {CHECK_FIRST}", outcome="unknown")
        except TransientError:
            raise
        except Exception as error:
            raise ToolError(redact(describe(error), self.server.secrets)) from None
        text = "\n".join(map(_as_text, result.content))
        if not text and result.structured_content is not None:
            text = json.dumps(result.structured_content, ensure_ascii=False)
        return ToolResult(
            content=redact(clean(text), self.server.secrets), outcome="error" if result.is_error else "ok"
        )


async def _list_tools(client: mcp.Client) -> list[types.Tool]:
    page = await client.list_tools()
    tools = list(page.tools)
    while page.next_cursor:
        page = await client.list_tools(cursor=page.next_cursor)
        tools += page.tools
    return tools


def _as_text(block: types.ContentBlock) -> str:
    match block:
        case types.TextContent(text=text) | types.EmbeddedResource(resource=types.TextResourceContents(text=text)):
            return text
        case types.ResourceLink():
            return f"{block.name}: {block.uri}"
        case _:
            return f"[{block.type} content, which cannot be shown as text]"


def _fit(name: str, length: int, pattern: str) -> str:
    """A name that providers accept. One that has to change gets a hash, so that it stays distinct."""
    if len(name) <= length and re.fullmatch(pattern, name):
        return name
    return f"{re.sub('[^A-Za-z0-9]+', '-', name)[: length - 7]}-{digest(ascii(name))[:6]}"
