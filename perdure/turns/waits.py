"""What a turn waits for, as its workflow reports it, and the answers. The first that a wait is given stands."""

import json
import secrets
from collections.abc import Iterator

from pydantic import JsonValue

from perdure.errors import Conflict, Forbidden, InvalidRequest, NotFound, QueueFull
from perdure.store import batches, journal, outbox, transcript, turns
from perdure.store.journal import Receipt
from perdure.store.schema import TurnRow
from perdure.store.transaction import Transaction
from perdure.turns import admission, budget, outcomes, queue, reach, receipts, steering, views
from perdure.types.conversations import Decision
from perdure.types.journal import Answered, Deferred, Opened, Replied
from perdure.types.messages import ToolResult
from perdure.types.payloads import Report, ReportReply
from perdure.types.requests import is_id
from perdure.types.schemas import violation
from perdure.types.steps import INLINE_CHARS, Call
from perdure.types.turns import Approval
from perdure.types.waits import MAX_EARLY_ANSWERS, OpenWait, Resolution, answer_key, status_while


def report(tx: Transaction, turn_id: str, report: Report) -> ReportReply:
    """Record what the workflow has decided, show what it waits for, and give up or claim its slot."""
    turn = turns.live(tx, turn_id)
    recorded = [(call.key, result, receipts.record(tx, turn_id, call, result)) for call, result in report.decided]
    others = {key: first for key, result, first in recorded if first.content != result.content}
    waits = {wait.key: wait for wait in report.waits}
    for given in report.answers:
        if first_answer(tx, turn, given.key) is None:
            _record(tx, turn, waits[given.key], given, signal=False)
    answers = [first for key in waits if (first := _take(tx, turn, key))]
    for first in answers:
        del waits[first.key]
    for wait in waits.values():
        _open(tx, turn, wait, wait.key)
    has_slot = queue.want_slot(tx, turn, not waits, awake=True)
    _show(turn, list(waits.values()), has_slot)
    start = admission.starting_point(tx, turn) if has_slot and report.needs_start else None
    notices = [each for each in steering.unseen(tx, turn_id) if each.is_notice] if answers else []
    return ReportReply(has_slot=has_slot, answers=answers, notices=notices, results=others or None, start=start)


def settle(
    tx: Transaction, turn: TurnRow, given: Resolution, *, signal: bool = True, asked: OpenWait | None = None
) -> Resolution:
    """Answer a wait from outside, and show at once what that will do. Return the answer that stands."""
    if first := first_answer(tx, turn, given.key):
        return first
    shown = {wait.key: wait for wait in turn.waits or ()}
    wait = shown.pop(given.key, None)
    _record(tx, turn, wait or asked, given, signal=signal)
    if wait:
        has_slot = queue.want_slot(tx, turn, not shown, awake=signal)
        _show(turn, list(shown.values()), has_slot and turn.status == "running")
    return given


def first_answer(tx: Transaction, turn: TurnRow, key: str) -> Resolution | None:
    return _find_answer(tx, turn, key)[1]


def approve(tx: Transaction, turn_id: str, given: Resolution) -> None:
    """Answer an approval of this turn, or of one that it delegated."""
    asker, wait = _asker(tx, turn_id, given.key)
    given = reach.signed(tx, asker, wait, given)
    first: Resolution | None
    if wait and wait.kind == "approval" and wait.call:
        if wait.deadline and wait.deadline < tx.now:  # and no worker was up to see it pass
            raise Conflict(f"Approval {given.key!r} has expired.")
        first = settle(tx, turns.live(tx, asker.id), _with_arguments(tx, asker, wait.call.tool, given), asked=wait)
    elif (first := _earlier(tx, turn_id, given.key)) is None or first.result:
        name, key = tx.quoted(turn_id), given.key[:200]
        raise NotFound(
            f"Turn {name} has no approval {key!r}.", for_operator="`perdure turns show` lists its approvals."
        )
    given = _shortened(tx, turn_id, given)
    if first.expired:
        raise Conflict(f"Approval {given.key!r} has expired.")
    if first.approved != given.approved:
        raise Conflict(f"Approval {given.key!r} was already {'approved' if first.approved else 'denied'}.")
    if (first.arguments, first.whole) != (given.arguments, given.whole):
        raise Conflict(f"Approval {given.key!r} was already given, with other arguments.")
    if (first.reason, first.always, first.by) != (given.reason, given.always, given.by):
        did, by = "approved" if first.approved else "denied", f" by {first.by}" if first.by else ""
        raise Conflict(f"Approval {given.key!r} was already {did}{by}, with another `reason`, `always` or `by`.")


