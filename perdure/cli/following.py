"""Following a turn's log, from one point where it needs a person to the next."""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine
from contextlib import aclosing, suppress
from typing import TypeVar

import perdure
from perdure.cli import hosting
from perdure.cli.story import Story
from perdure.types.turns import Turn

_T = TypeVar("_T")
_LOOK_FOR_WORKERS_EVERY = 2


class Follower:
    def __init__(self, client: perdure.Client, turn_id: str, *, has_workers: bool = True) -> None:
        self.story = Story()
        self._client, self._turn_id = client, turn_id
        self._told = 0
        self._had_workers = has_workers

    async def settle(self) -> Turn:
        """Tell the story until the turn has ended or needs a person."""
        turn = await first_of(self._catch_up(), self._watch_workers())
        self.story.settle_text()
        return turn

    async def moved_on(self, turn: Turn) -> None:
        """Return once somebody, here or elsewhere, has dealt with what `turn` was waiting for."""
        async with aclosing(self._client.events(turn.id, after=turn.last_event_id)) as events:
            async for event in events:
                if event.kind in ("approval_answered", "resumed", "paused"):
                    return

    async def _catch_up(self) -> Turn:
        """The log holds pauses and questions that are long past, so only the turn's own state says when to return."""
        while True:
            turn = await self._client.turn(self._turn_id)
            busy = turn.status in ("queued", "running")
            if not busy and self._told >= turn.last_event_id:
                return turn
            async with aclosing(self._client.events(turn.id, after=self._told)) as events:
                async for event in events:
                    self.story.tell(event)
                    self._told = event.id
                    if event.id >= turn.last_event_id and (not busy or event.kind in ("paused", "approval_requested")):
                        break
                else:
                    return await self._client.turn(turn.id)

    async def _watch_workers(self) -> Turn:
        """Say so whenever the last worker has gone. It never returns."""
        while True:
            await asyncio.sleep(_LOOK_FOR_WORKERS_EVERY)
            with suppress(perdure.Unavailable):
                has_workers = bool((await self._client.status()).workers)
                if self._had_workers and not has_workers:
                    hosting.say_no_worker(self._client, self._turn_id)
                self._had_workers = has_workers


async def first_of(*jobs: Coroutine[object, object, _T]) -> _T:
    """The result of whichever finishes first, once the others are cancelled and gone."""
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    return next(task for task in tasks if task in done).result()
