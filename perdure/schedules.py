"""`client.schedules`. Temporal keeps the time. The store has what is to run, so none of that is in a history."""

from __future__ import annotations

import time
from datetime import datetime
from typing import TYPE_CHECKING, Any

from perdure import timing
from perdure.errors import InvalidRequest, checking
from perdure.store import conversations
from perdure.store import schedules as stored
from perdure.store.schema import ScheduleRow
from perdure.store.transaction import Transaction
from perdure.turns import schedules
from perdure.types.requests import is_stored_id
from perdure.types.schedules import Overlap, Run, Schedule, Timing, temporal_id
from perdure.types.tenants import local, tenant_of
from perdure.types.turns import Page

if TYPE_CHECKING:
    from perdure.client import Client

LONGEST_NAME = 100


class Schedules:
    def __init__(self, client: Client) -> None:
        self._client = client

    async def create(
        self,
        name: str,
        message: str,
        *,
        cron: str | None = None,
        every: int | None = None,
        timezone: str = "UTC",
        overlap: Overlap = "skip",
        **choices: Any,
    ) -> Schedule:
        """Start a turn at each of these times. `message` can name `{due}` and `{date}`, and `choices` are `start`'s.

        The same schedule again changes nothing, and another of that name is refused.
        """
        client, id = self._client, self._id(name)
        if own := [each for each in ("turn_id", "ephemeral") if choices.get(each)]:
            raise InvalidRequest(f"{own[0]}: each of a schedule's turns is saved, under an id of its own.")
        with checking():
            when = Timing(cron=cron, every=every, timezone=timezone, overlap=overlap)
        timing.check(when)
        request = await client._request(choices | {"message": message, "unattended": True})
        to, now = await client._admission(), time.time()
        where = {"id": id, "tenant": tenant_of(id), "tree": conversations.new_tree(id), **to.route._asdict()}
        new = ScheduleRow(**where, request=request, timing=when, handled_until=now, created_at=now)

        def check(tx: Transaction) -> ScheduleRow:
            to.planner(tx, request.model_copy(update={"conversation_id": id}))
            return schedules.check_new(tx, new)

        # Temporal comes first: a time with no schedule in the store does nothing, and the reverse would be silence.
        standing = await client._store.read(check)
        await self._put(standing, standing.paused)
        try:
            await client._store.write(schedules.create, new)
        finally:  # Another caller may have been a moment sooner in the store, and then Temporal must have its times.
            if (kept := await client._store.read(stored.find, id)) and kept.created_at != standing.created_at:
                await self._put(kept, kept.paused)
        return await self.get(name)

    async def get(self, name: str, *, runs: int = schedules.RUNS_SHOWN) -> Schedule:
        """Read a schedule, with up to 1,000 of its latest runs."""
        client = self._client
        row = await client._store.read(stored.get, self._id(name))
        paused = await client._cluster.is_schedule_paused(temporal_id(row.task_queue, row.id)) is not False
        if paused != row.paused:  # an operator has paused, deleted or resumed it in Temporal
            await client._store.write(schedules.set_paused, row.id, paused)
        return await client._store.read(schedules.view, row.id, max(runs, 0))

    async def page(self, *, limit: int = 50, after: str | None = None) -> Page[Schedule]:
        """List schedules, newest first, each with its latest run."""
        return await self._client._store.read(schedules.page, limit, after)

    async def pause(self, name: str) -> Schedule:
        """Start no more turns. One that is running goes on."""
        return await self._set_paused(name, True)

    async def resume(self, name: str) -> Schedule:
        """Go on with the next time. Those that passed during the pause are not made up for."""
        return await self._set_paused(name, False)

    async def trigger(self, name: str, *, since: datetime | None = None) -> Run:
        """Run it now, even if it is paused. Its `overlap` holds. If it has a run after `since`, return that instead."""
        await self._client._cluster.check()
        return await self._client._store.write(schedules.trigger, self._id(name), since and since.astimezone())

    async def delete(self, name: str) -> None:
        """Delete it. Its turns stay, and one that is running goes on."""
        row = await self._client._store.read(stored.get, self._id(name))
        # Its workflows' ids have its tenant's name, which a later erasure could no longer find.
        await self._client._cluster.delete_schedule(
            temporal_id(row.task_queue, row.id), with_histories=bool(row.tenant)
        )
        await self._client._store.write(schedules.delete, row.id)

    async def _set_paused(self, name: str, paused: bool) -> Schedule:
        client = self._client
        row = await client._store.read(stored.get, self._id(name))
        await self._put(row, paused)
        await client._store.write(schedules.set_paused, row.id, paused)
        client._lend_keys_to(row.request.origin)
        return await client._store.read(schedules.view, row.id)

    async def _put(self, row: ScheduleRow, paused: bool) -> None:
        await self._client._cluster.put_schedule(
            row.id, row.task_queue, timing.spec(row.timing, row.created_at), paused
        )

    def _id(self, name: str) -> str:
        if not is_stored_id(id := self._client.reach.stored(name)) or len(local(id)) > LONGEST_NAME:
            raise InvalidRequest(
                f"name: must be 1 to {LONGEST_NAME} characters, with no control characters and no '/'."
            )
        return id
