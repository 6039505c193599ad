"""One model call over HTTP. Nothing here retries: Temporal does."""

import asyncio
import json
import logging
import re
import ssl
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import Any

import httpx
from httpx_aiohttp import HttpxAiohttpClient

from perdure.errors import SettingsError
from perdure.provider import profiles
from perdure.provider.failures import ProviderError, from_response
from perdure.provider.reader import Delta, Reader, Reply
from perdure.provider.response import Bounded, readable, receive
from perdure.settings import EMBEDDED, Settings
from perdure.text import clean, digest, headline, redact
from perdure.types.messages import Message, ToolSpec

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Ask:
    model: str
    system_prompt: str
    transcript: bytes
    """What `Endpoint.encode` made of the messages."""
    tools: Sequence[ToolSpec]
    cache_scope: str


class Endpoint:
    """A chat/completions endpoint, spoken to in its provider's dialect."""

    def __init__(self, settings: Settings, base_url: str) -> None:
        if taken := {"model", "messages", "tools"} & settings.extra_body.keys():
            raise SettingsError(f"extra_body cannot set {min(taken)!r}, which perdure fills in. Remove it.")
        embedded = settings.model == EMBEDDED and not settings.base_url
        self._settings = settings
        self._url = httpx.URL(base_url)
        self._profile = profiles.choose(settings.provider, self._url.host)
        self._fields: dict[str, Any] = {"stream": True, **settings.extra_body}
        if embedded:
            self._profile = profiles.PROFILES["ollama"]
            # Ollama's chat/completions route overrides the model's own temperature with 1.
            self._fields.setdefault("temperature", 0)
        self._refused: set[str] = set()
        self._client = _client(settings, self._url)

    def encode(self, messages: Sequence[Message], after: Message | None) -> bytes:
        """Each message as a comma and its JSON. `after` came before the first, so results can be concatenated."""
        return profiles.encode(self._profile, messages, after)

    async def ask(self, ask: Ask, on_delta: Callable[[Delta], None]) -> Reply:
        """Stream one reply, or raise `ProviderError`. Cancelling closes the request."""
        scope = ask.cache_scope if re.fullmatch("[!-~]{1,64}", ask.cache_scope) else digest(ascii(ask.cache_scope))
        headers = {self._profile.scope_header: scope} if self._profile.scope_header else {}
        with self._plain_errors():
            while True:
                optional = self._optional_fields(ask.model, scope)
                body = self._body(ask, optional)
                try:
                    reply = await self._stream(body, headers, on_delta)
                except _Refusal as refusal:
                    named = {name for name in optional if name in refusal.text}
                    if refusal.error.kind != "rejected" or not named:
                        raise
                    log.info("The provider refuses %s, which is left out from now on", ", ".join(sorted(named)))
                    self._refused |= named
                else:
                    self._warn_if_truncated(reply, len(body))
                    return reply

    async def models(self) -> list[str]:
        """The names of the models that the endpoint offers."""
        with self._plain_errors():
            async with asyncio.timeout(20), self._request("GET", "models", None, {}) as response:
                data = await response.aread()
            with readable():
                listing = json.loads(data)
                models = listing if isinstance(listing, list) else listing["data"]
                return sorted(str(each["id"]) for each in models or ())

    async def aclose(self) -> None:
        await self._client.aclose()

    def _optional_fields(self, model: str, scope: str) -> dict[str, Any]:
        """Fields that a call can do without, less those that the endpoint has refused or the user has set."""
        profile = self._profile
        fields: dict[str, Any] = {profile.scope_field: scope} if profile.scope_field else {}
        if profile.asks_for_usage and self._fields["stream"]:
            fields["stream_options"] = {"include_usage": True}
        if model.startswith(profile.caches_on_request):
            fields["cache_control"] = {"type": "ephemeral"}
        return {name: value for name, value in fields.items() if name not in self._refused and name not in self._fields}

    def _body(self, ask: Ask, optional: dict[str, Any]) -> bytes:
        fields = {"model": ask.model, **optional, **{name: v for name, v in self._fields.items() if v is not None}}
        if ask.tools:
            fields["tools"] = [{"type": "function", "function": tool.model_dump()} for tool in ask.tools]
        system = profiles.to_json({"role": "system", "content": ask.system_prompt}) if ask.system_prompt else b""
        transcript = memoryview(ask.transcript)[0 if system else 1 :]
        return b"".join((profiles.to_json(fields)[:-1], b',"messages":[', system, transcript, b"]}"))

    async def _stream(self, body: bytes, headers: dict[str, str], on_delta: Callable[[Delta], None]) -> Reply:
        reader = Reader()
        stall = self._settings.stall_timeout
        try:
            async with (
                asyncio.timeout(stall) as timer,
                self._request("POST", "chat/completions", body, headers) as response,
            ):
                await receive(response, reader, timer, stall, on_delta)
        # Once the finish reason is in, only the usage can still be lost.
        except TimeoutError:
            if not reader.finish:
                raise ProviderError("transient", f"The model stalled: nothing came for {stall:g} s.") from None
        except httpx.TransportError:
            if not reader.finish:
                raise
        for delta in reader.flush():
            on_delta(delta)
        with readable():
            return reader.reply()

    @asynccontextmanager
    async def _request(
        self, method: str, route: str, body: bytes | None, headers: dict[str, str]
    ) -> AsyncIterator[httpx.Response]:
        url = self._url.copy_with(userinfo=b"", path=f"{self._url.path.rstrip('/')}/{route}")
        request = self._client.build_request(method, url, content=body, headers=headers)
        try:
            response = await self._client.send(request, stream=True)
        except httpx.RequestError:
            raise
        except Exception as error:  # the transport does not translate what aiohttp raises at a head it cannot parse
            raise httpx.RemoteProtocolError("its answer has a malformed or oversized HTTP header") from error
        try:
            response.stream = Bounded(response.stream)
            response.encoding = "utf-8-sig"
            if not response.is_success:
                await response.aread()
                raise _Refusal(response)
            yield response
        finally:
            await response.aclose()
            # The stream points back at the response, which would keep the request's body until a garbage collection.
            response.stream = httpx.ByteStream(b"")

    @contextmanager
    def _plain_errors(self) -> Iterator[None]:
        """The one way out for failures: short, with no secret, and with no chain that might hold one."""
        try:
            yield
            return
        except _Refusal as refusal:
            error = refusal.error
        except ProviderError as raised:
            error = raised
        except (httpx.RequestError, ssl.SSLError, TimeoutError) as raised:
            error = ProviderError(
                "transient", f"The connection to {self._url.netloc.decode()} failed: {_cause(raised)}"
            )
        reason = headline(clean(redact(str(error), self._settings.secrets)), 500)
        raise ProviderError(error.kind, reason, error.retry_after, error.window) from None

    def _warn_if_truncated(self, reply: Reply, sent: int) -> None:
        # Text takes about four bytes a token.
        if self._profile.truncates and reply.usage and 0 < reply.usage.prompt_tokens < sent // 10:
            log.warning(
                "The model read only %d tokens of about %d, so it has probably dropped part of the conversation. "
                "Raise OLLAMA_CONTEXT_LENGTH, or set PERDURE_CONTEXT_TOKENS to the model's real window.",
                reply.usage.prompt_tokens,
                sent // 4,
            )


