"""Taking things out of the store: a conversation, a tenant, and the working records of old turns."""

import time
from collections import Counter
from collections.abc import Sequence

from sqlalchemy import delete, select

from perdure.errors import Conflict
from perdure.store import (
    attachments,
    changes,
    conversations,
    copies,
    leftovers,
    log,
    receipts,
    requests,
    tallies,
    transcript,
)
from perdure.store.schema import (
    AskRow,
    BlobRow,
    ConversationRow,
    EventRow,
    InboxRow,
    LabelRow,
    QueueRow,
    ReceiptRow,
    RequestRow,
    SeenRow,
    TurnRow,
)
from perdure.store.transaction import Transaction
from perdure.text import digest
from perdure.types.events import Frames

_TURNS_A_STATEMENT = 500


def delete_conversation(tx: Transaction, conversation_id: str) -> None:
    """Delete it with its turns and what they delegated, less the messages that a fork shares. All or nothing."""
    conversation = conversations.find(tx, conversation_id)
    turns = _turns(tx, conversation_id) if tx.may_see(conversation_id) else []
    trees = {turn.tree for turn in turns}
    if conversation or not turns:  # an ephemeral turn has none
        trees.add(conversations.row(tx, conversation_id).tree)
    copy_id = conversation.copy_id if conversation else None
    for id in {conversation_id, *(turn.conversation_id for turn in turns)}:
        tx.run(delete(ConversationRow).where(ConversationRow.id == id))
        tx.run(delete(SeenRow).where(SeenRow.owner == id))
    _delete_turns(tx, turns)
    if copy_id:
        copies.collect(tx, copy_id)
    for tree in sorted(trees):
        _collect(tx, tree)


def next_to_erase(tx: Transaction, limit: int) -> tuple[list[str], list[str]]:
    """The tenant's live turns, last first so that stopping one starts no other, and some of its conversations."""
    assert tx.tenant
    live = select(QueueRow.turn_id).where(QueueRow.tenant == tx.tenant).order_by(QueueRow.number.desc())
    used = select(TurnRow.conversation_id).where(TurnRow.tenant == tx.tenant).order_by(TurnRow.number).limit(limit)
    saved = select(ConversationRow.id).where(ConversationRow.tenant == tx.tenant).limit(limit)
    return list(tx.db.scalars(live)), list(dict.fromkeys([*tx.db.scalars(used), *tx.db.scalars(saved)]))


def delete_idle(tx: Transaction) -> bool:
    """Delete one conversation that `conversation_retention` no longer keeps. False if there is none."""
    if (retention := tx.settings.conversation_retention) is None:
        return False
    theirs = select(TurnRow.id).where(TurnRow.conversation_id == ConversationRow.id)
    is_live = theirs.where(TurnRow.end_reason.is_(None) | (TurnRow.ended_at >= time.time() - retention)).exists()
    goes_with_its_parent = theirs.where(TurnRow.parent_id.is_not(None)).exists()
    idle = select(ConversationRow.id).where(
        ConversationRow.updated_at < time.time() - retention, ~is_live, ~goes_with_its_parent
    )
    if (id := tx.db.scalar(idle.limit(1))) is None:
        return False
    tx.lock_conversation(id)
    if tx.db.scalar(idle.where(ConversationRow.id == id)):  # a turn may have come before the lock
        delete_conversation(tx, id)
    return True


def prune(tx: Transaction, limit: int) -> int:
    """Cut up to `limit` old turns down to their answer and ending. An ephemeral one goes whole."""
    old = select(TurnRow).where(TurnRow.prunable_since < time.time() - tx.settings.event_retention).limit(limit)
    turns = tx.db.scalars(old.with_for_update(skip_locked=True)).all()
    kept, ephemeral = [turn for turn in turns if not turn.ephemeral], [turn for turn in turns if turn.ephemeral]
    for turn in kept:
        _cut_down(tx, turn)
    _drop_working_records(tx, [turn.id for turn in kept])
    _delete_turns(tx, ephemeral)
    for tree in sorted({turn.tree for turn in ephemeral}):
        _collect(tx, tree)
    return len(turns)


