"""The receipts for model calls and tool calls. They close the gap between doing a thing and Temporal hearing of it."""

import itertools
import json
import secrets
from collections.abc import Sequence
from typing import Literal, NamedTuple

from pydantic import JsonValue

from perdure.errors import Conflict
from perdure.store import journal, transcript, turns, usage, workers
from perdure.store.journal import Attempt, Receipt
from perdure.store.schema import TurnRow
from perdure.store.transaction import Transaction
from perdure.text import digest
from perdure.tools.base import BUILT_IN
from perdure.turns import outcomes, steering
from perdure.types import events as custom
from perdure.types.events import Event, Frames
from perdure.types.journal import (
    Answered,
    Claimed,
    Deferred,
    Delivered,
    Entries,
    Failed,
    Finished,
    Opened,
    Replied,
    Snapshotted,
    Started,
    Streamed,
)
from perdure.types.messages import ToolResult, Usage
from perdure.types.payloads import ModelCall, ModelResult
from perdure.types.snapshots import Span
from perdure.types.steps import Call, CallResult, Steering, Step
from perdure.types.waits import AnsweredAsk, OpenWait, answer_key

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
NOT_REPEATED = (
    "This call did not run: the same one was made before, and its outcome is unknown. Check that first. If you make "
    "the call again, a person is asked."
)
_OPEN_ENDED = ("unknown", "interrupted")

Recovery = Literal["repeat", "reattach", "none"]
"""What a later attempt can do about a call that had started."""
Outcome = CallResult | OpenWait


class Superseded(Conflict):
    """Another attempt at this model call has gone ahead."""


class Held(Conflict):
    """A live worker is running this tool call."""


class Elsewhere(Conflict):
    """Only another worker can carry this tool call on."""


class Progress(NamedTuple):
    """How far a turn has got, by its journal."""

    step: Step
    steering: list[Steering]
    """The messages that its next model call adds."""
    failures: list[Failed]
    """The attempts at that call so far."""

    @property
    def wasted(self) -> Usage:
        """What those attempts were billed for."""
        return sum((failure.usage for failure in self.failures), Usage())


def catch_up(known: Step, current: Entries) -> Progress:
    """Add to a step what has been recorded since. With a turn's first step, that is all that its journal shows."""
    replied = current.last(Replied)
    step = replied.result.step if replied and replied.result.step.asks > known.asks else known
    keys = {call.key for call in step.calls}
    results = {entry.key: entry.result for entry in current.of(Finished) if entry.key in keys}
    return Progress(
        step.model_copy(update={"results": step.results | results}) if results else step,
        [entry.message for entry in current.of(Delivered) if entry.message and entry.ask == step.asks],
        [entry for entry in current.of(Failed) if entry.ask == step.asks],
    )


def progress(tx: Transaction, turn: TurnRow) -> Progress:
    return catch_up(turn.first_step or Step(), journal.current(tx, [turn.id])[turn.id])


# A model call has no side effect, so its first attempt begins with a read alone.


class Asking(NamedTuple):
    """Permission for one attempt at a model call."""

    turn_id: str
    attempt: Attempt
    step: Step
    """With the steering messages among its new ones, and with what earlier attempts have cost."""
    failures: list[Failed]
    """Those since the workflow was last told of one."""
    is_clear: bool
    """False if an earlier attempt's text has yet to be withdrawn."""
    doubts: list[str]


def recorded_reply(tx: Transaction, turn_id: str, step: Step) -> ModelResult | None:
    is_answered = turns.live(tx, turn_id, alone=True).asks > step.asks
    replied = journal.find(tx, turn_id, Replied, str(step.asks)).last(Replied) if is_answered else None
    return replied.result if replied else None


def require_unanswered(tx: Transaction, asking: Asking) -> None:
    if recorded_reply(tx, asking.turn_id, asking.step):
        raise Superseded("Another attempt has answered this model call.")


def begin_attempt(tx: Transaction, turn_id: str, step: Step) -> Asking:
    turn, found = turns.live(tx, turn_id, alone=True), Progress(step, [], [])
    if turn.attempts:
        found = catch_up(step, journal.current(tx, [turn_id])[turn_id])
        step = step.model_copy(update={"new": [*step.new, *found.steering], "usage": step.usage + found.wasted})
    failures = [*itertools.takewhile(lambda failure: failure.delay is not None, reversed(found.failures))]
    attempt = Attempt(secrets.token_hex(12), turn.asks, turn.attempts)
    return Asking(turn_id, attempt, step, failures[::-1], turn.streaming is None, turn.doubts or [])


