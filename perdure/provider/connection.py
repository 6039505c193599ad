"""HTTP to one endpoint, whatever its API, within bounds of size and time. Nothing here retries: Temporal does."""

import asyncio
import functools
import json
import posixpath
import ssl
from base64 import b64encode
from codecs import BOM_UTF8
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Mapping
from contextlib import aclosing, asynccontextmanager, contextmanager
from typing import Any, NamedTuple, cast

import httpx
from httpx_aiohttp import AiohttpTransport

from perdure.errors import SettingsError
from perdure.provider.failures import ProviderError, from_response
from perdure.provider.reader import Reader
from perdure.provider.types import Delta
from perdure.proxies import proxy_for

MAX_REPLY = 16 * 2**20
_HEADERS = {"content-type": "application/json", "accept": "*/*", "accept-encoding": "identity", "user-agent": "perdure"}
_JSON = json.JSONDecoder()
_WAIT_FOR_USAGE = 5.0
_WAIT_FOR_EOF = 0.25
# The reader takes JSON as it comes, and raises one of these at what has no known shape at all.
_SHAPELESS = (ValueError, TypeError, LookupError, AttributeError, RecursionError, OverflowError)


class Timeouts(NamedTuple):
    """How many seconds of silence are a stall: where silence is to be expected, and between deltas."""

    first: float
    later: float

    def for_(self, reader: Reader) -> float:
        return self.first if reader.may_be_silent else self.later


class Connection:
    def __init__(self, url: httpx.URL, headers: Mapping[str, str], timeouts: Timeouts) -> None:
        """`headers` are the user's, and replace any of the same name that a request has."""
        self._url, self._timeouts = url, timeouts
        self._headers = {name.lower(): value for name, value in headers.items()}
        if url.userinfo:
            self._headers["authorization"] = f"Basic {b64encode(f'{url.username}:{url.password}'.encode()).decode()}"
        self._transport = _transport(url)

    async def stream(
        self, route: str, body: bytes, headers: dict[str, str], reader: Reader, on_delta: Callable[[Delta], None]
    ) -> None:
        """Feed the answer to `reader`, or raise `ProviderError`. Cancelling closes the request."""
        try:
            async with (
                asyncio.timeout(self._timeouts.first) as timer,
                self._request("POST", route, body, headers) as response,
            ):
                await _receive(response, reader, timer, self._timeouts, on_delta)
        # Once the finish reason is in, only the usage can still be lost.
        except TimeoutError:
            if not reader.finish:
                silence = self._timeouts.for_(reader)
                raise ProviderError("transient", f"The model stalled: nothing came for {silence:g} s.") from None
        except (httpx.RequestError, ssl.SSLError) as error:
            if not reader.finish:
                raise self._failed(error) from None

    async def fetch(self, route: str, body: bytes | None, headers: dict[str, str], seconds: float) -> Any:
        """Return the JSON that a route answers with, or raise `ProviderError`."""
        try:
            async with asyncio.timeout(seconds), self._request("POST" if body else "GET", route, body, headers) as got:
                data = await _read(got)
        except (httpx.RequestError, ssl.SSLError, TimeoutError) as error:
            raise self._failed(error) from None
        with readable():
            return json.loads(data)

    async def aclose(self) -> None:
        await self._transport.aclose()

    @asynccontextmanager
    async def _request(
        self, method: str, route: str, body: bytes | None, headers: dict[str, str]
    ) -> AsyncIterator[httpx.Response]:
        url, headers = _address(self._url, route), _HEADERS | headers | self._headers
        request = httpx.Request(method, url, content=body, headers=headers, extensions={"timeout": {"connect": 20}})
        try:
            response = await self._transport.handle_async_request(request)
        except httpx.RequestError:
            raise
        except Exception as error:  # the transport does not translate what aiohttp raises at a head it cannot parse
            raise httpx.RemoteProtocolError("its answer has a malformed or oversized HTTP header") from error
        try:
            if not response.is_success:
                text = (await _read(response)).decode("utf-8-sig", "replace")
                with readable():
                    raise from_response(response.status_code, response.headers, text)
            yield response
        finally:
            await response.aclose()

    def _failed(self, error: Exception) -> ProviderError:
        return ProviderError("transient", f"The connection to {self._url.netloc.decode()} failed: {_cause(error)}")


async def _receive(
    response: httpx.Response,
    reader: Reader,
    timer: asyncio.Timeout,
    timeouts: Timeouts,
    on_delta: Callable[[Delta], None],
) -> None:
    """Feed a stream, or an answer in plain JSON, to `reader`."""
    if "text/event-stream" in response.headers.get("content-type", ""):
        await _follow(response, reader, timer, timeouts, on_delta)
        return
    data = await _read(response)
    with readable():
        deltas = reader.feed_whole(json.loads(data))
    for delta in deltas:
        on_delta(delta)


async def _follow(
    response: httpx.Response,
    reader: Reader,
    timer: asyncio.Timeout,
    timeouts: Timeouts,
    on_delta: Callable[[Delta], None],
) -> None:
    """Feed a stream to `reader`. Only real deltas put `timer` back, since keep-alives can go on for ever."""
    reader.has_begun = True
    now = asyncio.get_running_loop().time
    events, deadline = _Events(), 0.0
    async with aclosing(_pieces(response)) as pieces:
        is_open = True
        while is_open:
            piece = await anext(pieces, None)
            is_open = piece is not None
            for name, data in events.feed(b"\n\n" if piece is None else piece):  # some do not close their last event
                if data == "[DONE]":
                    reader.done()
                    if not reader.finish:
                        return
                    timer.reschedule(now() + _WAIT_FOR_EOF)  # reading on to the end lets the connection be used again
                elif _take(name, data, reader, on_delta):
                    stall, events.unread = timeouts.for_(reader), 0
                    due = now() + (min(stall, _WAIT_FOR_USAGE) if reader.finish else stall)
                    if abs(due - deadline) > stall / 100:  # a new timer for each token is dear
                        timer.reschedule(deadline := due)


