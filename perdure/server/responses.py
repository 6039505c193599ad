"""The responses that are not plain JSON: RFC 9457 problems for errors, and streams that wait on a turn.

A stream ends when its caller hangs up or the server leaves. The turn goes on.
"""

import asyncio
from collections.abc import AsyncGenerator, Callable, Coroutine, Mapping
from contextlib import aclosing
from dataclasses import dataclass
from hashlib import sha256
from http import HTTPStatus
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import StreamingResponse
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from perdure import errors
from perdure.errors import TOO_LARGE, PerdureError, Unavailable
from perdure.text import clean, cut
from perdure.types.messages import Omittable
from perdure.types.snapshots import FilePlan

MEDIA_TYPE = "application/problem+json"


_STATUSES: dict[type, int] = {
    errors.Forbidden: 403,
    errors.NotFound: 404,
    errors.Conflict: 409,
    errors.TooLarge: 413,
    errors.InvalidRequest: 422,
    errors.QueueFull: 429,
    errors.Unavailable: 503,
}

KEEP_ALIVE = 10
"""Seconds between the comments that keep a stream open through proxies."""

_FRAME = {"type": "object", "properties": {"id": {"type": "string"}, "data": {"type": "string"}}}
STREAMS: dict[int | str, dict[str, Any]] = {200: {"content": {"text/event-stream": {"schema": _FRAME}}}}
"""For the OpenAPI description of a route that can give an `EventStream`."""

PIECE = 65_536
"""A longer frame is written in pieces, since a connection buffers the whole of what it is given."""

_T = TypeVar("_T")


class Problem(BaseModel):
    type: str = "about:blank"
    title: str
    status: int
    detail: str
    error: Omittable[dict[str, str]] = None
    paths: Omittable[list[str]] = None
    """The files that conflict."""
    hunks: Omittable[dict[str, str]] = None
    """The lines that clash, by file."""
    plan: Omittable[FilePlan] = None
    """The plan that needs the caller's consent."""


_PROBLEM = Problem.model_json_schema(mode="serialization", ref_template="#/components/schemas/{model}")
del _PROBLEM["$defs"]  # the routes that reply with a plan have put these among the components
DOCUMENTED: dict[int | str, dict[str, Any]] = {
    "default": {
        "description": "A problem. Its `detail` names the cause and the fix.",
        "content": {MEDIA_TYPE: {"schema": _PROBLEM}},
    }
}


def problem(scope: Scope, status: int, detail: str, headers: Mapping[str, str] | None = None, **more: Any) -> Response:
    body = Problem(title=HTTPStatus(status).phrase, status=status, detail=clean(cut(detail, 4000)), **more)
    if scope["path"] in ("/v1/chat/completions", "/v1/models"):
        body.error = {"message": body.detail}  # all that OpenAI's clients show
    retry = {"Retry-After": "1"} if status in (429, 503) else {}
    return Response(body.model_dump_json(), status, {**retry, **(headers or {})}, MEDIA_TYPE)


def handle_all(app: FastAPI) -> None:
    for kind in (*_STATUSES, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _answer_error)


def status_of(error: errors.PerdureError) -> int:
    return next((_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES), 500)


async def _answer_error(request: Request, error: Exception) -> Response:
    match error:
        case errors.FileConflict():
            return problem(request.scope, 409, _text(request, error), paths=error.paths, hunks=error.hunks)
        case errors.ConsentNeeded():
            return problem(request.scope, 409, _text(request, error), plan=error.plan)
        case errors.QueueFull():
            return problem(request.scope, 429, _text(request, error), {"Retry-After": f"{error.retry_after:.0f}"})
        case errors.PerdureError():
            return problem(request.scope, status_of(error), _text(request, error))
        case RequestValidationError():
            detail = "; ".join(map(_fault, error.errors()[:10])) + "."
            return problem(request.scope, 413 if TOO_LARGE in detail else 422, detail)
        case HTTPException(status_code=404 | 405):
            detail = f"There is no route {request.method} {request.scope['path'][:300]!r}. /docs lists the routes."
            return problem(request.scope, error.status_code, detail, error.headers)
        case HTTPException(__cause__=UnicodeDecodeError()):
            return problem(request.scope, 422, "The body is not UTF-8. Encode it so, or use JSON's \\u escapes.")
        case HTTPException():
            return problem(request.scope, error.status_code, error.detail, error.headers)
    return problem(request.scope, 500, "This is a bug in perdure. The server's log has the details.")


def _text(request: Request, error: PerdureError) -> str:
    return error.seen_by(request.state.client.reach)


def _fault(fault: Mapping[str, Any]) -> str:
    """Names the wrong field and leaves out its value, which may be huge or secret."""
    where, *path = fault["loc"]
    if fault["type"] == "json_invalid":
        return f"The body is not JSON: {fault['ctx']['error']}, at character {path[0]}"
    return f"{'.'.join(map(str, path)) or where}: {fault['msg'].removeprefix('Value error, ')}"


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

    `last_frame` makes the last frame of a stream that is cut short, from the reason.
    """

    media_type = "text/event-stream"

    def __init__(
        self,
        frames: AsyncGenerator[str],
        last_frame: Callable[[str], str],
        headers: Mapping[str, str] | None = None,
        status_code: int = 200,
    ) -> None:
        super().__init__(
            frames, status_code, {"Cache-Control": "no-store", "X-Accel-Buffering": "no", **(headers or {})}
        )
        self._frames, self._last_frame = frames, last_frame
        self._is_mid_frame = False
        self._writing = asyncio.Lock()
        """Keeps a comment, which may be waiting for room, out of the middle of a frame."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        request, last = Request(scope, receive), ""
        try:
            await hold(request, self._send_frames(send))
        except PerdureError as error:
            last = "" if self._is_mid_frame else self._last_frame(_text(request, error))
        await send({"type": "http.response.body", "body": last.encode()})

    async def _send_frames(self, send: Send) -> None:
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
