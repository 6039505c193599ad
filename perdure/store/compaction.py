"""The receipts of a compaction: its summary so far, and the moment that it takes effect."""

from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import BaseModel

from perdure.store import log, steps, transcript
from perdure.store.schema import StepRow, TurnRow
from perdure.store.transaction import Transaction
from perdure.types.events import custom
from perdure.types.messages import Message, Usage
from perdure.types.payloads import Compaction


class Draft(BaseModel, frozen=True):
    """A summary of the first `covered` characters of the older messages, at this head and for this window."""

    head: str | None
    window: int
    covered: int = 0
    summary: str = ""


@dataclass(frozen=True)
class Material:
    attempt: steps.Attempt
    messages: list[Message]
    task: Message | None
    draft: Draft


def open_attempt(tx: Transaction, turn_id: str, compaction: Compaction) -> Material | None:
    """What there is to summarise, or None if this compaction is behind us."""
    turn = tx.live_turn(turn_id)
    step = steps.reach(tx, turn, compaction)
    if step.reply or step.compacted_for == compaction.window:
        return None
    draft = Draft.model_validate_json(step.draft) if step.draft else None
    if draft is None or (draft.head, draft.window) != (step.head, compaction.window):
        draft = Draft(head=step.head, window=compaction.window)
    task = transcript.message(tx, turn.task) if turn.task else None
    return Material(steps.begin_attempt(tx, turn, step), transcript.context(tx, step.head), task, draft)


def record_draft(tx: Transaction, attempt: steps.Attempt, usage: Usage, draft: Draft | None) -> None:
    _, step = _close(tx, attempt, usage)
    step.draft = draft.model_dump_json() if draft else None


def take_effect(
    tx: Transaction, attempt: steps.Attempt, usage: Usage, window: int, context: Sequence[Message], replaced: int
) -> None:
    """Go on from `context`: a summary of `replaced` messages, and those that are kept."""
    turn, step = _close(tx, attempt, usage)
    step.head = transcript.append(tx, turn.family, None, context, replaces=step.head)
    step.draft, step.compacted_for = None, window
    turn.context_tokens = sum(len(message.model_dump_json()) for message in context) // 4
    log.append(tx, turn, custom("compacted", summarised=replaced, kept=len(context) - 1))


def _close(tx: Transaction, attempt: steps.Attempt, usage: Usage) -> tuple[TurnRow, StepRow]:
    turn = tx.live_turn(attempt.turn_id)
    steps.close_attempt(turn, attempt)
    turn.spend(usage)
    step = tx.db.one(StepRow, turn.id, attempt.iteration)
    step.failures, step.failing_since = 0, None
    return turn, step
