"""Responses that wait on a turn. Each ends when its caller hangs up or the server leaves; the turn goes on."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Coroutine, Mapping
from contextlib import aclosing
from dataclasses import dataclass
from hashlib import sha256
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from fastapi import Request
from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from perdure.errors import PerdureError, Unavailable

KEEP_ALIVE = 10
"""Seconds between the comments that keep a stream open through proxies."""

_FRAME = {"type": "object", "properties": {"id": {"type": "string"}, "data": {"type": "string"}}}
STREAMS: dict[int | str, dict[str, Any]] = {200: {"content": {"text/event-stream": {"schema": _FRAME}}}}
"""For the OpenAPI description of a route that can give an `EventStream`."""

PIECE = 65_536
"""A longer frame is written in pieces, since a connection buffers the whole of what it is given."""

_T = TypeVar("_T")


@dataclass
class _Long:
    data: bytes


_long_frames = WeakValueDictionary[bytes, _Long]()
"""By hash, so that readers who stall in the same frame hold one copy between them."""


async def hold(request: Request, work: Coroutine[None, None, _T]) -> _T:
    """Await `work` for as long as somebody is there to be answered."""
    working = asyncio.create_task(work)
    tasks = [working, asyncio.create_task(_hang_up(request)), asyncio.create_task(request.app.state.leaving.wait())]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    if working.cancelled():
        raise Unavailable("This server is shutting down. The turn is safe: ask for it again.")
    return working.result()


class EventStream(StreamingResponse):
    """Server-sent events. An event costs one write: no queue, task or timer is made for it.

    `excuse` makes the last frame of a stream that is cut short.
    """

    media_type = "text/event-stream"

    def __init__(
        self,
        frames: AsyncGenerator[str],
        excuse: Callable[[PerdureError], str],
        headers: Mapping[str, str] | None = None,
        status_code: int = 200,
    ) -> None:
        super().__init__(
            frames, status_code, {"Cache-Control": "no-store", "X-Accel-Buffering": "no", **(headers or {})}
        )
        self._frames, self._excuse = frames, excuse
        self._is_mid_frame = False
        self._writing = asyncio.Lock()
        """Keeps a comment, which may be waiting for room, out of the middle of a frame."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        last = ""
        try:
            await hold(Request(scope, receive), self._pour(send))
        except PerdureError as error:
            last = "" if self._is_mid_frame else self._excuse(error)
        await send({"type": "http.response.body", "body": last.encode()})

    async def _pour(self, send: Send) -> None:
        keeping_alive = asyncio.create_task(self._keep_alive(send))
        try:
            async with aclosing(self._frames) as frames:
                count = 0
                async for frame in frames:
                    if len(frame) <= PIECE:
                        await send({"type": "http.response.body", "body": frame.encode(), "more_body": True})
                    else:
                        long = _shared(frame.encode())
                        del frame
                        await self._write_in_pieces(send, long)
                        del long
                    count += 1
                    if count % 4 == 0:
                        # A write seldom waits. Unless the loop runs, a replay hogs it and cannot notice a hang-up.
                        await asyncio.sleep(0)
        finally:
            keeping_alive.cancel()

    async def _write_in_pieces(self, send: Send, long: _Long) -> None:
        async with self._writing:
            self._is_mid_frame = True
            for start in range(0, len(long.data), PIECE):
                await send({"type": "http.response.body", "body": long.data[start : start + PIECE], "more_body": True})
            self._is_mid_frame = False

    async def _keep_alive(self, send: Send) -> None:
        while True:
            await asyncio.sleep(KEEP_ALIVE)
            async with self._writing:
                await send({"type": "http.response.body", "body": b": keep-alive\n\n", "more_body": True})


def _shared(data: bytes) -> _Long:
    return _long_frames.setdefault(sha256(data).digest(), _Long(data))


async def _hang_up(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
