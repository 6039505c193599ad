"""The scripted model: the replies that a test can script, and the chat/completions server that gives them."""

import asyncio
import itertools
import json
import re
import socket
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

from pydantic_core import to_jsonable_python

from perdure.types.agents import FINAL_ANSWER

DONE = b"data: [DONE]\n\n"
ROUTES = {"/v1/chat/completions": "chat_completions", "/v1/responses": "responses", "/v1/messages": "messages"}
_call_numbers = itertools.count(1)


@dataclass
class Request:
    path: str
    headers: dict[str, str]
    raw: bytes = field(repr=False)
    closed: bool = False
    """Whether the client hung up before the end of the response."""

    @cached_property
    def body(self) -> dict[str, Any]:
        return dict(json.loads(self.raw))

    @property
    def api(self) -> str | None:
        return ROUTES.get(self.path.partition("?")[0])

    @property
    def messages(self) -> list[dict[str, Any]]:
        """Less the system prompt."""
        return [message for message in self.body["messages"] if message["role"] != "system"]


@dataclass
class Said:
    """A reply, apart from how any API spells it."""

    reasoning: list[str]
    text: list[str]
    calls: list[tuple[str, str, str]]
    """Each call's id, name and arguments."""
    finish: str
    prompt_tokens: int | None
    cached_tokens: int

    @property
    def completion_tokens(self) -> int:
        return len(self.reasoning) + len(self.text) + len(self.calls)

    def prompt(self, request: Request) -> int:
        return len(request.raw) // 4 if self.prompt_tokens is None else self.prompt_tokens

    def usage(self, request: Request) -> dict[str, object]:
        return {
            "prompt_tokens": self.prompt(request),
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt(request) + self.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
        }


@dataclass
class Response:
    """`pieces` are sent one by one. Then `hold` is awaited, and `ending` is sent unless the connection is `cut`."""

    pieces: Sequence[bytes] | AsyncIterator[bytes] = ()
    """An async iterator paces itself."""
    ending: Callable[[Request], bytes] = lambda request: b""
    status: int = 200
    headers: dict[str, str] = field(default_factory=lambda: {"content-type": "text/event-stream"})
    hold: threading.Event | None = None
    delay: float = 0
    cut: bool = False
    said: Said | None = None


def say(text: str, reasoning: str | None = None, finish: str = "stop", **options: Any) -> Response:
    """Stream `text` word by word. The options are those of `calls`."""
    return calls(text=text, reasoning=reasoning, finish=finish, **options)


def call(name: str, /, **arguments: object) -> Response:
    """Ask for one tool call."""
    return calls((name, arguments))


def answer(value: object = None, /, **fields: object) -> Response:
    """Give a typed answer: an instance of the output type, or its fields."""
    given = to_jsonable_python(fields if value is None else value)
    return calls((FINAL_ANSWER, given if isinstance(given, dict) else {"value": given}))


def calls(
    *wanted: tuple[str, Mapping[str, object] | str],
    text: str = "",
    reasoning: str | None = None,
    finish: str = "tool_calls",
    prompt_tokens: int | None = None,
    cached_tokens: int = 0,
    **pacing: Any,
) -> Response:
    """Ask for each `(name, arguments)`. Arguments given as a string are sent as they are.

    `pacing` is `hold`, `delay` and `cut`, as in `Response`.
    """
    asked = [
        (f"call_{next(_call_numbers)}", name, arguments if isinstance(arguments, str) else json.dumps(arguments))
        for name, arguments in wanted
    ]
    said = Said(words(reasoning or ""), words(text), asked, finish, prompt_tokens, cached_tokens)
    deltas: list[object] = [{"reasoning_content": word} for word in said.reasoning]
    deltas += [{"content": word} for word in said.text]
    for index, (id, name, arguments) in enumerate(asked):
        deltas.append({"tool_calls": [{"index": index, "id": id, "function": {"name": name, "arguments": arguments}}]})

    def ending(request: Request) -> bytes:
        return event(chunk({}, finish)) + event({"choices": [], "usage": said.usage(request)}) + DONE

    return Response([event(chunk(delta)) for delta in deltas], ending, said=said, **pacing)