def clear_the_way(tx: Transaction, turn_id: str, call: ModelCall) -> None:
    """Withdraw what a lost attempt has streamed, and give the next one the steering messages."""
    turn = turns.live(tx, turn_id, alone=True)
    if turn.asks <= call.step.asks:
        if withdrawn := _withdraw(tx, turn):
            announce(tx, turn_id, *withdrawn)
        steering.deliver(tx, turn_id, call.steering, call.step.asks)


def record_reply(
    tx: Transaction, asking: Asking, result: ModelResult, events: Sequence[Event], message: str | None = None
) -> None:
    """Close a model call's receipt. `message` is the hash of its reply. The caller's other writes fall with it."""
    turn_id, attempt = asking.turn_id, asking.attempt
    replied = Replied(key=str(asking.step.asks), result=result.saying("") if message else result, events=events)
    if not journal.close_attempt(tx, turn_id, attempt, replied):
        turns.live(tx, turn_id, alone=True)
        raise Superseded("Another attempt at this model call has gone ahead.")  # the next one finds any reply
    journal.append(tx, turn_id, replied, message)
    usage.record(tx, attempt.message_id, turn_id, result.model, result.usage)


def record_failure(tx: Transaction, asking: Asking, model: str, failed: Failed) -> None:
    """Withdraw a failed attempt's text, and count what it cost."""
    turn = turns.live(tx, asking.turn_id, alone=True)
    usage.record(tx, failed.key, turn.id, model, failed.usage)
    if asking.attempt.is_current(turn):
        turn.usage = asking.step.usage + failed.usage
        journal.append(tx, turn.id, failed.model_copy(update={"events": [*_withdraw(tx, turn), *failed.events]}))


def interrupt(tx: Transaction, turn: TurnRow) -> tuple[Frames | None, str]:
    """Shut out the attempt in flight. Return its open frames, and the text that it has streamed."""
    message_id, turn.streaming, turn.attempts = turn.streaming, None, turn.attempts + 1
    if message_id is None:
        return None, ""
    own = [event for event in journal.streamed(tx, turn) if (event.message_id or "").startswith(message_id)]
    return Frames.after(message_id, own), "".join(
        each.delta or "" for each in own if each.type == "TEXT_MESSAGE_CONTENT"
    )


def announce(tx: Transaction, turn_id: str, *events: Event, key: str | None = None) -> bool:
    """Append events to a turn that the caller has locked. With a `key`, return False if they are there already."""
    return journal.append(tx, turn_id, Streamed(key=key or secrets.token_hex(8), events=events))


def notify(tx: Transaction, turn_id: str, notice: custom.Custom) -> None:
    """Tell a live turn's readers something, once however often it is found."""
    if turns.get(tx, turn_id, alone=True).end_reason is None:
        announce(tx, turn_id, event := notice.event(), key=digest(event.kind, notice.model_dump_json()))


def _withdraw(tx: Transaction, turn: TurnRow) -> list[Event]:
    frames, _ = interrupt(tx, turn)
    if frames and (frames.has_text or frames.thoughts):
        return [*frames.close(), custom.MessageDiscarded(messageId=frames.message_id).event()]
    return []


# A tool call is recorded as started before it acts.


class Claim(NamedTuple):
    """Permission to run a tool call, unless its outcome is `known`."""

    known: Outcome | None
    started: Started | None
    arguments: str = ""
    resumed: bool = False
    answered: AnsweredAsk | None = None


def outcome(tx: Transaction, turn_id: str, key: str) -> Outcome | None:
    return journal.receipt(tx, turn_id, key).outcome


