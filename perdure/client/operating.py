"""Acting on a turn: stopping, pausing, retrying, answering and steering it."""

import asyncio
import secrets
from collections.abc import Mapping
from typing import Any

from pydantic import JsonValue

from perdure import tools as toolkit
from perdure.client.checks import checked_id, checking
from perdure.client.turns import Turns
from perdure.errors import Conflict, InvalidRequest
from perdure.store import (
    admission,
    answers,
    ending,
    requests,
    steering,
    turns,
)
from perdure.text import digest
from perdure.types.payloads import ApproveSignal, Ending, Resume
from perdure.types.turns import (
    Answered,
    Command,
    Turn,
    TurnRequest,
)
from perdure.worker import origins


class Operating(Turns):
    async def stop(self, turn_id: str) -> bool:
        """End the turn and keep its work, with or without a worker. False if it had already ended."""
        if await self._store.read(turns.has_ended, turn_id):
            return False
        # The seal ends the running calls, so the workflow may hear of it late.
        outcome = await self._store.write(ending.end, turn_id, Ending(reason="stopped"), tell_workflow=True)
        if stopped := outcome.end_reason == "stopped":
            await asyncio.to_thread(toolkit.stop_commands, self.settings, turn_id)
        return stopped

    async def stop_command(self, turn_id: str, command_id: str) -> Command:
        """End one of `turn.commands`, and wait a few seconds for it to go."""
        await self._store.read(turns.has_ended, turn_id)
        return await asyncio.to_thread(toolkit.stop_command, self.settings, turn_id, command_id)

    async def shutdown(self, turn_id: str) -> Turn:
        """Ask the turn to pause once its running calls have finished."""
        await self._store.read(answers.pauses, turn_id)
        await self._signal(turn_id, "shutdown")
        return await self.turn(turn_id)

    async def resume(self, turn_id: str) -> Turn:
        """Go on from a pause, or call off a shutdown that has not yet taken hold."""
        return await self._resume(turn_id, None)

    async def retry(
        self,
        turn_id: str,
        *,
        from_step: int | None = None,
        message: str | None = None,
        model: str | None = None,
        max_steps: int | None = None,
        max_tokens: int | None = None,
        max_seconds: float | None = None,
        max_cost: float | None = None,
    ) -> Turn:
        """The turn that carries the work on: this one if it is paused, and a new one after a failure or a limit.

        With `from_step`, a new turn in a fork, with the files and messages as before that step, and then any `message`.
        """
        changes = {
            name: value
            for name, value in locals().items()
            if name.startswith(("model", "message", "max_")) and value is not None
        }
        with checking():
            checked = TurnRequest.model_validate({"message": "-", **changes}).model_dump(include=set(changes))
        if from_step is not None:
            route = await self._route()
            await self._lend_keys(turn_id)
            return await self.turn(await self._files(turn_id).retry(from_step, route, checked, self._planner))
        if message is not None:
            raise InvalidRequest("message: goes with from_step. To steer a turn, send it the message.")
        if (await self.turn(turn_id)).status != "paused":
            route = await self._route()
            await self._lend_keys(turn_id)
            return await self.turn(
                (await self._store.write(admission.retry, route, turn_id, checked, self._planner)).id
            )
        if checked.keys() - {"model"}:
            raise Conflict(f"Turn {turn_id!r} is paused, and keeps its limits. Retry it without new ones.")
        if checked:
            await self._store.write(requests.change_model, turn_id, checked["model"])
        return await self._resume(turn_id, checked.get("model"))

    async def approve(
        self,
        turn_id: str,
        approval_id: str,
        *,
        always: bool = False,
        arguments: Mapping[str, JsonValue] | None = None,
        by: str | None = None,
    ) -> Turn:
        """Let a call run, perhaps with other `arguments`. With `always`, so may the tool's later calls in this turn."""
        return await self._decide(turn_id, approval_id, approved=True, always=always, arguments=arguments, by=by)

    async def deny(
        self, turn_id: str, approval_id: str, reason: str | None = None, *, always: bool = False, by: str | None = None
    ) -> Turn:
        """Refuse a call. The model is told, with the reason."""
        return await self._decide(turn_id, approval_id, approved=False, reason=reason, always=always, by=by)

    async def answer(self, turn_id: str, key: str, value: JsonValue) -> Turn:
        """Give a question, or a tool's `Wait`, its result. An early answer is kept, and the first one stands."""
        with checking():
            given = Answered(key=key, value=value)
        await self._store.write(answers.answer, turn_id, given.key, given.value)
        return await self.turn(turn_id)

    async def send(self, turn_id: str, message: str, *, message_id: str | None = None) -> Turn:
        """Steer a turn. Gives the turn that has the message: a new one, if it came too late for this one.

        A message with the `message_id` of an earlier one to this turn is not delivered again.
        """
        with checking():
            text = TurnRequest(message=message).message
        key = digest(checked_id("message_id", message_id) or secrets.token_hex(8))[:16]
        await self._cluster.check()
        sent = await self._store.write(steering.send, turn_id, key, text)
        return await self.turn(sent if isinstance(sent, str) else turn_id)

    async def _decide(self, turn_id: str, key: str, **answer: Any) -> Turn:
        with checking():
            given = ApproveSignal(**answer).resolving(key)
        await self._store.write(answers.approve, turn_id, given)
        return await self.turn(turn_id)

    async def _resume(self, turn_id: str, model: str | None) -> Turn:
        pauses = await self._store.read(answers.pauses, turn_id)
        await self._lend_keys(turn_id)
        await self._signal(turn_id, "resume", *([Resume(model=model)] if model else []))
        await self._store.write(answers.resume, pauses, model)
        return await self.turn(turn_id)

    async def _signal(self, turn_id: str, name: str, *args: object) -> None:
        if not await self._cluster.signal(turn_id, name, *args):
            raise Conflict(f"Turn {turn_id!r} has no running workflow: it has just ended, or has yet to start.")

    async def _lend_keys(self, turn_id: str) -> None:
        if self._is_terminal and (origin := (await self.request_of(turn_id)).origin):
            origins.lend_keys(self.settings, origin)
