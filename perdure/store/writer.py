"""Gathers what all the turns of this process stream, and appends it in one transaction at a time."""

import asyncio
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from perdure.store.log import Entry
from perdure.types.events import Event

GATHER = 0.025
"""Seconds. A reply that is quicker than this goes into its receipt's transaction instead."""
GATHER_A_STREAM = 0.0001
"""With many streams, waiting longer makes fewer and larger events, and so leaves time to send them."""


@dataclass(eq=False)
class Stream:
    """The events of one attempt at a model call, or of one tool call."""

    turn_id: str
    attempt: str | None = None
    pending: list[Event] = field(default_factory=list)
    in_flight: asyncio.Event | None = None


class Writer:
    def __init__(self, append: Callable[[str, list[Entry]], Awaitable[set[str]]]) -> None:
        self._append = append
        self._dirty: dict[Stream, None] = {}
        self._task: asyncio.Task[None] | None = None

    def put(self, stream: Stream, events: list[Event]) -> None:
        """Never waits, so a slow store does not slow a turn. Deltas that wait together become one."""
        for event in events:
            last = stream.pending[-1] if stream.pending else None
            if last and last.delta and event.delta and (last.type, last.message_id) == (event.type, event.message_id):
                last.delta += event.delta
            else:
                stream.pending.append(event)
        self._dirty[stream] = None
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._flush())

    async def take(self, stream: Stream) -> list[Event]:
        """What is not yet in the log, for the caller to append with the receipt."""
        self._dirty.pop(stream, None)
        if stream.in_flight:
            await stream.in_flight.wait()
        self._dirty.pop(stream, None)  # its turn may have been passed over
        events, stream.pending = stream.pending, []
        return events

    async def close(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _flush(self) -> None:
        batch: list[Entry] = []
        while self._dirty:
            await asyncio.sleep(GATHER + len(batch) * GATHER_A_STREAM)
            streams, self._dirty = self._dirty, {}
            done = asyncio.Event()
            batch = [Entry(stream.turn_id, stream.attempt, stream.pending) for stream in streams]
            for stream in streams:
                stream.pending, stream.in_flight = [], done
            try:
                passed_over = await self._append(secrets.token_hex(8), batch) if batch else set()
                for stream, entry in zip(streams, batch, strict=True):
                    if stream.turn_id in passed_over:
                        stream.pending[:0], self._dirty[stream] = entry.events, None
            finally:
                done.set()