def start(tx: Transaction, turn_id: str, call: Call, start: Started, recovery: Recovery) -> Claim:
    """Claim a call for this attempt. One that has started before is claimed only if it is safe to take up again."""
    receipt = _live_receipt(tx, turn_id, call.key)
    if receipt.outcome:
        return Claim(receipt.outcome, receipt.started)
    arguments = transcript.restore(tx, call.arguments, call.whole)
    if (started := receipt.started) is None:
        if call.concern != "repeat" and outcomes.is_repeat(call, arguments, receipt.doubts):  # within one reply
            return Claim(record(tx, turn_id, call, ToolResult(content=NOT_REPEATED, outcome="error"), receipt), None)
        if not journal.append(tx, turn_id, start):
            raise Held("Another attempt has just started this call.")
        if call.concern == "repeat":
            outcomes.record_repeat(tx, turn_id, call)
        return Claim(None, start, arguments)
    holder, next_key = _holder(tx, turn_id, started)
    if holder.attempt != start.attempt:
        fate = workers.fate(tx, holder.worker) if holder.worker not in (None, start.worker) else "dead"
        if holder.asks:
            given = journal.find(tx, turn_id, Answered, holder.asks.key).last(Answered)
            if not (result := given and given.answer.result):
                return Claim(holder.asks, started)
            if fate == "alive":
                raise Elsewhere("This worker leaves the call to the one that holds it open.")
            answered = AnsweredAsk(holder.state, transcript.restore(tx, result.content, result.whole))
            claimed = Claimed(key=next_key, worker=start.worker, attempt=start.attempt, crashes=holder.crashes)
            journal.append(tx, turn_id, claimed.model_copy(update={"answered": answered}))
            return Claim(None, started, arguments, resumed=True, answered=answered)
        if fate == "alive":
            raise Held("A live worker is running this call.")
        crashes = holder.crashes + (holder.worker is not None)
        if recovery == "none" or (recovery == "repeat" and crashes >= MAX_CRASHES):
            unknown = ToolResult(content=UNKNOWN if fate == "dead" else MAY_BE_RUNNING, outcome="unknown")
            return Claim(record(tx, turn_id, call, unknown, receipt), started)
        journal.append(tx, turn_id, Claimed(key=next_key, worker=start.worker, attempt=start.attempt, crashes=crashes))
    own_answer = holder.answered if holder.attempt == start.attempt else None
    return Claim(None, started, arguments, resumed=started.attempt != start.attempt, answered=own_answer)


def start_waiting(tx: Transaction, turn_id: str, start: Started) -> Claim:
    """Record the start of a call that only waits, unless it has started."""
    receipt = _live_receipt(tx, turn_id, start.key)
    if not (receipt.started or receipt.outcome):
        journal.append(tx, turn_id, start)
    return Claim(receipt.outcome, receipt.started or start, resumed=receipt.started is not None)


def let_go(tx: Transaction, turn_id: str, key: str, *events: Event) -> None:
    """Say that this worker is no longer on the call, so the next attempt need not wait for it to be found dead."""
    if started := _live_receipt(tx, turn_id, key).started:
        holder, next_key = _holder(tx, turn_id, started)
        if holder.worker and not holder.asks:
            journal.append(tx, turn_id, Claimed(key=next_key, crashes=holder.crashes, events=events))


def ask(
    tx: Transaction, turn_id: str, wait: OpenWait, state: JsonValue, worker: str | None, output: Sequence[Event]
) -> Outcome:
    """Record that the tool has raised `Ask`. The attempt that finds the answer may run it again."""
    assert wait.call
    receipt = _live_receipt(tx, turn_id, wait.call.key)
    if receipt.outcome:
        return receipt.outcome
    assert receipt.started
    holder, key = _holder(tx, turn_id, receipt.started)
    if holder.asks:
        return holder.asks
    wait = wait.model_copy(update={"key": answer_key(key.replace("/", "-")), "goes_on": True})
    asked = Claimed(key=key, worker=worker, crashes=holder.crashes, asks=wait, state=state, events=output)
    journal.append(tx, turn_id, asked)
    return wait


def is_asking(tx: Transaction, turn_id: str, started: Started) -> bool:
    return _holder(tx, turn_id, started)[0].asks is not None


def defer(
    tx: Transaction, turn_id: str, call: Call, wait: OpenWait, output: Sequence[Event], is_hooked: bool = False
) -> Outcome:
    """Record that the tool has raised `Wait`, and so must not run again."""
    receipt = _live_receipt(tx, turn_id, call.key)
    if receipt.outcome:
        return receipt.outcome
    if receipt.answer and receipt.answer.result:  # it has been called back already
        if not is_hooked:
            return record(tx, turn_id, call, receipt.answer.result, receipt, output)
        wait = wait.model_copy(update={"key": receipt.answer.key})  # which that answer settles at once
    if journal.find(tx, turn_id, Opened, wait.key):
        return record(tx, turn_id, call, ToolResult(content=KEY_IS_USED, outcome="unknown"), receipt, output)
    journal.append(tx, turn_id, Deferred(key=call.key, wait=wait, events=output))
    return wait


