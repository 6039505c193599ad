"""Who runs when. A turn first takes its conversation, then one of its task queue's slots."""

import functools
import itertools
import time
from typing import Literal

from sqlalchemy import Select, bindparam, func, or_, select

from perdure.errors import QueueFull
from perdure.store import attachments, inbox, transcript
from perdure.store.schema import ConversationRow, Place, QueueRow, RequestRow, TurnRow
from perdure.store.transaction import Transaction
from perdure.types.messages import Message
from perdure.types.steps import Step

PENDING: tuple[Place, ...] = ("behind", "ready")
CHECK_AFTER = 5
"""Seconds between the sweep's questions about one turn."""

_round_of = select(func.max(QueueRow.round)).where(QueueRow.task_queue == bindparam("task_queue"))
_ROUNDS = select(
    _round_of.where(QueueRow.place == "running").scalar_subquery(),
    _round_of.with_only_columns(func.min(QueueRow.round)).where(QueueRow.place == "ready").scalar_subquery(),
    _round_of.where(
        or_(*(QueueRow.place == place for place in (*PENDING, "running"))),
        func.coalesce(QueueRow.tenant, "") == bindparam("tenant"),
    ).scalar_subquery(),
)
_here = QueueRow.task_queue == bindparam("task_queue")
_SOMEONE_WAITS = (
    select(QueueRow.turn_id).where(_here, or_(QueueRow.place == "returning", QueueRow.place == "ready")).limit(1)
)
_FRONT = (
    select(QueueRow)
    .where(_here, QueueRow.place == bindparam("place"))
    .where(func.coalesce(QueueRow.tenant, "").not_in(bindparam("full", expanding=True)))
    .order_by(QueueRow.round, QueueRow.number)
    .limit(1)
    .with_for_update(skip_locked=True)
    .execution_options(populate_existing=True)
)
_CHILDREN = select(QueueRow).join(TurnRow, TurnRow.id == QueueRow.turn_id).where(TurnRow.root_id == bindparam("root"))
_LINE = select(QueueRow).where(QueueRow.conversation_id == bindparam("conversation")).order_by(QueueRow.number)


def join(tx: Transaction, turn: TurnRow, *, bounded: bool) -> None:
    """If the queue is full, the transaction is undone and leaves no trace."""
    held = None if turn.ephemeral else turn.conversation_id
    ahead = waiting_for(tx, held) if held else []
    row = QueueRow(
        turn_id=turn.id, number=turn.number, task_queue=turn.task_queue, conversation_id=held, place="behind"
    )
    row.tenant, row.round, row.idle, row.check_at = turn.tenant, _round(tx, turn), False, time.time() + CHECK_AFTER
    is_first = not tx.run(_SOMEONE_WAITS, {"task_queue": turn.task_queue}).first()
    if not ahead:
        _take_conversation(tx, turn, row)
    if row.place == "ready" and is_first:
        _take_slot(tx, row)
    tx.db.add(row)
    if row.place == "ready":
        grant(tx, turn.task_queue, awake=turn.id)
    if not bounded or row.place not in PENDING:
        return
    bound = tx.settings.max_pending
    if (seat := _free_number(tx, row, "seat", bound)) is None:
        raise QueueFull(f"{bound} turns are already waiting. Try again shortly, or raise PERDURE_MAX_PENDING.")
    if len(ahead) > bound // 2:
        raise QueueFull(
            f"{len(ahead) - 1} turns are already waiting for conversation {held!r}, which is its share of the "
            "queue. Try again when its current turn has ended."
        )
    row.seat, share = seat, tx.settings.max_pending_per_tenant
    if row.tenant:
        share = (bound + 1) // 2 if share is None else share
        if (tenant_seat := _free_number(tx, row, "tenant_seat", share)) is None:
            raise QueueFull(f"{share} turns of this tenant are already waiting. Try again shortly.")
        row.tenant_seat = tenant_seat


def want_slot(tx: Transaction, turn: TurnRow, wanted: bool, *, awake: bool = False) -> bool:
    """Ask for a slot, at the front of the queue, or give it up. Says whether the turn has one.

    If it gets one later, or now but is not `awake` to hear so, its workflow is woken.
    """
    row = _row(tx, turn.id)
    row.idle = not wanted
    return _review(tx, tx.root(turn), turn.id if awake else None) and wanted


def leave(tx: Transaction, turn: TurnRow) -> None:
    """Pass an ended turn's conversation and slot on."""
    row = _row(tx, turn.id)
    tx.db.delete(row)
    if row.conversation_id and row.place != "behind" and (behind := waiting_for(tx, row.conversation_id)):
        if moved_to := tx.get_one(ConversationRow, row.conversation_id).continued_in:
            for each in behind:
                each.conversation_id = tx.turn(each.turn_id).conversation_id = moved_to
        _take_conversation(tx, tx.turn(behind[0].turn_id), _row(tx, behind[0].turn_id))
        if behind[0].task_queue != turn.task_queue or turn.root_id:
            grant(tx, behind[0].task_queue)
    if turn.root_id:
        _review(tx, tx.root(turn))
    else:
        grant(tx, turn.task_queue)


