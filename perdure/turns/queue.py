"""Who runs when. A turn first takes its conversation, then one of its task queue's slots.

A slot is granted inside the transaction that frees it. Slots are numbered, and a transaction takes a free one without
waiting, so on PostgreSQL two conversations share no lock.
"""

from perdure.errors import QueueFull
from perdure.store import conversations, lists, outbox, transcript, turns
from perdure.store.schema import TurnRow
from perdure.store.transaction import Transaction
from perdure.store.turns import Bound
from perdure.types.messages import Message
from perdure.types.requests import TurnRequest
from perdure.types.steps import Step


def join(tx: Transaction, turn: TurnRow, request: TurnRequest) -> int:
    """Give a new turn its place, and a slot if nobody else waits for one. Return how many turns it is behind."""
    in_line, someone_waits, turn.round = turns.queue(tx, turn, turn.conversation_id)
    turn.check_at = tx.now + turns.CHECK_AFTER
    if not in_line:
        _take_conversation(tx, turn, request)
    if turn.place == "ready" and not someone_waits:
        _take_slot(tx, turn)
    return in_line


def take_seat(tx: Transaction, turn: TurnRow, ahead: int) -> None:
    """Count a turn that has to wait against the bounds. Past one, the transaction is undone and leaves no trace."""
    bound, share = tx.settings.max_pending, tx.settings.max_pending_per_tenant
    if (seat := turns.free_number(tx, turn, "seat", bound)) is None:
        raise QueueFull(f"{bound} turns are already waiting. Try again shortly, or raise PERDURE_MAX_PENDING.")
    if ahead > bound // 2:
        raise QueueFull(
            f"{ahead - 1} turns are already waiting for conversation {tx.quoted(turn.conversation_id)}, which is its "
            "share of the queue. Try again when its current turn has ended."
        )
    turn.seat, share = seat, (bound + 1) // 2 if share is None else share
    if turn.tenant:
        turn.tenant_seat = turns.free_number(tx, turn, "tenant_seat", share)
        if turn.tenant_seat is None:
            raise QueueFull(f"{share} turns of this tenant are already waiting. Try again shortly.")


def want_slot(tx: Transaction, turn: TurnRow, wanted: bool, *, awake: bool = False) -> bool:
    """Ask for a slot, at the front of the queue, or give it up. Say whether the turn has one.

    If it gets one later, or now but is not `awake` to hear so, its workflow is woken.
    """
    turn.idle = not wanted
    return _review(tx, turns.root(tx, turn), turn.id if awake else None) and wanted


def leave(tx: Transaction, turn: TurnRow, held: str) -> None:
    """Pass an ended turn's slot on, and the conversation that it `held` or waited for."""
    was_behind, turn.place = turn.place == "behind", None
    tx.save_all()
    in_line, someone_waits, _ = turns.queue(tx, turn, held)
    if in_line and not was_behind:
        behind = turns.line(tx, held)
        if moved_to := conversations.get(tx, held).continued_in:
            for id in behind:
                turns.get(tx, id).conversation_id = moved_to
        _take_conversation(tx, next := turns.get(tx, behind[0]), turns.request(tx, behind[0]))
        grant(tx, next.task_queue)
    if turn.root_id:
        _review(tx, turns.root(tx, turn))
    elif someone_waits:
        grant(tx, turn.task_queue)


def grant(tx: Transaction, task_queue: str, *, awake: str | None = None) -> None:
    """Give each free slot to the turn at the front, and wake it."""
    tx.save_all()
    full: list[str] = []
    for place in ("returning", "ready"):
        while turn := turns.front(tx, task_queue, place, full):
            if (bound := _take_slot(tx, turn)) == "slot":
                return
            if bound:
                full.append(turn.tenant or "")
                continue
            tx.save(turn)
            for each in (turn, *lists.delegated(tx, [turn])):
                if not each.idle and each.id != awake:
                    outbox.signal(tx, each, "wake")


def _take_slot(tx: Transaction, turn: TurnRow) -> Bound | None:
    """Take a slot for the turn. Return the limit that is full, if there is no free slot."""
    share, tenant_slot = tx.settings.max_concurrent_per_tenant, None
    if turn.tenant and share and (tenant_slot := turns.free_number(tx, turn, "tenant_slot", share)) is None:
        return "tenant_slot"
    if (slot := turns.free_number(tx, turn, "slot", tx.settings.max_concurrent)) is None:
        return "slot"
    turn.place, turn.slot, turn.tenant_slot = "running", slot, tenant_slot
    turn.check_at = min(turn.check_at or tx.now, tx.now + turns.CHECK_AFTER)  # it was put off if a crowd waited
    return None


def _review(tx: Transaction, root: TurnRow, awake: str | None = None) -> bool:
    """A turn and its children share one slot, and need it while any of them has work of its own."""
    members = turns.family(tx, root)
    parents = {member.parent_id for member in members}
    has_work = any(member.id not in parents and not member.idle for member in members)
    if has_work and root.place == "aside":
        root.place = "returning"
    elif not has_work and root.place in ("ready", "returning", "running"):
        root.place = "aside"
    if root.place != "running":
        grant(tx, root.task_queue, awake=awake)
    return root.place == "running"


def _take_conversation(tx: Transaction, turn: TurnRow, request: TurnRequest) -> None:
    """Start from the conversation as it now stands. Nothing else changes it until this turn ends."""
    step, new = turn.first_step or Step(), []  # an ephemeral turn may have brought a history of its own
    head, tokens = step.head, step.context_tokens
    if conversation := conversations.find(tx, turn.conversation_id):
        head, tokens = conversation.head, conversation.context_tokens
        turn.base_revision, turn.tree = conversation.revision, conversation.tree
        turn.doubts = turn.doubts or conversation.doubts
        if conversation.notices and not turn.only_compacts:
            new.append(Message(role="user", content="\n".join(conversation.notices)))
    if turn.has_message:
        new.append(Message(role="user", content=request.message, attachments=request.attachments or None))
        transcript.keep_attachments(tx, turn.tree, request.attachments)  # a compaction may have changed its tree
        tokens += new[-1].tokens
    head = transcript.append(tx, turn.tree, head, new)
    turn.task, turn.first_step = head if turn.has_message else turn.task, Step(head=head, context_tokens=tokens)
    turn.place = "child" if turn.parent_id else "aside" if turn.idle else "ready"
