"""Streams into and out of turns' journals. A process has one writer and one follower, however many streams it has."""

import asyncio
import logging
import secrets
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import takewhile
from weakref import WeakValueDictionary

from sqlalchemy import Executable, bindparam, func, select

from perdure.errors import NotFound, Unavailable
from perdure.store.database import TIMEOUT, Database, backend_of
from perdure.store.journal import Attempt, Batch, News
from perdure.types.events import Event

CHANNEL = "perdure"
_NOTIFY = select(func.pg_notify(CHANNEL, bindparam("payload")))
_NOTIFY_BYTES = 7_900
POLL = 0.04
"""The fewest seconds between looks at what other processes wrote. A look also needs a sign that one did."""
POLL_WITH_NO_SIGN = 0.1
RECHECK = 1.0
"""The most seconds between looks, because a sign can be missed."""

GATHER = 0.025
"""Seconds. A reply that is quicker than this goes into its receipt's transaction instead."""
GATHER_A_STREAM = 0.0001
"""With many streams, waiting longer makes fewer and larger events, and so leaves time to send them."""

logger = logging.getLogger(__name__)


@dataclass
class _Watch:
    users: int = 0
    readers: int = 0
    last_event: int = 0
    sealed: asyncio.Future[None] = field(default_factory=asyncio.Future)
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    recent: deque[Event] = field(default_factory=lambda: deque(maxlen=64))
    page_ends: WeakValueDictionary[int, Event] = field(default_factory=WeakValueDictionary)
    """A large event ends its page. Readers that are at the same one hold one copy between them."""
    reading: asyncio.Lock = field(default_factory=asyncio.Lock)

    def learn(self, news: News) -> None:
        last_event = news.events[-1].id if news.events else news.last_event
        if news.sealed and not self.sealed.done():
            self.sealed.set_result(None)
        if last_event > self.last_event:
            fresh = [event for event in news.events if event.id > self.last_event] if self.readers else []
            if not fresh or fresh[0].id != self.last_event + 1:
                self.recent.clear()
            self.recent.extend(fresh)
            self.last_event = last_event
            self.wake()

    def since(self, after: int) -> list[Event]:
        """Look from the end, since a reader that keeps up lacks only the last one or two."""
        return [*takewhile(lambda event: event.id > after, reversed(self.recent))][::-1]

    def wake(self) -> None:
        self.changed.set()
        self.changed = asyncio.Event()


