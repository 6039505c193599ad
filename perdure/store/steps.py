"""A step's model call: its request, its attempts, and the receipt for its reply."""

import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from perdure.errors import Conflict
from perdure.store import conversations, log, receipts, requests, steering, transcript
from perdure.store.schema import ConversationRow, ReceiptRow, StepRow, TurnRow
from perdure.store.transaction import Transaction
from perdure.text import cut
from perdure.types.events import Event, Frames, custom
from perdure.types.messages import Message, Usage
from perdure.types.payloads import INLINE_CHARS, Call, ModelCall, Plan, Reply, inline_limit


class Superseded(Conflict):
    """A newer attempt at this model call has begun."""


@dataclass(frozen=True)
class Attempt:
    """Leave to ask the model, and what to ask."""

    turn_id: str
    iteration: int
    message_id: str
    plan: Plan
    conversation_id: str
    cache_scope: str
    head: str | None
    failures: int
    failing_since: float | None


class Verdict(NamedTuple):
    """What the worker that got a reply made of one of its tool calls."""

    kind: Literal["read", "write", "sleep", "delegate"]
    approval: Literal["auto", "ask", "operator"] = "auto"
    refusal: str | None = None


@dataclass(frozen=True)
class Answered:
    message: Message
    verdicts: Sequence[Verdict]
    cut_off: bool
    usage: Usage
    prompt_tokens: int
    """Estimated, where the provider reports no usage."""


def open_attempt(tx: Transaction, turn_id: str, call: ModelCall) -> Reply | Attempt:
    """The stored reply, if there is one. Otherwise a new attempt, which withdraws the one before it."""
    turn = tx.live_turn(turn_id)
    step = reach(tx, turn, call)
    if step.reply:
        return Reply.model_validate_json(step.reply)
    step.head = transcript.append(tx, turn.family, step.head, steering.take(tx, turn))
    return begin_attempt(tx, turn, step)


def reach(tx: Transaction, turn: TurnRow, call: ModelCall) -> StepRow:
    """The row of this step. The first time, the last step's reply and results join the transcript."""
    if call.iteration <= turn.iteration:
        return tx.db.one(StepRow, turn.id, call.iteration)
    last = tx.db.one(StepRow, turn.id, turn.iteration)
    note = [Message(role="user", content=call.note)] if call.note else []
    head = transcript.append(tx, turn.family, last.head, [*settle(tx, turn, last), *note])
    step = StepRow(turn_id=turn.id, iteration=call.iteration, head=head)
    tx.db.add(step)
    turn.iteration = call.iteration
    return step


def begin_attempt(tx: Transaction, turn: TurnRow, step: StepRow) -> Attempt:
    withdraw(tx, turn)
    turn.attempt, turn.attempt_from = secrets.token_hex(12), turn.last_event
    turn.next_retry_at = None
    if turn.status == "queued":
        turn.status = "running"
    conversation = None if turn.ephemeral else tx.db.get(ConversationRow, turn.conversation_id)
    return Attempt(
        turn_id=turn.id,
        iteration=step.iteration,
        message_id=turn.attempt,
        plan=requests.plan(tx, turn.id),
        conversation_id=turn.conversation_id,
        cache_scope=conversations.cache_scope(conversation) if conversation else turn.conversation_id,
        head=step.head,
        failures=step.failures,
        failing_since=step.failing_since,
    )


def record_reply(tx: Transaction, attempt: Attempt, answered: Answered, frames: Sequence[Event]) -> Reply:
    """Store the reply, with the last of its frames and a receipt for each call that it asks for."""
    turn = tx.live_turn(attempt.turn_id)
    step = tx.db.one(StepRow, turn.id, attempt.iteration)
    if step.reply:
        return Reply.model_validate_json(step.reply)
    close_attempt(turn, attempt)
    log.append(tx, turn, *frames)
    turn.spend(answered.usage)
    turn.context_tokens = answered.prompt_tokens
    reply = Reply(
        text=cut(answered.message.content, INLINE_CHARS),
        calls=[_add_call(tx, turn, attempt, answered, position) for position in range(len(answered.verdicts))],
        cut_off=answered.cut_off,
        context_tokens=answered.prompt_tokens + answered.usage.completion_tokens,
        turn_tokens=turn.usage.total,
    )
    step.reply, step.message = reply.model_dump_json(), answered.message.model_dump_json()
    return reply


