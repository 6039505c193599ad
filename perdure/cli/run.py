"""`perdure run`."""

from __future__ import annotations

import asyncio
from contextlib import AsyncExitStack

from pydantic import ValidationError

import perdure
from perdure.cli import continuing, following, hosting, options, screen, trust
from perdure.cli.options import (
    Attach,
    Continued,
    Json,
    Latest,
    MaxCost,
    MaxSeconds,
    MaxSteps,
    MaxTokens,
    Model,
    Sandbox,
    Yes,
)
from perdure.cli.signals import Signals
from perdure.errors import InvalidRequest, explain
from perdure.types.turns import Turn, TurnRequest


def run(
    task: str,
    /,
    *,
    attach: Attach = None,
    conversation: Continued = None,
    latest: Latest = False,
    turn_id: str | None = None,
    key: str | None = None,
    ephemeral: bool = False,
    yes: Yes = False,
    sandbox: Sandbox = False,
    detach: bool = False,
    isolated: options.Isolated = False,
    json: Json = False,
    agent: options.AgentName = None,
    model: Model = None,
    max_steps: MaxSteps = None,
    max_tokens: MaxTokens = None,
    max_seconds: MaxSeconds = None,
    max_cost: MaxCost = None,
) -> int:
    """Run one turn, and print its answer.

    Args:
        task: What to do; `-` reads it from stdin.
        turn_id: Makes the command safe to repeat: the same id gives the same turn.
        key: Conversations with the same key share a provider's cache.
        ephemeral: Read the conversation, and save nothing.
        detach: Leave the turn to a worker, starting one in the background if need be, and print its id.
    """
    # Checked first, so that a wrong request does not wait for Temporal or for a model's download.
    continuing.check(conversation, latest)
    try:
        request = TurnRequest(
            message=options.message(task),
            attachments=options.attachments(attach),
            conversation_id=conversation,
            turn_id=turn_id,
            conversation_key=key,
            source="cli",
            ephemeral=ephemeral,
            isolated=isolated,
            approval=options.approval(yes, sandbox),
            agent=agent,
            model=model,
            max_steps=max_steps,
            max_tokens=max_tokens,
            max_seconds=max_seconds,
            max_cost=max_cost,
        )
    except ValidationError as error:
        raise InvalidRequest(f"{explain(error)}.") from None
    trust.require()
    if sandbox:
        hosting.check_sandbox()
    return asyncio.run((_detach if detach else _stay)(request, latest, json))


async def _start(client: perdure.Client, request: TurnRequest, latest: bool) -> Turn:
    chosen = await continuing.choose(client, request.conversation_id, latest)
    return await client.start(**request.model_copy(update={"conversation_id": chosen}).choices())


async def _stay(request: TurnRequest, latest: bool, json: bool) -> int:
    signals = Signals(detaches=True)
    async with AsyncExitStack() as stack:
        with signals.interruptible():
            client = await stack.enter_async_context(hosting.working(model=request.model))
        return await following.follow(client, await _start(client, request, latest), signals, json=json)


async def _detach(request: TurnRequest, latest: bool, json: bool) -> int:
    async with hosting.connect() as client:
        await client.ensure_worker(model=request.model)  # first, so that one which cannot start leaves no turn behind
        turn = await _start(client, request, latest)
        await client.ensure_worker(model=request.model)  # again, since an idle one may have left meanwhile
    if json:
        screen.as_json(turn)
    else:
        screen.result(turn.id)
    screen.offer({"follow it": screen.command("turns attach", turn.id)})
    return 0