def answer(tx: Transaction, turn_id: str, key: str, value: JsonValue) -> None:
    """Answer a question of this turn, or of one that it delegated.

    One that is yet to be asked finds it waiting. For a side effect that has been given another result, it is late.
    """
    given, name = Resolution.answering(key, value), tx.quoted(turn_id)
    assert given.result
    asker, wait = _asker(tx, turn_id, given.key)
    first = None if wait else _earlier(tx, turn_id, given.key)
    if tx.reach.user and not (wait.from_user if wait else first and first.result):
        raise Forbidden(f"Turn {name} has no question {key!r} for its user.")
    text, plan = given.result.content, turns.plan(tx, asker)
    inline = 0 if plan and plan.hooks_on("after_tool") else INLINE_CHARS  # what a hook is to see stays out of a history
    content, whole = transcript.shorten(tx, turn_id, text, inline)
    given = given.model_copy(update={"result": given.result.model_copy(update={"content": content, "whole": whole})})
    if not ((wait and not asker.end_reason) or (first and first.result)):
        asker, call_key, receipt = next(_calls_under(tx, turn_id, key), (asker, None, None))
        # A deadline is recorded before the result that follows from it, which may have to wait for a worker.
        is_late = (receipt and receipt.finished) or (first and first.expired)
        if call_key and is_late and (call := _side_effect(tx, asker, call_key)):
            first = _answer_late(tx, asker, call, given)
    if first is None:
        if not wait and len(_unclaimed(tx, asker)) >= MAX_EARLY_ANSWERS:
            raise QueueFull(f"Turn {name} has {MAX_EARLY_ANSWERS} answers that nothing waits for. Check the key.")
        first = settle(tx, turns.live(tx, asker.id), given, asked=wait)
        asker.has_early_answers |= wait is None
    if not first.result or transcript.restore(tx, first.result.content, first.result.whole) != text:
        raise Conflict(f"The question {key!r} {'has expired' if first.expired else 'already has another answer'}.")


def unrecorded_answer(tx: Transaction, turn_id: str, key: str) -> ToolResult | None:
    """Return the value that has settled a call's wait, if it is not yet the call's result."""
    wait = journal.receipt(tx, turn_id, key).outcome
    if not (isinstance(wait, OpenWait) and journal.find(tx, turn_id, Opened, wait.key)):
        return None
    given = first_answer(tx, turns.get(tx, turn_id, alone=True), wait.key)
    result = given and given.result
    return ToolResult(content=transcript.restore(tx, result.content, result.whole)) if result else None


def call_back(tx: Transaction, turn_id: str, key: str, secret: str, value: JsonValue) -> None:
    """Answer the one call whose callback URL has this secret."""
    receipt = journal.receipt(tx, turn_id, key) if is_id(key) and turns.find(tx, turn_id) else None
    known = receipt and receipt.started and receipt.started.attempt
    if not (receipt and known and secrets.compare_digest(known.encode(), secret.encode())):
        raise NotFound("There is no such callback, or its turn has been deleted or pruned.")
    answer(tx, turn_id, receipt.deferred.wait.key.removeprefix(answer_key("")) if receipt.deferred else key, value)


def keep_unclaimed(tx: Transaction, turn: TurnRow) -> None:
    """Show the answers that an ended turn was given and no call took as late results."""
    for given in _unclaimed(tx, turn):
        if given.result:
            outcomes.record_late(tx, turn.id, given.key.removeprefix(answer_key("")), "", given.result)


def open_approval(tx: Transaction, turn_id: str, key: str) -> Approval:
    asker, wait = _asker(tx, turn_id, key)
    if not (wait and wait.kind == "approval") or asker.end_reason:
        raise NotFound(f"Turn {tx.quoted(turn_id)} has no call that waits for the approval {key[:200]!r}.")
    return wait.shown(asker.id, journal.Texts(tx, asker.id).restore).as_approval()


def decision(tx: Transaction, turn_id: str, key: str) -> Decision:
    if (first := _earlier(tx, turn_id, key)) is None or first.result:
        raise NotFound(f"Turn {tx.quoted(turn_id)} has no approval {key[:200]!r} that has been answered.")
    return Decision.of(first)


def check_shutdown(tx: Transaction, turn_id: str) -> None:
    turn = turns.live(tx, turn_id)
    if turn.pause_reason == "shutdown":
        raise Conflict(f"Turn {tx.quoted(turn_id)} is already paused, so nothing was changed.")


def mark_pausing(tx: Transaction, turn_id: str) -> None:
    turns.get(tx, turn_id).is_pausing = True


