"""What a worker brings to every activity: its credentials, its code, its connections and its caches."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

from cachetools import LRUCache

from perdure import logs
from perdure.provider import Models
from perdure.settings import Settings
from perdure.store import Store, blobs
from perdure.store.admission import Planner, Route
from perdure.tools import Toolbox
from perdure.types.payloads import Plan

PLANS = 1024


class Outfitter(Protocol):
    """Opens what a turn needs beyond the worker's own."""

    async def services(self, own: "Services", origin: str) -> "Services": ...

    async def bubblewrap(self, setting: Path | None) -> Path: ...


@dataclass(frozen=True)
class Services:
    settings: Settings
    store: Store
    toolbox: Toolbox
    models: Models
    planner: Planner
    outfitter: Outfitter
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

    async def for_origin(self, origin: str | None) -> "Services":
        return await self.outfitter.services(self, origin) if origin else self

    async def for_turn(self, plan: Plan) -> "Services":
        """With the settings of the turn's terminal, if it had one, and the sandbox and rules that it pinned."""
        services = await self.for_origin(plan.origin)
        settings = services.settings
        pinned: dict[str, object] = {"deny": [*dict.fromkeys([*plan.deny, *settings.deny])]} if plan.deny else {}
        if plan.sandbox:
            pinned |= {"approval": "sandbox", "bwrap_binary": await self.outfitter.bubblewrap(settings.bwrap_binary)}
        elif settings.approval == "sandbox":
            pinned["approval"] = "ask"
        return replace(services, settings=settings.model_copy(update=pinned)) if pinned else services
