"""The receipts for tool calls. They close the gap between running a tool and Temporal hearing of it."""

import functools
import time
from collections.abc import Sequence
from typing import Literal, NamedTuple

from pydantic import JsonValue
from sqlalchemy import Executable, Insert, bindparam, select, update

from perdure.store import asks, attachments, blobs, log, steering, workers
from perdure.store.schema import InboxRow, ReceiptRow, TurnRow
from perdure.store.transaction import Sealed, Transaction
from perdure.text import cut
from perdure.types.events import Event, custom
from perdure.types.messages import ToolResult
from perdure.types.snapshots import Span
from perdure.types.steps import Call, CallResult, Step
from perdure.types.turns import LateResult
from perdure.types.waits import OpenWait

MAX_CRASHES = 3
"""A call that is safe to repeat may be what kills its worker, so even it is not repeated without end."""

UNKNOWN = (
    "The outcome of this call is unknown: its worker was lost while it ran. It may or may not have taken effect, "
    "and it was not run again. Check before you repeat it."
)
MAY_BE_RUNNING = (
    "The outcome of this call is unknown: its worker stopped answering, and the call may still be running. It may "
    "take effect later even if you find no sign of it now, so do not repeat it. You will be told if it finishes."
)
KEY_IS_USED = (
    "The outcome of this call is unknown. It ran, but an earlier call of this turn has waited under the same key, "
    "so no answer can come for this one. Check before you repeat it."
)

Recovery = Literal["repeat", "reattach", "none"]
"""What a later attempt can do about a call that had started."""

_OPEN_ENDED = ("unknown", "interrupted")
_FINISH = (
    update(ReceiptRow)
    .where(ReceiptRow.key == bindparam("call"), ReceiptRow.result.is_(None))
    .returning(ReceiptRow.started_at)
)


class Permit(NamedTuple):
    """Leave to run a call. Its receipt already says that it started."""

    arguments: str
    resumed: bool
    span: Span | None


def outcome(tx: Transaction, key: str) -> CallResult | OpenWait | None:
    receipt = tx.db.get(ReceiptRow, key)
    return receipt.result or receipt.wait if receipt else None


def start(
    tx: Transaction,
    turn_id: str,
    call: Call,
    worker: str,
    attempt: str,
    recovery: Recovery,
    shown: dict[str, JsonValue],
    span: Span | None = None,
) -> CallResult | OpenWait | Permit | None:
    """The call's outcome if it has one or must not run, None while a live worker runs it, or else leave to run it."""
    tx.check_live(turn_id)
    receipt = mark_started(tx, turn_id, call, shown, worker=worker, attempt=attempt, span=span)
    resumed = receipt is not None and receipt.attempt != attempt
    if receipt and (known := receipt.result or receipt.wait):
        return known
    if receipt and resumed:
        fate = workers.fate(tx, receipt.worker) if receipt.worker and receipt.worker != worker else "dead"
        if fate == "alive":
            return None
        receipt.crashes += receipt.worker is not None
        if recovery == "none" or (recovery == "repeat" and receipt.crashes >= MAX_CRASHES):
            told = UNKNOWN if fate == "dead" else MAY_BE_RUNNING
            return record(tx, turn_id, call, ToolResult(content=told, outcome="unknown"))
        receipt.worker = worker
    return Permit(blobs.restore(tx, call.arguments, call.whole), resumed, receipt.span if receipt else span)


def mark_started(
    tx: Transaction, turn_id: str, call: Call, shown: dict[str, JsonValue], **by: str | Span | None
) -> ReceiptRow | None:
    """None the first time, and after that the receipt."""
    values = {"key": call.key, "turn_id": turn_id, "started_at": time.time(), **by}
    if not tx.run(_starting(tx.insert_new(ReceiptRow)), values).first():
        return tx.db.get_one(ReceiptRow, call.key)
    log.append(tx, turn_id, custom("tool_started", toolCallId=call.key, **shown))
    return None


def span_of(tx: Transaction, key: str) -> Span | None:
    return tx.db.scalar(select(ReceiptRow.span).where(ReceiptRow.key == key))


def close_span(tx: Transaction, key: str, span: Span | None) -> None:
    """Even after the seal, so that what a stopped call did can be seen and undone."""
    if span:
        tx.run(update(ReceiptRow).where(ReceiptRow.key == key).values(span=span))


