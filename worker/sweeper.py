"""Mends what a crash between two writes leaves behind. Every worker sweeps, and they share the work out."""

import asyncio
import logging
import time

from temporalio.client import WorkflowExecutionStatus

from perdure import tools
from perdure.activities.services import Services
from perdure.cluster import Cluster
from perdure.errors import PerdureError
from perdure.store import deletion, ending, upkeep
from perdure.types.payloads import Ending

EVERY = 2
TURNS_A_SWEEP = 20
PRUNE_EVERY = 600
_OPEN = (WorkflowExecutionStatus.RUNNING, WorkflowExecutionStatus.CONTINUED_AS_NEW)

logger = logging.getLogger(__name__)


async def sweep_forever(services: Services, cluster: Cluster) -> None:
    pruned_at = 0.0
    while True:
        try:
            for suspect in await services.store.write(upkeep.suspects, services.route.namespace_id, TURNS_A_SWEEP):
                await _check(services, cluster, suspect)
            if time.time() - pruned_at > min(PRUNE_EVERY, services.settings.event_retention):
                await _prune(services)
                pruned_at = time.time()
        except PerdureError as error:
            logger.debug("A sweep was cut short: %s", error)
        except Exception:
            logger.exception("A sweep failed.")
        await asyncio.sleep(EVERY)


async def _check(services: Services, cluster: Cluster, suspect: upkeep.Suspect) -> None:
    state = await cluster.state(suspect.id)
    if state in _OPEN:
        return
    if state is None and not suspect.has_started:
        if not suspect.is_child:  # its parent starts it
            await services.store.write(upkeep.start_again, suspect.id)
        return
    fate = state.name.lower().replace("_", " ") if state else "lost"
    error = f"Its workflow closed in Temporal ({fate}) before the turn had ended. The finished work is saved."
    await services.store.write(ending.end, suspect.id, Ending(reason="failed", error=error))


async def _prune(services: Services) -> None:
    while await services.store.write(deletion.prune, 20):
        await asyncio.sleep(0.05)
    await asyncio.to_thread(tools.prune, services.settings, services.settings.event_retention)
