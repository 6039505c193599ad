"""Taking things out of the store: a conversation on request, and the working records of old turns."""

import time
from typing import NamedTuple

from sqlalchemy import delete, select

from perdure.errors import Conflict
from perdure.store import conversations, line, transcript
from perdure.store.schema import (
    ConversationRow,
    EventRow,
    LabelRow,
    ReceiptRow,
    RequestRow,
    SteerRow,
    StepRow,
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
    return Traces(
        ids, [key for id in ids for key in tx.db.column(select(ReceiptRow.key).where(ReceiptRow.turn_id == id))]
    )


def delete_conversation(tx: Transaction, conversation_id: str) -> None:
    """Delete it with its turns and what they delegated, less the messages that a fork shares."""
    tx.lock_line()
    turns = _turns(tx, conversation_id)
    families = {conversations.row(tx, conversation_id).family, *(turn.family for turn in turns)}
    for id in {conversation_id, *(turn.conversation_id for turn in turns)}:
        tx.db.execute(delete(ConversationRow).where(ConversationRow.id == id))
    for turn in turns:
        for table in (EventRow, ReceiptRow, RequestRow, SteerRow, StepRow):
            tx.db.execute(delete(table).where(table.turn_id == turn.id))
        tx.db.execute(delete(LabelRow).where(LabelRow.number == turn.number))
        tx.db.execute(delete(TurnRow).where(TurnRow.id == turn.id))
    for family in families:
        _collect(tx, family)


def prune(tx: Transaction, limit: int) -> int:
    """Cut the logs of up to `limit` old turns down to their answer and ending, and drop their receipts."""
    tx.lock_line()
    old = select(TurnRow).where(TurnRow.prunable_since < time.time() - tx.settings.event_retention).limit(limit)
    turns = tx.db.all(TurnRow, old)
    for turn in turns:
        turn.prunable_since = None
        middle = EventRow.id.between(2, turn.ending_from - 1)
        tx.db.execute(delete(EventRow).where(EventRow.turn_id == turn.id, middle))
        for table in (ReceiptRow, SteerRow, StepRow):
            tx.db.execute(delete(table).where(table.turn_id == turn.id))
        if turn.answer:
            # The answer's own frames took at least these three ids.
            frames = Frames(digest(turn.id)[:24])
            for id, event in enumerate([*frames.text(turn.answer), *frames.close()], turn.ending_from - 3):
                tx.db.add(EventRow(turn_id=turn.id, id=id, body=event.to_json()))
        if turn.ephemeral:
            _collect(tx, turn.family)
    return len(turns)


def _turns(tx: Transaction, conversation_id: str) -> list[TurnRow]:
    conversations.row(tx, conversation_id)
    found: dict[str, TurnRow] = {}
    ids = [conversation_id]
    for id in ids:
        for turn in tx.db.all(TurnRow, select(TurnRow).where(TurnRow.conversation_id == id)):
            if turn.end_reason is None:
                raise Conflict(f"Turn {turn.id!r} is still {turn.status}. Stop it first: perdure turns stop")
            found[turn.id] = turn
            if turn.children:
                delegated = select(TurnRow.conversation_id).where(
                    TurnRow.root_id == (turn.root_id or turn.id), TurnRow.parent_id == turn.id
                )
                ids += tx.db.column(delegated)
    return list(found.values())


def _collect(tx: Transaction, family: str) -> None:
    saved = select(ConversationRow.head).where(ConversationRow.family == family)
    in_use = (
        select(StepRow.head)
        .join(TurnRow, (TurnRow.id == StepRow.turn_id) & (TurnRow.iteration == StepRow.iteration))
        .where(TurnRow.place.in_(line.LIVE), TurnRow.family == family)
    )
    transcript.collect(tx, family, [*tx.db.column(saved), *tx.db.column(in_use)])