def _client(settings: Settings, url: httpx.URL) -> httpx.AsyncClient:
    """On aiohttp's transport: httpx's own scans its whole pool for each request, and parses each chunk in Python."""
    headers = httpx.Headers({"content-type": "application/json", "accept-encoding": "identity"})
    if settings.api_key:
        headers["authorization"] = f"Bearer {settings.api_key}"
    headers.update(settings.headers)
    return HttpxAiohttpClient(
        headers=headers,
        # aiohttp refuses a URL with a password beside the header that httpx makes of it, so requests leave it out.
        auth=(url.username, url.password) if url.userinfo else None,
        # Loading the roots of trust is slow, so plain HTTP gets an empty set.
        verify=_roots_of_trust() if url.scheme == "https" else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
        timeout=httpx.Timeout(None, connect=20),
        limits=httpx.Limits(keepalive_expiry=30),
        trust_env=url.host not in ("127.0.0.1", "localhost", "::1"),  # a proxy cannot reach our loopback
    )


def _roots_of_trust() -> ssl.SSLContext:
    try:
        return httpx.create_ssl_context()
    except OSError as error:
        raise SettingsError(f"Cannot load SSL_CERT_FILE: {error}. Name a file of PEM certificates.") from None


def _cause(error: BaseException) -> str:
    """The system's own words if there are any: aiohttp buries them among the addresses of its objects."""
    match getattr(error.__cause__, "__cause__", None):
        case ssl.SSLCertVerificationError(verify_message=why):
            return f"its certificate is not trusted ({why}). For a private CA, set SSL_CERT_FILE."
        case ConnectionRefusedError():
            return "it was refused. Start the endpoint, or check PERDURE_BASE_URL."
        case OSError() as cause if str(cause):
            return str(cause)
    return str(error) or type(error).__name__


class _Refusal(Exception):
    """An HTTP error, with the body in which it may name a field."""

    def __init__(self, response: httpx.Response) -> None:
        self.text = response.text
        with readable():
            self.error = from_response(response.status_code, response.headers, self.text)
