"""The operator's commands: `serve`, `worker`, `status`, `ui`, `usage` and `tenants`."""

import asyncio
import gc
import logging
import socket
import sys
import webbrowser
from contextlib import AsyncExitStack, suppress
from datetime import date
from typing import Annotated

from cyclopts import App, Parameter, validators
from pydantic import TypeAdapter
from rich.table import Table

from perdure import logs, unfinished
from perdure.cli import hosting, screen, trust
from perdure.cli.hosting import Signalled, Signals
from perdure.cli.options import Json
from perdure.client import Client
from perdure.errors import InvalidRequest, SettingsError, Unavailable
from perdure.settings import Settings
from perdure.types.tenants import DailyUsage, as_csv
from perdure.worker import background

logger = logging.getLogger(__name__)

Port = Annotated[int, Parameter(validator=validators.Number(gte=0, lte=65535))]

tenants = App(name="tenants")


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
    if screen.can_ask():  # Whoever deploys a service has chosen its folder.
        trust.require()
    signals = Signals()
    settings = trust.settings(is_asked=False) if background_lock else Settings.load()
    if api and port and not settings.public_url:
        name = socket.getfqdn() if host in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host
        settings = settings.model_copy(update={"public_url": f"http://{name}:{port}"})
    logs.configure(settings)
    async with AsyncExitStack() as stack:
        with suppress(Signalled), signals.interruptible():
            client = await stack.enter_async_context(Client(settings, worker=worker, terminal=bool(background_lock)))
            if worker and not (background_lock or settings.has_cluster):  # nothing else would start it after a reboot
                await stack.enter_async_context(hosting.noted(client))
            stack.callback(asyncio.create_task(_log_changes(client)).cancel)
            if port is not None:
                from perdure.server import serving

                server = await stack.enter_async_context(serving(client, host, port, api=api))
                logger.info("%s at %s", "HTTP API" if api else "Health checks and metrics", server.url)
                if api:
                    # The link holds the token, and what is no terminal may be a log.
                    place = "the setting `token`" if settings.token else settings.home / "token"
                    link = server.console_url if sys.stdout.isatty() else f"{server.url} (the token is in {place})"
                    print(f"Console: {link}", flush=True)
            status = await client.status()
            logger.info("Temporal at %s, its UI at %s", status.temporal_address, status.temporal_ui_url or "no set URL")
            role = f"model {settings.model}" if worker else "no worker"
            logger.info("perdure is ready: task queue %s, %s", settings.task_queue, role)
            _calm_the_collector()
            if background_lock:

                async def is_needed() -> bool:
                    return background.is_kept_warm(settings) or await client.has_work()

                await background.stay(background_lock, is_needed, unfinished.Note(settings))
            else:
                await asyncio.Event().wait()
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
    """Make full collections rare and small, since one stalls every stream."""
    gc.freeze()
    gc.set_threshold(50_000)


async def status(*, json: Json = False) -> None:
    """Show what runs, and where."""
    async with hosting.connect() as client:
        await client.check()
        now, tally = await client.status(), await client.tally()
    waiting = [each.folder for each in unfinished.waiting()]
    if json:
        screen.as_json(now.model_dump(mode="json") | {"work_waits_in": [*waiting]})
        return
    held = [
        f"{number} {state}" + f" ({reason})" * bool(reason)
        for (state, reason), number in sorted(tally.items())
        if state in ("waiting", "paused")
    ]
    oldest = f", the oldest for {screen.duration(now.oldest_wait)}" * bool(now.pending)
    screen.fields(
        {
            "Temporal": now.temporal_address + " (embedded)" * (not client.settings.has_cluster),
            "Temporal UI": now.temporal_ui_url,
            "home": str(client.settings.home),
            "workers": f"{now.workers} on the task queue {client.settings.task_queue}",
            "running": f"{now.running} of {now.max_concurrent}"
            + ", but no worker carries them on" * bool(now.running and not now.workers),
            "pending": f"{now.pending} of {now.max_pending}{oldest}",
            "need a person": screen.text(", ".join(held), "yellow"),
            "undelivered": screen.text(
                f"{now.undelivered}. {now.delivery_error or ''}" * bool(now.undelivered), "yellow"
            ),
            "work waits in": screen.text(", ".join(waiting), "yellow"),
        }
    )
    if waiting:
        screen.offer({"carry it on": screen.command("service run")})


async def ui(
    turn: Annotated[str | None, Parameter(help="Open this turn's page.")] = None,
    /,
    *,
    no_browser: Annotated[bool, Parameter(help="Only print the link.")] = False,
) -> None:
    """Open the Temporal UI, and keep an embedded one up."""
    async with hosting.connect() as client:
        link = (await client.turn(turn) if turn else await client.status()).temporal_ui_url
        if link is None:
            raise SettingsError("perdure does not know where this cluster's UI is. Set PERDURE_TEMPORAL_UI_URL.")
        signals = Signals()
        screen.result(link)
        if not no_browser:
            await asyncio.to_thread(webbrowser.open, link)
        if not client.settings.has_cluster:
            screen.note("The embedded Temporal stays up until Ctrl-C.")
            with suppress(Signalled), signals.interruptible():
                await asyncio.Event().wait()


async def usage(
    *,
    tenant: Annotated[str | None, Parameter(help="Only this tenant's.")] = None,
    since: Annotated[date | None, Parameter(help="The first day, by UTC, such as 2026-01-31.")] = None,
    until: Annotated[date | None, Parameter(help="The last day.")] = None,
    json: Json = False,
    csv: Annotated[bool, Parameter(help="Print CSV.")] = False,
) -> None:
    """Show tokens and cost by day, tenant and model."""
    async with hosting.connect() as client:
        rows = await (client.tenant(tenant) if tenant else client).usage(since=since, until=until)
    if json:
        screen.result(TypeAdapter(dict[str, list[DailyUsage]]).dump_json({"items": rows}, ensure_ascii=True).decode())
    elif csv:
        screen.result(as_csv(rows).removesuffix("\n"))
    else:
        table = Table("day", "tenant", "model", "tokens in", "cached", "tokens out", "cost", box=None, pad_edge=False)
        for column in table.columns[3:]:
            column.justify = "right"
        for row in rows:
            counts = (f"{count:,}" for count in (row.prompt_tokens, row.cached_tokens, row.completion_tokens))
            cost = "unknown" if row.cost is None else f"${row.cost:,.4f}"
            table.add_row(*map(screen.text, (str(row.day), row.tenant or "", row.model, *counts, cost)))
        screen.out.print(table)


@tenants.command
async def erase(name: str, /, *, yes: Annotated[bool, Parameter(alias="-y", help="Do not ask first.")] = False) -> int:
    """Stop a tenant's turns, and remove everything of theirs for good.

    Args:
        name: The tenant.
    """
    async with hosting.connect() as client:
        tenant = client.tenant(name)
        if not yes:
            if not screen.can_ask():
                raise InvalidRequest("An erasure cannot be undone, and there is no terminal to ask at. Add --yes.")
            if screen.err.input(f"Erase everything of {name}, with its folder? Type its name: ").strip() != name:
                screen.note("Nothing was erased.")
                return 1
        had_any = await tenant.erase()
    done = "Erased. Temporal removes the histories within a minute or so."
    screen.result(done if had_any else f"Nothing is stored for {name}, so nothing was erased.")
    return 0