class Follower:
    """Watches journals for every reader in the process, so that readers cost the store next to nothing."""

    def __init__(
        self, database: Database, news: Callable[[Mapping[str, int | None]], Awaitable[dict[str, News]]]
    ) -> None:
        self.name = secrets.token_hex(8)
        self._database = database
        self._news = news
        self._watches: dict[str, _Watch] = {}
        self._watching = asyncio.Event()
        self._notified = asyncio.Event()
        self._due: set[str] | None = set()
        """The turns that the next look is for. None is all of them."""
        self._tasks: list[asyncio.Task[None]] = []

    async def follow(self, turn_id: str, after: int) -> AsyncGenerator[Event]:
        """Yield each event after `after`, to the end of the log. An outage of the store is waited out."""
        with self._watch(turn_id, readers=1) as watch:
            while True:
                if watch.recent and watch.recent[0].id <= after + 1 <= watch.last_event:
                    events = watch.since(after)
                else:
                    news = await self._page(watch, turn_id, after)
                    if news.sealed and not news.events:
                        return
                    watch.learn(news._replace(events=[]))
                    events = news.events
                for event in events:
                    yield event
                    if event.is_last:
                        return
                    after = event.id
                while watch.last_event <= after and not watch.sealed.done():
                    await watch.changed.wait()

    @contextmanager
    def sealing(self, turn_id: str, *, look: bool = True) -> Iterator[asyncio.Future[None]]:
        """Yield a future that is done once the turn has ended. Others share it, so it must not be cancelled.

        Leave `look` off to see for yourself if it has. Most calls are over before the first look is due.
        """
        with self._watch(turn_id, readers=0) as watch:
            first_look = asyncio.get_running_loop().call_later(POLL, self._look_at, [turn_id] if look else [])
            try:
                yield watch.sealed
            finally:
                first_look.cancel()

    async def sealed(self, turn_id: str) -> None:
        with self.sealing(turn_id) as sealed:
            await asyncio.shield(sealed)

    def notification(self, turn_ids: Collection[str]) -> tuple[Executable, dict[str, str]]:
        """Make the statement that tells other processes which turns have news. No id holds a line break."""
        payload = "\n".join([self.name, *turn_ids])
        return _NOTIFY, {"payload": payload if len(payload.encode()) <= _NOTIFY_BYTES else self.name}

    def publish(self, appended: Mapping[str, list[Event]]) -> None:
        for turn_id, events in appended.items():
            if watch := self._watches.get(turn_id):
                watch.learn(News(events, events[-1].id, events[-1].is_last))

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    @contextmanager
    def _watch(self, turn_id: str, readers: int) -> Iterator[_Watch]:
        if not self._tasks:
            signs = self._listen if self._database.is_postgres else self._notice_commits
            self._tasks = [asyncio.create_task(self._poll()), asyncio.create_task(signs())]
        watch = self._watches.setdefault(turn_id, _Watch())
        watch.users += 1
        watch.readers += readers
        self._watching.set()
        try:
            yield watch
        finally:
            watch.users -= 1
            watch.readers -= readers
            if not watch.users:
                del self._watches[turn_id]
            if not self._watches:
                self._watching.clear()

    async def _page(self, watch: _Watch, turn_id: str, after: int) -> News:
        """Read one page at a time, or a crowd of readers would have a copy each before any could be shared."""
        async with watch.reading:
            if held := watch.page_ends.get(after + 1):
                return News([held], held.id, held.is_last)
            news = await self._read(turn_id, after)
            if news.events:
                news.events[-1] = watch.page_ends.setdefault(news.events[-1].id, news.events[-1])
            return news

    async def _read(self, turn_id: str, after: int) -> News:
        while True:
            try:
                return (await self._news({turn_id: after}))[turn_id]
            except KeyError:
                raise NotFound("The turn was deleted.") from None
            except Unavailable:
                await asyncio.sleep(RECHECK)

    def _look_at(self, turn_ids: Collection[str] | None) -> None:
        if turn_ids is None or self._due is None:
            self._due = None
        else:
            self._due.update(id for id in turn_ids if id in self._watches)
        if self._due != set():
            self._notified.set()

    async def _poll(self) -> None:
        loop, looked_at_all = asyncio.get_running_loop(), 0.0
        while await self._watching.wait():
            with suppress(TimeoutError):
                async with asyncio.timeout(RECHECK):
                    await self._notified.wait()
            self._notified.clear()
            due, self._due = self._due, set()
            if due is None or loop.time() - looked_at_all >= RECHECK:
                due, looked_at_all = set(self._watches), loop.time()
            await self._look({id: self._watches[id] for id in due if id in self._watches})
            await asyncio.sleep(POLL)

    async def _look(self, watches: dict[str, _Watch]) -> None:
        try:
            found = await self._news({id: each.last_event if each.readers else None for id, each in watches.items()})
        except Unavailable:
            return
        except Exception:
            # One log that cannot be read must not keep the others from their readers.
            for id, watch in watches.items() if len(watches) > 1 else ():
                await self._look({id: watch})
            if len(watches) == 1:
                logger.exception("The log of turn %s cannot be read, and is tried again.", *watches)
            return
        for turn_id, watch in watches.items():
            news = found.get(turn_id) or News([], watch.last_event + 1, sealed=True)  # deleted
            watch.learn(news)
            if news.events and news.events[-1].id < news.last_event:
                self._look_at([turn_id])

    async def _notice_commits(self) -> None:
        known = None
        while await self._watching.wait():
            with suppress(Unavailable):
                if known != (known := await self._database.data_version()):
                    self._look_at(None)
            await asyncio.sleep(POLL)

    async def _look_often(self) -> None:
        """Poll, since behind a pooler LISTEN would stay with a connection that the next transaction lacks."""
        while await self._watching.wait():
            self._look_at(None)
            await asyncio.sleep(POLL_WITH_NO_SIGN)

    async def _listen(self) -> None:
        import psycopg

        _, options = self._database.writer.dialect.create_connect_args(self._database.url)
        while True:
            with suppress(psycopg.Error, Unavailable):
                if await self._database.transact(backend_of, writes=False) is None:
                    await self._look_often()
                connecting = psycopg.AsyncConnection.connect(**{"connect_timeout": TIMEOUT, **options}, autocommit=True)
                async with await connecting as db:
                    await db.execute(f"LISTEN {CHANNEL}")
                    async for notification in db.notifies():
                        sender, *turn_ids = notification.payload.split("\n")
                        if sender != self.name:
                            self._look_at(turn_ids or None)
            await asyncio.sleep(RECHECK)


