"""Answers that a caller gives a turn: to an approval, a question or a pause."""

import json
import time

from pydantic import JsonValue
from sqlalchemy import func, or_, select

from perdure.errors import Conflict, Forbidden, InvalidRequest, NotFound, QueueFull
from perdure.store import blobs, requests, waits
from perdure.store.schema import InboxRow, TurnRow
from perdure.store.transaction import Transaction
from perdure.types.payloads import Plan
from perdure.types.schemas import violation
from perdure.types.steps import INLINE_CHARS, Call
from perdure.types.turns import is_id
from perdure.types.waits import MAX_EARLY_ANSWERS, OpenWait, Resolution, answer_key


def approve(tx: Transaction, turn_id: str, given: Resolution) -> None:
    """Answer an approval of this turn, or of one that it delegated."""
    asker, wait = _asker(tx, turn_id, given.key)
    first: Resolution | None
    if wait and wait.kind == "approval" and wait.call:
        if tx.by_end_user and not _is_the_users(wait.call, requests.row(tx, asker.id).plan):
            raise Forbidden("Only an operator can answer this approval.")
        if wait.deadline and wait.deadline < time.time():  # and no worker was up to see it pass
            given, wanted = Resolution(key=given.key, expired=True), given
            return _check_agrees(waits.answer(tx, tx.live_turn(asker.id), given), wanted)
        first = waits.answer(tx, tx.live_turn(asker.id), _with_arguments(tx, asker, wait.call.tool, given))
    elif (first := _earlier(tx, turn_id, given.key)) is None or first.result:
        key = given.key[:200]
        raise NotFound(f"Turn {turn_id!r} has no approval {key!r}. `perdure turns show` lists its approvals.")
    return _check_agrees(first, _shortened(tx, turn_id, given))


def answer(tx: Transaction, turn_id: str, key: str, value: JsonValue) -> None:
    """Answer a question of this turn, or of one that it delegated. One that is yet to be asked finds it waiting."""
    given = Resolution.answering(key, value)
    assert given.result
    content, whole = blobs.shorten(tx, turn_id, given.result.content, INLINE_CHARS)
    given = given.model_copy(update={"result": given.result.model_copy(update={"content": content, "whole": whole})})
    asker, wait = _asker(tx, turn_id, given.key)
    first = None if wait else _earlier(tx, turn_id, given.key)
    if tx.by_end_user and not first and not (wait and wait.from_user):
        raise Forbidden(f"Turn {turn_id!r} has no question {key!r} for its user.")
    if first is None:
        early = (InboxRow.turn_id == turn_id, InboxRow.key.startswith(answer_key("")), ~InboxRow.taken)
        if not wait and tx.db.scalars(select(func.count()).where(*early)).one() >= MAX_EARLY_ANSWERS:
            raise QueueFull(f"Turn {turn_id!r} has {MAX_EARLY_ANSWERS} answers that nothing waits for. Check the key.")
        first = waits.answer(tx, tx.live_turn(asker.id), given)
    if first.result != given.result:
        raise Conflict(f"The question {key!r} {'has expired' if first.expired else 'already has another answer'}.")


def asked_write(tx: Transaction, turn_id: str, key: str) -> tuple[str, str]:
    """The path and the content of a `write_file` that waits for this approval."""
    asker, _ = _asker(tx, turn_id, key)
    for each in waits.approvals(tx, asker):
        if (each.id, each.tool) == (key, "write_file"):
            return str(each.arguments.get("path")), str(each.arguments.get("content"))
    raise NotFound(f"Turn {turn_id!r} has no write_file that waits for the approval {key[:200]!r}.")


def pauses(tx: Transaction, turn_id: str) -> dict[str, str]:
    """The keys of the pauses of a live turn and its children, by turn."""
    turn = tx.live_turn(turn_id)
    members = (turn, *tx.descendants(turn))
    return {each.id: wait.key for each in members for wait in each.waits or () if wait.kind == "pause"}


def resume(tx: Transaction, pauses: dict[str, str], model: str | None) -> None:
    """Show at once what a `resume` signal will do to these pauses."""
    for turn in map(tx.turn, pauses):
        if not turn.end_reason:
            waits.answer(tx, turn, Resolution(key=pauses[turn.id], model=model), send=False)


def expire(tx: Transaction, turn_id: str) -> bool:
    """Have the first deadline of a turn and its children pass now. False if there is none."""
    turn = tx.live_turn(turn_id)
    timed = [(wait, each) for each in (turn, *tx.descendants(turn)) for wait in each.waits or () if wait.deadline]
    for wait, each in sorted(timed, key=lambda found: found[0].deadline or 0)[:1]:
        waits.answer(tx, each, Resolution(key=wait.key, expired=True))
    return bool(timed)


def _is_the_users(call: Call, plan: Plan | None) -> bool:
    """Whether an end user may answer. The turn may be one that the operator started, and so ask about any command."""
    return not (call.approval == "operator" or call.concern or (call.tool == "shell" and not (plan and plan.sandbox)))


def _asker(tx: Transaction, turn_id: str, key: str) -> tuple[TurnRow, OpenWait | None]:
    turn = tx.turn(turn_id)
    shown = ((each, wait) for each in (turn, *tx.descendants(turn)) for wait in each.waits or () if wait.key == key)
    return next(shown, (turn, None))


def _earlier(tx: Transaction, turn_id: str, key: str) -> Resolution | None:
    root_id = tx.turn(turn_id).root_id
    below = (TurnRow.root_id == root_id) & (TurnRow.parent_id == turn_id) if root_id else TurnRow.root_id == turn_id
    query = select(InboxRow.payload).where(
        InboxRow.turn_id.in_(select(TurnRow.id).where(or_(TurnRow.id == turn_id, below)))
    )
    is_storable = is_id(key.removeprefix(answer_key("")))
    payload = is_storable and tx.db.scalar(query.where(InboxRow.signal == "settle", InboxRow.key == key))
    return Resolution.model_validate_json(payload) if payload else None


def _with_arguments(tx: Transaction, turn: TurnRow, tool: str, given: Resolution) -> Resolution:
    """The worker checks them again with the tool's own code. This catches what it can while the approver is there."""
    plan = requests.row(tx, turn.id).plan
    if given.arguments and plan and (spec := plan.specs.get(tool)):
        arguments = {name: value for name, value in json.loads(given.arguments).items() if value is not None}
        closed = {"additionalProperties": False} if spec.parameters.get("properties") else {}
        if problem := violation({**closed, **spec.parameters}, arguments):
            raise InvalidRequest(f"arguments: {problem}. The approval is still open.")
    return _shortened(tx, turn.id, given)


def _shortened(tx: Transaction, turn_id: str, given: Resolution) -> Resolution:
    arguments, whole = blobs.shorten(tx, turn_id, given.arguments, INLINE_CHARS) if given.arguments else (None, None)
    return given.model_copy(update={"arguments": arguments, "whole": whole})


def _check_agrees(first: Resolution, given: Resolution) -> None:
    if first.expired:
        raise Conflict(f"Approval {given.key!r} has expired.")
    if first.approved != given.approved:
        raise Conflict(f"Approval {given.key!r} was already {'approved' if first.approved else 'denied'}.")
    if (first.arguments, first.whole) != (given.arguments, given.whole):
        raise Conflict(f"Approval {given.key!r} was already given, with other arguments.")
