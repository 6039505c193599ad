"""How a turn stands when a command leaves it: the answer, what to do next, and the exit code."""

from __future__ import annotations

import perdure
from perdure.cli import calls, screen
from perdure.cli.prose import Prose
from perdure.text import headline
from perdure.types.messages import Usage
from perdure.types.turns import Status, Turn

EXIT_CODES: dict[Status, int] = {"completed": 0, "failed": 1, "paused": 3, "waiting": 3, "stopped": 130}


def answer(turn: Turn) -> None:
    if turn.answer is not None and screen.stdout.isatty():
        screen.out.print("", Prose(turn.answer), "")
    elif turn.answer is not None:
        screen.result(turn.answer.removesuffix("\n"))


def explain(turn: Turn) -> None:
    """Why the turn has no answer."""
    match turn.status:
        case "stopped" if turn.started_at is None:
            screen.note("■ Stopped before it began.", "yellow")
        case "stopped":
            screen.note("■ Stopped. The work so far is kept.", "yellow")
        case "failed":
            screen.note(f"✗ The turn ended ({turn.end_reason}). {turn.error or ''}", "red")
        case "paused":
            screen.note(f"‖ The turn is paused ({turn.pause_reason}). {turn.error or ''}", "yellow")
            if turn.next_retry_at:
                screen.note(f"While a worker runs, it tries again by itself at {turn.next_retry_at.astimezone():%X}.")
        case "waiting":
            screen.note(f"‖ The turn is waiting for an {'approval' if turn.approvals else 'answer'}.", "yellow")


async def next_steps(client: perdure.Client, turn: Turn) -> None:
    attach = {"then follow it": screen.command("turns attach", turn.id)}
    if turn.status == "waiting":
        for approval in turn.approvals:
            screen.err.print(await calls.whole(client, turn.id, approval))
            screen.offer(
                {verb: screen.command(f"turns {verb}", turn.id, approval.id) for verb in ("approve", "deny")} | attach
            )
        for question in turn.questions:
            screen.err.print(calls.question(question))
            screen.offer({"answer": f"{screen.command('turns answer', turn.id, question.key)} VALUE"} | attach)
    elif turn.pause_reason == "shutdown":
        screen.offer({"resume": screen.command("turns resume", turn.id)} | attach)
    elif turn.status == "paused" or (turn.status == "failed" and not turn.ephemeral and not turn.parent_id):
        screen.offer({"retry": screen.command("turns retry", turn.id)} | attach)
    elif turn.followed_by:
        screen.note("A message came too late for this turn, and became the next one.")
        screen.offer({"follow it": screen.command("turns attach", turn.followed_by)})


def loose_ends(turn: Turn) -> None:
    for late in turn.late_results:
        screen.note(f"A {late.tool} call finished late ({late.outcome}): {headline(late.content, 200)}", "yellow")
    for each in turn.commands:
        if each.running:
            screen.note(f"In the background: {headline(each.command)}", "yellow")
            screen.offer({"its log": each.log, "stop it": screen.command("turns stop-command", turn.id, each.id)})


def cost(turn: Turn) -> str:
    took = f"{screen.duration((turn.ended_at - turn.created_at).total_seconds())} · " if turn.ended_at else ""
    return took + tokens(turn.usage)


def tokens(usage: Usage) -> str:
    cached = f" ({usage.cached_tokens:,} cached)" * bool(usage.cached_tokens)
    dollars = "" if usage.cost is None else f" · {_dollars(usage.cost)}"
    return f"{usage.prompt_tokens:,} tokens in{cached}, {usage.completion_tokens:,} out{dollars}"


def _dollars(cost: float) -> str:
    return "<$0.0001" if 0 < cost < 0.0001 else f"${cost:,.{4 if cost < 1 else 2}f}"
