"""The commands that run until a signal drains them."""

import asyncio
import gc
import logging
from contextlib import AsyncExitStack, suppress
from typing import Annotated

from cyclopts import Parameter, validators

from perdure import logs
from perdure.cli import trust
from perdure.cli.signals import Signalled, Signals
from perdure.client import Client
from perdure.errors import Unavailable
from perdure.settings import Settings
from perdure.worker import background

logger = logging.getLogger(__name__)

Port = Annotated[int, Parameter(validator=validators.Number(gte=0, lte=65535))]


async def serve(*, host: str = "127.0.0.1", port: Port = 8321, no_worker: bool = False) -> None:
    """Run the HTTP API, a worker and any embedded parts.

    Args:
        host: The address to listen on.
        port: The port to listen on; 0 takes a free one.
        no_worker: Leave the turns to `perdure worker` processes.
    """
    await _run(host, port, api=True, worker=not no_worker)


async def worker(
    *,
    host: str = "127.0.0.1",
    port: Port | None = None,
    background_lock: Annotated[int | None, Parameter(show=False)] = None,
) -> None:
    """Run a worker alone.

    Args:
        host: The address for health checks and metrics.
        port: Serve /healthz, /readyz and /metrics on this port.
    """
    await _run(host, port, api=False, worker=True, background_lock=background_lock)


async def _run(host: str, port: int | None, *, api: bool, worker: bool, background_lock: int | None = None) -> None:
    trust.require()
    signals = Signals()
    settings = Settings.load()
    logs.configure(settings)
    async with AsyncExitStack() as stack:
        with suppress(Signalled), signals.interruptible():
            client = await stack.enter_async_context(Client(settings, worker=worker, terminal=bool(background_lock)))
            stack.callback(asyncio.create_task(_log_changes(client)).cancel)
            if port is not None:
                from perdure.server import serving

                server = await stack.enter_async_context(serving(client, host, port, api=api))
                logger.info("%s at %s", "HTTP API" if api else "Health checks and metrics", server.url)
                if api:
                    # The link holds the token, which must stay out of the log.
                    print(f"Console: {server.console_url}", flush=True)
            status = await client.status()
            logger.info("Temporal at %s, its UI at %s", status.temporal_address, status.temporal_ui_url or "no set URL")
            role = f"model {settings.model}" if worker else "no worker"
            logger.info("perdure is ready: task queue %s, %s", settings.task_queue, role)
            _calm_the_collector()
            await (background.stay(background_lock, client.has_work) if background_lock else asyncio.Event().wait())
        logger.info("Draining. Turns go on at the next worker. A second signal leaves at once.")
    logger.info("Drained.")


async def _log_changes(client: Client) -> None:
    after = "now"
    while True:
        with suppress(Unavailable):
            async for change in client.changes(after=after):
                turn, after = change.turn, change.id
                why = turn.end_reason or turn.pause_reason or ", ".join(each.tool for each in turn.approvals)
                logger.info("Change %s: %s %s (%s)", change.id, change.type, turn.id, why)
        await asyncio.sleep(1)


def _calm_the_collector() -> None:
    """A full collection stalls every stream. So skip what start-up made, and let a token's objects die young."""
    gc.freeze()
    gc.set_threshold(50_000)
