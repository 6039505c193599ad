"""All that runs beside a Temporal worker to make it a perdure worker, whether the worker is ours or a team's own."""

import asyncio
import dataclasses
import functools
import logging
import pkgutil
import secrets
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from datetime import timedelta
from importlib.metadata import version
from typing import Any

from cachetools import LRUCache
from temporalio.worker import Worker

from perdure import embedded
from perdure.activities import Activities
from perdure.activities.services import Services
from perdure.errors import SettingsError, Unavailable
from perdure.provider import Models, ProviderError
from perdure.settings import EMBEDDED, Settings
from perdure.store import turns, workers
from perdure.store.turns import Route
from perdure.text import redact
from perdure.tools import Agent, Tool, Toolbox
from perdure.tools.base import describe
from perdure.tools.mcp import read_servers
from perdure.tools.shell.sandbox import find_bubblewrap
from perdure.tools.toolbox import make_importable
from perdure.types.payloads import HEARTBEAT_EVERY
from perdure.worker import origins, planning
from perdure.worker.relay import Relay
from perdure.worker.sweep import Sweep
from perdure.workflows import Turn
from perdure.workflows.batch import BatchWorkflow
from perdure.workflows.schedule import Occurrence
from perdure.workflows.state import SIDE_BY_SIDE

_TIMEOUTS = {"stall_timeout", "first_delta_timeout"}
logger = logging.getLogger(__name__)


class Runtime:
    def __init__(
        self,
        settings: Settings,
        tools: Sequence[Tool],
        agents: Sequence[Agent[Any]],
        deps: object,
        *,
        for_terminal: bool = False,
    ) -> None:
        self.settings = settings
        self.activities = Activities()
        self._worker_id = secrets.token_hex(8)
        self._for_terminal = for_terminal
        self._load = functools.partial(Toolbox, tools=tools, agents=agents)
        self._toolbox = self._load(settings)
        planning.check_hooks(settings, self._toolbox)
        self._deps = _load_deps(settings) if deps is None else deps

    def identity(self, given: str) -> str:
        """The worker's name in Temporal ends in its id, by which another finds its calls if it is lost."""
        return f"{given} {self._worker_id}"

    @asynccontextmanager
    async def hosted(self, relay: Relay, parts: embedded.Parts) -> AsyncIterator[tuple[Services, list[str]]]:
        """Run perdure's own Temporal worker, tuned to recover quickly. Yield its services, and the turns it found."""
        settings, cluster = self.settings, relay.cluster
        picked_up = await relay.store.read(turns.under_way, Route(await cluster.check(), settings.task_queue))
        async with self.running(relay, parts) as services:
            worker = Worker(
                cluster.client,
                task_queue=settings.task_queue,
                identity=self.identity(cluster.client.identity),
                build_id=f"perdure {version('perdure')}",  # the default hashes every loaded module
                workflows=[Turn, BatchWorkflow, Occurrence],
                activities=self.activities.definitions(),
                # The store's slots bound the work. Temporal's must never be the tighter bound.
                max_concurrent_activities=min(settings.max_concurrent * SIDE_BY_SIDE + 100, 100_000),
                max_cached_workflows=min(max(1000, 2 * settings.max_concurrent), 100_000),
                # A task's timeout runs while it waits for this process, so the rest wait in Temporal.
                max_concurrent_workflow_tasks=32,
                # A dead worker's turns wait this long before another may take them.
                sticky_queue_schedule_to_start_timeout=timedelta(seconds=1),
                max_heartbeat_throttle_interval=HEARTBEAT_EVERY,
                graceful_shutdown_timeout=timedelta(seconds=settings.shutdown_grace),
            )
            if picked_up:
                logger.info("Picking up the turns under way (%d): %s", len(picked_up), ", ".join(picked_up[:20]))
            async with worker:
                try:
                    yield services, picked_up
                finally:
                    self._sweep.draining = True
                    reporting = asyncio.create_task(self._sweep.report())
            await reporting

    @asynccontextmanager
    async def running(self, relay: Relay, parts: embedded.Parts) -> AsyncIterator[Services]:
        settings, store = self.settings, relay.store
        async with AsyncExitStack() as stack:
            terminals = Terminals(settings, self._load, parts, stack, for_terminal=self._for_terminal)
            relay.settings_of = terminals.settings
            if settings.approval == "sandbox":
                await asyncio.to_thread(find_bubblewrap, settings.bwrap_binary)
            models = await open_models(settings, parts)
            stack.push_async_callback(models.aclose)
            stack.push_async_callback(self._toolbox.aclose)
            await self._toolbox.start()
            services = Services(
                settings=settings,
                store=store,
                toolbox=self._toolbox,
                models=models,
                planner=planning.Planner(settings, self._toolbox, models),
                of_terminal=terminals.services,
                route=Route(await relay.cluster.check(), settings.task_queue),
                searchable=await relay.cluster.find_search_attributes(),
                deps=self._deps,
                worker_id=self._worker_id,
            )
            self.activities.connect(services)
            keys = origins.key_marks(settings)
            presence = workers.Presence(
                for_terminal=self._for_terminal, keys=keys, task_queue=settings.task_queue, outlets=settings.outlets
            )
            stack.enter_context(workers.living(settings.home, services.worker_id, presence))
            sweep = self._sweep = Sweep(services, relay)
            await sweep.report()
            await sweep.take_over()
            sweeping = asyncio.create_task(sweep.run())
            try:
                yield services
                await self.activities.tools.finish()
            finally:
                sweeping.cancel()
                await asyncio.wait([sweeping])
                await relay.last_call(services.route)
                with suppress(Unavailable):
                    await store.write(workers.leave, services.worker_id)
                    origins.let_go(settings)
                    await origins.prune(settings, store)


