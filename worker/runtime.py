"""All that runs beside a Temporal worker to make it a perdure worker, whether the worker is ours or a team's own."""

import asyncio
import functools
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from perdure.activities import Activities
from perdure.activities.services import Services
from perdure.cluster import Cluster
from perdure.errors import SettingsError, Unavailable
from perdure.provider import Endpoint, ProviderError
from perdure.settings import EMBEDDED, OPENAI_URL, Settings
from perdure.store import Store, workers
from perdure.store.admission import Route
from perdure.tools import Tool, Toolbox
from perdure.worker import embedded, planning, sweeper

DEFAULT_WINDOW = 128_000


class Runtime:
    def __init__(self, settings: Settings, tools: Sequence[Tool]) -> None:
        self.settings = settings
        self.activities = Activities()
        self.draining = False
        self._toolbox = Toolbox(settings, tools)

    @asynccontextmanager
    async def running(self, store: Store, cluster: Cluster, parts: embedded.Parts) -> AsyncIterator[Services]:
        settings = self.settings
        async with AsyncExitStack() as stack:
            endpoint = await open_endpoint(settings, parts)
            stack.push_async_callback(endpoint.aclose)
            stack.push_async_callback(self._toolbox.aclose)
            await self._toolbox.start()
            window = embedded.CONTEXT_TOKENS if settings.model == EMBEDDED else DEFAULT_WINDOW
            services = Services(
                settings=settings,
                store=store,
                toolbox=self._toolbox,
                endpoint=endpoint,
                planner=functools.partial(planning.plan, settings, self._toolbox, window),
                route=Route(await cluster.check(), settings.task_queue),
                searchable=await cluster.is_searchable(),
            )
            self.activities.connect(services)
            stack.enter_context(workers.living(settings.home, services.worker_id))
            await self.report(services)
            await sweeper.take_over(services, cluster)
            chores = [
                asyncio.create_task(each) for each in (self._beat(services), sweeper.sweep_forever(services, cluster))
            ]
            try:
                yield services
                await self.activities.tools.finish()
            finally:
                for chore in chores:
                    chore.cancel()
                await asyncio.wait(chores)
                with suppress(Unavailable):
                    await store.write(workers.leave, services.worker_id)

    async def report(self, services: Services) -> None:
        with suppress(Unavailable):
            await services.store.write(
                workers.beat, services.worker_id, self.settings.task_queue, draining=self.draining
            )

    async def _beat(self, services: Services) -> None:
        while True:
            await asyncio.sleep(workers.BEAT)
            await self.report(services)


async def open_endpoint(settings: Settings, parts: embedded.Parts) -> Endpoint:
    if not settings.workspace.is_dir():
        raise SettingsError(f"The workspace {settings.workspace} is not a folder. Make it, or set PERDURE_WORKSPACE.")
    await require_model(settings)
    if settings.model == EMBEDDED:
        return Endpoint(settings.model_copy(update={"base_url": None, "api_key": None}), await parts.model())
    return Endpoint(settings, settings.base_url or OPENAI_URL)


async def require_model(settings: Settings) -> None:
    """Someone who has set up an endpoint, a key or a cluster does not want a toy model by default."""
    if "model" in settings.model_fields_set or not (settings.base_url or settings.api_key or settings.has_cluster):
        return
    offer = ""
    if settings.base_url:
        endpoint = Endpoint(settings, settings.base_url)
        try:
            models = await endpoint.models()
            offer = f" The endpoint has: {', '.join(models[:50]) or 'no models'}{', …' * (len(models) > 50)}."
        except ProviderError as error:
            offer = f" The endpoint's models could not be listed: {error}"
        finally:
            await endpoint.aclose()
    raise SettingsError(f"No model is set. Set PERDURE_MODEL to a model's name, or to `embedded`.{offer}")
