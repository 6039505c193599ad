"""A worker's one periodic tick, and the chores that it finds. They mend what a crash between two writes has left.

Every worker ticks, and they share the work out. An idle tick is one transaction.
"""

import asyncio
import functools
import logging
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress

from temporalio.client import WorkflowExecutionStatus

from perdure import snapshots, store, tools
from perdure.activities.services import Services
from perdure.errors import PerdureError, Unavailable
from perdure.store import lists, outbox, turns, usage, workers
from perdure.turns import admission, batches, ending, queue, retention
from perdure.types.agents import Catalogue
from perdure.types.batches import workflow_id
from perdure.types.payloads import Ending
from perdure.worker import origins
from perdure.worker.relay import LATE_COMMITS, Relay

TICK = 0.5
TURNS_A_QUESTION = 250
RESCUES_AT_ONCE = 16
PRUNE_EVERY = 600
BATCHES_EVERY = 10
TIME_TO_REPORT = 2.5
"""Seconds that the others get to report after an outage of the store, or of this process, before silence counts."""

_OPEN = (WorkflowExecutionStatus.RUNNING, WorkflowExecutionStatus.CONTINUED_AS_NEW)

logger = logging.getLogger(__name__)


class Sweep:
    def __init__(self, services: Services, relay: Relay) -> None:
        self.draining = False
        self._services, self._relay = services, relay
        self._store, self._cluster, self._route = relay.store, relay.cluster, services.route
        self._published: Catalogue | None = None
        self._budget: float | None = None
        self._chores: dict[str, asyncio.Task[None]] = {}
        self._watching_since = self._ticked_at = time.monotonic()
        self._began_at = defaultdict[str, float](float)
        self._cleared_at = 0.0

    async def report(self) -> workers.Due | None:
        """Say that this worker is alive. Return what there is to do, unless the store is away."""
        catalogue, worker = self._services.toolbox.catalogue(), (self._services.worker_id, self._route)
        with suppress(Unavailable):
            is_news = catalogue != self._published
            due = await self._store.write(workers.tick, *worker, catalogue, draining=self.draining, is_news=is_news)
            self._published, self._services.pacer.cuts = catalogue, due.cuts
            return due
        return None

    async def take_over(self) -> None:
        """Before this worker polls, start anew each workflow whose history a migration says it cannot replay."""
        for turn_id in await self._store.read(turns.to_take_over, self._route):
            await self._cluster.reset_to_start(turn_id)

    async def run(self) -> None:
        try:
            while True:
                await self._guarded(self._tick)
                await asyncio.sleep(TICK)
        finally:
            for chore in self._chores.values():
                chore.cancel()
            await asyncio.gather(*self._chores.values(), return_exceptions=True)

    async def _tick(self) -> None:
        """Chores run side by side, so that a long one holds up neither the next tick nor another."""
        if (due := await self.report()) is None:
            return
        now, settings = time.monotonic(), self._services.settings
        if now - self._ticked_at > workers.LATE_AFTER:
            self._watching_since = now
        self._ticked_at, trusts_silence = now, now - self._watching_since > TIME_TO_REPORT
        lost = [id for id, fate in due.lost.items() if fate == "dead" or trusts_silence]
        prune_every = max(min(PRUNE_EVERY, settings.event_retention, settings.conversation_retention or PRUNE_EVERY), 1)
        has_tombstones = due.newest_tombstone and due.newest_tombstone > self._cleared_at - LATE_COMMITS
        has_secrets = self._since("origins") > 5 and origins.has_secrets(settings)
        chores: list[tuple[str, object, Callable[[], Awaitable[None]]]] = [
            ("rescue", lost, functools.partial(self._rescue, lost)),
            ("outbox", due.outbox, functools.partial(self._relay.send_due, self._route)),
            # On PostgreSQL, two transactions may each have left a free slot to the other.
            ("grant", due.queue, functools.partial(self._store.write, queue.grant, self._route.task_queue)),
            # In a deploy, a raised budget takes hold only once the last worker with the old one has left.
            ("budget", due.budget != self._budget, functools.partial(self._apply_budget, due.budget)),
            ("check", due.checks, self._check_turns),
            ("batches", self._since("batches") > BATCHES_EVERY, self._check_batches),
            ("clear", has_tombstones and time.time() > self._cleared_at + 2, self._clear_home),
            ("origins", has_secrets, functools.partial(origins.prune, settings, self._store)),
            ("prune", self._since("prune") > prune_every, self._prune),
        ]
        for name, is_due, chore in chores:
            if is_due and (name not in self._chores or self._chores[name].done()):
                self._chores[name], self._began_at[name] = asyncio.create_task(self._guarded(chore)), time.time()

    def _since(self, chore: str) -> float:
        return time.time() - self._began_at[chore]

    async def _guarded(self, chore: Callable[[], Awaitable[None]]) -> None:
        try:
            await chore()
        except PerdureError as error:
            logger.debug("A sweep was cut short: %s", error)
        except Exception:
            logger.exception("A sweep failed.")

    async def _rescue(self, worker_ids: list[str]) -> None:
        """Hand lost workers' calls on at once, where Temporal alone would wait for a heartbeat to time out.

        It only fails an attempt, as that timeout would. The receipts still decide what may run again.
        """

        async def rescue(turn_id: str) -> None:
            if await self._cluster.fail_attempts(turn_id, worker_ids):
                logger.info("Turn %s has lost its worker, and goes on with another.", turn_id)

        if worker_ids := await self._store.write(workers.claim_rescue, worker_ids):
            turn_ids = await self._store.read(turns.at_work, self._route)
            turn_ids += map(workflow_id, await self._store.read(store.batches.unfinished, self._route))
            for start in range(0, len(turn_ids), RESCUES_AT_ONCE):
                await asyncio.gather(*map(rescue, turn_ids[start : start + RESCUES_AT_ONCE]))

    async def _check_turns(self) -> None:
        """Start the accepted turns that have no workflow, and end those whose workflow has closed."""
        turn_ids = await self._store.write(turns.claim_checks, self._route.namespace_id, TURNS_A_QUESTION)
        running = await self._cluster.running_among(turn_ids)
        for turn_id in turn_ids:
            if turn_id not in running:
                await self._guarded(functools.partial(self._check, turn_id))

    async def _check(self, turn_id: str) -> None:
        if (state := await self._cluster.state(turn_id)) in _OPEN:
            return
        turn, _, last_event, *_ = await self._store.read(lists.one, turn_id)
        if state or turn.execution or last_event > 1:
            fate = state.name.lower().replace("_", " ") if state else "lost"
            error = f"Its workflow closed in Temporal ({fate}) before the turn had ended. The finished work is saved."
            await self._store.write(ending.end, turn_id, Ending(reason="failed", error=error))
        elif not turn.parent_id:  # or else its parent starts it
            await self._store.write(admission.start_again, turn_id)

    async def _check_batches(self) -> None:
        """Start the running batches that have no workflow, and stop those whose workflow has been terminated."""
        for id in await self._store.read(store.batches.unfinished, self._route, only_running=True):
            if (state := await self._cluster.state(workflow_id(id))) == WorkflowExecutionStatus.TERMINATED:
                await self._store.write(batches.stop, id)
            elif state not in _OPEN:
                await self._cluster.wake_batch(id, self._route.task_queue)

    async def _apply_budget(self, budget: float | None) -> None:
        await self._relay.resume_within_budget()
        self._budget = budget

    async def _clear_home(self) -> None:
        began = time.time()
        await self._relay.clear_home()
        self._cleared_at = began

    async def _prune(self) -> None:
        settings = self._services.settings
        await self._relay.resume_within_budget()
        while await self._store.write(retention.prune, 20) or await self._store.write(retention.delete_idle):
            await asyncio.sleep(0.05)
        await self._store.write(outbox.prune)
        await self._store.write(usage.prune_tokens)
        await origins.prune(settings, self._store)
        await snapshots.collect(settings, self._store)
        await asyncio.to_thread(tools.prune, settings, settings.event_retention)