def grant(tx: Transaction, task_queue: str, *, awake: str | None = None) -> None:
    """Give each free slot to the turn at the front. One that another transaction has locked is left to that one."""
    if not tx.run(_SOMEONE_WAITS, {"task_queue": task_queue}).first():
        return
    full: list[str] = []
    for place in ("returning", "ready"):
        while row := tx.db.scalar(_FRONT, {"task_queue": task_queue, "place": place, "full": full}):
            if (bound := _take_slot(tx, row)) == "slot":
                return
            if bound:
                full.append(row.tenant or "")
                continue
            children = tx.db.scalars(_CHILDREN, {"root": row.turn_id}) if place == "returning" else ()
            for each in (row, *children):
                if not each.idle and each.turn_id != awake:
                    inbox.post(tx, each.turn_id, "wake")


def waiting_for(tx: Transaction, conversation_id: str) -> list[QueueRow]:
    """The turn that holds the conversation, and those behind it, in order."""
    return tx.rows(_LINE, {"conversation": conversation_id})


def count(tx: Transaction, *places: Place) -> int:
    here = (QueueRow.task_queue == tx.settings.task_queue, QueueRow.place.in_(places), *tx.ours(QueueRow.tenant))
    return tx.db.scalars(select(func.count()).where(*here)).one()


def oldest_wait(tx: Transaction) -> float:
    pending = select(func.min(TurnRow.created_at)).join(QueueRow, QueueRow.turn_id == TurnRow.id)
    oldest = tx.db.scalar(
        pending.where(
            *tx.ours(QueueRow.tenant), QueueRow.task_queue == tx.settings.task_queue, QueueRow.place.in_(PENDING)
        )
    )
    return time.time() - oldest if oldest else 0


def _take_slot(tx: Transaction, row: QueueRow) -> Literal["slot", "tenant_slot"] | None:
    """Gives what there is none of, if the turn must wait."""
    share, tenant_slot = tx.settings.max_concurrent_per_tenant, None
    if row.tenant and share and (tenant_slot := _free_number(tx, row, "tenant_slot", share)) is None:
        return "tenant_slot"
    if (slot := _free_number(tx, row, "slot", tx.settings.max_concurrent)) is None:
        return "slot"
    row.place, row.slot, row.tenant_slot = "running", slot, tenant_slot
    return None


def _row(tx: Transaction, turn_id: str) -> QueueRow:
    if not tx.locks:
        return tx.get_one(QueueRow, turn_id)
    tx.db.flush()
    return tx.db.get_one(QueueRow, turn_id, with_for_update=True, populate_existing=True)


def _review(tx: Transaction, root: TurnRow, awake: str | None = None) -> bool:
    """A turn and its children share one slot, and need it while any of them has work of its own."""
    row, members = _row(tx, root.id), [root, *tx.descendants(root)]
    parents = {member.parent_id for member in members}
    has_work = any(member.id not in parents and not _row(tx, member.id).idle for member in members)
    if has_work and row.place == "aside":
        row.place = "returning"
    elif not has_work and row.place in ("ready", "returning", "running"):
        row.place = "aside"
    if row.place != "running":
        grant(tx, root.task_queue, awake=awake)
    return row.place == "running"


def _take_conversation(tx: Transaction, turn: TurnRow, row: QueueRow) -> None:
    """Start from the conversation as it now stands. Nothing else changes it until this turn ends."""
    head, tokens = (turn.first_step.head, turn.first_step.context_tokens) if turn.first_step else (None, 0)  # a history
    if conversation := tx.get(ConversationRow, turn.conversation_id):
        head, tokens = conversation.head, conversation.context_tokens
        turn.base_revision, turn.tree = conversation.revision, conversation.tree
        if conversation.notices and not turn.only_compacts:
            head = transcript.append(
                tx, turn.tree, head, [Message(role="user", content="\n".join(conversation.notices))]
            )
    if turn.has_message:
        request = tx.get_one(RequestRow, turn.id).body
        task = Message(role="user", content=request.message, attachments=request.attachments or None)
        attachments.keep(tx, turn.tree, request.attachments)  # a compaction may have moved the turn to another tree
        head = turn.task = transcript.append(tx, turn.tree, head, [task])
        tokens += task.tokens
    turn.first_step = Step(head=head, context_tokens=tokens)
    row.place = "child" if turn.parent_id else "aside" if row.idle else "ready"


def _round(tx: Transaction, turn: TurnRow) -> int:
    """The round that is being served, or the one after its tenant's last if that is later."""
    serving, front, own = tx.run(_ROUNDS, {"task_queue": turn.task_queue, "tenant": turn.tenant or ""}).one()
    return int(max(serving or 0, (front or 0) - 1, 0 if own is None else own + 1))


def _free_number(tx: Transaction, row: QueueRow, name: str, bound: int) -> int | None:
    """A slot or a seat that no turn has, and that no other transaction is about to take."""
    tenant = row.tenant if name.startswith("tenant") else None
    held, whose = _held(name), {"task_queue": row.task_queue, "tenant": tenant}
    taken = set(tx.run(held, whose).scalars())
    free = (number for number in range(bound) if number not in taken)
    for number in itertools.islice(free, max(bound - len(taken), 0)):
        # Another transaction may have taken it and committed since the first look.
        if tx.lock(row.task_queue, tenant, name, number, wait=False) and not (
            tx.locks and number in tx.run(held, whose).scalars().all()
        ):
            return number
    return None


@functools.cache
def _held(name: str) -> Select[int]:
    kind, places = getattr(QueueRow, name), ["running"] if name.endswith("slot") else PENDING
    held = select(kind).where(_here, or_(*(QueueRow.place == place for place in places)), kind.is_not(None))
    return held.where(QueueRow.tenant == bindparam("tenant")) if name.startswith("tenant") else held
