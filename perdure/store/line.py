"""Who runs when. A turn first takes its conversation, then a slot; both are granted here, inside transactions."""

import time

from sqlalchemy import Integer, bindparam, func, select

from perdure.store import log, requests, transcript
from perdure.store.rows import Prepared
from perdure.store.schema import ConversationRow, Place, StepRow, TurnRow
from perdure.store.transaction import Transaction
from perdure.types.events import custom
from perdure.types.messages import Message
from perdure.types.payloads import Pause
from perdure.types.turns import Status

PENDING: tuple[Place, ...] = ("behind", "ready")
LIVE: tuple[Place, ...] = (*PENDING, "returning", "running", "aside", "child")

_at_place = TurnRow.place == bindparam("place")
_COUNT = Prepared(select(func.count()).where(_at_place))
_FRONT = Prepared(select(TurnRow).where(_at_place).order_by(TurnRow.number).limit(bindparam("free", type_=Integer)))
_LIVE_TURNS = Prepared(
    select(TurnRow)
    .where(TurnRow.conversation_id == bindparam("id"), TurnRow.end_reason.is_(None), ~TurnRow.ephemeral)
    .order_by(TurnRow.number)
)


def claim(tx: Transaction, turn_id: str) -> bool:
    """The workflow wants to work: does it have a slot? If not, it is woken when it gets one."""
    tx.lock_line()
    turn = tx.live_turn(turn_id)
    come_back(tx, turn)
    tx.to_wake.discard(turn_id)
    if tx.root(turn).place != "running":
        return False
    turn.status = "running"
    turn.started_at = turn.started_at or time.time()
    return True


def pause(tx: Transaction, turn_id: str, why: Pause) -> str:
    """Gives the conversation's id, for the log."""
    tx.lock_line()
    turn = tx.live_turn(turn_id)
    if turn.pause_reason != why.reason:
        turn.pause_reason, turn.error = why.reason, why.error
        turn.pauses += 1
        turn.next_retry_at = time.time() + why.retry_after if why.retry_after else None
        event = custom("paused", turnId=turn_id, reason=why.reason, error=why.error, retryAfter=why.retry_after)
        log.announce(tx, turn, event)
    step_aside(tx, turn, "paused")
    return turn.conversation_id


def resume(tx: Transaction, pauses: dict[str, int]) -> None:
    """Show at once what a `resume` signal will do to these turns, unless they have since paused anew."""
    tx.lock_line()
    for turn in map(tx.turn, pauses):
        if turn.status == "paused" and turn.pauses == pauses[turn.id]:
            come_back(tx, turn)


def step_aside(tx: Transaction, turn: TurnRow, status: Status) -> None:
    """Keep the conversation, and give up the slot."""
    turn.status, turn.idle = status, True
    review(tx, tx.root(turn))


def come_back(tx: Transaction, turn: TurnRow) -> None:
    """Ask for a slot again, at the front of the line."""
    if turn.pause_reason:
        turn.pause_reason = turn.error = turn.next_retry_at = None
        log.announce(tx, turn, custom("resumed", turnId=turn.id))
    turn.status, turn.idle = "queued", False
    root = tx.root(turn)
    if root.place != "running":
        review(tx, root)


def review(tx: Transaction, root: TurnRow) -> None:
    """A turn and its children share one slot, and need it while any of them has work of its own."""
    family = [root, *tx.descendants(root)]
    parents = {member.parent_id for member in family}
    has_work = any(not member.idle and member.id not in parents for member in family)
    if has_work and root.place == "aside":
        root.place = "returning"
    elif not has_work and root.place in ("ready", "returning", "running"):
        root.place = "aside"
    grant(tx)


def grant(tx: Transaction) -> None:
    """Give each free slot to the turn at the front of the line."""
    free = tx.settings.max_concurrent - count(tx, "running")
    for place in ("returning", "ready"):
        if free <= 0:
            return
        for turn in tx.db.all(TurnRow, _FRONT, place=place, free=free):
            turn.place = "running"
            tx.to_wake.update(member.id for member in (turn, *tx.descendants(turn)) if member.status == "queued")
            free -= 1


def take_conversation(tx: Transaction, turn: TurnRow, conversation: ConversationRow | None, message: str) -> None:
    """Start from the conversation as it now stands. Nothing else changes it until this turn ends."""
    head = conversation.head if conversation else None
    if turn.has_message:
        head = turn.task = transcript.append(tx, turn.family, head, [Message(role="user", content=message)])
    if conversation:
        turn.base_revision, turn.context_tokens = conversation.revision, conversation.context_tokens
    turn.context_tokens += len(message) // 4
    turn.place = "child" if turn.parent_id else "aside" if turn.idle else "ready"
    tx.db.add(StepRow(turn_id=turn.id, iteration=0, head=head))


def leave(tx: Transaction, turn: TurnRow, conversation_id: str) -> None:
    """Pass an ended turn's conversation and slot on."""
    held = turn.place != "behind" and not turn.ephemeral
    turn.place = None
    if held and (behind := live_turns(tx, conversation_id)):
        conversation = tx.db.one(ConversationRow, conversation_id)
        if conversation.continued_in:
            conversation = tx.db.one(ConversationRow, conversation.continued_in)
            for each in behind:
                each.conversation_id, each.family = conversation.id, conversation.family
        take_conversation(tx, behind[0], conversation, requests.body(tx, behind[0].id).message)
    if turn.root_id:
        review(tx, tx.root(turn))
    else:
        grant(tx)


def live_turns(tx: Transaction, conversation_id: str) -> list[TurnRow]:
    """The turn that holds the conversation, and those behind it, in order."""
    return tx.db.all(TurnRow, _LIVE_TURNS, id=conversation_id)


def count(tx: Transaction, *places: Place) -> int:
    return sum(tx.db.value(_COUNT, place=place) for place in places)


def oldest_wait(tx: Transaction) -> float:
    oldest = tx.db.value(select(func.min(TurnRow.created_at)).where(TurnRow.place.in_(PENDING)))
    return time.time() - oldest if oldest else 0