def pauses(tx: Transaction, turn_id: str) -> dict[str, str]:
    """Return the keys of the pauses of a live turn and its children, by turn. Refuse if there is nothing to resume."""
    turn = turns.live(tx, turn_id)
    found = {each.id: wait for each in turns.family(tx, turn) for wait in each.waits or () if wait.kind == "pause"}
    if not (found or turn.is_pausing):
        raise Conflict(f"Turn {tx.quoted(turn_id)} is {turn.status}, and not paused, so nothing was changed.")
    is_for_budget = not turn.is_pausing and all(wait.reason == "budget" for wait in found.values())
    if is_for_budget and turn.batch_id and (why := budget.of_batch_used_up(tx, batches.peek(tx, turn.batch_id))):
        raise Conflict(f"Turn {tx.quoted(turn_id)} stays paused. {why}")
    if is_for_budget and (why := budget.used_up(tx, turn)):
        raise Conflict(f"Turn {tx.quoted(turn_id)} stays paused. {why} Or raise `max_daily_cost_per_tenant`.")
    return {id: wait.key for id, wait in found.items()}


def resume(tx: Transaction, turn_id: str, pauses: dict[str, str], model: str | None) -> None:
    """Show at once what a `resume` signal will do to these pauses."""
    turns.get(tx, turn_id).is_pausing = False
    for id, key in pauses.items():
        if not (turn := turns.get(tx, id)).end_reason:
            settle(tx, turn, Resolution(key=key, model=model), signal=False)


def resume_within_budget(tx: Transaction, turn_id: str) -> None:
    """Let a turn that has paused for its tenant's budget go on, if that has been raised."""
    plan = turns.plan(tx, turn := turns.get(tx, turn_id))
    if turn.pause_reason == "budget" and plan and not budget.bars_call(tx, turn_id, plan.unpriced):
        settle(tx, turn, Resolution(key=pauses(tx, turn_id)[turn_id]))


def expire(tx: Transaction, turn_id: str) -> bool:
    """Have the first deadline of a turn and its children pass now. Return False if there is none."""
    members = turns.family(tx, turns.live(tx, turn_id))
    timed = [(wait, each) for each in members for wait in each.waits or () if wait.deadline]
    for wait, each in sorted(timed, key=lambda found: found[0].deadline or 0)[:1]:
        settle(tx, each, Resolution(key=wait.key, expired=True))
    return bool(timed)


def _open(tx: Transaction, turn: TurnRow, wait: OpenWait, key: str) -> None:
    if _announce(tx, turn, Opened(key=key, wait=wait)) and (status := status_while([wait])):
        views.changed(tx, turns.root(tx, turn), "turn.paused" if status == "paused" else "turn.waiting")


def _record(tx: Transaction, turn: TurnRow, wait: OpenWait | None, given: Resolution, *, signal: bool) -> None:
    _announce(tx, turn, Answered(key=given.key, answer=given, wait=wait))
    if signal:
        outbox.signal(tx, turn, "settle", given)
    if wait and wait.kind == "pause":  # what the pause had hidden is asked again
        turn.is_pausing &= wait.reason != "shutdown"
        for each in turn.waits or ():
            if status_while([each]) == "waiting" and first_answer(tx, turn, each.key) is None:
                _open(tx, turn, each, f"{wait.key}/{each.key}")
    elif wait and wait.kind == "approval" and wait.call and given.approved and not given.expired:
        changed = given.arguments and transcript.restore(tx, given.arguments, given.whole)
        if changed or given.by:
            how = f", and changed its arguments. It ran with: {changed}" if changed else "."
            notice = f"[perdure] {given.by or 'The approver'} approved the {wait.call.tool} call {wait.call.id}{how}"
            steering.post(tx, turn, f"approved-{wait.key}", notice, signal=False, is_notice=True)


def _announce(tx: Transaction, turn: TurnRow, entry: Opened | Answered) -> bool:
    """Append an entry that a person may have to act on, and so show its events on the turns above too."""
    if is_new := journal.append(tx, turn.id, entry):
        texts = journal.Texts(tx, turn.id)
        while turn.parent_id and (events := entry.expand(texts)):
            turn = turns.get(tx, turn.parent_id)
            receipts.announce(tx, turn.id, *events)
    return is_new


def _take(tx: Transaction, turn: TurnRow, key: str) -> Resolution | None:
    """Return a wait's first answer. One that came early is from now on this turn's, and no longer counts as early."""
    holder, first = _find_answer(tx, turn, key)
    if first:
        for turn_id in {holder, turn.id}:
            journal.append(tx, turn_id, Opened(key=key))
        if holder != turn.id:
            journal.append(tx, turn.id, Answered(key=key, answer=first))
    return first


def _find_answer(tx: Transaction, turn: TurnRow, key: str) -> tuple[str, Resolution | None]:
    """Return the turn that holds a wait's answer, and the answer. One that came early may be with a turn above."""
    holder, answered = turn, journal.find(tx, turn.id, Answered, key).last(Answered)
    while answered is None and holder.parent_id and key.startswith(answer_key("")):
        holder = turns.get(tx, holder.parent_id)
        if not journal.find(tx, holder.id, Opened, key):
            answered = journal.find(tx, holder.id, Answered, key).last(Answered)
    return holder.id, answered.answer if answered else None


