"""What a turn waits for, as its workflow reports it, and the first answer that each wait was given."""

import json
import time

from sqlalchemy import or_, select

from perdure.errors import Conflict, NotFound
from perdure.store import blobs, inbox, log, queue, receipts, requests
from perdure.store.schema import InboxRow, TurnRow
from perdure.store.transaction import Transaction
from perdure.types.events import Event, custom
from perdure.types.payloads import Report, Standing
from perdure.types.turns import Approval, is_id
from perdure.types.waits import OpenWait, Resolution, status_while


def report(tx: Transaction, turn_id: str, report: Report) -> Standing:
    """Record what the workflow has decided, show what it waits for, and give up or claim its slot."""
    turn = tx.live_turn(turn_id)
    for call, result in report.decided:
        receipts.record(tx, turn_id, call, result)
    waits = {wait.key: wait for wait in report.waits}
    for given in report.answers:
        if first_answer(tx, turn_id, given.key) is None:
            _record(tx, turn, waits[given.key], given, send=False)
    answers = [first for key in waits if (first := first_answer(tx, turn_id, key))]
    for first in answers:
        del waits[first.key]
    is_back = turn.status != "waiting" and status_while(waits.values()) == "waiting"
    for wait in waits.values():
        if (is_back or wait not in (turn.waits or ())) and (event := _opened(tx, turn, wait)):
            log.announce(tx, turn, event)
    has_slot = queue.want_slot(tx, turn, not waits, awake=True)
    _show(turn, list(waits.values()), has_slot)
    start = requests.start(tx, turn) if has_slot and report.needs_start else None
    turn.started_at = turn.started_at or (time.time() if start else None)
    return Standing(has_slot=has_slot, answers=answers, start=start)


def answer(tx: Transaction, turn: TurnRow, given: Resolution, *, send: bool = True) -> Resolution:
    """Answer a wait from outside, and show at once what that will do. Gives the answer that stands."""
    if first := first_answer(tx, turn.id, given.key):
        return first
    shown = {wait.key: wait for wait in turn.waits or ()}
    wait = shown.pop(given.key, None)
    _record(tx, turn, wait, given, send=send)
    if wait:
        has_slot = queue.want_slot(tx, turn, not shown, awake=send)
        _show(turn, list(shown.values()), has_slot and turn.status == "running")
    return given


def approve(tx: Transaction, turn_id: str, given: Resolution) -> None:
    """Answer an approval of this turn, or of one that it delegated."""
    turn, key = tx.turn(turn_id), given.key
    live = [] if turn.end_reason else [turn, *tx.descendants(turn)]
    if asker := next((each for each in live if key in (wait.key for wait in _approvals(each))), None):
        first = answer(tx, asker, given)
    else:
        ours = select(TurnRow.id).where(or_(TurnRow.id == turn_id, TurnRow.root_id == (turn.root_id or turn_id)))
        earlier = select(InboxRow.payload).where(InboxRow.turn_id.in_(ours), InboxRow.signal == "settle")
        if not (payload := tx.db.scalar(earlier.where(InboxRow.key == key)) if is_id(key) else None):
            if key in (wait.key for wait in _approvals(turn)):
                tx.live_turn(turn_id)
            raise NotFound(f"Turn {turn_id!r} has no approval {key[:200]!r}. `perdure turns show` lists its approvals.")
        first = Resolution.model_validate_json(payload)
    if first.approved != given.approved:
        raise Conflict(f"Approval {key!r} was already {'approved' if first.approved else 'denied'}.")


def pauses(tx: Transaction, turn_id: str) -> dict[str, str]:
    """The keys of the pauses of a live turn and its children, by turn."""
    turn = tx.live_turn(turn_id)
    members = (turn, *tx.descendants(turn))
    return {each.id: wait.key for each in members for wait in each.waits or () if wait.kind == "pause"}


def resume(tx: Transaction, pauses: dict[str, str], model: str | None) -> None:
    """Show at once what a `resume` signal will do to these pauses."""
    for turn in map(tx.turn, pauses):
        if not turn.end_reason:
            answer(tx, turn, Resolution(key=pauses[turn.id], model=model), send=False)


def approvals(tx: Transaction, turn: TurnRow) -> list[Approval]:
    return [] if turn.end_reason else [_approval(tx, wait) for wait in _approvals(turn)]


def first_answer(tx: Transaction, turn_id: str, key: str) -> Resolution | None:
    row = tx.db.get(InboxRow, (turn_id, "settle", key))
    return Resolution.model_validate_json(row.payload) if row and row.payload else None


def _record(tx: Transaction, turn: TurnRow, wait: OpenWait | None, given: Resolution, *, send: bool) -> None:
    inbox.post(tx, turn.id, "settle", given.key, given, send=send)
    if wait and wait.kind == "pause":
        log.announce(tx, turn, custom("resumed", turnId=turn.id))
    elif wait and wait.kind == "approval":
        event = custom("approval_answered", turnId=turn.id, id=wait.key, approved=given.approved, reason=given.reason)
        log.announce(tx, turn, event)


def _opened(tx: Transaction, turn: TurnRow, wait: OpenWait) -> Event | None:
    if wait.kind == "pause" and wait not in (turn.waits or ()):
        retry_after = wait.deadline and wait.deadline - wait.since
        return custom("paused", turnId=turn.id, reason=wait.reason, error=wait.text, retryAfter=retry_after)
    if wait.kind == "approval":
        return custom("approval_requested", turnId=turn.id, **_approval(tx, wait).model_dump(mode="json"))
    return None


def _show(turn: TurnRow, waits: list[OpenWait], has_slot: bool) -> None:
    pause = next((wait for wait in waits if wait.kind == "pause"), None)
    turn.waits, turn.status = waits, status_while(waits) or ("running" if waits or has_slot else "queued")
    turn.pause_reason, turn.error = (pause.reason, pause.text) if pause else (None, None)
    turn.next_retry_at = pause.deadline if pause else None


def _approvals(turn: TurnRow) -> list[OpenWait]:
    return [wait for wait in turn.waits or () if wait.kind == "approval"]


def _approval(tx: Transaction, wait: OpenWait) -> Approval:
    assert wait.call
    arguments = json.loads(blobs.restore(tx, wait.call.arguments, wait.call.whole))
    return Approval(id=wait.key, tool=wait.call.tool, arguments=arguments, operator=wait.call.approval == "operator")
