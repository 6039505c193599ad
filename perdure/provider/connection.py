"""HTTP to one endpoint, whatever its API. Nothing here retries: Temporal does."""

import asyncio
import json
import ssl
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager

import httpx
from httpx_aiohttp import HttpxAiohttpClient

from perdure.errors import SettingsError
from perdure.provider.asks import Delta
from perdure.provider.failures import ProviderError, from_response
from perdure.provider.reader import Reader
from perdure.provider.response import Bounded, Patience, readable, receive
from perdure.proxies import proxy_for


class Connection:
    def __init__(self, url: httpx.URL, headers: Mapping[str, str], patience: Patience) -> None:
        self._url = url
        self._patience = patience
        self._client = _client(url, headers)

    async def stream(
        self, route: str, body: bytes, headers: dict[str, str], reader: Reader, on_delta: Callable[[Delta], None]
    ) -> None:
        """Feed the answer to `reader`, or raise `ProviderError`. Cancelling closes the request."""
        try:
            async with (
                asyncio.timeout(self._patience.first) as timer,
                self._request("POST", route, body, headers) as response,
            ):
                await receive(response, reader, timer, self._patience, on_delta)
        # Once the finish reason is in, only the usage can still be lost.
        except TimeoutError:
            if not reader.finish:
                silence = self._patience.with_(reader)
                raise ProviderError("transient", f"The model stalled: nothing came for {silence:g} s.") from None
        except (httpx.RequestError, ssl.SSLError) as error:
            if not reader.finish:
                raise self._failed(error) from None

    async def models(self) -> list[str]:
        """The names of the models that the endpoint offers."""
        try:
            async with asyncio.timeout(20), self._request("GET", "models", None, {}) as response:
                data = await response.aread()
        except (httpx.RequestError, ssl.SSLError, TimeoutError) as error:
            raise self._failed(error) from None
        with readable():
            listing = json.loads(data)
            models = listing if isinstance(listing, list) else listing["data"]
            return sorted(str(each["id"]) for each in models or ())

    async def aclose(self) -> None:
        await self._client.aclose()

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
                with readable():
                    raise from_response(response.status_code, response.headers, response.text)
            yield response
        finally:
            await response.aclose()
            # The stream points back at the response, which would keep the request's body until a garbage collection.
            response.stream = httpx.ByteStream(b"")

    def _failed(self, error: Exception) -> ProviderError:
        return ProviderError("transient", f"The connection to {self._url.netloc.decode()} failed: {_cause(error)}")


def _client(url: httpx.URL, given: Mapping[str, str]) -> httpx.AsyncClient:
    """On aiohttp's transport: httpx's own scans its whole pool for each request, and parses each chunk in Python."""
    headers = httpx.Headers({"content-type": "application/json", "accept-encoding": "identity"})
    for name, value in given.items():
        headers[name] = value
    return HttpxAiohttpClient(
        headers=headers,
        # aiohttp refuses a URL with a password beside the header that httpx makes of it, so requests leave it out.
        auth=(url.username, url.password) if url.userinfo else None,
        # Loading the roots of trust is slow, so plain HTTP gets an empty set.
        verify=_roots_of_trust() if url.scheme == "https" else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
        timeout=httpx.Timeout(None, connect=20),
        limits=httpx.Limits(keepalive_expiry=30),
        proxy=proxy_for(str(url)),
        trust_env=False,
    )


def _roots_of_trust() -> ssl.SSLContext:
    try:
        return httpx.create_ssl_context()
    except OSError as error:
        raise SettingsError(f"Cannot load SSL_CERT_FILE: {error}. Name a file of PEM certificates.") from None


def _cause(error: BaseException) -> str:
    """The system's own words if there are any: aiohttp buries them among the addresses of its objects."""
    if isinstance(error, httpx.ProxyError):
        return f"the proxy did not pass it on ({error}). Check https_proxy, http_proxy and no_proxy."
    match getattr(error.__cause__, "__cause__", None):
        case ssl.SSLCertVerificationError(verify_message=why):
            return f"its certificate is not trusted ({why}). For a private CA, set SSL_CERT_FILE."
        case ConnectionRefusedError():
            return "it was refused. Start the endpoint, or check PERDURE_BASE_URL."
        case OSError() as cause if str(cause):
            return str(cause)
    return str(error) or type(error).__name__
