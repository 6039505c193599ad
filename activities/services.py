"""What a worker brings to every activity: its credentials, its code, its connections and its caches."""

from dataclasses import dataclass, field

from cachetools import LRUCache

from perdure import logs
from perdure.provider import Models
from perdure.settings import Settings
from perdure.store import Store, blobs
from perdure.store.admission import Planner, Route
from perdure.tools import Toolbox
from perdure.types.payloads import Plan

PLANS = 1024


@dataclass(frozen=True)
class Services:
    settings: Settings
    store: Store
    toolbox: Toolbox
    models: Models
    planner: Planner
    route: Route
    searchable: bool
    deps: object
    worker_id: str
    _plans: LRUCache[str, Plan] = field(default_factory=lambda: LRUCache(PLANS))

    async def plan(self, hash: str) -> Plan:
        if (plan := self._plans.get(hash)) is None:
            plan = self._plans[hash] = Plan.model_validate_json(await self.store.read(blobs.get, hash))
        logs.bind(conversation_id=plan.conversation_id)
        return plan
