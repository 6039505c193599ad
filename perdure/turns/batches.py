"""A batch chooses its turns' ids, and starts them a few at a time through the one admission.

All that it knows is in the store, and each round is one transaction. So any process can take the next round.

Child workflows would put events in the batch's history for every item, and would need a second admission.
"""

import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

from perdure.errors import Conflict, InvalidRequest
from perdure.store import batches, conversations, copies, lists, outbox, transcript, turns, workers
from perdure.store.schema import BatchRow, ItemRow, ItemState, TurnRow
from perdure.store.transaction import Transaction, check_limit
from perdure.text import digest, headline
from perdure.turns import admission, budget, ending, evaluation, views, waits
from perdure.turns.admission import Admission
from perdure.types.batches import (
    CONCURRENCY,
    MAX_OPEN,
    Batch,
    BatchKind,
    BatchPause,
    Bounds,
    Item,
    ItemResult,
    workflow_id,
)
from perdure.types.changes import ChangeType
from perdure.types.messages import Usage
from perdure.types.payloads import Ending
from perdure.types.requests import Limits, TurnRequest
from perdure.types.tenants import beside, local, tenant_of
from perdure.types.turns import Page, Status
from perdure.types.waits import Resolution

FIRST_ITEMS = 5
"""If this many fail in the same way before any other has ended, the batch pauses."""
STARTS_A_ROUND = 50
GO_ON = "[perdure] You were stopped. Go on with the task from where you were."


class Submission(NamedTuple):
    id: str
    kind: BatchKind
    request: TurnRequest
    """What its turns share. Its message is the batch's title."""
    items: list[ItemRow]
    bounds: Bounds
    from_step: int = 1


class Round(NamedTuple):
    busy: list[str]
    """The turns whose end would let another start."""
    is_over: bool
    """Whether there is nothing more to watch or to start."""
    has_more: bool = False
    """Whether another round could start more at once."""


def rows(batch_id: str, items: Sequence[Item]) -> list[ItemRow]:
    """Give each item its id. Those with the same content are told apart by how many came before."""
    found, seen = dict[str, ItemRow](), Counter[str]()
    for position, item in enumerate(items):
        metadata = json.dumps(item.metadata, sort_keys=True)
        content = digest(item.message, metadata, *(each.hash for each in item.attachments))
        seen[content] += 1
        id = item.id or content[:12] + f"-{seen[content]}" * (seen[content] > 1)
        if id in found:
            raise InvalidRequest(f"Items {found[id].position + 1} and {position + 1} have the same id, {id!r}.")
        found[id] = ItemRow(batch_id=batch_id, id=id, position=position, fingerprint=content, item=item)
    return list(found.values())


def submit(tx: Transaction, to: Admission, given: Submission) -> Batch:
    """Add a batch, or bring one into line with its new input. An item that has started stays as it is."""
    earlier, started = batches.find(tx, given.id), batches.started(tx, given.id)
    batch = earlier or BatchRow(
        id=given.id,
        tenant=tenant_of(given.id),
        tree=conversations.new_tree(given.id),
        kind=given.kind,
        request=given.request,
        from_step=given.from_step,
        concurrency=CONCURRENCY,
        created_at=tx.now,
        **to.route._asdict(),
    )
    new = [each for each in given.items if each.id not in started]
    if batch.kind != given.kind or (batch.namespace_id, batch.task_queue) != to.route:
        raise Conflict(f"Batch {tx.quoted(batch.id)} is of another kind or task queue. Choose another id.")
    if started and len(new) == len(given.items) and batch.kind == "items" and (why := _why_in_doubt(new, started)):
        raise Conflict(
            f"Batch {tx.quoted(batch.id)} has already started {len(started):,} items, and {why}. "
            "To run them all the same, give a new batch id."
        )
    positions = {id: len(given.items) + at for at, id in enumerate(started)}  # no finished work leaves the results
    positions |= {each.id: each.position for each in given.items if each.id in started}
    batches.replace_new(tx, batch.id, new, positions)
    transcript.keep_attachments(tx, batch.tree, given.request.attachments)
    transcript.keep_attachments(tx, batch.tree, (file for each in new if each.item for file in each.item.attachments))
    batch.request = given.request
    _go_on(tx, batch, given.bounds)
    if batch.kind != "evaluation":  # so that a wrong request is refused here
        advance(tx, to, batch.id)
    changed = sum(started.get(each.id, each.fingerprint) != each.fingerprint for each in given.items)
    return view(tx, batch.id).model_copy(update={"added": len(new), "changed": changed})


