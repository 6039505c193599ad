"""The store records what has happened: the transcript, receipts, the event log and the queue.

Each module holds plain functions of a `Transaction`. `Store` runs them: `await store.write(ending.end, turn_id, …)`.
"""

import asyncio
import copy
import logging
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from typing import Concatenate, ParamSpec, Protocol, TypeVar

from sqlalchemy import Connection

from perdure.errors import SettingsError, Unavailable
from perdure.settings import Settings
from perdure.store import changes, health, inbox, log
from perdure.store.database import DAMAGED, Database, Fault
from perdure.store.feed import Feed
from perdure.store.transaction import Salvage, Signal, Transaction
from perdure.store.writer import Writer
from perdure.types.payloads import TurnInput

_P = ParamSpec("_P")
_T = TypeVar("_T")

logger = logging.getLogger(__name__)


class Courier(Protocol):
    """Tells Temporal what a transaction decided. It may fail: the sweep repeats what is lost."""

    async def start(self, turn_id: str, task_queue: str, input: TurnInput) -> None: ...

    async def deliver(self, turn_id: str, name: str, payload: str | None) -> bool: ...


class Store:
    def __init__(self, settings: Settings, salvage: Salvage) -> None:
        self.database = Database(settings)
        self.courier: Courier | None = None
        self.feed = Feed(self.database, lambda cursors: self.read(log.news, cursors))
        self.writer = Writer(lambda name, batch: self.persist(log.append_batch, name, batch))
        self._settings = settings
        self._salvage = salvage
        self.tenant: str | None = None
        self._by_end_user = False

    def confined(self, tenant: str, *, by_end_user: bool = False) -> "Store":
        """The same store, as this tenant sees it."""
        view = copy.copy(self)
        view.tenant, view._by_end_user = tenant, by_end_user
        return view

    async def open(self) -> None:
        try:
            self._settings.home.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise SettingsError(f"Cannot make {self._settings.home}: {error.strerror}. Set PERDURE_HOME.") from None
        await asyncio.to_thread(self.database.migrate)

    async def check(self, *, whole: bool = False) -> None:
        """Raise `Unavailable` unless it can be written and read. On SQLite, `whole` reads every page."""
        await self.write(health.write)
        await self.read(health.read, whole=whole)
        if self.database.is_damaged:
            raise Fault(self.database.where, DAMAGED)

    async def aclose(self) -> None:
        await self.writer.close()
        await self.feed.close()
        await asyncio.to_thread(self.database.close)

    async def read(self, fn: Callable[Concatenate[Transaction, _P], _T], *args: _P.args, **kwargs: _P.kwargs) -> _T:
        """Run `fn` on one snapshot."""

        def work(connection: Connection) -> _T:
            with closing(self._begin(connection, False)) as tx:
                return fn(tx, *args, **kwargs)

        return await self.database.transact(work, writes=False)

    async def write(self, fn: Callable[Concatenate[Transaction, _P], _T], *args: _P.args, **kwargs: _P.kwargs) -> _T:
        """Run `fn` in one transaction, then tell readers and workflows what it changed."""

        def work(connection: Connection) -> tuple[Transaction, _T]:
            with closing(self._begin(connection, True)) as tx:
                result = fn(tx, *args, **kwargs)
                log.flush(tx)
                changes.flush(tx)
                if tx.appended and tx.is_postgres:
                    tx.run(*self.feed.notification(tx.appended))
                tx.flush()
            return tx, result

        tx, result = await self.database.transact(work, writes=True)
        self.feed.publish(tx.appended)
        if self.courier and (tx.to_start or tx.to_signal):
            starts = [self.courier.start(turn.id, turn.task_queue, input) for turn, input in tx.to_start]
            await asyncio.gather(*starts, self._deliver(self.courier, tx.to_signal))
        return result

    async def persist(self, fn: Callable[Concatenate[Transaction, _P], _T], *args: _P.args, **kwargs: _P.kwargs) -> _T:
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

    def _begin(self, connection: Connection, writes: bool) -> Transaction:
        is_postgres = self.database.is_postgres
        return Transaction(
            connection,
            self._settings,
            self._salvage,
            is_postgres,
            writes and is_postgres,
            self.tenant,
            self._by_end_user,
        )

    async def _deliver(self, courier: Courier, signals: Sequence[Signal]) -> None:
        arrived = await asyncio.gather(*(courier.deliver(each.turn_id, each.name, each.payload) for each in signals))
        if sent := [each for each, has_arrived in zip(signals, arrived, strict=True) if has_arrived]:
            with suppress(Unavailable):  # they are sent again, which does no harm
                await self.write(inbox.mark_sent, sent)
