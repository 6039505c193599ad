"""Staying with one turn until it ends or needs somebody who is not here: the body of `run` and `attach`."""

from __future__ import annotations

from contextlib import nullcontext, suppress
from signal import SIGINT

from rich.live import Live

import perdure
from perdure.cli import asking, hosting, outcome, screen
from perdure.cli.following import Follower, first_of
from perdure.cli.signals import Signalled, Signals
from perdure.types.turns import Turn


async def watch(client: perdure.Client, turn: Turn, signals: Signals, *, json: bool) -> int:
    """Gives the exit code."""
    screen.note(f"turn {turn.id} · conversation {turn.conversation_id}")
    if turn.temporal_ui_url:
        screen.note(turn.temporal_ui_url)
    unattended = turn.status in ("queued", "running") and await hosting.warn_if_no_worker(client, turn.id)
    follower = Follower(client, turn.id, has_workers=not unattended)
    try:
        with signals.interruptible():
            turn = await _follow(client, follower)
    except Signalled as signalled:
        if signalled.number != SIGINT:
            screen.note("Leaving. The turn is not stopped: it goes on at the next worker.", "yellow")
            screen.offer({"follow it": screen.command("turns attach", turn.id)})
            raise
        await client.stop(turn.id)
        turn = await follower.settle()
    if json:
        screen.as_json(turn)
    else:
        outcome.answer(turn)
    outcome.explain(turn)
    outcome.next_steps(turn, client.settings.workspace)
    if turn.end_reason:
        screen.note(outcome.cost(turn))
    return outcome.EXIT_CODES[turn.status]


async def _follow(client: perdure.Client, follower: Follower) -> Turn:
    while True:
        live = Live(follower.story, console=screen.err, transient=True, refresh_per_second=10, redirect_stdout=False)
        with live if screen.err.is_interactive else nullcontext():
            turn = await follower.settle()
        if not (turn.status == "waiting" and asking.can_ask()):
            return turn
        try:
            with suppress(perdure.Conflict):  # it was answered or stopped elsewhere, a moment sooner
                await first_of(asking.ask(client, turn), follower.moved_on(turn))
        except EOFError:
            return turn
