"""Taking things out of the store: a conversation on request, and the working records of old turns."""

import time
from typing import NamedTuple

from sqlalchemy import delete, select

from perdure.errors import Conflict
from perdure.store import attachments, changes, conversations, log, receipts, requests, seen, transcript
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
    TurnRow,
)
from perdure.store.transaction import Transaction
from perdure.text import digest
from perdure.types.events import Frames


class Traces(NamedTuple):
    """What a conversation has left outside the store: workflows' histories, and calls' output in the home."""

    turn_ids: list[str]
    call_keys: list[str]


def traces(tx: Transaction, conversation_id: str) -> Traces:
    ids = [turn.id for turn in _turns(tx, conversation_id)]
    keys = select(ReceiptRow.key)
    return Traces(ids, [key for id in ids for key in tx.db.scalars(keys.where(ReceiptRow.turn_id == id))])


def delete_conversation(tx: Transaction, conversation_id: str) -> None:
    """Delete it with its turns and what they delegated, less the messages that a fork shares."""
    turns = _turns(tx, conversation_id)
    trees = {conversations.row(tx, conversation_id).tree, *(turn.tree for turn in turns)}
    for id in {conversation_id, *(turn.conversation_id for turn in turns)}:
        tx.run(delete(ConversationRow).where(ConversationRow.id == id))
        seen.forget(tx, id)
    for turn in turns:
        _drop_working_records(tx, turn)
        changes.forget(tx, turn.id)
        for column in (EventRow.turn_id, RequestRow.turn_id, TurnRow.id):
            tx.run(delete(column.class_).where(column == turn.id))
        tx.run(delete(LabelRow).where(LabelRow.number == turn.number))
    for tree in sorted(trees):
        _collect(tx, tree)


def prune(tx: Transaction, limit: int) -> int:
    """Cut the logs of up to `limit` old turns down to their answer and ending, and drop their receipts."""
    changes.prune(tx)
    old = select(TurnRow).where(TurnRow.prunable_since < time.time() - tx.settings.event_retention).limit(limit)
    turns = tx.db.scalars(old.with_for_update(skip_locked=True)).all()
    for turn in turns:
        turn.prunable_since = turn.waits = None
        opening = "stream_draining" if turn.answer is None else "final_response"
        ending_from = next(event.id for event in log.newest(tx, turn.id, 5) if event.kind == opening)
        tx.run(delete(EventRow).where(EventRow.turn_id == turn.id, EventRow.id.between(2, ending_from - 1)))
        _drop_working_records(tx, turn)
        request = tx.db.get_one(RequestRow, turn.id)
        request.plan = request.plan and request.plan.pruned()
        if turn.answer:
            # The answer's own frames took at least these three ids.
            frames = Frames(digest(turn.id)[:24])
            for id, event in enumerate([*frames.text(turn.answer), *frames.close()], ending_from - 3):
                tx.db.add(EventRow(turn_id=turn.id, id=id, body=event.to_json()))
        if turn.ephemeral:
            _collect(tx, turn.tree)
    return len(turns)


def _drop_working_records(tx: Transaction, turn: TurnRow) -> None:
    for column in (AskRow.turn_id, ReceiptRow.turn_id, InboxRow.turn_id, BlobRow.owner):
        tx.run(delete(column.class_).where(column == turn.id))
    seen.forget(tx, f"/{turn.id}")


def _turns(tx: Transaction, conversation_id: str) -> list[TurnRow]:
    conversations.row(tx, conversation_id)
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