def finish(
    tx: Transaction, turn_id: str, call: Call, result: ToolResult, output: Sequence[Event], span: Span | None = None
) -> CallResult:
    """Record what a tool has returned. If the model has been told otherwise, it is a late result."""
    if span:
        result = CallResult.model_validate(dict(result) | {"snapshot": span.after})
    receipt = journal.receipt(tx, turn_id, call.key)
    if receipt.is_live:
        first = record(tx, turn_id, call, result, receipt, output)
    else:
        first = receipt.finished.result if receipt.finished else CallResult(content="", outcome="interrupted")
    if span:
        close_span(tx, turn_id, call.key, span)
    if first.outcome in _OPEN_ENDED and result.outcome not in _OPEN_ENDED:
        finish_late(tx, turn_id, call, result)
    return first


def finish_late(tx: Transaction, turn_id: str, call: Call, result: ToolResult) -> None:
    if call.kind == "write":
        outcomes.record_late(tx, turn_id, call.key, call.tool, result)


def record(
    tx: Transaction,
    turn_id: str,
    call: Call,
    result: ToolResult,
    receipt: Receipt | None = None,
    output: Sequence[Event] = (),
) -> CallResult:
    """Record a result for a live turn's call, and return the one that stands: the first.

    An answer that has come under the call's own key is its result, where there would otherwise be none.
    """
    receipt = receipt or journal.receipt(tx, turn_id, call.key)
    if receipt.finished:
        return receipt.finished.result
    answer = receipt.answer.result if receipt.answer and not receipt.deferred else None
    result = answer if answer and result.outcome in _OPEN_ENDED else result
    text = transcript.restore(tx, result.content, getattr(result, "whole", None))
    content, whole = transcript.shorten(tx, turn_id, text, call.inline)
    short = CallResult.model_validate(dict(result) | {"content": content, "whole": whole, "length": len(text)})
    if result.attachments:
        transcript.keep_attachments(tx, turns.get(tx, turn_id, alone=True).tree, result.attachments)
    seconds = round(tx.now - receipt.started.at, 3) if receipt.started else None
    if not journal.append(tx, turn_id, Finished(key=call.key, result=short, seconds=seconds, events=output)):
        return record(tx, turn_id, call, result)  # another committed while this waited for the lock
    if result.hosts:
        outcomes.record_hosts(tx, turn_id, result.hosts)
    if answer:
        journal.append(tx, turn_id, Opened(key=answer_key(call.key)))
        if result is not answer:
            outcomes.record_late(tx, turn_id, call.key, call.tool, answer)
    elif _is_in_doubt(call, result, receipt) and not (receipt.started and is_asking(tx, turn_id, receipt.started)):
        edited = receipt.started and receipt.started.edited
        as_run = call.model_copy(update={"arguments": json.dumps(edited), "whole": None}) if edited else call
        outcomes.record_unknown(tx, turn_id, as_run)
    return short


def close_span(tx: Transaction, turn_id: str, key: str, span: Span) -> None:
    """Record a call's second snapshot, even after the seal, so that what a stopped call did can be undone."""
    if turns.find(tx, turn_id, alone=True):
        journal.append(tx, turn_id, Snapshotted(key=key, span=span))


def _is_in_doubt(call: Call, result: ToolResult, receipt: Receipt) -> bool:
    """Say whether a side effect may have happened: its result is unknown, its turn ended, or its answer never came."""
    if call.kind != "write" or receipt.started is None:
        return False
    if receipt.deferred:
        return result.outcome != "ok" and not receipt.deferred.wait.from_user
    return result.outcome == "unknown" or (result.outcome == "interrupted" and call.tool not in BUILT_IN)


def _live_receipt(tx: Transaction, turn_id: str, key: str) -> Receipt:
    if not (receipt := journal.receipt(tx, turn_id, key)).is_live:
        turns.live(tx, turn_id, alone=True)
    return receipt


def _holder(tx: Transaction, turn_id: str, started: Started) -> tuple[Claimed, str]:
    """Return the call's newest claim, and the key for the next."""
    holder: Claimed = started
    count = 1
    while later := journal.find(tx, turn_id, Claimed, f"{started.key}/{count}").last(Claimed):
        holder, count = later, count + 1
    return holder, f"{started.key}/{count}"