class Terminals:
    """Opens the settings, tools and models of each turn's terminal. Those with the same share them."""

    def __init__(
        self,
        settings: Settings,
        load: Callable[[Settings], Toolbox],
        parts: embedded.Parts,
        stack: AsyncExitStack,
        *,
        for_terminal: bool,
    ) -> None:
        self._settings, self._load, self._parts, self._stack = settings, load, parts, stack
        self._for_terminal, self._since = for_terminal, time.time()
        model = settings.model if "model" in settings.model_fields_set else None
        self._for_the_rest = Settings.load(model=model) if settings.is_terminal else settings
        """A terminal's worker also takes a service's turns, which must get nothing that is the user's alone."""
        self._toolboxes: dict[str, Toolbox] = {}
        self._models: dict[str, Models] = {}
        self._services: LRUCache[tuple[str | None, float], Services] = LRUCache(256)
        self._opening = asyncio.Lock()

    def settings(self, origin: str | None) -> Settings:
        if origin is None:
            return self._for_the_rest
        return origins.settings_of(origin, self._settings, since=self._since, for_terminal=self._for_terminal)

    async def services(self, own: Services, origin: str | None) -> Services:
        version = (origin, origins.lent_at(self._settings, origin) if origin else 0)
        if version not in self._services:
            async with self._opening:
                self._services[version] = await self._open(own, self.settings(origin))
        return self._services[version]

    async def _open(self, own: Services, settings: Settings) -> Services:
        if not self._models:
            self._toolboxes[_tools_of(own.settings)], self._models[_models_of(own.settings)] = own.toolbox, own.models
        if (toolbox := self._toolboxes.get(_tools_of(settings))) is None:
            toolbox = self._toolboxes[_tools_of(settings)] = self._load(settings)
            self._stack.push_async_callback(toolbox.aclose)
            await toolbox.start()
        if (models := self._models.get(_models_of(settings))) is None:
            models = self._models[_models_of(settings)] = await open_models(settings, self._parts)
            self._stack.push_async_callback(models.aclose)
        planning.check_hooks(settings, toolbox)
        planner = planning.Planner(settings, toolbox, models)
        deps = own.deps if settings.deps == own.settings.deps else _load_deps(settings)
        return dataclasses.replace(own, settings=settings, toolbox=toolbox, models=models, planner=planner, deps=deps)


def _load_deps(settings: Settings) -> object:
    if settings.deps is None:
        return None
    make_importable(settings.folder, settings.started_in)
    try:
        return pkgutil.resolve_name(settings.deps)
    except (Exception, SystemExit) as error:
        why = redact(describe(error), settings.secrets)
        raise SettingsError(f"deps: cannot load {settings.deps!r}, which is to be `module:name`: {why}") from None


def _tools_of(settings: Settings) -> str:
    files = [str(settings.folder / source) if source.endswith(".py") else source for source in settings.tools]
    servers = {name: each.model_dump() for name, each in read_servers(settings).items()}
    adds = bool(servers) and settings.adds_built_in_tools
    return repr((files, settings.builtin_tools, adds, bool(settings.allowed_hosts), servers, settings.agents))


def _models_of(settings: Settings) -> str:
    return settings.model_dump_json(include=origins.MODEL | _TIMEOUTS)


async def open_models(settings: Settings, parts: embedded.Parts) -> Models:
    if not settings.workspace.is_dir():
        raise SettingsError(f"The workspace {settings.workspace} is not a folder. Make it, or set PERDURE_WORKSPACE.")
    await require_model(settings)
    if settings.model == EMBEDDED:
        return Models(settings, embedded_url=await parts.model(), embedded_window=embedded.CONTEXT_TOKENS)
    return Models(settings)


async def require_model(settings: Settings) -> None:
    """Someone who has set up an endpoint, a key or a cluster does not want a toy model by default."""
    if "model" in settings.model_fields_set or not (
        settings.base_url or settings.api_key or settings.api_key_command or settings.models or settings.has_cluster
    ):
        return
    offer = f" Your tables name: {', '.join(settings.models)}." * bool(settings.models)
    if settings.base_url:
        endpoint = Models(settings)
        try:
            models = await endpoint.offered(settings.model)
            offer = f" The endpoint has: {', '.join(models[:50]) or 'no models'}{', …' * (len(models) > 50)}."
        except ProviderError as error:
            offer = f" The endpoint's models could not be listed: {error}"
        finally:
            await endpoint.aclose()
    raise SettingsError(f"No model is set. Set PERDURE_MODEL to a model's name, or to `embedded`.{offer}")
