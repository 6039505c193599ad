"""The store records what has happened: conversations, turns, receipts and the event log.

Each module holds plain functions of a `Transaction`. `Store` runs them: `await store.write(ending.end, turn_id, …)`.
"""

import asyncio
import logging
from collections.abc import Callable
from typing import Concatenate, ParamSpec, Protocol, TypeVar

from perdure.errors import SettingsError, Unavailable
from perdure.settings import Settings
from perdure.store import log
from perdure.store.database import Database
from perdure.store.feed import NOTIFY, Feed
from perdure.store.rows import Rows
from perdure.store.transaction import Salvage, Transaction
from perdure.store.writer import Writer
from perdure.types.payloads import TurnInput

_P = ParamSpec("_P")
_T = TypeVar("_T")
logger = logging.getLogger(__name__)


class Courier(Protocol):
    """Tells Temporal what a transaction decided. It may fail in silence: the sweeper repeats what is lost."""

    async def start(self, turn_id: str, task_queue: str, input: TurnInput) -> None: ...

    async def wake(self, turn_id: str) -> None: ...


class Store:
    def __init__(self, settings: Settings, salvage: Salvage) -> None:
        self.database = Database(settings)
        self.courier: Courier | None = None
        self.feed = Feed(self.database, lambda cursors: self.read(log.news, cursors))
        self.writer = Writer(lambda name, batch: self.insist(log.append_batch, name, batch))
        self._settings = settings
        self._salvage = salvage

    async def open(self) -> None:
        try:
            self._settings.home.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise SettingsError(f"Cannot make {self._settings.home}: {error.strerror}. Set PERDURE_HOME.") from None
        await asyncio.to_thread(self.database.migrate)

    async def aclose(self) -> None:
        await self.writer.close()
        await self.feed.close()
        await asyncio.to_thread(self.database.close)

    async def read(self, fn: Callable[Concatenate[Transaction, _P], _T], *args: _P.args, **kwargs: _P.kwargs) -> _T:
        """Run `fn` on one snapshot."""

        def work() -> _T:
            with self.database.reader.begin() as connection:
                return fn(Transaction(Rows(connection), self._settings, self._salvage, locks=False), *args, **kwargs)

        return await self.database.run(work, writes=False)

    async def write(self, fn: Callable[Concatenate[Transaction, _P], _T], *args: _P.args, **kwargs: _P.kwargs) -> _T:
        """Run `fn` in one transaction, then tell readers and workflows what it changed."""

        def work() -> tuple[Transaction, _T]:
            with self.database.writer.begin() as connection:
                tx = Transaction(Rows(connection), self._settings, self._salvage, locks=self.database.is_postgres)
                result = fn(tx, *args, **kwargs)
                log.flush(tx)
                tx.db.flush()
                if tx.appended and self.database.is_postgres:
                    tx.db.query(NOTIFY, sender=self.feed.name)
            return tx, result

        tx, result = await self.database.run(work, writes=True)
        self.feed.publish(tx.appended)
        if self.courier and (tx.to_start or tx.to_wake):
            starts = {turn.id: self.courier.start(turn.id, turn.task_queue, input) for turn, input in tx.to_start}
            await asyncio.gather(*starts.values(), *map(self.courier.wake, tx.to_wake - starts.keys()))
        return result

    async def insist(self, fn: Callable[Concatenate[Transaction, _P], _T], *args: _P.args, **kwargs: _P.kwargs) -> _T:
        """`write`, waiting out an outage. A commit's answer can be lost, so `fn` must be safe to repeat."""
        delay = 0.1
        while True:
            try:
                return await self.write(fn, *args, **kwargs)
            except Unavailable as error:
                if delay == 0.1:
                    logger.warning("Waiting for the store. %s", error)
                await asyncio.sleep(delay)
                delay = min(delay * 2, 1)