def resume(tx: Transaction, id: str, bounds: Bounds, changes: Mapping[str, object] | None = None) -> None:
    """Let a paused or stopped batch go on. With `changes` for their turns, its failed and stopped items do too."""
    batch = batches.get(tx, id)
    if changes is not None:
        _settle(tx, batch)
        batches.change_states(tx, id, ("failed", "stopped"), "again")
        batch.request = batch.request.model_copy(update=changes)
        if isinstance(model := changes.get("model"), str):  # or the next round would let them go on with the old one
            for turn in (turns.get(tx, each.id) for each in paused_turns(tx, id) if each.pause_reason == "budget"):
                admission.change_model(tx, turn.root_id or turn.id, model)
                for key in [wait.key for wait in turn.waits or () if wait.kind == "pause"]:
                    waits.settle(tx, turn, Resolution(key=key, model=model))
    _go_on(tx, batch, bounds)


def paused_turns(tx: Transaction, id: str) -> list[TurnRow]:
    return [each for each in budget.open_turns(tx, batches.get(tx, id).id) if each.status == "paused"]


def advance(tx: Transaction, to: Admission, id: str) -> Round:
    """Count the items that have ended, start as many as there is room for, and end the batch after its last."""
    if (batch := batches.find(tx, id)) is None or batch.ended_at:
        return Round([], is_over=True)
    live = _settle(tx, batch)
    next = batches.in_state(tx, id, "again", STARTS_A_ROUND) or batches.in_state(tx, id, "new", STARTS_A_ROUND)
    held = [each for each in (*live, *lists.delegated(tx, live)) if each.pause_reason == "budget"]
    if batch.status == "running" and (next or held) and (why := budget.of_batch_used_up(tx, batch)):
        _pause(tx, batch, "budget", why)
    for each in held if batch.status == "running" else ():
        waits.resume_within_budget(tx, each.id)
    busy = [each for each in live if _shown(tx, each) != "waiting"]
    # It leaves a slot to other work, and has one turn at most in the queue, so others wait behind one at most.
    room = min(batch.concurrency, max(tx.settings.max_concurrent - 1, 1)) - len(busy)
    starting = next[: max(min(room, MAX_OPEN - len(live)), 0)] if batch.status == "running" else []
    taken = 0
    for item in starting:
        if any(each.place == "ready" for each in busy) or not _has_base(tx, batch, live):
            break
        taken += 1
        if turn := _start(tx, to, batch, item):
            live, busy = [*live, turn], [*busy, turn]
    if not (live or next):
        _end(tx, batch)
    batches.save(tx, batch)
    is_over = not live and batch.status != "running"
    return Round([each.id for each in busy], is_over, has_more=bool(next) and taken == len(next))


def pause_for(tx: Transaction, id: str, error: str) -> None:
    """Pause a batch whose next turn was refused."""
    if (batch := batches.find(tx, id)) and batch.status == "running":
        _pause(tx, batch, "error", error)
        batches.save(tx, batch)


def stop(tx: Transaction, id: str) -> None:
    """Stop a batch and its open turns. Their work is kept, and the other items stay for a `resume`."""
    if (batch := batches.find(tx, id)) and not batch.ended_at:
        for turn in _settle(tx, batch):
            ending.end(tx, turn.id, Ending(reason="stopped"), tell_workflow=True)
        tx.save_all()
        _settle(tx, batch)
        batch.status, batch.pause_reason, batch.error, batch.ended_at = "stopped", None, None, tx.now
        _tell(tx, batch, "batch.ended")
        batches.save(tx, batch)


def delete(tx: Transaction, id: str) -> None:
    """Forget an ended batch, and the items that it never started. Its turns stay."""
    if not (batch := batches.get(tx, id)).ended_at:
        raise Conflict(f"Batch {tx.quoted(id)} is {batch.status}. Stop it first.")
    _release_base(tx, batch)
    transcript.drop_attachments(tx, batch.tree)
    batches.remove(tx, batch)
    outbox.add_tombstones(tx, [(batch, {"turn_id": workflow_id(id), "call_keys": [], "sandbox": digest(id)})])


