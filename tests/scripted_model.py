"""The scripted model: a real server on loopback that says what a test tells it to, in whichever API it is asked.

with ScriptedModel() as model:
    model.script(call("read_file", path="a.txt"), say("It says hello."))
    ...  # point perdure at model.url
    assert model.requests[1].messages[-1]["role"] == "tool"
"""

import asyncio
import itertools
import json
import re
import socket
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from tests.scripted_apis import SPELLERS, Said

ROUTES = {"/v1/chat/completions": "chat_completions", "/v1/responses": "responses", "/v1/messages": "messages"}
DONE = b"data: [DONE]\n\n"
_call_numbers = itertools.count(1)


@dataclass
class Request:
    path: str
    headers: dict[str, str]
    raw: bytes = field(repr=False)
    closed: bool = False
    """Whether the client hung up before the end of the response."""

    @cached_property
    def body(self):
        return json.loads(self.raw)

    @property
    def api(self):
        return ROUTES.get(self.path.partition("?")[0])

    @property
    def messages(self):
        return [message for message in self.body["messages"] if message["role"] != "system"]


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
    """What the pieces say, to be spelled anew for another API than chat/completions."""

    def for_(self, request):
        if not self.said or request.api not in SPELLERS:
            return self
        opening, ending = SPELLERS[request.api](self.said, request)
        return replace(self, pieces=opening, ending=lambda request: b"".join(ending))


def say(text, reasoning=None, finish="stop", **options):
    """Stream `text` word by word. The options are those of `calls`."""
    return calls(text=text, reasoning=reasoning, finish=finish, **options)


def call(name, /, **arguments):
    return calls((name, arguments))


def calls(*wanted, text="", reasoning=None, finish="tool_calls", prompt_tokens=None, cached_tokens=0, **pacing):
    """Ask for each `(name, arguments)`. Arguments given as a string are sent as they are.

    `pacing` is `hold`, `delay` and `cut`, as in `Response`.
    """
    deltas = [{"reasoning_content": word} for word in _words(reasoning or "")]
    deltas += [{"content": word} for word in _words(text)]
    asked = [
        (f"call_{next(_call_numbers)}", name, arguments if isinstance(arguments, str) else json.dumps(arguments))
        for name, arguments in wanted
    ]
    for index, (id, name, arguments) in enumerate(asked):
        deltas.append({"tool_calls": [{"index": index, "id": id, "function": {"name": name, "arguments": arguments}}]})

    def ending(request):
        usage = _usage(request, len(deltas), prompt_tokens, cached_tokens)
        return event(chunk({}, finish)) + event({"choices": [], "usage": usage}) + DONE

    said = Said(_words(reasoning or ""), _words(text), asked, finish, prompt_tokens, cached_tokens, len(deltas))
    return Response([event(chunk(delta)) for delta in deltas], ending, said=said, **pacing)


def fail(status, body="The scripted model failed.", headers=None):
    """An HTTP error. A string is the message of an OpenAI error, bytes are sent as they are, the rest as JSON."""
    body = {"error": {"message": body}} if isinstance(body, str) else body
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    return Response([data], status=status, headers={"content-type": "application/json", **(headers or {})})


def plain(text="", finish="stop", **fields):
    """A whole answer as JSON, as from an endpoint that ignores `stream`. `fields` go into the message."""

    def ending(request):
        choice = {"index": 0, "message": {"role": "assistant", "content": text, **fields}, "finish_reason": finish}
        head = {"id": "scripted", "object": "chat.completion", "created": 1, "model": "scripted"}
        return json.dumps({**head, "choices": [choice], "usage": _usage(request, len(_words(text or "")))}).encode()

    return Response(ending=ending, headers={"content-type": "application/json"})


def raw(*pieces, **pacing):
    """A stream of exactly these pieces: bytes as they are, and anything else as one JSON event."""
    return Response([piece if isinstance(piece, bytes) else event(piece) for piece in pieces], **pacing)


def chunk(delta, finish=None):
    return {"object": "chat.completion.chunk", "choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}


def event(value):
    return b"data: %b\n\n" % json.dumps(value).encode()


def _words(text):
    return re.findall(r"\s*\S+|\s+", text)


def _usage(request, completion_tokens, prompt_tokens=None, cached_tokens=0):
    prompt_tokens = len(request.raw) // 4 if prompt_tokens is None else prompt_tokens
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
    }


class ScriptedModel:
    """Serves from a thread of its own. `respond` runs in that thread, so it must not block: use `hold`."""

    def __init__(self, port=0):
        self.requests: list[Request] = []
        self.respond: Callable[[Request], Response] = self._next_in_script
        self.models = ["scripted"]
        self.check: Callable[[Request], str | None] = lambda request: None
        """Says why a request is refused with a 400, such as `vendor_rules.broken`."""
        self.refusals: list[str] = []
        self.peak = 0
        self.connections = 0
        self._in_flight = 0
        self._script = deque()
        self._socket = socket.create_server(("127.0.0.1", port), backlog=2048)
        self.url = f"http://127.0.0.1:{self._socket.getsockname()[1]}/v1"

    def script(self, *responses):
        """Answer the next requests with these, after any that are still in the script."""
        self._script.extend(responses)
        self.respond = self._next_in_script

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._leaving = asyncio.Event()
        self._thread = threading.Thread(target=self._run, name="scripted-model", daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._leaving.set)
        self._thread.join()

    def _next_in_script(self, request):
        return self._script.popleft() if self._script else fail(400, "script ran out")

    def _run(self):
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve())

    async def _serve(self):
        server = await asyncio.start_server(self._converse, sock=self._socket, backlog=2048, limit=2**20)
        await self._leaving.wait()
        server.close()

    async def _converse(self, reader, writer):
        self.connections += 1
        writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        try:
            while True:
                await self._answer(await _read_request(reader), reader, writer)
        except (ConnectionError, asyncio.IncompleteReadError, asyncio.CancelledError):
            pass
        finally:
            writer.close()

    async def _answer(self, request, reader, writer):
        if request.path.partition("?")[0] == "/v1/models":
            listing = {"object": "list", "data": [{"id": name, "object": "model"} for name in self.models]}
            return await _send(fail(200, listing), request, reader, writer)
        if not request.api:
            return await _send(fail(404, "no such route"), request, reader, writer)
        self.requests.append(request)
        if refusal := self.check(request):
            self.refusals.append(refusal)
            return await _send(fail(400, refusal), request, reader, writer)
        self._in_flight += 1
        self.peak = max(self.peak, self._in_flight)
        try:
            return await _send(self.respond(request).for_(request), request, reader, writer)
        finally:
            self._in_flight -= 1


async def _read_request(reader):
    first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode("latin-1").strip().split("\r\n")
    headers = {name.lower(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
    return Request(first.split()[1], headers, await reader.readexactly(int(headers.get("content-length", 0))))


async def _send(response, request, reader, writer):
    async def pause(seconds):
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


def _framed(piece):
    return b"%x\r\n%b\r\n" % (len(piece), piece) if piece else b""
