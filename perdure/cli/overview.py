"""`perdure status` and `perdure ui`."""

import asyncio
import webbrowser
from contextlib import suppress
from typing import Annotated

from cyclopts import Parameter

from perdure.cli import hosting, screen
from perdure.cli.options import Json
from perdure.cli.signals import Signalled, Signals
from perdure.errors import SettingsError


async def status(*, json: Json = False) -> None:
    """Show what runs, and where."""
    async with hosting.connect() as client:
        await client.check()
        now, tally = await client.status(), await client.tally()
    if json:
        screen.as_json(now)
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
        }
    )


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