def view(tx: Transaction, id: str) -> Batch:
    return _view(tx, batches.get(tx, id)).seen_by(tx.reach)


def page(tx: Transaction, limit: int, after: str | None) -> Page[Batch]:
    found, next = batches.page(tx, limit, after)
    return Page(items=[_view(tx, each).seen_by(tx.reach) for each in found], next=next)


def results(tx: Transaction, id: str, limit: int, after: str | None) -> Page[ItemResult]:
    check_limit(limit)
    if not re.fullmatch("[0-9]{1,9}", after or "0"):
        raise InvalidRequest("after: must be the `next` of an earlier page.")
    batch, found = batches.get(tx, id), batches.after(tx, id, int(after or -1), limit + 1)
    shown = [_result(tx, batch, each) for each in found[:limit]]
    return Page(items=shown, next=str(found[limit - 1].position) if found[limit:] else None)


def _why_in_doubt(new: Sequence[ItemRow], started: Mapping[str, str]) -> str | None:
    """Say why items that all look new may be those that have started."""
    if {each.fingerprint for each in new} & set(started.values()):
        return "these have some of them under other ids, as when the id field has changed"
    if any(each.item and not each.item.id for each in new):
        return "none of these is among them, as when the message has been reworded"
    return None


def _go_on(tx: Transaction, batch: BatchRow, bounds: Bounds) -> None:
    batch.concurrency = bounds.concurrency or batch.concurrency
    batch.max_cost = batch.max_cost if bounds.max_cost is None else bounds.max_cost or None
    if not batch.ended_at or batches.count(tx, batch.id).keys() & {"new", "again"}:
        batch.status, batch.pause_reason, batch.error, batch.ended_at = "running", None, None, None
    batches.save(tx, batch)


def _settle(tx: Transaction, batch: BatchRow) -> list[TurnRow]:
    """Close the items whose turns have ended, and return the turns of the others."""
    open = batches.in_state(tx, batch.id, "open")
    found = {each.id: each for each in turns.several(tx, [each.turn_id or "" for each in open])}
    for item in open:
        if (turn := found.get(item.turn_id or "")) is None:
            batches.change(tx, item, state="stopped")  # its conversation has been deleted
        elif turn.end_reason:
            batches.change(tx, item, state=turn.status, usage=item.usage + turn.usage)
            batch.usage, batch.last_turn = batch.usage + turn.usage, turn.id
            _watch_the_first(tx, batch, turn)
            if batch.kind == "evaluation":
                evaluation.drop_copy(tx, turn)
    return [each for each in found.values() if not each.end_reason]


def _watch_the_first(tx: Transaction, batch: BatchRow, turn: TurnRow) -> None:
    """Pause if the first items all fail alike. An evaluation's failures are its result, as are a best of n's."""
    if batch.kind != "items" or batch.alike is None:
        return
    how = digest(turn.end_reason or "", re.sub(r"\w*\d\w*", "", turn.error or ""))
    batch.alike = [*batch.alike, how] if turn.status == "failed" and {*batch.alike} <= {how} else None
    if batch.alike and len(batch.alike) == FIRST_ITEMS:
        batch.alike = None
        if batch.status == "running" and batches.in_state(tx, batch.id, "new", 1):
            _pause(tx, batch, "failures", f"Its first {FIRST_ITEMS} items all failed in the same way: {turn.error}")


def _start(tx: Transaction, to: Admission, batch: BatchRow, item: ItemRow) -> TurnRow | None:
    turn = _carry_on(tx, to, batch, item) if item.state == "again" else _begin(tx, to, batch, item)
    if turn is None:
        return None
    if batch.max_cost and (plan := turns.plan(tx, turn)) and plan.unpriced:
        fix = "Set its `prices`, or give the batch no budget."
        raise InvalidRequest(f"max_cost: the price of {plan.unpriced[:100]!r} is unknown. {fix}")
    batches.change(tx, item, state="open", turn_id=turn.id, item=None)
    batch.last_turn = turn.id
    return turn


