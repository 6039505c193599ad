"""The deployment as a whole, or all of one tenant."""

import asyncio
import time
from contextlib import suppress
from datetime import date

from perdure.client.operating import Operating
from perdure.errors import Conflict, InvalidRequest, NotFound
from perdure.store import (
    deletion,
    deliveries,
    sweep,
    tallies,
    turns,
    usage,
    workers,
)
from perdure.types.agents import Offers
from perdure.types.tenants import DailyUsage
from perdure.types.turns import (
    ServiceStatus,
    Status,
)
from perdure.worker import background


class Service(Operating):
    async def erase(self) -> None:
        """Stop this tenant's turns, and remove everything of theirs. If it is cut short, call it again."""
        if (tenant := self._store.tenant) is None:
            raise InvalidRequest("Only a tenant can be erased: client.tenant(name).erase().")
        while any(found := await self._store.read(deletion.next_to_erase, 100)):
            for turn_id in found[0]:
                with suppress(NotFound):  # another erasure is under way
                    await self.stop(turn_id)
            for conversation_id in found[1]:
                with suppress(NotFound, Conflict):  # it went with its parent, or a turn has just come
                    await self._store.write(deletion.delete_conversation, conversation_id)
        await self._janitor.clear_home()
        await self._janitor.clear_folder(tenant)
        await self._janitor.clear_histories(self._store)

    async def usage(self, *, since: date | None = None, until: date | None = None) -> list[DailyUsage]:
        """Tokens and cost by day, tenant and model. Days are by UTC, and both ends are included."""
        return await self._store.read(usage.report, since, until)

    async def status(self) -> ServiceStatus:
        return await self._store.read(turns.service_status, self._cluster.address, self._cluster.ui_url)

    async def offers(self) -> Offers | None:
        """The agents and tools that the live workers have. None if there is no worker to say."""
        found = await self._store.read(workers.catalogues, self.settings.task_queue)
        agents = {name: spec.description for each in found for name, spec in each.agents.items()}
        tools = sorted({name for each in found for name in each.tools})
        return Offers(agents=agents, tools=tools, models=list(self.settings.models)) if found else None

    async def tally(self) -> dict[tuple[Status, str], int]:
        """How many turns the store has of each status and reason."""
        return await self._store.read(tallies.read)

    async def check(self) -> None:
        """Raise `Unavailable` unless Temporal answers, and the store can be written and read."""
        await asyncio.gather(self._cluster.check(), self._store.check())

    async def ensure_worker(self, *, model: str | None = None) -> bool:
        """Start the home's background worker, unless a service takes the turns. Gives whether it is that worker."""
        if is_needed := not await self._store.read(workers.any_lasts):
            await background.start(self.settings, model)
        return is_needed

    async def has_work(self) -> bool:
        """Whether a turn of this task queue is unfinished, or a change of the last hour is undelivered."""
        is_idle = await self._store.read(sweep.is_idle, await self._route())
        return not is_idle or await self._store.read(deliveries.youngest) > time.time() - 3600