def _unclaimed(tx: Transaction, turn: TurnRow) -> list[Resolution]:
    """Return the answers that came early, and that no wait or call has taken."""
    entries = journal.read(tx, turn.id, Answered, Opened)
    opened = {entry.key for entry in entries.of(Opened)}
    return [
        each.answer for each in entries.of(Answered) if each.key.startswith(answer_key("")) and each.key not in opened
    ]


def _calls_under(tx: Transaction, turn_id: str, key: str) -> Iterator[tuple[TurnRow, str, Receipt]]:
    """Find the calls that have started under this key, or have waited under it."""
    for turn in _with_descendants(tx, turn_id):
        waited = [
            each.key for each in journal.read(tx, turn.id, Deferred).of(Deferred) if each.wait.key == answer_key(key)
        ]
        for call_key in waited or [key]:
            if (receipt := journal.receipt(tx, turn.id, call_key)).started:
                yield turns.get(tx, turn.id), call_key, receipt


def _side_effect(tx: Transaction, turn: TurnRow, key: str) -> Call | None:
    calls = (call for entry in journal.read(tx, turn.id, Replied).of(Replied) for call in entry.result.step.calls)
    return next((call for call in calls if call.key == key and call.kind == "write"), None)


def _answer_late(tx: Transaction, turn: TurnRow, call: Call, given: Resolution) -> Resolution:
    """Record an answer for a call that already has a result. Return the first such answer."""
    key = f"late/{call.key}"
    if given.result and journal.append(tx, turn.id, Answered(key=key, answer=given)):
        outcomes.record_late(tx, turn.id, call.key, call.tool, given.result)
    return first_answer(tx, turn, key) or given


def _with_descendants(tx: Transaction, turn_id: str) -> Iterator[TurnRow]:
    members = [turns.get(tx, turn_id)]
    for member in members:
        yield member
        members += turns.children(tx, member)


def _show(turn: TurnRow, waits: list[OpenWait], has_slot: bool) -> None:
    pause = next((wait for wait in waits if wait.kind == "pause"), None)
    turn.waits, turn.status = waits, status_while(waits) or ("running" if waits or has_slot else "queued")
    turn.pause_reason, turn.error = (pause.reason, pause.text) if pause else (None, None)


def _asker(tx: Transaction, turn_id: str, key: str) -> tuple[TurnRow, OpenWait | None]:
    """Find an unanswered wait of this turn, or of one that it delegated, with the turn that has it."""
    members = turns.family(tx, turns.get(tx, turn_id))
    if listed := next(((each, wait) for each in members for wait in each.waits or () if wait.key == key), None):
        return listed
    # After a reset, a wait is not listed until the workflow has come back to it.
    for each in members if is_id(key.removeprefix(answer_key(""))) else ():
        opened = None if each.end_reason else journal.find(tx, each.id, Opened, key).last(Opened)
        if opened and opened.wait and first_answer(tx, each, key) is None:
            call = opened.wait.call
            if not (call and journal.receipt(tx, each.id, call.key).finished):  # or an answer is late
                return each, opened.wait
    return members[0], None


def _earlier(tx: Transaction, turn_id: str, key: str) -> Resolution | None:
    """Find the answer that a wait of this turn, or of one that it delegated, has had."""
    members = _with_descendants(tx, turn_id) if is_id(key.removeprefix(answer_key(""))) else ()
    found = (journal.find(tx, member.id, Answered, key).last(Answered) for member in members)
    return next((answered.answer for answered in found if answered), None)


def _with_arguments(tx: Transaction, turn: TurnRow, tool: str, given: Resolution) -> Resolution:
    """The worker checks them again with the tool's own code. This catches what it can while the approver is there."""
    if given.arguments and (plan := turns.plan(tx, turn)) and (spec := plan.specs.get(tool)):
        arguments = {name: value for name, value in json.loads(given.arguments).items() if value is not None}
        closed = {"additionalProperties": False} if spec.parameters.get("properties") else {}
        if problem := violation({**closed, **spec.parameters}, arguments):
            raise InvalidRequest(f"arguments: {problem}. The approval is still open.")
    return _shortened(tx, turn.id, given)


def _shortened(tx: Transaction, turn_id: str, given: Resolution) -> Resolution:
    if given.arguments is None:
        return given
    arguments, whole = transcript.shorten(tx, turn_id, given.arguments, INLINE_CHARS)
    return given.model_copy(update={"arguments": arguments, "whole": whole})