def _begin(tx: Transaction, to: Admission, batch: BatchRow, row: ItemRow) -> TurnRow | None:
    assert row.item
    id = beside(batch.id, f"{local(batch.id)[:150]}-{digest(batch.id, row.id)[:16]}")
    if earlier := [each for each in turns.of_conversation(tx, id) if each.batch_id == batch.id]:
        spent = sum((each.usage for each in earlier[:-1]), Usage())  # under this batch's id, before it was deleted
        batches.change(tx, row, usage=spent)
        batch.usage += spent
        return earlier[-1]
    own = {"turn_id": local(id), "conversation_id": id, "batch_id": batch.id, "unattended": True}
    if batch.kind == "evaluation":
        if (turn := evaluation.start(tx, to, row.id, batch, own)) is None:
            batches.change(tx, row, state="failed")
        return turn
    shared, item = batch.request, row.item
    own["metadata"] = {"batch": local(batch.id), "item": row.id, **shared.metadata, **item.metadata}
    own |= {"source": "batch", "message": item.message, "attachments": [*shared.attachments, *item.attachments]}
    request = shared.model_copy(update=own)
    if batch.copy_id and not conversations.find(tx, id):
        conversations.create(tx, id, headline(item.message), request).copy_id = copies.at_base(tx, batch.copy_id)
    return admission.admit(tx, admission.draft(tx, to.route, request), request, to.planner, bounded=False)


def _carry_on(tx: Transaction, to: Admission, batch: BatchRow, item: ItemRow) -> TurnRow | None:
    """Go on from where an item's turn stood. One that cannot, as after a refusal, stays as it was."""
    old = turns.find(tx, item.turn_id or "")
    conversation = old and conversations.find(tx, old.conversation_id)
    is_discarded = conversation and conversation.copy_id and copies.get(tx, conversation.copy_id).is_discarded
    if not old or is_discarded or not (old.status == "stopped" or lists.one(tx, old.id).is_retryable):
        batches.change(tx, item, state=old.status if old else "failed")
        return None
    chosen = batch.request.model_dump(include={"model", "origin", *Limits.model_fields}, exclude_none=True)
    told = {"message": GO_ON, "attachments": []} if old.status == "stopped" and old.saved_revision is not None else {}
    return admission.carry_on(tx, to, old, chosen | told, bounded=False)


def _has_base(tx: Transaction, batch: BatchRow, live: Sequence[TurnRow]) -> bool:
    """Isolated items all begin as the first did. Say whether the next may start, or must wait for that base."""
    if batch.copy_id or not batch.request.isolated:
        return True
    first = turns.find(tx, batch.last_turn or "", alone=True)
    conversation = first and conversations.find(tx, first.conversation_id)
    if conversation and conversation.copy_id:
        copy = copies.get(tx, conversation.copy_id)
        batch.copy_id = copies.at_base(tx, copy.id) if copy.base and not copy.is_discarded else None
    return bool(batch.copy_id) or not live


def _release_base(tx: Transaction, batch: BatchRow) -> None:
    if batch.copy_id:
        copies.collect(tx, batch.copy_id)
    batch.copy_id = None


def _pause(tx: Transaction, batch: BatchRow, reason: BatchPause, error: str) -> None:
    batch.status, batch.pause_reason, batch.error = "paused", reason, error
    _tell(tx, batch, "batch.paused")


def _end(tx: Transaction, batch: BatchRow) -> None:
    states = batches.count(tx, batch.id).keys()
    is_good = "completed" in states if batch.kind == "best_of" else states <= {"completed"}
    batch.status, batch.ended_at = "completed" if is_good else "failed", tx.now
    batch.pause_reason = batch.error = None
    transcript.drop_attachments(tx, batch.tree)
    _release_base(tx, batch)
    _tell(tx, batch, "batch.ended")


def _tell(tx: Transaction, batch: BatchRow, type: ChangeType) -> None:
    """A change always has a turn, for those who read only that: here the one that last started or ended."""
    if turn := turns.find(tx, batch.last_turn or "", alone=True):
        tx.at_commit[workflow_id(batch.id)] = lambda: views.add_change(tx, turn, type, batch=_view(tx, batch))


