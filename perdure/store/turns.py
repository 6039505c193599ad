"""Turns as callers see them. It all comes from the store, so looking needs no worker."""

from collections.abc import Sequence

from sqlalchemy import ColumnElement, bindparam, func, or_, select
from sqlalchemy.orm import aliased

from perdure.store import admission, log, paging, queue, receipts, requests, steering, waits, workers
from perdure.store.schema import ChangeRow, ConversationRow, DeliveryRow, LabelRow, RequestRow, TurnRow
from perdure.store.transaction import Transaction
from perdure.types.turns import Page, ServiceStatus, Status, Turn, TurnFilter

_OWN = [
    *("id", "tenant", "conversation_id", "title", "end_reason", "answer", "output", "agent", "ephemeral"),
    *("created_at", "started_at", "ended_at", "has_message", "retry_of", "parent_id", "followed_by"),
]
_SHOWN = ["status", "pause_reason", "error", "next_retry_at"]
_END_REASON = select(TurnRow.end_reason).where(TurnRow.id == bindparam("turn"))
_workspace = select(ConversationRow.workspace).where(ConversationRow.id == bindparam("conversation")).scalar_subquery()
_CONTEXT = select(RequestRow.caller_metadata, _workspace).where(RequestRow.turn_id == bindparam("turn"))


def has_ended(tx: Transaction, turn_id: str) -> bool:
    found = tx.may_see(turn_id) and tx.run(_END_REASON, {"turn": turn_id}).first()
    return (found or tx.turn(turn_id)).end_reason is not None


def get(tx: Transaction, turn_id: str) -> Turn:
    return view(tx, tx.turn(turn_id))


def view(tx: Transaction, turn: TurnRow) -> Turn:
    """A turn whose child needs a person shows as needing that person itself."""
    tx.db.flush()
    members = [turn, *tx.descendants(turn)]
    shown = next((each for status in ("waiting", "paused") for each in members if each.status == status), turn)
    metadata, workspace = tx.run(_CONTEXT, {"turn": turn.id, "conversation": turn.conversation_id}).one()
    if workspace is None and turn.ephemeral and (plan := requests.row(tx, turn.id).plan):
        workspace = plan.workspace
    unseen = [] if turn.end_reason else steering.unseen(tx, turn.id)
    return Turn(
        **{name: getattr(turn, name) for name in _OWN},
        **{name: getattr(shown, name) for name in _SHOWN},
        metadata=metadata,
        workspace=workspace,
        steering=[each.message.content for each in unseen if not each.is_notice],
        retryable=admission.is_retryable(tx, turn),
        usage=sum((each.usage for each in members[1:]), turn.usage),
        approvals=[approval for each in members for approval in waits.approvals(tx, each)],
        questions=[question for each in members for question in waits.questions(each)],
        wakes_at=waits.wakes_at(turn),
        checkpoint=None if turn.end_reason else receipts.catch_up(tx, turn).as_checkpoint(),
        no_worker=not (turn.end_reason or workers.count(tx, turn.task_queue)),
        last_event_id=log.last(tx, turn.id),
        late_results=[late for each in members for late in each.late_results or ()],
    )


def page(tx: Transaction, wanted: TurnFilter, limit: int, after: str | None) -> Page[Turn]:
    """Delegated turns are listed only under their own conversation: elsewhere their root speaks for them."""
    query, number = select(TurnRow).where(*tx.ours(TurnRow.tenant)), TurnRow.number
    if wanted.conversation_id:
        query = query.where(TurnRow.conversation_id == wanted.conversation_id)
    else:
        query = query.where(func.coalesce(TurnRow.root_id, "") == "")  # written so as not to be read from its index
    if wanted.workspace:
        here = select(ConversationRow.id).where(ConversationRow.id == TurnRow.conversation_id)
        query = query.where(here.where(ConversationRow.workspace == wanted.workspace).exists())
    if wanted.retryable:
        query = query.where(admission.RETRYABLE)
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
    rows, next = paging.fetch(tx, query, [number], limit, after)
    views = (view(tx, each) for each in rows)
    return Page(items=[each for each in views if not statuses or each.status in statuses], next=next)


def service_status(tx: Transaction, temporal_address: str, temporal_ui_url: str | None) -> ServiceStatus:
    undelivered = select(func.count()).select_from(DeliveryRow).join(ChangeRow, ChangeRow.number == DeliveryRow.number)
    failed = select(DeliveryRow.outlet + ": " + DeliveryRow.error).where(DeliveryRow.error.is_not(None))
    return ServiceStatus(
        temporal_address=temporal_address,
        temporal_ui_url=temporal_ui_url,
        workers=workers.count(tx, tx.settings.task_queue),
        running=queue.count(tx, "running"),
        pending=queue.count(tx, *queue.PENDING),
        max_concurrent=tx.settings.max_concurrent,
        max_pending=tx.settings.max_pending,
        oldest_wait=queue.oldest_wait(tx),
        undelivered=tx.db.scalars(undelivered.where(*tx.ours(ChangeRow.tenant))).one(),
        delivery_error=None if tx.tenant else tx.db.scalar(failed.order_by(DeliveryRow.number).limit(1)),
    )


def _in_or_above(statuses: Sequence[Status]) -> ColumnElement[bool]:
    shown_above = [status for status in statuses if status in ("waiting", "paused")]
    if not shown_above:
        return TurnRow.status.in_(statuses)
    child = aliased(TurnRow)
    above = TurnRow.id.in_(select(child.root_id).where(child.status.in_(shown_above)))
    return TurnRow.status.in_([*statuses, "running"]) & or_(TurnRow.status.in_(statuses), above)
