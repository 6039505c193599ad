"""Hands a lost worker's calls on at once, where Temporal alone would wait for a heartbeat to time out.

It only fails an attempt, as that timeout would. The receipts still decide what may run again.
"""

import asyncio
import logging
import time

from perdure.activities.services import Services
from perdure.cluster import Cluster
from perdure.store import sweep, workers

EVERY = 0.25
AT_ONCE = 16
TIME_TO_REPORT = 2.5
"""Seconds that the others get to report after an outage of the store, or of this process, before silence counts."""

logger = logging.getLogger(__name__)


class Rescuer:
    def __init__(self, services: Services, cluster: Cluster) -> None:
        self._services, self._cluster = services, cluster
        self._watching_since = self._looked_at = time.monotonic()

    async def look(self) -> None:
        services, store = self._services, self._services.store
        lost = await store.read(workers.to_rescue, services.route.task_queue)
        if time.monotonic() - self._looked_at > workers.LATE_AFTER:
            self._watching_since = time.monotonic()
        self._looked_at = time.monotonic()
        trusts_silence = self._looked_at - self._watching_since > TIME_TO_REPORT
        ids = [id for id, fate in lost.items() if id != services.worker_id and (fate == "dead" or trusts_silence)]
        if ids and (ids := await store.write(workers.claim_rescue, ids)):
            turn_ids = await store.read(sweep.at_work, services.route)
            for start in range(0, len(turn_ids), AT_ONCE):
                some = turn_ids[start : start + AT_ONCE]
                await asyncio.gather(*(self._rescue(turn_id, ids) for turn_id in some))
            self._looked_at = time.monotonic()

    async def _rescue(self, turn_id: str, worker_ids: list[str]) -> None:
        if await self._cluster.fail_attempts(turn_id, worker_ids):
            logger.info("Turn %s has lost its worker, and goes on with another.", turn_id)
