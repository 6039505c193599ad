"""The one way that a turn ends.

Completion, stop, failure and the sweeper all run this transaction. It needs nothing from the workflow but the reason,
because every reply and result is in a receipt before the workflow hears of it. So it gives the same messages whether
the worker is alive, dead or racing it.
"""

import time

from perdure.store import conversations, delegation, line, log, steering, steps, transcript
from perdure.store.schema import ConversationRow, StepRow, TurnRow
from perdure.store.transaction import Transaction
from perdure.text import cut
from perdure.types.events import Event, custom
from perdure.types.messages import Message
from perdure.types.payloads import INLINE_CHARS_A_STEP, Ending, Outcome, Reply


def end(tx: Transaction, turn_id: str, ending: Ending) -> Outcome:
    """End the turn, unless it has ended. Either way, say how it ended."""
    tx.lock_line()
    turn = tx.turn(turn_id)
    if turn.end_reason is None:
        for child in reversed(tx.descendants(turn)):
            _end(tx, child, Ending(reason="stopped"))
        _end(tx, turn, ending)
    return Outcome(
        turn_id=turn.id,
        conversation_id=turn.conversation_id,
        end_reason=turn.end_reason or ending.reason,
        answer=turn.answer and cut(turn.answer, INLINE_CHARS_A_STEP),
        error=turn.error,
        usage=turn.usage,
    )


def _end(tx: Transaction, turn: TurnRow, ending: Ending) -> None:
    held = turn.conversation_id
    if ending.reason == "completed" and turn.compact_into and tx.db.get(ConversationRow, turn.compact_into):
        ending = Ending(reason="failed", error=f"There is already a conversation {turn.compact_into!r}.")
    completed = ending.reason == "completed"
    late = steering.drain(tx, turn) if completed else []
    saved = _save(tx, turn, completed)
    turn.answer = _answer(tx, turn) if completed and not turn.only_compacts else None
    _seal(tx, turn, ending, saved)
    if turn.parent_id:
        delegation.report(tx, turn)
    line.leave(tx, turn, held)
    if late:
        steering.follow_up(tx, turn, "\n\n".join(late), bounded=False)


def _save(tx: Transaction, turn: TurnRow, completed: bool) -> ConversationRow | None:
    """Turn what the turn has done into messages, and commit them."""
    stopped_in_line = turn.place == "behind" or (turn.started_at is None and not turn.has_steers)
    if stopped_in_line or (turn.only_compacts and not completed):
        return None
    step = tx.db.one(StepRow, turn.id, turn.iteration)
    _, streamed = steps.interrupt(tx, turn)
    partial = [Message(role="assistant", content=streamed)] if streamed.strip() else []
    messages = [*steps.settle(tx, turn, step), *partial, *steering.take(tx, turn)]
    if turn.ephemeral:
        return None
    head = transcript.append(tx, turn.family, step.head, messages)
    if turn.compact_into:
        old = conversations.row(tx, turn.conversation_id)
        return conversations.continue_into(tx, old, turn.compact_into, head, turn.context_tokens)
    return conversations.commit(tx, turn, head)


def _answer(tx: Transaction, turn: TurnRow) -> str:
    """The last reply, after those that it continues."""
    parts: list[str] = []
    for iteration in range(turn.iteration, -1, -1):
        step = tx.db.one(StepRow, turn.id, iteration)
        if parts and not Reply.model_validate_json(step.reply or "").cut_off:
            break
        parts.append(Message.model_validate_json(step.message or "").content)
    return "".join(reversed(parts))


def _seal(tx: Transaction, turn: TurnRow, ending: Ending, saved: ConversationRow | None) -> None:
    turn.ending_from = turn.last_event + 1
    if turn.answer is not None:
        log.append(tx, turn, custom("final_response", text=turn.answer), custom("assistant_answer_phase"))
    log.append(tx, turn, custom("stream_draining"))
    if saved:
        log.append(tx, turn, custom("conversation_saved", revision=saved.revision, prompt_tokens=turn.context_tokens))
    if ending.reason == "failed":
        log.append(tx, turn, Event(type="RUN_ERROR", message=ending.error or "The turn failed.", code="failed"))
    else:
        last = Event(
            type="RUN_FINISHED",
            thread_id=turn.conversation_id,
            run_id=turn.id,
            result={"end_reason": ending.reason},
            outcome={"type": "cancelled" if ending.reason == "stopped" else "success"},
        )
        log.append(tx, turn, last)
    if saved and not turn.compact_into:
        turn.conversation_id, turn.saved_revision = saved.id, saved.revision
    turn.end_reason, turn.error = ending.reason, ending.error
    turn.status = ending.status
    turn.ended_at = turn.prunable_since = time.time()
    turn.pause_reason = turn.next_retry_at = turn.check_at = None
