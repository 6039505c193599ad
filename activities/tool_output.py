"""A running tool's output, on its way to the log as `tool_progress` events of a bounded size and rate."""

import asyncio
from contextlib import suppress

from perdure.store.writer import Stream, Writer
from perdure.text import URL_SO_FAR, clean, cut, redact
from perdure.types.events import Event, custom

EVENT_CHARS = 4_000
CHATTY = 500_000
"""After this many characters, a call's events come every five seconds instead of ten times a second."""


class ToolOutput:
    def __init__(self, writer: Writer, turn_id: str, key: str, secrets: list[str]) -> None:
        self._loop = asyncio.get_running_loop()
        self._writer, self._stream = writer, Stream(turn_id)
        self._key, self._secrets = key, secrets
        self._text, self._sent, self._closed = "", 0, False
        self._timer: asyncio.TimerHandle | None = None

    def __call__(self, text: str) -> None:
        """Safe from any thread, even one that has outlived its worker's loop."""
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._add, text)

    async def close(self) -> list[Event]:
        """The events that are not yet in the log. What is not yet an event is in the result anyway."""
        self._closed = True
        if self._timer:
            self._timer.cancel()
        return await self._writer.take(self._stream)

    def _add(self, text: str) -> None:
        if not self._closed:
            self._text = redact(self._text + clean(text), self._secrets)[-50 * EVENT_CHARS :]
            self._timer = self._timer or self._loop.call_later(5 if self._sent > CHATTY else 0.1, self._send)

    def _send(self) -> None:
        # An end that could be the start of a secret waits for what follows it.
        starts = (n for secret in self._secrets for n in range(1, len(secret)) if self._text.endswith(secret[:n]))
        url = URL_SO_FAR.search(self._text[-520:])
        ready = len(self._text) - max([*starts, len(url[0]) if url else 0])
        text, self._text, self._timer = cut(self._text[:ready], EVENT_CHARS), self._text[ready:], None
        if text:
            self._sent += len(text)
            self._writer.put(self._stream, [custom("tool_progress", toolCallId=self._key, text=text)])