def _cut_down(tx: Transaction, turn: TurnRow) -> None:
    turn.prunable_since = turn.waits = None
    opening = "stream_draining" if turn.answer is None else "final_response"
    ending_from = next(event.id for event in log.newest(tx, turn.id, 5) if event.kind == opening)
    tx.run(delete(EventRow).where(EventRow.turn_id == turn.id, EventRow.id.between(2, ending_from - 1)))
    request = tx.db.get_one(RequestRow, turn.id)
    request.plan = request.plan and request.plan.pruned()
    if turn.answer:
        # The answer's own frames took at least these three ids.
        frames = Frames(digest(turn.id)[:24])
        for id, event in enumerate([*frames.text(turn.answer), *frames.close()], ending_from - 3):
            tx.db.add(EventRow(turn_id=turn.id, id=id, body=event.to_json()))


def _delete_turns(tx: Transaction, turns: Sequence[TurnRow]) -> None:
    for start in range(0, len(turns), _TURNS_A_STATEMENT):
        some = turns[start : start + _TURNS_A_STATEMENT]
        ids = [turn.id for turn in some]
        leftovers.add(tx, some)
        changes.forget(tx, ids)
        _drop_working_records(tx, ids)
        for column in (EventRow.turn_id, RequestRow.turn_id, TurnRow.id):
            tx.run(delete(column.class_).where(column.in_(ids)))
        tx.run(delete(LabelRow).where(LabelRow.number.in_([turn.number for turn in some])))
    ended = Counter(turn.end_reason for turn in turns if turn.end_reason)
    tallies.add(tx, {reason: -count for reason, count in ended.items()})


def _drop_working_records(tx: Transaction, ids: Sequence[str]) -> None:
    for column in (AskRow.turn_id, ReceiptRow.turn_id, InboxRow.turn_id, BlobRow.owner):
        tx.run(delete(column.class_).where(column.in_(ids)))
    tx.run(delete(SeenRow).where(SeenRow.owner.in_([f"/{id}" for id in ids])))


def _turns(tx: Transaction, conversation_id: str) -> list[TurnRow]:
    found: dict[str, TurnRow] = {}
    ids = [conversation_id]
    for id in ids:
        tx.lock_conversation(id)
        for turn in tx.db.scalars(select(TurnRow).where(TurnRow.conversation_id == id)).all():
            if turn.end_reason is None:
                raise Conflict(f"Turn {turn.id!r} is still {turn.status}. Stop it first: perdure turns stop")
            found[turn.id] = turn
            if turn.children:
                below = (TurnRow.root_id == (turn.root_id or turn.id), TurnRow.parent_id == turn.id)
                ids += tx.db.scalars(select(TurnRow.conversation_id).where(*below))
    return list(found.values())


def _collect(tx: Transaction, tree: str) -> None:
    """The tree's conversations and live turns are locked first, so that none adds a message meanwhile."""
    saved = select(ConversationRow.id, ConversationRow.head).where(ConversationRow.tree == tree)
    for id in sorted(tx.db.scalars(saved)):
        tx.lock_conversation(id)
    live = select(TurnRow.id).join(QueueRow, QueueRow.turn_id == TurnRow.id).where(TurnRow.tree == tree)
    steps = {id: receipts.catch_up(tx, tx.turn(id)) for id in tx.db.scalars(live).all()}
    transcript.collect(tx, tree, [*(head for _, head in tx.db.execute(saved)), *(step.head for step in steps.values())])
    asked = [file for id in steps for file in requests.row(tx, id).body.attachments]
    unsent = [new.message for step in steps.values() for new in (*step.new, *step.result_messages())]
    attachments.collect(tx, tree, [*asked, *attachments.of(unsent)])
