"""Turns as callers see them. It all comes from the store, so looking needs no worker."""

from collections.abc import Sequence
from datetime import UTC, datetime

from sqlalchemy import ColumnElement, func, or_, select
from sqlalchemy.orm import aliased

from perdure.store import approvals, line, paging, receipts, requests, workers
from perdure.store.schema import LabelRow, StepRow, TurnRow
from perdure.store.transaction import Transaction
from perdure.types.payloads import Reply, checkpoint
from perdure.types.turns import Checkpoint, Page, ServiceStatus, Status, Turn, TurnFilter


def exists(tx: Transaction, turn_id: str) -> TurnRow:
    return tx.turn(turn_id)


def get(tx: Transaction, turn_id: str) -> Turn:
    return view(tx, tx.turn(turn_id))


def view(tx: Transaction, turn: TurnRow) -> Turn:
    """A turn whose child needs a person shows as needing that person itself."""
    family = [turn, *tx.descendants(turn)]
    shown = next((each for status in ("waiting", "paused") for each in family if each.status == status), turn)
    return Turn(
        id=turn.id,
        conversation_id=turn.conversation_id,
        title=turn.title,
        status=shown.status,
        end_reason=turn.end_reason,
        pause_reason=shown.pause_reason,
        answer=turn.answer,
        error=shown.error,
        metadata=requests.metadata_of(tx, turn.id),
        ephemeral=turn.ephemeral,
        created_at=datetime.fromtimestamp(turn.created_at, UTC),
        started_at=_time(turn.started_at),
        ended_at=_time(turn.ended_at),
        next_retry_at=_time(shown.next_retry_at),
        usage=sum((each.usage for each in family[1:]), turn.usage),
        approvals=[approval for each in family for approval in approvals.unanswered(tx, each)],
        checkpoint=None if turn.end_reason else _checkpoint(tx, turn),
        retry_of=turn.retry_of,
        parent_id=turn.parent_id,
        followed_by=turn.followed_by,
        last_event_id=turn.last_event,
    )


def page(tx: Transaction, wanted: TurnFilter, limit: int, after: str | None) -> Page[Turn]:
    """Delegated turns are listed only under their own conversation: elsewhere their root speaks for them."""
    query, number = select(TurnRow), TurnRow.number
    if wanted.conversation_id:
        query = query.where(TurnRow.conversation_id == wanted.conversation_id)
    else:
        query = query.where(func.coalesce(TurnRow.root_id, "") == "")  # written so as not to be read from its index
    if statuses := wanted.statuses():
        query = query.where(_in_or_above(statuses))
    for entry in wanted.metadata.items():
        label = aliased(LabelRow)
        query = query.join(label, label.number == TurnRow.number).where(label.label == requests.label(*entry))
        number = label.number
    if wanted.reason:
        child = aliased(TurnRow)
        paused = select(child.root_id).where(child.status == "paused", child.pause_reason == wanted.reason)
        query = query.where(
            or_(TurnRow.end_reason == wanted.reason, TurnRow.pause_reason == wanted.reason, TurnRow.id.in_(paused))
        )
    rows, next = paging.fetch(tx, TurnRow, query, number, limit, after)
    views = (view(tx, each) for each in rows)
    return Page(items=[each for each in views if not statuses or each.status in statuses], next=next)


def pauses(tx: Transaction, turn_id: str) -> dict[str, int]:
    """How often each paused member of a live turn's family has paused."""
    turn = tx.live_turn(turn_id)
    return {each.id: each.pauses for each in (turn, *tx.descendants(turn)) if each.status == "paused"}


def tally(tx: Transaction) -> dict[tuple[Status, str], int]:
    """How many turns there are of each status and reason."""
    reason = func.coalesce(TurnRow.end_reason, TurnRow.pause_reason)
    counts = tx.db.query(select(TurnRow.status, reason, func.count()).group_by(TurnRow.status, reason))
    return {(status, reason or ""): count for status, reason, count in counts}


def service_status(tx: Transaction, temporal_address: str, temporal_ui_url: str | None) -> ServiceStatus:
    return ServiceStatus(
        temporal_address=temporal_address,
        temporal_ui_url=temporal_ui_url,
        workers=workers.count(tx, tx.settings.task_queue),
        running=line.count(tx, "running"),
        pending=line.count(tx, *line.PENDING),
        max_concurrent=tx.settings.max_concurrent,
        max_pending=tx.settings.max_pending,
        oldest_wait=line.oldest_wait(tx),
    )


def _in_or_above(statuses: Sequence[Status]) -> ColumnElement[bool]:
    shown_above = [status for status in statuses if status in ("waiting", "paused")]
    if not shown_above:
        return TurnRow.status.in_(statuses)
    child = aliased(TurnRow)
    above = TurnRow.id.in_(select(child.root_id).where(child.status.in_(shown_above)))
    return TurnRow.status.in_([*statuses, "running"]) & or_(TurnRow.status.in_(statuses), above)


def _checkpoint(tx: Transaction, turn: TurnRow) -> Checkpoint:
    step = tx.db.get(StepRow, turn.id, turn.iteration)
    if step is None or step.reply is None:
        return checkpoint(turn.iteration, None, {})
    results = {receipt.key: receipts.preview(receipt) for receipt in receipts.of_step(tx, turn) if receipt.result}
    return checkpoint(turn.iteration, Reply.model_validate_json(step.reply), results)


def _time(seconds: float | None) -> datetime | None:
    return datetime.fromtimestamp(seconds, UTC) if seconds else None
