"""The receipts for model calls. One is open from its first attempt until its result is recorded."""

import functools
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import Executable, Insert, bindparam, select, update

from perdure.errors import Conflict
from perdure.store import log, steering, usage
from perdure.store.schema import AskRow, TurnRow
from perdure.store.transaction import Transaction
from perdure.types.events import Event, Frames, custom
from perdure.types.payloads import ModelCall, ModelResult
from perdure.types.steps import Step

_this = (AskRow.turn_id == bindparam("turn"), AskRow.number == bindparam("ask"))
_NEWEST = select(AskRow).where(AskRow.turn_id == bindparam("turn")).order_by(AskRow.number.desc()).limit(1)
_CLOSE = update(AskRow).where(*_this, AskRow.attempt == bindparam("mine"))
_SHOW = update(TurnRow).where(TurnRow.id == bindparam("turn"), TurnRow.end_reason.is_(None))


class Superseded(Conflict):
    """A newer attempt at this model call has begun."""


@dataclass(frozen=True)
class Attempt:
    """Leave to ask the model."""

    turn_id: str
    message_id: str
    step: Step
    """With the steering messages among its new ones."""
    failures: int = 0
    failing_since: float | None = None


def open_attempt(tx: Transaction, turn_id: str, call: ModelCall) -> ModelResult | Attempt:
    """The recorded result, if there is one. Otherwise a new attempt, which withdraws the one before it."""
    tx.check_live(turn_id)
    step, message_id = call.step, secrets.token_hex(12)
    opening = {"turn": turn_id, "turn_id": turn_id, "number": step.asks, "asked": step, "attempt": message_id}
    is_first = bool(tx.run(_opening(tx.insert_new(AskRow)), opening).first())
    if is_first and not call.steering:
        return Attempt(turn_id, message_id, step)
    row = tx.db.get_one(AskRow, (turn_id, step.asks))
    if row.result:
        return row.result
    step = row.asked or step
    step = step.model_copy(update={"new": [*step.new, *steering.take(tx, turn_id, call.steering)]})
    if not is_first:
        _withdraw(tx, row)
    row.asked, row.attempt, row.attempt_from = step, message_id, log.last(tx, turn_id)
    tx.run(_SHOW, {"turn": turn_id, "next_retry_at": None})
    return Attempt(turn_id, message_id, step, row.failures, row.failing_since)


def record(tx: Transaction, attempt: Attempt, result: ModelResult, events: Sequence[Event]) -> ModelResult:
    """Close the receipt. What else the caller writes stands or falls with that."""
    turn_id, number = attempt.turn_id, attempt.step.asks
    if not tx.run(_SHOW, {"turn": turn_id, "usage": result.step.usage}).rowcount:
        tx.live_turn(turn_id)
    closing = {"turn": turn_id, "ask": number, "mine": attempt.message_id}
    if not tx.run(_CLOSE, closing | {"asked": None, "attempt": None, "result": result}).rowcount:
        raise Superseded("A newer attempt at this model call has begun.")  # the next attempt finds any result
    log.append(tx, turn_id, *events)
    usage.record(tx, attempt.message_id, turn_id, result.model, result.usage)
    return result


def record_failure(
    tx: Transaction,
    attempt: Attempt,
    reason: str,
    delay: float | None,
    *events: Event,
    spent: ModelResult | None = None,
) -> None:
    """Withdraw a failed attempt's text. `delay` is the wait until the next one, or None if there is to be none."""
    tx.check_live(attempt.turn_id)
    row = tx.db.get_one(AskRow, (attempt.turn_id, attempt.step.asks))
    if row.attempt != attempt.message_id:
        return
    _withdraw(tx, row)
    log.append(tx, row.turn_id, *events)
    if spent:
        row.asked = attempt.step.model_copy(update={"usage": attempt.step.usage + spent.usage})
        usage.record(tx, attempt.message_id, row.turn_id, spent.model, spent.usage)
    if delay is None:
        row.failures, row.failing_since = 0, None
        return
    row.failures, row.failing_since = row.failures + 1, row.failing_since or time.time()
    tx.run(_SHOW, {"turn": row.turn_id, "next_retry_at": time.time() + delay})
    log.append(tx, row.turn_id, custom("retrying", attempt=row.failures + 1, delay=round(delay, 3), reason=reason))


def newest(tx: Transaction, turn_id: str) -> AskRow | None:
    return next(iter(tx.rows(_NEWEST, {"turn": turn_id})), None)


def interrupt(tx: Transaction, row: AskRow) -> tuple[Frames | None, str]:
    """Close the frames of the attempt in flight, and refuse its later writes. Gives the text that it streamed."""
    if row.attempt is None:
        return None, ""
    streamed = log.read(tx, row.turn_id, row.attempt_from)
    frames, row.attempt = Frames.after(row.attempt, streamed), None
    log.append(tx, row.turn_id, *frames.close())
    return frames, "".join(event.delta or "" for event in streamed if event.type == "TEXT_MESSAGE_CONTENT")


def _withdraw(tx: Transaction, row: AskRow) -> None:
    frames, _ = interrupt(tx, row)
    if frames and (frames.has_text or frames.thoughts):
        log.append(tx, row.turn_id, custom("message_discarded", messageId=frames.message_id))


@functools.cache
def _opening(insert_new: Insert) -> Executable:
    return insert_new.values(attempt_from=log.last_id(bindparam("turn"))).returning(AskRow.number)