def _take(name: str, data: str, reader: Reader, on_delta: Callable[[Delta], None]) -> bool:
    """Feed one event to `reader`, and say whether it has moved the reply on."""
    before = reader.size, reader.finish, reader.may_be_silent
    try:
        chunk = _JSON.decode(data)
        deltas = reader.feed({"error": chunk} if name == "error" and "error" not in chunk else chunk)
    except _SHAPELESS:
        if reader.finish and not data.endswith("}"):
            return False  # the stream broke off inside the usage
        raise _garbled() from None
    if reader.size > MAX_REPLY:
        raise _too_large()
    for delta in deltas:
        on_delta(delta)
    return (reader.size, reader.finish, reader.may_be_silent) != before


class _Events:
    """Splits a stream into server-sent events. httpx-sse would add a third to what a token costs."""

    def __init__(self) -> None:
        self.unread = 0
        """The bytes since the reply last moved on. They are bounded, since a line may have no end."""
        self._partial: list[bytes] = []
        self._after_return = False
        self._name, self._data = b"", list[bytes]()

    def feed(self, piece: bytes) -> Iterator[tuple[str, str]]:
        """Yield the name and the data of each event that `piece` completes, less those that only keep it alive."""
        self.unread += len(piece)
        if self.unread > MAX_REPLY:
            raise _too_large()
        lines = (piece.removeprefix(b"\n") if self._after_return else piece).splitlines()
        self._after_return = piece.endswith(b"\r")
        rest = [lines.pop()] if lines and not piece.endswith((b"\n", b"\r")) else []
        if self._partial and lines:
            lines[0], self._partial = b"".join([*self._partial, lines[0]]), []
        self._partial += rest
        for line in lines:
            field, _, value = line.removeprefix(BOM_UTF8).partition(b":")
            if field == b"data":
                self._data.append(value.removeprefix(b" "))
            elif field == b"event":
                self._name = value.strip()
            elif not line:
                name, data = self._name, b"\n".join(self._data).strip()
                self._name, self._data = b"", []
                if data and name != b"ping":
                    yield name.decode(errors="replace"), data.decode(errors="replace")


def _pieces(response: httpx.Response) -> AsyncGenerator[bytes]:
    """Give the body as it comes. It is asked for uncompressed, and then needs none of httpx's decoding."""
    is_plain = response.headers.get("content-encoding", "identity") == "identity"
    pieces = aiter(cast(httpx.AsyncByteStream, response.stream)) if is_plain else response.aiter_bytes()
    return cast(AsyncGenerator[bytes], pieces)


async def _read(response: httpx.Response) -> bytes:
    body = bytearray()
    async with aclosing(_pieces(response)) as pieces:
        async for piece in pieces:
            body += piece
            if len(body) > MAX_REPLY:
                raise _too_large()
    return bytes(body)


def _too_large() -> ProviderError:
    return ProviderError("rejected", f"The model's reply is over the limit of {MAX_REPLY // 2**20} MB.")


def _garbled() -> ProviderError:
    reason = "The answer is not in the API's format. If this lasts, check PERDURE_BASE_URL and PERDURE_API."
    return ProviderError("transient", reason)


@contextmanager
def readable() -> Iterator[None]:
    """Turn what is raised at JSON of an unknown shape into a `ProviderError`."""
    try:
        yield
    except _SHAPELESS:
        raise _garbled() from None


@functools.lru_cache(256)
def _address(base: httpx.URL, route: str) -> httpx.URL:
    """aiohttp refuses a URL with a password beside the header that is made of it, so this leaves it out."""
    return base.copy_with(userinfo=b"", path=posixpath.normpath(posixpath.join(base.path, route)))


def _transport(url: httpx.URL) -> httpx.AsyncBaseTransport:
    """Make httpx's transport on aiohttp. Its own scans its pool for each request, and parses in Python.

    There is no client above it, since cookies, redirects and retries are all unwanted.
    """
    proxy = proxy_for(str(url))
    return AiohttpTransport(
        # Loading the roots of trust is slow, so plain HTTP gets an empty set.
        verify=_roots_of_trust() if url.scheme == "https" else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
        limits=httpx.Limits(keepalive_expiry=30),
        proxy=httpx.Proxy(proxy) if proxy else None,
        trust_env=False,
    )


def _roots_of_trust() -> ssl.SSLContext:
    try:
        return httpx.create_ssl_context()
    except OSError as error:
        raise SettingsError(f"Cannot load SSL_CERT_FILE: {error}. Name a file of PEM certificates.") from None


def _cause(error: BaseException) -> str:
    """Say why a connection failed, and what to do. aiohttp buries the system's own words among its objects."""
    if isinstance(error, httpx.ProxyError):
        return f"the proxy did not pass it on ({error}). Check https_proxy, http_proxy and no_proxy."
    match getattr(error.__cause__, "__cause__", None):
        case ssl.SSLCertVerificationError(verify_message=why):
            return f"its certificate is not trusted ({why}). For a private CA, set SSL_CERT_FILE."
        case ConnectionRefusedError():
            return "it was refused. Start the endpoint, or check PERDURE_BASE_URL."
        case OSError() as cause if str(cause):
            why = str(cause)
        case _:
            why = str(error) or type(error).__name__
    return f"{why.removesuffix('.')}. If this lasts, check the network and PERDURE_BASE_URL, with its http or https."