def record_failure(tx: Transaction, attempt: Attempt, reason: str, delay: float | None) -> None:
    """Withdraw a failed attempt's text. `delay` is the wait until the next one, or None if there is to be none."""
    turn = tx.live_turn(attempt.turn_id)
    if turn.attempt != attempt.message_id:
        return
    withdraw(tx, turn)
    step = tx.db.one(StepRow, turn.id, attempt.iteration)
    if delay is None:
        step.failures, step.failing_since = 0, None
        return
    step.failures += 1
    step.failing_since = step.failing_since or time.time()
    turn.next_retry_at = time.time() + delay
    log.append(tx, turn, custom("retrying", attempt=step.failures + 1, delay=round(delay, 3), reason=reason))


def close_attempt(turn: TurnRow, attempt: Attempt) -> None:
    if turn.attempt != attempt.message_id:
        raise Superseded("A newer attempt at this model call has begun.")
    turn.attempt = None


def withdraw(tx: Transaction, turn: TurnRow) -> None:
    frames, _ = interrupt(tx, turn)
    if frames and (frames.has_text or frames.thoughts):
        log.append(tx, turn, custom("message_discarded", messageId=frames.message_id))


def interrupt(tx: Transaction, turn: TurnRow) -> tuple[Frames | None, str]:
    """Close the frames of the attempt in flight, and refuse its later writes. Gives the text that it streamed."""
    if turn.attempt is None:
        return None, ""
    streamed = log.read(tx, turn.id, turn.attempt_from)
    frames = Frames.after(turn.attempt, streamed)
    log.append(tx, turn, *frames.close())
    turn.attempt = None
    return frames, "".join(event.delta or "" for event in streamed if event.type == "TEXT_MESSAGE_CONTENT")


def settle(tx: Transaction, turn: TurnRow, step: StepRow) -> list[Message]:
    """A step's messages: its reply, and exactly one result for each call, in call order."""
    message = Message.model_validate_json(step.message) if step.message else None
    if message is None or not (message.content.strip() or message.tool_calls):
        return []
    if not message.tool_calls:
        return [message]
    return [message, *(receipts.settle(tx, turn, receipt) for receipt in receipts.of_step(tx, turn))]


def _add_call(tx: Transaction, turn: TurnRow, attempt: Attempt, answered: Answered, position: int) -> Call:
    call, verdict = (answered.message.tool_calls or [])[position], answered.verdicts[position]
    key, name, limit = f"{attempt.message_id}-{position}", call.function.name, inline_limit(len(answered.verdicts))
    tx.db.add(
        ReceiptRow(
            key=key,
            turn_id=turn.id,
            iteration=attempt.iteration,
            position=position,
            call_id=call.id,
            tool=name,
            arguments=call.function.arguments,
            approval=verdict.approval,
            refusal=verdict.refusal,
            inline_limit=limit,
        )
    )
    log.append(
        tx,
        turn,
        Event(type="TOOL_CALL_START", tool_call_id=key, tool_call_name=name, parent_message_id=attempt.message_id),
        Event(type="TOOL_CALL_ARGS", tool_call_id=key, delta=call.function.arguments),
        Event(type="TOOL_CALL_END", tool_call_id=key),
    )
    arguments, asks = cut(call.function.arguments, limit), verdict.approval != "auto"
    return Call(key=key, id=call.id, tool=name, arguments=arguments, kind=verdict.kind, needs_approval=asks)