def fail(status: int, body: object = "The scripted model failed.", headers: dict[str, str] | None = None) -> Response:
    """An HTTP error. A string is the message of an OpenAI error, bytes are sent as they are, the rest as JSON."""
    body = {"error": {"message": body}} if isinstance(body, str) else body
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    return Response([data], status=status, headers={"content-type": "application/json", **(headers or {})})


def chunk(delta: object, finish: str | None = None) -> dict[str, object]:
    return {"object": "chat.completion.chunk", "choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


def event(value: object) -> bytes:
    return b"data: %b\n\n" % json.dumps(value).encode()


def words(text: str) -> list[str]:
    return re.findall(r"\s*\S+|\s+", text)


class ScriptedModel:
    """Serves from a thread of its own. `respond` runs in that thread, so it must not block: use `hold`."""

    def __init__(self, port: int = 0) -> None:
        self.requests: list[Request] = []
        self.respond: Callable[[Request], Response] = self._next_in_script
        self.models = ["scripted"]
        self.peak = 0
        """The most requests that were in flight at once."""
        self.connections = 0
        self._in_flight = 0
        self._script = deque[Response]()
        self._socket = socket.create_server(("127.0.0.1", port), backlog=2048)
        self.url = f"http://127.0.0.1:{self._socket.getsockname()[1]}/v1"

    def script(self, *responses: Response) -> None:
        """Answer the next requests with these, after any that are still in the script."""
        self._script.extend(responses)
        self.respond = self._next_in_script

    def __enter__(self) -> Self:
        self._loop = asyncio.new_event_loop()
        self._leaving = asyncio.Event()
        self._thread = threading.Thread(target=self._run, name="scripted-model", daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.call_soon_threadsafe(self._leaving.set)
        self._thread.join()

    def _response_to(self, request: Request) -> Response:
        return self.respond(request)

    def _page(self, request: Request) -> Response:
        """Answer a request that is not for a reply."""
        if request.path.partition("?")[0] != "/v1/models":
            return fail(404, "no such route")
        return fail(200, {"object": "list", "data": [{"id": name, "object": "model"} for name in self.models]})

    def _next_in_script(self, request: Request) -> Response:
        return self._script.popleft() if self._script else fail(400, "script ran out")

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve())

    async def _serve(self) -> None:
        server = await asyncio.start_server(self._converse, sock=self._socket, backlog=2048, limit=2**20)
        await self._leaving.wait()
        server.close()

    async def _converse(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.connections += 1
        writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        try:
            while True:
                await self._answer(await _read_request(reader), reader, writer)
        except (ConnectionError, asyncio.IncompleteReadError, asyncio.CancelledError):
            pass
        finally:
            writer.close()

    async def _answer(self, request: Request, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if not request.api:
            return await _send(self._page(request), request, reader, writer)
        self.requests.append(request)
        self._in_flight += 1
        self.peak = max(self.peak, self._in_flight)
        try:
            return await _send(self._response_to(request), request, reader, writer)
        finally:
            self._in_flight -= 1


async def _read_request(reader: asyncio.StreamReader) -> Request:
    first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode("latin-1").strip().split("\r\n")
    headers = {name.lower(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
    return Request(first.split()[1], headers, await reader.readexactly(int(headers.get("content-length", 0))))


async def _send(
    response: Response, request: Request, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    async def pause(seconds: float) -> None:
        await asyncio.sleep(seconds)
        if reader.at_eof() or writer.is_closing():
            request.closed = True
            raise ConnectionResetError

    headers = "".join(f"{name}: {value}\r\n" for name, value in response.headers.items())
    writer.write(f"HTTP/1.1 {response.status} Scripted\r\n{headers}transfer-encoding: chunked\r\n\r\n".encode())
    if isinstance(response.pieces, AsyncIterator):
        async for piece in response.pieces:
            writer.write(_framed(piece))
    else:
        for piece in response.pieces:
            await pause(response.delay)
            writer.write(_framed(piece))
    while response.hold and not response.hold.is_set():
        await pause(0.01)
    if response.cut:
        raise ConnectionAbortedError
    writer.write(_framed(response.ending(request)) + b"0\r\n\r\n")


def _framed(piece: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(piece), piece) if piece else b""
