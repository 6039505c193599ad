"""Following a turn, from one point where it needs a person to the next. `follow` is the body of `run` and `attach`."""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine
from contextlib import aclosing, nullcontext, suppress
from signal import SIGINT
from typing import TypeVar

from rich.live import Live

import perdure
from perdure.cli import asking, files, hosting, outcome, screen
from perdure.cli.rendering import Renderer
from perdure.cli.signals import Signalled, Signals
from perdure.types.events import GOES_ON, NEEDS_SOMEONE, Event
from perdure.types.turns import Turn

_T = TypeVar("_T")
_LOOK_FOR_WORKERS_EVERY = 2
_LOOK_AT_CHILDREN_EVERY = 0.25


async def follow(client: perdure.Client, turn: Turn, signals: Signals, *, json: bool) -> int:
    """Stay with a turn until it ends or needs somebody who is not here. Gives the exit code."""
    screen.note(f"turn {turn.id} · conversation {turn.conversation_id}")
    if turn.temporal_ui_url:
        screen.note(turn.temporal_ui_url)
    if asking.can_ask() and not turn.end_reason:
        screen.note("Ctrl-C stops it. Ctrl-\\, or closing the terminal, lets it go on without you.")
    unattended = turn.status in ("queued", "running") and await hosting.warn_if_no_worker(client, turn.id)
    follower = Follower(client, turn.id, has_workers=not unattended)
    try:
        with signals.interruptible():
            turn = await _answer_approvals(client, follower)
    except Signalled as signalled:
        if signalled.number != SIGINT:
            screen.note("Leaving. The turn is not stopped: it goes on at the next worker.", "yellow")
            screen.offer({"follow it": screen.command("turns attach", turn.id)})
            raise
        await client.stop(turn.id)
        turn = await follower.settle()
    if json:
        screen.as_json(turn)
    else:
        outcome.answer(turn)
    outcome.explain(turn)
    await outcome.next_steps(client, turn)
    outcome.loose_ends(turn)
    if turn.end_reason:
        await files.summarise(client, turn)
        screen.note(outcome.cost(turn))
    return outcome.EXIT_CODES[turn.status]


async def _answer_approvals(client: perdure.Client, follower: Follower) -> Turn:
    while True:
        live = Live(follower.renderer, console=screen.err, transient=True, refresh_per_second=10, redirect_stdout=False)
        with live if screen.err.is_interactive else nullcontext():
            turn = await follower.settle()
        if not (asking.is_for_the_user(turn) and asking.can_ask()):
            return turn
        try:
            with suppress(perdure.Conflict):  # it was answered or stopped elsewhere, a moment sooner
                await first_of(asking.ask(client, turn), follower.moved_on(turn))
        except EOFError:
            return turn


class Follower:
    def __init__(self, client: perdure.Client, turn_id: str, *, has_workers: bool = True, depth: int = 0) -> None:
        self.renderer = Renderer(depth)
        self._client, self._turn_id, self._depth = client, turn_id, depth
        self._rendered = 0
        self._had_workers = has_workers
        self._children: dict[str, Follower] = {}
        """By the call that delegated to each, until its result."""
        self._reading = asyncio.Lock()

    async def settle(self) -> Turn:
        """Render events until the turn has ended or needs a person."""
        turn = await first_of(self._until_idle(), self._follow_children(), self._look_for_workers())
        await self._catch_up_children()
        self.renderer.settle_text()
        return turn

    async def moved_on(self, turn: Turn) -> None:
        """Return once somebody, here or elsewhere, has dealt with what `turn` was waiting for."""
        async with aclosing(self._client.events(turn.id, after=turn.last_event_id)) as events:
            async for event in events:
                if event.kind in (*GOES_ON, "paused"):
                    return

    async def _until_idle(self) -> Turn:
        """The log holds pauses and questions that are long past, so only the turn's own state says when to return."""
        while True:
            turn = await self._client.turn(self._turn_id)
            busy = turn.status in ("queued", "running")
            if not busy and self._rendered >= turn.last_event_id:
                return turn
            async with aclosing(self._client.events(turn.id, after=self._rendered)) as events:
                async for event in events:
                    await self._render(event)
                    if event.id >= turn.last_event_id and (not busy or event.kind in NEEDS_SOMEONE):
                        break
                else:
                    return await self._client.turn(turn.id)

    async def _render(self, event: Event) -> None:
        value = event.value or {}
        if event.kind == "TOOL_CALL_RESULT" and (child := self._children.get(event.tool_call_id or "")):
            await child._catch_up()
            del self._children[event.tool_call_id or ""]
        elif event.kind == "tool_started" and "turnId" in value:
            child = Follower(self._client, str(value["turnId"]), depth=self._depth + 1)
            self._children[str(value["toolCallId"])] = child
        self.renderer.render(event)
        self._rendered = event.id

    async def _catch_up(self) -> None:
        """Render what is in the log now, and wait for nothing more."""
        async with self._reading:
            with suppress(perdure.NotFound):  # its conversation was deleted
                last = (await self._client.turn(self._turn_id)).last_event_id
                if self._rendered < last:
                    async with aclosing(self._client.events(self._turn_id, after=self._rendered)) as events:
                        while self._rendered < last and (event := await anext(events, None)):
                            await self._render(event)
            await self._catch_up_children()

    async def _catch_up_children(self) -> None:
        for child in list(self._children.values()):
            await child._catch_up()

    async def _follow_children(self) -> Turn:
        """It never returns."""
        while True:
            await asyncio.sleep(_LOOK_AT_CHILDREN_EVERY)
            with suppress(perdure.Unavailable):
                await self._catch_up_children()

    async def _look_for_workers(self) -> Turn:
        """Say so whenever the last worker has gone. It never returns."""
        while True:
            await asyncio.sleep(_LOOK_FOR_WORKERS_EVERY)
            with suppress(perdure.Unavailable):
                has_workers = await hosting.has_worker(self._client)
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