def _shown(tx: Transaction, turn: TurnRow) -> Status:
    """A turn whose child needs a person shows as needing that person itself."""
    statuses = [each.status for each in lists.delegated(tx, [turn])]
    return next((each for each in statuses if each in ("waiting", "paused")), turn.status)


def _view(tx: Transaction, batch: BatchRow) -> Batch:
    states, open = batches.count(tx, batch.id), budget.open_turns(tx, batch.id)
    left = states.get("new", 0) + states.get("again", 0)
    ended: tuple[ItemState, ...] = ("completed", "failed", "stopped")
    counts = Counter[Status]({"queued": left, **{cast(Status, each): states.get(each, 0) for each in ended}})
    counts.update(_shown(tx, each) for each in open if not each.parent_id)
    holds = [wait for each in open for wait in each.waits or () if wait.kind != "child"]
    are_stuck = (batch.status == "paused" if wait.reason == "budget" else wait.needs_a_person for wait in holds)
    goes_on = any(not each.waits for each in open) or not all(are_stuck)
    has_room = left and counts["paused"] < batch.concurrency and states.get("open", 0) < MAX_OPEN
    is_stuck = not goes_on and (batch.status == "paused" or bool(open and not has_room))
    shown = {name: getattr(batch, name) for name in Batch.model_fields.keys() & vars(batch).keys()}
    shown["usage"] = sum((each.usage for each in open), batch.usage)
    return Batch(
        **shown,
        title=headline(batch.request.message),
        total=sum(states.values()),
        counts=+counts,
        unknown=batches.count_unknown(tx, batch.id),
        needs_a_person=is_stuck and not batch.ended_at,
        held_up=_held_up(tx, open),
        best=_best(tx, batch) if batch.kind == "best_of" and batch.ended_at else None,
        no_worker=not (batch.ended_at or workers.taking(tx)),
    )


def _held_up(tx: Transaction, open: Sequence[TurnRow]) -> str | None:
    """Its turns ask the same provider, so the newest that is at work speaks for them all."""
    running = [each for each in open if each.status == "running" and not each.waits]
    return views.turn(tx, running[-1].id).held_up if running else None


def _best(tx: Transaction, batch: BatchRow) -> str | None:
    """Of the attempts that passed: the fewest changed tests and settings, then files, then the lowest cost."""

    def rank(item: ItemRow) -> tuple[int, int, float, int]:
        turn = views.turn(tx, item.turn_id or "")
        touched, files = len(turn.check.touched) if turn.check else 0, turn.isolated.files if turn.isolated else 0
        return touched, files, item.usage.cost or 0, item.usage.total

    passed = [each for each in batches.in_state(tx, batch.id, "completed") if turns.find(tx, each.turn_id or "")]
    return min(passed, key=rank).turn_id if passed else None


def _result(tx: Transaction, batch: BatchRow, item: ItemRow) -> ItemResult:
    id = tx.reach.shown(item.id) if batch.kind == "evaluation" else item.id
    if (turn := turns.find(tx, item.turn_id or "")) is None:
        title = headline(item.item.message) if item.item else None
        if item.state in ("new", "again", "open"):
            return ItemResult(id=id, title=title)
        error = "Its turn has been deleted or pruned."
        return ItemResult(id=id, title=title, status=item.state, cost=item.usage.cost, error=error)
    attempts = [turn]
    while attempts[0].retry_of and (earlier := turns.find(tx, attempts[0].retry_of)):
        attempts.insert(0, earlier)
    found = dict(evaluation.attempt(tx, turn))
    found["status"] = _shown(tx, turn)
    found["cost"] = (item.usage + turn.usage if item.state == "open" else item.usage).cost
    found["unknown_outcomes"] = [call for each in attempts for call in each.unknown_outcomes or ()]
    found["late_results"] = [late for each in attempts for late in each.late_results or ()]
    if batch.kind == "evaluation" and (original := turns.find(tx, item.id)):
        found["error"] = turn.error or evaluation.left_undone(tx, original, attempts, batch.from_step)
        verdict = evaluation.compare(original, turn, found["error"])
        found |= {"original": evaluation.attempt(tx, original), "verdict": verdict}
    return ItemResult(id=id, title=attempts[0].title, **found)
