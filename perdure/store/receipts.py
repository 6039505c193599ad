"""Receipts close the gap between running a tool and Temporal hearing of it."""

import json
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from sqlalchemy import bindparam, select

from perdure.store import line, log, requests, workers
from perdure.store.rows import Prepared
from perdure.store.schema import ReceiptRow, TurnRow
from perdure.store.transaction import Transaction
from perdure.text import cut
from perdure.types.events import Event, custom
from perdure.types.messages import Message, ToolResult
from perdure.types.payloads import CallResult, Plan
from perdure.types.turns import Answer

MAX_CRASHES = 3
"""A call that is safe to repeat may be what kills its worker, so even it is not repeated without end."""

NEVER_STARTED = "This call never started: the turn ended first."
INTERRUPTED = "This call was interrupted: the turn ended while it ran. It may have done part of its work."
UNKNOWN = (
    "The outcome of this call is unknown: its worker was lost while it ran. It may or may not have taken effect, "
    "and it was not run again. Check before you repeat it."
)

Recovery = Literal["repeat", "reattach", "none"]
"""What a later attempt can do about a call that had started."""

_OF_STEP = Prepared(
    select(ReceiptRow)
    .where(ReceiptRow.turn_id == bindparam("turn"), ReceiptRow.iteration == bindparam("iteration"))
    .order_by(ReceiptRow.position)
)


@dataclass(frozen=True)
class Permit:
    """Leave to run a call. Its receipt already says that it started."""

    arguments: str
    plan: Plan
    conversation_id: str
    resumed: bool


def start(
    tx: Transaction, turn_id: str, key: str, worker: str, attempt: str, recovery: Recovery
) -> CallResult | Permit | None:
    """The call's result if it has one or must not run, None while a live worker runs it, or else leave to run it."""
    turn, receipt = tx.live_turn(turn_id), tx.db.one(ReceiptRow, key)
    plan = requests.plan(tx, turn_id)
    if result := decided(tx, turn, receipt):
        return result
    resumed = receipt.started_at is not None and receipt.attempt != attempt
    if resumed and receipt.worker:
        if receipt.worker != worker and workers.is_alive(tx, receipt.worker):
            return None
        receipt.crashes += 1
    if resumed and (recovery == "none" or (recovery == "repeat" and receipt.crashes >= MAX_CRASHES)):
        return record(tx, turn, receipt, ToolResult(content=UNKNOWN, outcome="unknown"))
    if not resumed:
        receipt.attempt = attempt
    receipt.worker = worker
    mark_started(tx, turn, receipt)
    return Permit(receipt.arguments, plan, turn.conversation_id, resumed)


def finish(tx: Transaction, turn_id: str, key: str, result: ToolResult, progress: Sequence[Event]) -> CallResult:
    turn, receipt = tx.live_turn(turn_id), tx.db.one(ReceiptRow, key)
    if receipt.result is None:
        log.append(tx, turn, *progress)
    return record(tx, turn, receipt, result)


def let_go(tx: Transaction, turn_id: str, key: str, retrying: Event | None = None) -> None:
    """This worker is no longer on the call, so the next attempt need not wait for it to be found dead."""
    turn = tx.live_turn(turn_id)
    tx.db.one(ReceiptRow, key).worker = None
    if retrying:
        log.append(tx, turn, retrying)


def nap(tx: Transaction, turn_id: str, key: str) -> CallResult | float:
    """The result of a `sleep` that is over, or the seconds that are left of it."""
    tx.lock_line()
    turn, receipt = tx.live_turn(turn_id), tx.db.one(ReceiptRow, key)
    if result := decided(tx, turn, receipt):
        return result
    slept = time.time() - mark_started(tx, turn, receipt)
    left = float(json.loads(receipt.arguments)["seconds"]) - slept
    if left > 0 and not turn.has_steers:
        line.come_back(tx, turn)
        line.step_aside(tx, turn, "running")
        return left
    told = f"A message woke you after {slept:.0f} s." if left > 0 else f"Slept for {slept:.0f} s."
    return record(tx, turn, receipt, ToolResult(content=told))


def decided(tx: Transaction, turn: TurnRow, receipt: ReceiptRow) -> CallResult | None:
    """The result of a call that has run, or that was refused or denied."""
    if receipt.result:
        return preview(receipt)
    if receipt.refusal:
        return record(tx, turn, receipt, ToolResult(content=receipt.refusal, outcome="error"))
    if receipt.answer and not (answer := Answer.model_validate_json(receipt.answer)).approved:
        told = "The user denied this call, so it did not run." + (f" Reason: {answer.reason}" if answer.reason else "")
        return record(tx, turn, receipt, ToolResult(content=told, outcome="denied"))
    return None


def mark_started(tx: Transaction, turn: TurnRow, receipt: ReceiptRow, **details: str) -> float:
    if receipt.started_at is None:
        log.append(tx, turn, custom("tool_started", toolCallId=receipt.key, **details))
        receipt.started_at, receipt.started_from = time.time(), turn.last_event
    return receipt.started_at


def record(tx: Transaction, turn: TurnRow, receipt: ReceiptRow, result: ToolResult) -> CallResult:
    """The first result stands."""
    if receipt.result is None:
        receipt.result = result.model_dump_json()
        seconds = round(time.time() - receipt.started_at, 3) if receipt.started_at else None
        event = Event(
            type="TOOL_CALL_RESULT",
            message_id=f"{receipt.key}-result",
            tool_call_id=receipt.key,
            role="tool",
            content=result.content,
            metadata={"outcome": result.outcome, "seconds": seconds},
        )
        log.append(tx, turn, event)
    return preview(receipt)


def settle(tx: Transaction, turn: TurnRow, receipt: ReceiptRow) -> Message:
    """The call's result as a message. A call that has none gets one that says how far it got."""
    if receipt.result is None and not decided(tx, turn, receipt):
        record(tx, turn, receipt, _cut_short(tx, receipt))
    return Message(role="tool", content=_result(receipt).content, tool_call_id=receipt.call_id)


def of_step(tx: Transaction, turn: TurnRow) -> list[ReceiptRow]:
    """The receipts of the turn's newest step, in call order."""
    return tx.db.all(ReceiptRow, _OF_STEP, turn=turn.id, iteration=turn.iteration)


def preview(receipt: ReceiptRow) -> CallResult:
    result = _result(receipt)
    return CallResult(
        content=cut(result.content, receipt.inline_limit), outcome=result.outcome, length=len(result.content)
    )


def _result(receipt: ReceiptRow) -> ToolResult:
    return ToolResult.model_validate_json(receipt.result or "")


def _cut_short(tx: Transaction, receipt: ReceiptRow) -> ToolResult:
    if receipt.started_at is None:
        return ToolResult(content=NEVER_STARTED, outcome="interrupted")
    found = tx.salvage(tx.settings, receipt.key)
    if found and found.outcome != "interrupted":
        return found
    output = found.content if found else _streamed_output(tx, receipt)
    return ToolResult(content=INTERRUPTED + (f" Its output so far:\n{output}" if output else ""), outcome="interrupted")


def _streamed_output(tx: Transaction, receipt: ReceiptRow) -> str:
    values = [
        event.value or {}
        for event in log.newest(tx, receipt.turn_id, receipt.started_from)
        if event.name == "tool_progress"
    ]
    return cut("".join(str(value["text"]) for value in values if value["toolCallId"] == receipt.key), 30_000)