@dataclass(eq=False)
class Stream:
    """The events of one attempt at a model call, or of one tool call."""

    turn_id: str
    attempt: Attempt | None = None
    pending: list[Event] = field(default_factory=list)
    in_flight: asyncio.Event | None = None
    tokens: list[str] = field(default_factory=list)
    """The newest, which `frame` will make one event of. An event for each would cost more than reading it does."""
    frame: Callable[[str], list[Event]] | None = None

    def settle(self) -> list[Event]:
        if self.frame and self.tokens:
            self.pending += self.frame("".join(self.tokens))
            self.tokens.clear()
        return self.pending


class Writer:
    """Gathers what all the turns of this process stream, and appends it in one transaction at a time.

    Nothing waits for that, so a slow store does not slow a turn.
    """

    def __init__(self, append: Callable[[str, list[Batch]], Awaitable[set[str]]]) -> None:
        self._append = append
        self._dirty: dict[Stream, None] = {}
        self._task: asyncio.Task[None] | None = None

    def put(self, stream: Stream, event: Event) -> None:
        stream.settle().append(event)
        self._mark(stream)

    def put_token(self, stream: Stream, text: str, frame: Callable[[str], list[Event]]) -> None:
        if frame != stream.frame:
            stream.settle()
            stream.frame = frame
        stream.tokens.append(text)
        if stream not in self._dirty:
            self._mark(stream)

    async def take(self, stream: Stream) -> list[Event]:
        """Take back what is not yet in the journal, for the caller to append with the receipt."""
        self._dirty.pop(stream, None)
        if stream.in_flight:
            await stream.in_flight.wait()
        self._dirty.pop(stream, None)  # its turn may have been passed over
        events, stream.pending = stream.settle(), []
        return events

    async def close(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    def _mark(self, stream: Stream) -> None:
        self._dirty[stream] = None
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._flush())

    async def _flush(self) -> None:
        batch: list[Batch] = []
        while self._dirty:
            await asyncio.sleep(GATHER + len(batch) * GATHER_A_STREAM)
            streams, self._dirty = self._dirty, {}
            done = asyncio.Event()
            batch = [Batch(stream.turn_id, stream.attempt, stream.settle()) for stream in streams]
            for stream in streams:
                stream.pending, stream.in_flight = [], done
            try:
                passed_over = await self._append(secrets.token_hex(8), batch) if batch else set()
                for stream, entry in zip(streams, batch, strict=True):
                    if stream.turn_id in passed_over:
                        stream.pending[:0], self._dirty[stream] = entry.events, None
            finally:
                done.set()
