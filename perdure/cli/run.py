"""`perdure run`."""

import asyncio
from contextlib import AsyncExitStack

from pydantic import ValidationError

from perdure.cli import hosting, options, screen, watching
from perdure.cli.options import Continued, Json, MaxSeconds, MaxSteps, MaxTokens, Model, Yes
from perdure.cli.signals import Signals
from perdure.errors import InvalidRequest, SettingsError, explain
from perdure.types.turns import TurnRequest


def run(
    task: str,
    /,
    *,
    conversation: Continued = None,
    turn_id: str | None = None,
    key: str | None = None,
    ephemeral: bool = False,
    yes: Yes = False,
    detach: bool = False,
    json: Json = False,
    model: Model = None,
    max_steps: MaxSteps = None,
    max_tokens: MaxTokens = None,
    max_seconds: MaxSeconds = None,
) -> int:
    """Run one turn, and print its answer.

    Args:
        task: What to do; `-` reads it from stdin.
        turn_id: Makes the command safe to repeat: the same id gives the same turn.
        key: Conversations with the same key share a provider's cache.
        ephemeral: Read the conversation, and save nothing.
        detach: Leave the turn to a running worker, and print its id.
    """
    # Checked first, so that a wrong request does not wait for Temporal or for a model's download.
    try:
        request = TurnRequest(
            message=options.message(task),
            conversation_id=conversation,
            turn_id=turn_id,
            conversation_key=key,
            source="cli",
            ephemeral=ephemeral,
            approval="auto" if yes else None,
            model=model,
            max_steps=max_steps,
            max_tokens=max_tokens,
            max_seconds=max_seconds,
        )
    except ValidationError as error:
        raise InvalidRequest(f"{explain(error)}.") from None
    return asyncio.run((_detach if detach else _stay)(request, json))


async def _stay(request: TurnRequest, json: bool) -> int:
    signals = Signals()
    async with AsyncExitStack() as stack:
        with signals.interruptible():
            client = await stack.enter_async_context(hosting.working(model=request.model))
        return await watching.watch(client, await client.start(**request.model_dump()), signals, json=json)


async def _detach(request: TurnRequest, json: bool) -> int:
    async with hosting.connect() as client:
        if not (await client.status()).workers:
            raise SettingsError(
                "No worker is running, so the turn was not started. Start one with `perdure serve`; then --detach "
                "prints an id that `perdure turns attach` follows."
            )
        turn = await client.start(**request.model_dump())
    if json:
        screen.as_json(turn)
    else:
        screen.result(turn.id)
    screen.offer({"follow it": screen.command("turns attach", turn.id)})
    return 0
