"""From the bytes of a response to the chunks that the reader takes, within bounds of size and time."""

import asyncio
import json
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing, contextmanager
from typing import NamedTuple

import httpx
from httpx_sse import EventSource

from perdure.provider.asks import Delta
from perdure.provider.failures import ProviderError
from perdure.provider.reader import Reader

MAX_REPLY = 16 * 2**20
_WAIT_FOR_USAGE = 5.0
_WAIT_FOR_EOF = 0.25
# The reader takes JSON as it comes, and raises one of these at what has no known shape at all.
_SHAPELESS = (ValueError, TypeError, LookupError, AttributeError, RecursionError, OverflowError)


class Patience(NamedTuple):
    """How many seconds of silence are a stall."""

    first: float
    later: float

    def with_(self, reader: Reader) -> float:
        return self.first if reader.is_pondering else self.later


async def receive(
    response: httpx.Response,
    reader: Reader,
    timer: asyncio.Timeout,
    patience: Patience,
    on_delta: Callable[[Delta], None],
) -> None:
    """Feed a stream, or an answer in plain JSON, to `reader`."""
    if "text/event-stream" in response.headers.get("content-type", ""):
        await _follow(response, reader, timer, patience, on_delta)
        return
    data = await response.aread()
    with readable():
        deltas = reader.feed_whole(json.loads(data))
    for delta in deltas:
        on_delta(delta)


async def _follow(
    response: httpx.Response,
    reader: Reader,
    timer: asyncio.Timeout,
    patience: Patience,
    on_delta: Callable[[Delta], None],
) -> None:
    """Only real deltas put `timer` back, since keep-alives can go on for ever."""
    now = asyncio.get_running_loop().time
    assert isinstance(response.stream, Bounded)
    async with aclosing(EventSource(response).aiter_sse()) as events:
        async for event in events:
            data = event.data.strip()
            if data == "[DONE]":
                reader.done()
                # Reading on to the end of the body lets the connection be used again.
                if reader.finish:
                    timer.reschedule(now() + _WAIT_FOR_EOF)
                    continue
                return
            if not data or event.event == "ping":
                continue
            before = reader.size, reader.finish, reader.is_pondering
            try:
                chunk = json.loads(data)
                deltas = reader.feed({"error": chunk} if event.event == "error" and "error" not in chunk else chunk)
            except _SHAPELESS:
                if reader.finish and not data.endswith("}"):
                    return  # the stream broke off inside the usage
                raise _garbled() from None
            if reader.size > MAX_REPLY:
                raise _too_large()
            for delta in deltas:
                on_delta(delta)
            if (reader.size, reader.finish, reader.is_pondering) != before:
                stall = patience.with_(reader)
                response.stream.unread = 0
                deadline = now() + (min(stall, _WAIT_FOR_USAGE) if reader.finish else stall)
                if abs(deadline - (timer.when() or 0)) > stall / 100:  # a new timer for each token is dear
                    timer.reschedule(deadline)


class Bounded(httpx.AsyncByteStream):
    """Refuses a body, or a line of a stream, that has no end."""

    def __init__(self, stream: object) -> None:
        assert isinstance(stream, httpx.AsyncByteStream)
        self._stream = stream
        self.unread = 0

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for data in self._stream:
            self.unread += len(data)
            if self.unread > MAX_REPLY:
                raise _too_large()
            yield data
        yield b"\n\n"  # some servers do not close their last event

    async def aclose(self) -> None:
        await self._stream.aclose()


def _too_large() -> ProviderError:
    return ProviderError("rejected", f"The model's reply is over the limit of {MAX_REPLY // 2**20} MB.")


def _garbled() -> ProviderError:
    reason = "The answer is not in the API's format. If this lasts, check PERDURE_BASE_URL and PERDURE_API."
    return ProviderError("transient", reason)


@contextmanager
def readable() -> Iterator[None]:
    try:
        yield
    except _SHAPELESS:
        raise _garbled() from None