def wait(tx: Transaction, turn_id: str, opened: OpenWait, progress: Sequence[Event]) -> CallResult | OpenWait:
    """The tool has raised `Wait`, and so must not run again."""
    assert opened.call
    tx.check_live(turn_id)
    receipt = tx.db.get_one(ReceiptRow, opened.call.key)
    if known := receipt.result or receipt.wait:
        return known
    if (answered := tx.db.get(InboxRow, (turn_id, "settle", opened.key))) and answered.taken:
        return record(tx, turn_id, opened.call, ToolResult(content=KEY_IS_USED, outcome="unknown"), progress)
    receipt.wait = opened
    log.append(tx, turn_id, *progress)
    return opened


def finish(
    tx: Transaction, turn_id: str, call: Call, result: ToolResult, progress: Sequence[Event], span: Span | None = None
) -> CallResult:
    if span:
        result = CallResult.model_validate(dict(result) | {"snapshot": span.after})
    try:
        tx.check_live(turn_id)
        first = record(tx, turn_id, call, result, progress)
    except Sealed:
        receipt = tx.db.get(ReceiptRow, call.key)
        first = (receipt and receipt.result) or CallResult(content="", outcome="interrupted")
    close_span(tx, call.key, span)
    if first.outcome in _OPEN_ENDED and result.outcome not in _OPEN_ENDED:
        finish_late(tx, turn_id, call, result)
    return first


def record(tx: Transaction, turn_id: str, call: Call, result: ToolResult, progress: Sequence[Event] = ()) -> CallResult:
    """The first result stands."""
    text = blobs.restore(tx, result.content, getattr(result, "whole", None))
    content, whole = blobs.shorten(tx, turn_id, text, call.inline)
    short = CallResult.model_validate(dict(result) | {"content": content, "whole": whole, "length": len(text)})
    if result.attachments:
        attachments.keep(tx, tx.turn(turn_id).tree, result.attachments)
    started = tx.run(_FINISH, {"call": call.key, "result": short}).first()
    if started is None:
        if receipt := tx.db.get(ReceiptRow, call.key, populate_existing=True):
            return receipt.result or short
        tx.db.add(ReceiptRow(key=call.key, turn_id=turn_id, result=short))
    seconds = round(time.time() - started.started_at, 3) if started and started.started_at else None
    event = Event(type="TOOL_CALL_RESULT", message_id=f"{call.key}-result", tool_call_id=call.key, role="tool")
    event.content, event.metadata = text, {"outcome": result.outcome, "seconds": seconds}
    log.append(tx, turn_id, *progress, event)
    return short


def finish_late(tx: Transaction, turn_id: str, call: Call, result: ToolResult) -> None:
    """Show a side effect's result that came after the model was given another. Tell the model if its turn goes on."""
    turn = tx.turn(turn_id, alone=True)
    if call.kind != "write" or any(each.key == call.key for each in turn.late_results or ()):
        return
    late = LateResult(key=call.key, tool=call.tool, outcome=result.outcome, content=cut(result.content, 2000))
    turn.late_results = [*(turn.late_results or ()), late]
    if not turn.end_reason:
        log.append(tx, turn_id, custom("late_result", toolCallId=call.key, **late.model_dump(exclude={"key"})))
        notice = f"[perdure] The {call.tool} call {call.id}, whose outcome was unknown, has now finished. Its result:\n"
        steering.post(tx, turn_id, f"late-{call.key}", notice + result.content, send=True, is_notice=True)


def let_go(tx: Transaction, turn_id: str, key: str, *events: Event) -> None:
    """This worker is no longer on the call, so the next attempt need not wait for it to be found dead."""
    tx.check_live(turn_id)
    tx.db.get_one(ReceiptRow, key).worker = None
    log.append(tx, turn_id, *events)


def catch_up(tx: Transaction, turn: TurnRow, known: Step | None = None) -> Step:
    """`known`, with what has been recorded since its workflow last heard. With none, all that the receipts show."""
    step, ask = known or turn.first_step or Step(), asks.newest(tx, turn.id)
    if ask and ask.number >= step.asks:
        step = ask.result.step if ask.result else ask.asked or step
    recorded = select(ReceiptRow.key, ReceiptRow.result).where(ReceiptRow.key.in_([call.key for call in step.calls]))
    results = {key: result for key, result in tx.db.execute(recorded) if result} if step.calls else {}
    return step.model_copy(update={"results": step.results | results})


@functools.cache
def _starting(insert_new: Insert) -> Executable:
    return insert_new.returning(ReceiptRow.key)
