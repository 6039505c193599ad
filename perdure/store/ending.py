"""The one way that a turn ends. Completion, stop, failure and the sweep all run this transaction."""

import time

from perdure.store import (
    asks,
    blobs,
    conversations,
    delegation,
    inbox,
    log,
    queue,
    receipts,
    steering,
    tallies,
    transcript,
    waits,
)
from perdure.store.schema import AskRow, ConversationRow, ReceiptRow, TurnRow
from perdure.store.transaction import Transaction
from perdure.text import cut
from perdure.types.events import Event, custom
from perdure.types.messages import Message, ToolResult
from perdure.types.payloads import Ending, Outcome
from perdure.types.steps import INLINE_CHARS_A_STEP, Call, Steering, Step

NEVER_STARTED = "This call never started: the turn ended first."
UNANSWERED = "This call was interrupted: it had started, and the turn ended before its answer came."
INTERRUPTED = "This call was interrupted: the turn ended while it ran. It may have done part of its work."


def end(tx: Transaction, turn_id: str, ending: Ending, *, tell_workflow: bool = False) -> Outcome:
    """End the turn, unless it has ended. Either way, say how it ended."""
    turn = tx.turn(turn_id)
    if turn.end_reason is None:
        for child in reversed(tx.descendants(turn)):
            _end(tx, child, Ending(reason="stopped"))
            inbox.post(tx, child.id, "stop")
        _end(tx, turn, ending)
        if tell_workflow:
            inbox.post(tx, turn.id, "stop")
    return Outcome(
        turn_id=turn.id,
        conversation_id=turn.conversation_id,
        end_reason=turn.end_reason or ending.reason,
        answer=turn.answer and cut(turn.answer, INLINE_CHARS_A_STEP),
        output=turn.output if len(turn.answer or "") <= INLINE_CHARS_A_STEP else None,
        error=turn.error,
        usage=turn.usage,
    )


def _end(tx: Transaction, turn: TurnRow, ending: Ending) -> None:
    if ending.reason == "completed" and turn.compact_into and tx.db.get(ConversationRow, turn.compact_into):
        ending = ending.model_copy(
            update={"reason": "failed", "error": f"There is already a conversation {turn.compact_into!r}."}
        )
    completed = ending.reason == "completed"
    step = receipts.catch_up(tx, turn, ending.step)
    unseen = steering.unseen(tx, turn.id)
    late = steering.take(tx, turn.id, [each for each in unseen if completed and not each.is_notice], announce=False)
    # A message that was meant to steer is saved even if its turn never ran.
    has_work = turn.first_step is not None and bool(turn.started_at or turn.follows or unseen)
    ask = asks.newest(tx, turn.id)
    messages = _last_messages(tx, turn, step, ask, unseen) if has_work else []
    keeps = has_work and not turn.ephemeral and (completed or not turn.only_compacts)
    saved = _save(tx, turn, step, messages) if keeps else None
    if completed and ending.output:
        turn.answer, turn.is_typed = blobs.restore(tx, ending.output.text, ending.output.whole), True
    elif completed and not turn.only_compacts:
        turn.answer = "".join(transcript.message(tx, hash).content for hash in ending.answer)
    turn.usage = step.spent
    counted = ask.result.usage.prompt_tokens if ask and ask.result and ask.result.step.reply else 0
    _seal(tx, turn, ending, saved, counted or step.context_tokens)
    if turn.parent_id:
        delegation.report(tx, turn, tx.turn(turn.parent_id))
    else:
        tx.changed[turn.id] = "turn.ended"
    queue.leave(tx, turn)
    if late:
        steering.follow_up(tx, turn, [blobs.message(tx, each).content for each in late], bounded=False)


def _last_messages(
    tx: Transaction, turn: TurnRow, step: Step, ask: AskRow | None, unseen: list[Steering]
) -> list[Message]:
    """What comes after the head: exactly one result for each call, the text that was streaming, and any steering."""
    cut_short = {call.key: receipts.record(tx, turn.id, call, _cut_short(tx, turn, call)) for call in step.pending}
    results = step.model_copy(update={"results": step.results | cut_short}).result_messages()
    streamed = asks.interrupt(tx, ask)[1] if ask else ""
    return [
        *(blobs.message(tx, each) for each in (*step.new, *results)),
        *([Message(role="assistant", content=streamed)] if streamed.strip() else []),
        *(blobs.message(tx, each) for each in steering.take(tx, turn.id, unseen)),
    ]


def _cut_short(tx: Transaction, turn: TurnRow, call: Call) -> ToolResult:
    if (receipt := tx.db.get(ReceiptRow, call.key)) is None:
        return ToolResult(content=NEVER_STARTED, outcome="interrupted")
    if receipt.wait:
        answer = waits.first_answer(tx, turn, receipt.wait.key)
        return (answer and answer.result) or ToolResult(content=UNANSWERED, outcome="interrupted")
    found = tx.salvage(tx.settings, call.key)
    if found and found.outcome != "interrupted":
        return found
    shown = (event.value or {} for event in log.newest(tx, turn.id) if event.name == "tool_progress")
    streamed = "".join(str(value["text"]) for value in shown if value["toolCallId"] == call.key)
    output = found.content if found else cut(streamed, 30_000)
    return ToolResult(content=INTERRUPTED + (f" Its output so far:\n{output}" if output else ""), outcome="interrupted")


def _save(tx: Transaction, turn: TurnRow, step: Step, messages: list[Message]) -> ConversationRow:
    head, old = transcript.append(tx, turn.tree, step.head, messages), conversations.row(tx, turn.conversation_id)
    if turn.compact_into:
        saved = conversations.continue_into(tx, old, turn.compact_into, head)
    else:
        saved = conversations.commit(tx, old, turn.base_revision, head)
        turn.conversation_id, turn.saved_revision = saved.id, saved.revision
    saved.context_tokens = step.context_tokens
    if not turn.only_compacts:  # it began with them, and any since have come as steering
        saved.notices = None
    return saved


def _seal(tx: Transaction, turn: TurnRow, ending: Ending, saved: ConversationRow | None, tokens: int) -> None:
    if turn.answer is not None:
        log.append(tx, turn.id, custom("final_response", text=turn.answer), custom("assistant_answer_phase"))
    log.append(tx, turn.id, custom("stream_draining"))
    if saved:
        log.append(tx, turn.id, custom("conversation_saved", revision=saved.revision, prompt_tokens=tokens))
    if ending.reason == "failed":
        last = Event(type="RUN_ERROR", message=ending.error or "The turn failed.", code="failed")
    else:
        last = Event(type="RUN_FINISHED", thread_id=turn.conversation_id, run_id=turn.id)
        last.result = {"end_reason": ending.reason, **({"output": turn.output} if turn.is_typed else {})}
        last.outcome = {"type": "cancelled" if ending.reason == "stopped" else "success"}
    log.append(tx, turn.id, last)
    turn.end_reason, turn.status, turn.error = ending.reason, ending.status, ending.error
    turn.ended_at = turn.prunable_since = time.time()
    turn.pause_reason = turn.next_retry_at = None
    tallies.add(tx, {ending.reason: 1})
