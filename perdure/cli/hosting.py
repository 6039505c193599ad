"""A command's client, and the worker that `run`, `chat` and `attach` host on embedded Temporal."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

import perdure
from perdure import logs
from perdure.cli import screen
from perdure.settings import Settings

_QUIET_DRAIN = 2


def connect() -> perdure.Client:
    """A client with no worker, so it starts no model call and no tool."""
    settings = Settings.load()
    logs.configure(settings, logging.WARNING)
    return perdure.Client(settings)


async def with_worker(stack: AsyncExitStack, client: perdure.Client, model: str | None) -> perdure.Client:
    """A client that hosts a worker until `stack` is closed, or `client` itself if the work is for other workers."""
    if client.settings.has_cluster or await _would_mislead(client):
        return client
    host = await stack.enter_async_context(_explaining_drain(perdure.Client(Settings.load(model=model), worker=True)))
    if host.picked_up:
        shown = ", ".join(host.picked_up[:5]) + ", …" * (len(host.picked_up) > 5)
        screen.note(f"Picking up {screen.count(len(host.picked_up), 'turn')} that had no worker: {shown}")
    return host


async def warn_if_no_worker(client: perdure.Client, turn_id: str) -> bool:
    """Whether there is none."""
    if missing := not (await client.status()).workers:
        say_no_worker(client, turn_id)
    return missing


def say_no_worker(client: perdure.Client, turn_id: str) -> None:
    screen.note("No worker is running, so nothing goes on until one starts.", "yellow")
    attach = "follow the turn" if client.settings.has_cluster else "run the turn here"
    screen.offer({attach: screen.command("turns attach", turn_id), "start a worker": screen.command("serve")})


async def _would_mislead(client: perdure.Client) -> bool:
    """With no model set, ours would be the embedded one, and would take turns from a worker that has a real one."""
    from perdure.worker.embedded import Parts

    if "model" in client.settings.model_fields_set or not (await client.status()).workers:
        return False
    return not any(name.startswith("ollama") for name in Parts(client.settings).running())


@asynccontextmanager
async def _explaining_drain(client: perdure.Client) -> AsyncIterator[perdure.Client]:
    explanation = "Letting this worker's calls finish. Ctrl-C twice leaves at once, and loses nothing that is stored."
    async with AsyncExitStack() as after_drain, client:
        try:
            yield client
        finally:
            after_drain.callback(asyncio.get_running_loop().call_later(_QUIET_DRAIN, screen.note, explanation).cancel)
