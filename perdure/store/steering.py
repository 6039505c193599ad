"""Steering messages wait here, so the transaction that ends a turn sees every one that came before it."""

from sqlalchemy import func, select

from perdure.store import admission, line, log, requests
from perdure.store.schema import ConversationRow, SteerRow, TurnRow
from perdure.store.transaction import Transaction
from perdure.types.events import custom
from perdure.types.messages import Message


def send(tx: Transaction, turn_id: str, id: str, text: str, *, bounded: bool) -> str:
    """Give a message to the turn, or make it the next turn if this one cannot take it. Returns the turn that has it."""
    tx.lock_line()
    turn = tx.turn(turn_id)
    if tx.db.get(SteerRow, turn_id, id):
        return turn_id
    number = tx.db.value(select(func.count()).where(SteerRow.turn_id == turn_id)) or 0
    if turn.end_reason or turn.place == "behind" or turn.only_compacts:
        tx.db.add(SteerRow(turn_id=turn_id, id=id, number=number, seen=True, text=""))
        return follow_up(tx, turn, text, bounded=bounded)
    tx.db.add(SteerRow(turn_id=turn_id, id=id, number=number, text=text))
    turn.has_steers = True
    if turn.idle and turn.status == "running":  # asleep
        line.come_back(tx, turn)
        tx.to_wake.add(turn_id)
    return turn_id


def take(tx: Transaction, turn: TurnRow) -> list[Message]:
    """The unseen messages, for the transcript."""
    texts = drain(tx, turn)
    log.append(tx, turn, *(custom("steered", text=text) for text in texts))
    return [Message(role="user", content=text) for text in texts]


def drain(tx: Transaction, turn: TurnRow) -> list[str]:
    if not turn.has_steers:
        return []
    turn.has_steers = False
    unseen = tx.db.all(
        SteerRow, select(SteerRow).where(SteerRow.turn_id == turn.id, ~SteerRow.seen).order_by(SteerRow.number)
    )
    for steer in unseen:
        steer.seen = True
    return [steer.text for steer in unseen]


def follow_up(tx: Transaction, turn: TurnRow, text: str, *, bounded: bool) -> str:
    """A next turn with `text` as its message, asked for as `turn` was."""
    conversation = tx.db.get(ConversationRow, turn.conversation_id)
    conversation_id = (conversation and conversation.continued_in) or turn.conversation_id
    changes = {"message": text, "turn_id": None, "conversation_id": conversation_id}
    request = requests.body(tx, turn.id).model_copy(update=changes)
    plan = requests.plan(tx, turn.id) if requests.is_pinned(tx, turn.id) else None
    route = admission.Route(turn.namespace_id, turn.task_queue)
    follower = admission.add(tx, route, request, plan, bounded=bounded)
    follower.has_steers = True  # so that a stop saves its message, even before it starts
    turn.followed_by = follower.id
    return follower.id
