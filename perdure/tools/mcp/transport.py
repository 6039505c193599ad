"""Reaching an MCP server: the three transports, the failures that the SDK does not report, and signing in."""

import asyncio
import logging
import os
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import anyio
import httpx2
import mcp
from mcp.client import oauth
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client

from perdure.errors import SettingsError
from perdure.proxies import proxy_for
from perdure.settings import Settings
from perdure.text import redact
from perdure.tools import paths
from perdure.tools.mcp import ServerSettings

logger = logging.getLogger(__name__)

CONNECT_TIMEOUT = 15
LARGEST_EVENT = 64 * 1024 * 1024

_answers: ContextVar[list[httpx2.Response]] = ContextVar("answers")


@contextmanager
def http_answers() -> Iterator[list[httpx2.Response]]:
    """The answers to this task's POSTs. The SDK sends each in the context of the task that asked."""
    token = _answers.set([])
    try:
        yield _answers.get()
    finally:
        _answers.reset(token)


@dataclass
class Transport:
    name: str
    config: ServerSettings
    secrets: list[str]
    """The server's, to which each access token is added as it is used."""
    on_lost: Callable[[], None]
    auth: httpx2.Auth | None
    last_words: str = ""
    """The last line on the server's stderr."""

    @asynccontextmanager
    async def streams(self) -> AsyncIterator[Any]:
        self.last_words, url = "", self.config.url
        async with AsyncExitStack() as stack:
            if not url:
                # The SDK gives the server a session of its own, and of our environment only PATH, HOME and the like.
                parameters = self.config.model_dump(include={"command", "args", "env", "cwd"})
                with self._logged() as stderr:
                    opening = mcp.stdio_client(mcp.StdioServerParameters(**parameters), errlog=stderr)
                    replies, requests = await stack.enter_async_context(opening)
            elif self.config.type == "sse":
                replies, requests = await stack.enter_async_context(
                    sse_client(
                        url, httpx_client_factory=lambda *_, **__: self._http(url), max_sse_event_size=LARGEST_EVENT
                    )
                )
            else:
                http = await stack.enter_async_context(self._http(url))
                yield await stack.enter_async_context(
                    streamable_http_client(
                        url, http_client=http, max_sse_event_size=LARGEST_EVENT, keep_open_on_network_error=True
                    )
                )
                return
            sender, relayed = anyio.create_memory_object_stream[Any]()

            # The SDK tells of a death only by failing the next call, whose outcome would then look unknown.
            async def relay() -> None:
                with sender, suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
                    async for reply in replies:
                        await sender.send(reply)
                    self.on_lost()

            stack.callback(asyncio.create_task(relay()).cancel)
            yield stack.enter_context(relayed), requests

    def _http(self, url: str) -> httpx2.AsyncClient:
        async def note(response: httpx2.Response) -> None:
            if response.request.method == "POST" and not (self.auth and oauth.Challenge.from_response(response, url)):
                _answers.get([]).append(response)
                if response.is_error and self.config.type == "sse":  # after which the SDK sends nothing more
                    self.on_lost()

        async def keep_secret(request: httpx2.Request) -> None:
            token = request.headers.get("Authorization", "").removeprefix("Bearer ")
            if self.auth and len(token) >= 8 and token not in self.secrets:
                self.secrets.insert(0, token)

        return httpx2.AsyncClient(
            auth=self.auth,
            headers=self.config.headers,
            timeout=httpx2.Timeout(CONNECT_TIMEOUT, read=None),
            event_hooks={"request": [keep_secret], "response": [note]},
            proxy=proxy_for(url),
            verify=httpx2.create_ssl_context(),
            trust_env=False,
        )

    @contextmanager
    def _logged(self) -> Iterator[TextIO]:
        """A stderr that goes to our log, redacted, instead of into the middle of a chat."""
        reader, writer = os.pipe()

        def log_lines() -> None:
            with os.fdopen(reader, errors="replace") as lines:
                while line := lines.readline(65536):
                    self.last_words = redact(line.strip(), self.secrets) or self.last_words
                    logger.debug("%s: %s", self.name, redact(line.rstrip(), self.secrets))

        threading.Thread(target=log_lines, name="perdure-mcp-log", daemon=True).start()
        with os.fdopen(writer, "w") as stderr:
            yield stderr


class Account:
    """The user's, or one tenant's, sign-in to one server. All the processes that have its folder share it.

    The SDK gets, refreshes and locks the tokens. This says where they are kept.
    """

    def __init__(self, name: str, config: ServerSettings, settings: Settings, tenant: str | None) -> None:
        url, self._config = str(config.url), config
        self._store = _Store(paths.sign_ins(settings, tenant))
        self._key = oauth.StoreKey(kind="challenge", context=oauth.AuthContext(server_url=url, user_id="owner"))
        try:
            app = oauth.OAuthApp(
                "perdure",
                store=self._store,
                authorization_handler=self._leave_to_a_person,
                client_metadata_url=config.oauth.client_metadata_url,
                server_settings={url: self._settings()},
                http_client_factory=lambda: httpx2.AsyncClient(transport=_Proxied(), trust_env=False),
            )
        except ValueError as error:
            raise SettingsError(f"mcp_servers.{name}.oauth: {error}.") from None
        self.auth = app.auth(url, user_id="owner")

    async def sign_in(self) -> None:
        """Sign in through the browser, for what the server last asked."""
        asked = await self._store.get(self._key)
        challenge = oauth.Challenge.model_validate_json(asked) if asked else None
        await oauth.authorize_in_browser(self.auth, challenge)
        if asked:
            await self._store.compare_and_set(self._key, asked, None, None)

    async def _leave_to_a_person(self, auth: oauth.UserAuth, challenge: oauth.Challenge | None) -> None:
        """Keep what the server asks for, such as more scopes, since the sign-in is another process's."""
        if challenge:
            before = await self._store.get(self._key)
            await self._store.compare_and_set(self._key, before, challenge.model_dump_json(), None)
        raise oauth.AuthorizationRequiredError

    def _settings(self) -> oauth.ServerSettings:
        given, client = self._config.oauth, None
        if given.issuer and given.client_id:
            client = oauth.RegisteredClient(
                issuer=given.issuer, client_id=given.client_id, client_secret=given.client_secret
            )
        is_machine = given.grant == "client_credentials"
        return oauth.ServerSettings(
            client=client,
            issuer=given.issuer,
            grant=oauth.client_credentials if is_machine else None,
            scopes=(given.scopes or []) if is_machine else given.scopes,
            redirect_uri=given.redirect_uri,
            allow_fixed_redirect_uri=bool(given.redirect_uri),
        )


class _Store(oauth.FileOAuthStore):
    """Makes no file until there is something to keep, so a server with no sign-in needs no writable folder."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, encryption_key=None)
        self._folder = folder

    async def get(self, key: oauth.StoreKey) -> str | None:
        return await super().get(key) if os.path.exists(self._folder) else None  # noqa: PTH110 - pathlib's can raise


class _Proxied(httpx2.AsyncBaseTransport):
    """Chooses the proxy for each request, since an authorization server need not be where its MCP server is."""

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        self._way = httpx2.AsyncHTTPTransport(proxy=proxy_for(str(request.url)))
        return await self._way.handle_async_request(request)

    async def aclose(self) -> None:
        if hasattr(self, "_way"):
            await self._way.aclose()
