"""What a turn waits for, as its workflow reports it, and the first answer that each wait was given."""

import json
import time
from datetime import UTC, datetime
from typing import Any

from perdure.store import blobs, inbox, log, queue, receipts, requests, steering
from perdure.store.schema import InboxRow, TurnRow
from perdure.store.transaction import Transaction
from perdure.types.events import Event, custom
from perdure.types.payloads import Report, Standing
from perdure.types.turns import Approval, Question
from perdure.types.waits import OpenWait, Resolution, answer_key, status_while


def report(tx: Transaction, turn_id: str, report: Report) -> Standing:
    """Record what the workflow has decided, show what it waits for, and give up or claim its slot."""
    turn = tx.live_turn(turn_id)
    for call, result in report.decided:
        receipts.record(tx, turn_id, call, result)
    waits = {wait.key: wait for wait in report.waits}
    for given in report.answers:
        if first_answer(tx, turn, given.key) is None:
            _record(tx, turn, waits[given.key], given, send=False)
    answers = [first for key in waits if (first := _take(tx, turn, key))]
    for first in answers:
        del waits[first.key]
    is_back = turn.status != "waiting" and status_while(waits.values()) == "waiting"
    for wait in waits.values():
        if (is_back or wait not in (turn.waits or ())) and (event := _opened(tx, turn, wait)):
            log.announce(tx, turn, event)
            tx.changed[turn.root_id or turn.id] = "turn.paused" if wait.kind == "pause" else "turn.waiting"
    has_slot = queue.want_slot(tx, turn, not waits, awake=True)
    _show(turn, list(waits.values()), has_slot)
    start = requests.start(tx, turn) if has_slot and report.needs_start else None
    turn.started_at = turn.started_at or (time.time() if start else None)
    notices = [each for each in steering.unseen(tx, turn_id) if each.is_notice] if answers else []
    return Standing(has_slot=has_slot, answers=answers, notices=notices, start=start)


def answer(tx: Transaction, turn: TurnRow, given: Resolution, *, send: bool = True) -> Resolution:
    """Answer a wait from outside, and show at once what that will do. Gives the answer that stands."""
    if first := first_answer(tx, turn, given.key):
        return first
    shown = {wait.key: wait for wait in turn.waits or ()}
    wait = shown.pop(given.key, None)
    _record(tx, turn, wait, given, send=send)
    if wait:
        has_slot = queue.want_slot(tx, turn, not shown, awake=send)
        _show(turn, list(shown.values()), has_slot and turn.status == "running")
    return given


def approvals(tx: Transaction, turn: TurnRow) -> list[Approval]:
    return [_approval(tx, wait) for wait in _open(turn, "approval")]


def questions(turn: TurnRow) -> list[Question]:
    return [_question(wait) for wait in _open(turn, "question")]


def wakes_at(turn: TurnRow) -> datetime | None:
    return next((_deadline(wait) for wait in _open(turn, "sleep")), None)


def first_answer(tx: Transaction, turn: TurnRow, key: str) -> Resolution | None:
    return _given_in(_answer_row(tx, turn, key))


def _given_in(row: InboxRow | None) -> Resolution | None:
    return Resolution.model_validate_json(row.payload) if row and row.payload else None


def _take(tx: Transaction, turn: TurnRow, key: str) -> Resolution | None:
    """The first answer. One that came early is from now on this turn's, and no longer counts as early."""
    row = _answer_row(tx, turn, key)
    if (first := _given_in(row)) and row:
        row.taken = True
        if row.turn_id != turn.id:
            inbox.post(tx, turn.id, "settle", key, first, send=False).taken = True
    return first


def _answer_row(tx: Transaction, turn: TurnRow, key: str) -> InboxRow | None:
    """An answer that came too early to know its turn was left with one above."""
    row, above = tx.db.get(InboxRow, (turn.id, "settle", key)), turn.parent_id
    while row is None and above and key.startswith(answer_key("")):
        early, above = tx.db.get(InboxRow, (above, "settle", key)), tx.turn(above).parent_id
        row = None if early and early.taken else early
    return row


def _record(tx: Transaction, turn: TurnRow, wait: OpenWait | None, given: Resolution, *, send: bool) -> None:
    inbox.post(tx, turn.id, "settle", given.key, given, send=send).taken = wait is not None
    if wait and wait.kind == "pause":
        log.announce(tx, turn, custom("resumed", turnId=turn.id))
    elif wait and wait.kind == "question":
        log.announce(
            tx, turn, custom("question_answered", turnId=turn.id, key=_question(wait).key, expired=given.expired)
        )
    elif wait and wait.kind == "approval" and wait.call:
        changed = given.arguments and blobs.restore(tx, given.arguments, given.whole)
        more = {"by": given.by, "expired": given.expired, "arguments": changed and json.loads(changed)}
        approved = given.approved and not given.expired
        answered: dict[str, Any] = {"turnId": turn.id, "id": wait.key, "approved": approved, "reason": given.reason}
        log.announce(tx, turn, custom("approval_answered", **answered, **{name: v for name, v in more.items() if v}))
        if approved and (changed or given.by):
            how = f", and changed its arguments. It ran with: {changed}" if changed else "."
            notice = f"[perdure] {given.by or 'The approver'} approved the {wait.call.tool} call {wait.call.id}{how}"
            steering.post(tx, turn.id, f"approved-{wait.key}", notice, send=False, is_notice=True)


def _opened(tx: Transaction, turn: TurnRow, wait: OpenWait) -> Event | None:
    if wait.kind == "pause" and wait not in (turn.waits or ()):
        retry_after = wait.deadline and wait.deadline - wait.since
        return custom("paused", turnId=turn.id, reason=wait.reason, error=wait.text, retryAfter=retry_after)
    if wait.kind == "approval":
        asked = _approval(tx, wait).model_dump(mode="json", exclude=set() if wait.deadline else {"expires_at"})
        return custom("approval_requested", turnId=turn.id, **asked)
    if wait.kind == "question":
        return custom("question_asked", turnId=turn.id, **_question(wait).model_dump(mode="json"))
    return None


def _show(turn: TurnRow, waits: list[OpenWait], has_slot: bool) -> None:
    pause = next((wait for wait in waits if wait.kind == "pause"), None)
    turn.waits, turn.status = waits, status_while(waits) or ("running" if waits or has_slot else "queued")
    turn.pause_reason, turn.error = (pause.reason, pause.text) if pause else (None, None)
    turn.next_retry_at = pause.deadline if pause else None


def _open(turn: TurnRow, kind: str) -> list[OpenWait]:
    return [wait for wait in turn.waits or () if wait.kind == kind and not turn.end_reason]


def _deadline(wait: OpenWait) -> datetime | None:
    return datetime.fromtimestamp(wait.deadline, UTC) if wait.deadline else None


def _question(wait: OpenWait) -> Question:
    assert wait.call
    return Question(
        key=wait.key.removeprefix(answer_key("")),
        prompt=wait.text or "",
        expires_at=_deadline(wait),
        tool=wait.call.tool,
        tool_call_id=wait.call.key,
        from_user=wait.from_user,
    )


def _approval(tx: Transaction, wait: OpenWait) -> Approval:
    assert wait.call
    arguments = json.loads(blobs.restore(tx, wait.call.arguments, wait.call.whole))
    operator = wait.call.approval == "operator"
    return Approval(
        id=wait.key, tool=wait.call.tool, arguments=arguments, operator=operator, expires_at=_deadline(wait)
    )
