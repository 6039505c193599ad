"""Steering messages are recorded in the inbox, so the transaction that ends a turn sees every one that came before."""

from collections.abc import Sequence

from sqlalchemy import bindparam, func, select

from perdure.errors import Forbidden, QueueFull
from perdure.store import admission, blobs, inbox, log, requests
from perdure.store.schema import ConversationRow, InboxRow, TurnRow
from perdure.store.transaction import Transaction
from perdure.types.events import custom
from perdure.types.messages import Message
from perdure.types.steps import Steering

MAX_UNSEEN = 100
INLINE_CHARS = 2_000

_UNSEEN = (
    select(InboxRow.payload)
    .where(InboxRow.turn_id == bindparam("turn"), InboxRow.signal == "deliver", ~InboxRow.taken)
    .order_by(InboxRow.number)
)


def send(tx: Transaction, turn_id: str, id: str, text: str, *, by_signal: bool = False) -> Steering | str | None:
    """Give a message to the turn. If it cannot take one, give the id of a next turn that has it.

    None if the turn has already seen this message.
    """
    turn = tx.turn(turn_id)
    if tx.by_end_user and (plan := requests.row(tx, turn_id).plan) and plan.has_free_shell:
        raise Forbidden(f"Turn {turn_id!r} runs commands outside the sandbox, so an end user may not steer it.")
    if row := tx.db.get(InboxRow, (turn_id, "deliver", id)):
        if row.payload is None:  # it came too late
            return turn.followed_by
        return None if row.taken else _message(row)
    if turn.end_reason or turn.first_step is None or turn.only_compacts:
        inbox.post(tx, turn_id, "deliver", id, send=False).taken = True
        return follow_up(tx, turn, [text], bounded=not by_signal).id
    if len(unseen(tx, turn_id)) >= MAX_UNSEEN:
        raise QueueFull(f"Turn {turn_id!r} has yet to see {MAX_UNSEEN} messages. Send this one after its next step.")
    return post(tx, turn_id, id, text, send=not by_signal)


def post(tx: Transaction, turn_id: str, id: str, text: str, *, send: bool, is_notice: bool = False) -> Steering:
    content, whole = blobs.shorten(tx, turn_id, text, INLINE_CHARS)
    message = Steering(id=id, message=Message(role="user", content=content), whole=whole, is_notice=is_notice)
    number = tx.db.scalars(select(func.count()).where(InboxRow.turn_id == turn_id, InboxRow.signal == "deliver")).one()
    inbox.post(tx, turn_id, "deliver", id, message, send=send).number = number
    return message


def unseen(tx: Transaction, turn_id: str) -> list[Steering]:
    return [Steering.model_validate_json(payload) for payload in tx.run(_UNSEEN, {"turn": turn_id}).scalars()]


def take(tx: Transaction, turn_id: str, messages: Sequence[Steering], *, announce: bool = True) -> list[Steering]:
    """Those of `messages` that the transcript does not have yet. From now on it counts as having them."""
    rows = [(message, tx.db.get(InboxRow, (turn_id, "deliver", message.id))) for message in messages]
    fresh = [(message, row) for message, row in rows if row and not row.taken]
    for message, row in fresh:
        row.taken = True
        if announce and not message.is_notice:
            log.append(tx, turn_id, custom("steered", text=blobs.message(tx, message).content))
    return [message for message, _ in fresh]


def follow_up(tx: Transaction, turn: TurnRow, texts: Sequence[str], *, bounded: bool) -> TurnRow:
    """A next turn, asked for as `turn` was. The first text is its message, and the rest steer it."""
    conversation = tx.db.get(ConversationRow, turn.conversation_id)
    conversation_id = (conversation and conversation.continued_in) or turn.conversation_id
    asked = requests.row(tx, turn.id)
    own: dict[str, object] = {
        "message": texts[0],
        "attachments": [],
        "turn_id": None,
        "conversation_id": conversation_id,
        "for_end_user": tx.by_end_user or asked.body.for_end_user,
    }
    request = asked.body.model_copy(update=own)
    route = admission.Route(turn.namespace_id, turn.task_queue)
    follower = admission.add(tx, route, request, lambda *_: asked.plan, bounded=bounded, follows=turn.id)
    for at, text in enumerate(texts[1:]):
        post(tx, follower.id, f"late-{at}", text, send=False)  # its workflow gets them as it begins
    turn.followed_by = follower.id
    return follower


def _message(row: InboxRow) -> Steering:
    return Steering.model_validate_json(row.payload or "")
