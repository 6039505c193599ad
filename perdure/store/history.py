"""A page of a conversation: its messages, and where among them each turn ended."""

from collections.abc import Iterator

from sqlalchemy import select

from perdure.store import conversations, paging, transcript, turns
from perdure.store.schema import TurnRow
from perdure.store.transaction import Transaction
from perdure.types.conversations import Conversation, Delegated, Ended


def page(tx: Transaction, id: str, limit: int, *, context: bool, before: str | None) -> Conversation:
    paging.check(limit)
    conversation = conversations.row(tx, id)
    messages, earlier = transcript.page(tx, conversations.head(tx, conversation, before), limit, context=context)
    places = _places(tx, id, {hash: at for at, hash in enumerate(messages)}, is_newest=before is None)
    ended = [_ended(tx, tx.turn(turn_id), at) for turn_id, at in reversed(list(places))]
    summary = conversations.summary(conversation)
    return Conversation(**dict(summary), messages=list(messages.values()), earlier=earlier, ended=ended)


def _places(tx: Transaction, id: str, index: dict[str, int], *, is_newest: bool) -> Iterator[tuple[str, int]]:
    """Newest first. A turn ends where the next one that saved anything begins, and belongs to that one's page."""
    query = select(TurnRow.id, TurnRow.saved_revision, TurnRow.has_message, TurnRow.first_step).where(
        TurnRow.conversation_id == id, TurnRow.end_reason.is_not(None), ~TurnRow.ephemeral
    )
    at = len(index) if is_newest else None
    for turn_id, saved, has_message, step in tx.run(query.order_by(TurnRow.number.desc())).all():
        if at is not None:
            yield turn_id, at
        if saved and step:
            at = index[step.head] + (not has_message) if step.head in index else None


def _ended(tx: Transaction, turn: TurnRow, at: int) -> Ended:
    query = select(TurnRow.conversation_id, TurnRow.title).where(
        TurnRow.root_id == (turn.root_id or turn.id), TurnRow.parent_id == turn.id
    )
    children = tx.run(query.order_by(TurnRow.number)).all() if turn.children else []
    delegated = [Delegated(conversation_id=id, title=title) for id, title in children]
    return Ended(at=at, turn=turns.view(tx, turn), delegated=delegated)
