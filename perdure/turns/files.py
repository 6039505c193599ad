"""What a turn's journal says about the files: which call changed them from which snapshot to which."""

import json
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from perdure.errors import Conflict, InvalidRequest
from perdure.settings import Settings
from perdure.store import conversations, copies, journal, transcript, turns
from perdure.store.schema import ConversationRow, TurnRow
from perdure.store.transaction import Transaction
from perdure.text import cut, digest
from perdure.tools import paths
from perdure.turns import admission, receipts, steering
from perdure.turns.admission import Admission
from perdure.types.journal import Applied, CheckStarted, Entries, Replied, Snapshotted, Started, Undone
from perdure.types.payloads import Plan
from perdure.types.requests import new_id
from perdure.types.snapshots import Span
from perdure.types.steps import Call, Step
from perdure.types.tenants import local
from perdure.types.turns import sandbox_id
from perdure.types.waits import child_id

_Owner = tuple[Literal["turn", "copy"], str]

NO_SNAPSHOTS = Span(gap="Snapshots were off.")


class RecordedCall(NamedTuple):
    """A call that started and can have effects. A delegated turn's counts as one of the step that delegated it."""

    turn_id: str
    step: int
    call: Call
    owner: str
    """The turn whose journal has its receipt."""
    started_at: float
    ended_at: float
    span: Span
    undone: Undone | None
    is_applied: bool

    @property
    def snapshots(self) -> list[str]:
        """Those of the one before and the one after that were taken, unless they are the same."""
        before, after = self.span.before, self.span.after
        return [each for each in (before, after) if each and before != after]

    @property
    def has_changed(self) -> bool:
        """Whether it changed a file, recorded or not, or may have since its second snapshot failed."""
        span = self.span
        before = (span.before, span.inventory_before, span.checkout_before)
        return not span.is_open and before != (span.after, span.inventory_after, span.checkout_after)


class Timeline(NamedTuple):
    """A turn's steps, and the calls in them that can have changed files."""

    turn_id: str
    plan: Plan | None
    ended_at: float | None
    is_pruned: bool
    steps: dict[int, Step]
    calls: list[RecordedCall]

    def between(self, first: int, last: int | None) -> list[RecordedCall]:
        self._check_kept()
        return [made for made in self.calls if first <= made.step <= (last or made.step)]

    def check_step(self, step: int) -> None:
        self._check_kept()
        if type(step) is not int or step not in self.steps:
            has = f"steps 1 to {max(self.steps)}" if self.steps else "taken no step"
            raise InvalidRequest(f"There is no step {str(step)[:20]}: turn {local(self.turn_id)!r} has {has}.")

    def _check_kept(self) -> None:
        if self.is_pruned:
            raise Conflict(
                f"Turn {local(self.turn_id)!r} is older than `event_retention`, so its snapshots have been pruned."
            )


def copy_root(settings: Settings, copy_id: str) -> Path:
    """Give the folder that has a private copy's files. What is known of them lies beside it."""
    return settings.home / paths.COPIES / digest(copy_id) / "files"


def plan_of(tx: Transaction, turn_id: str) -> Plan | None:
    return turns.plan(tx, turns.get(tx, turn_id))


def timeline(tx: Transaction, turn_id: str) -> Timeline:
    turn = turns.get(tx, turn_id)
    entries = journal.read(tx, turn.id, Replied, Started, CheckStarted, Snapshotted, Undone, Applied)
    steps = {each.result.step.iteration + 1: each.result.step for each in entries.of(Replied) if each.result.step.reply}
    calls = sorted(_calls(tx, turn, steps, entries), key=lambda made: made.step)
    return Timeline(
        turn.id, turns.plan(tx, turn) or _earlier_plan(tx, turn), turn.ended_at, _is_pruned(turn), steps, calls
    )


def since_step(tx: Transaction, turn_id: str, step: int) -> list[RecordedCall]:
    """Return the calls from that step on, with those of later turns and, in a shared workspace, of earlier retries."""
    first = timeline(tx, turn_id)
    first.check_step(step)
    later = _later(tx, turns.get(tx, turn_id), with_retries=not (first.plan and first.plan.copy_id))
    return [*first.between(step, None), *(made for turn in later for made in timeline(tx, turn.id).calls)]


def of_conversation(tx: Transaction, turn_id: str) -> list[RecordedCall]:
    """Return the calls of every turn in this turn's conversation."""
    found = turns.of_conversation(tx, turns.get(tx, turn_id).conversation_id)
    return [made for turn in found for made in timeline(tx, turn.id).calls]


def file_tool_calls(tx: Transaction, workspace: str, since: float) -> list[RecordedCall]:
    """Return the file tools' calls, by any turn, that have changed the workspace itself since then."""
    found = (timeline(tx, turn.id) for turn in turns.in_workspace(tx, workspace, since) if not turn.parent_id)
    shared = (made for each in found if each.plan and not each.plan.copy_id for made in each.calls)
    return [made for made in shared if made.span.path and made.span.after and made.ended_at >= since]


def check_quiet(tx: Transaction, turn_id: str) -> None:
    """Refuse while a command runs, since its changes could not be told from those of an undo."""
    for id in _line(tx, turn_id)[:1]:
        for made in timeline(tx, id).calls:
            if made.span.is_open and receipts.outcome(tx, made.owner, made.call.key) is None:
                fix = "Stop it, or pause it: perdure turns shutdown"
                raise Conflict(f"Turn {tx.quoted(id)} is in a {made.call.tool} call. {fix}")


def is_idle(tx: Transaction, turn_id: str) -> bool:
    return not _line(tx, turn_id)


def last_words(tx: Transaction, turn_id: str) -> tuple[str, float]:
    """Give the subject and the time of a commit of what a turn has left uncommitted."""
    turn = turns.get(tx, turn_id)
    return f"{turn.title}\n", turn.ended_at or turn.created_at


def check_latest(tx: Transaction, turn_id: str) -> None:
    for turn in reversed(_later(tx, turns.get(tx, turn_id), with_retries=False)):
        if any(made.has_changed and not made.undone for made in timeline(tx, turn.id).calls):
            name = tx.quoted(turn.id)
            raise Conflict(f"Turn {name} has changed the same copy since. Apply that turn, which includes this.")


def retry_from(tx: Transaction, turn_id: str, step: int, to: Admission, changes: Mapping[str, object]) -> str:
    """Add a turn in a fork that has all that the model saw before it was asked for `step`. Return its id."""
    check_retry(tx, turn_id, step)
    if earlier := admission.same_retry(tx, turn_id, changes):
        raise Conflict(f"Turn {tx.quoted(earlier.id)} has just been started by the same request.")
    fork = fork_before(tx, old := turns.get(tx, turn_id), step, new_id())
    request = admission.carrying_on(tx, old, fork.id, **changes, attachments=[])
    new = admission.draft(tx, to.route, request)
    new.retry_of, new.task, new.has_message = old.id, old.task, "message" in changes
    admission.admit(tx, new, request, to.planner)
    return new.id


def fork_before(tx: Transaction, turn: TurnRow, step: int, id: str) -> ConversationRow:
    """Add a conversation with the messages, and any private copy, as they were before that step."""
    taken = timeline(tx, turn.id).steps[step]
    fork = conversations.fork(tx, conversations.get(tx, turn.conversation_id), id)
    has_message = taken.reply and (taken.reply.calls or taken.reply.text.strip())
    fork.head = transcript.parent(tx, taken.head) if has_message else taken.head
    fork.context_tokens, fork.notices = taken.context_tokens, None
    if fork.copy_id and (span := span_before(tx, turn.id, step)):
        copies.go_back(tx, fork.copy_id, span.before or "", span.refs_before)
    return fork


def span_before(tx: Transaction, turn_id: str, step: int) -> Span | None:
    """Find the first snapshots from that step on. None if the files have not been changed since."""
    return next((made.span for made in since_step(tx, turn_id, step) if made.span.before), None)


def record_undo(tx: Transaction, turn_id: str, calls: Sequence[RecordedCall], entry: Undone, names: list[str]) -> None:
    """Record an undo or a redo in the named turn and in each that made one of the calls, and tell the model."""
    for owner in dict.fromkeys([turn_id, *(each.owner for each in calls)]):
        keys = [each.call.key for each in calls if each.owner == owner]
        journal.append(tx, turns.get(tx, owner).id, entry.model_copy(update={"calls": keys}))
    did = "put back your undone changes" if entry.redone else "undid your changes"
    named = cut(", ".join(names), 1500)
    text = f"[perdure] The user {did} to these files: {named}. Read a file again before you rely on it."
    latest = {turns.get(tx, each.turn_id).conversation_id: each.turn_id for each in calls}
    for id in latest.values() if names else ():
        steering.tell(tx, id, text)


def record_apply(tx: Transaction, turn_id: str, calls: Sequence[RecordedCall], key: str) -> None:
    for owner in dict.fromkeys([turn_id, *(each.owner for each in calls)]):
        keys = [each.call.key for each in calls if each.owner == owner]
        journal.append(tx, turns.get(tx, owner).id, Applied(key=key, calls=keys))


def discard(tx: Transaction, turn_id: str, yes: bool) -> str:
    """Give up the private copy of a turn's conversation. Return the id of that conversation's sandbox."""
    turn, name = turns.root(tx, turns.get(tx, turn_id)), tx.quoted(turn_id)
    conversation = conversations.get(tx, turn.conversation_id)
    if not conversation.copy_id:
        raise InvalidRequest(f"Turn {name} is not isolated, so it has no copy. `perdure turns undo` takes it back.")
    for id in _line(tx, turn_id)[:1]:
        raise Conflict(f"Turn {tx.quoted(id)} is still at work in the copy. Stop it first: perdure turns stop")
    copy = copies.get(tx, conversation.copy_id)
    if (copy.files or copy.commits) and not (copy.is_applied or copy.is_discarded or yes):
        raise Conflict(f"Nothing was changed: the copy of turn {name} has work that is not applied. Agree with yes.")
    copies.discard(tx, copy.id)
    return sandbox_id(turn.id, conversation.id, turn.tree, False)


def is_recorded(tx: Transaction, turn_id: str, key: str) -> bool:
    """Say whether the undo, redo or apply with this key has been committed."""
    return any(journal.find(tx, turn_id, kind, key) for kind in (Undone, Applied))


def gone(tx: Transaction, owners: Collection[_Owner]) -> set[_Owner]:
    """Return those of these turns and copies that keep no snapshots any more."""
    found, listed = set(owners), list(owners)
    for at in range(0, len(listed), 500):
        ids = [id for _, id in listed[at : at + 500]]
        found -= {("turn", id) for id in turns.unpruned(tx, ids)}
        found -= {("copy", id) for id, copy in copies.several(tx, ids).items() if not copy.is_discarded}
    return found


def _line(tx: Transaction, turn_id: str) -> Sequence[str]:
    return turns.line(tx, turns.root(tx, turns.get(tx, turn_id)).conversation_id)


def _earlier_plan(tx: Transaction, turn: TurnRow) -> Plan | None:
    """A turn that no worker has begun has no plan, and yet its conversation may have a copy to apply."""
    planned = [each for each in turns.of_conversation(tx, turn.conversation_id) if each.plan]
    plan = turns.plan(tx, planned[-1]) if planned else None
    return plan if plan and plan.copy_id else None


def check_retry(tx: Transaction, turn_id: str, step: int) -> None:
    turn, found = turns.get(tx, turn_id), timeline(tx, turn_id)
    if turn.ephemeral or turn.parent_id or turn.only_compacts:
        name = tx.quoted(turn.id)
        raise Conflict(f"Turn {name} is ephemeral, delegated or a compaction, so it cannot go back to a step.")
    is_shared = not (found.plan and found.plan.copy_id)
    for each in (turn, *(_later(tx, turn, with_retries=True) if is_shared else ())):
        if each.end_reason is None:
            raise Conflict(f"Turn {tx.quoted(each.id)} is still {each.status}. Stop it first: perdure turns stop")
    if undone := [made.step for made in found.calls if made.undone and made.step < step and is_shared]:
        raise Conflict(f"Step {undone[0]} has been undone. Retry from there, or first: perdure turns redo")
    found.check_step(step)


def _calls(tx: Transaction, turn: TurnRow, steps: dict[int, Step], entries: Entries) -> Iterator[RecordedCall]:
    checks = entries.of(CheckStarted)
    starts: dict[str, Started | CheckStarted] = {entry.key: entry for entry in entries.of(Started)}
    starts |= {entry.key: entry for entry in checks}
    ends = {entry.key: entry for entry in entries.of(Snapshotted)}
    undone = {key: None if entry.redone else entry for entry in entries.of(Undone) for key in entry.calls}
    applied = {key for entry in entries.of(Applied) for key in entry.calls}
    for number, step in steps.items():
        delegated: list[RecordedCall] = []
        checking = [_as_call(each) for each in checks if each.step == number]
        for call in filter(lambda call: call.key in starts, [*step.calls, *checking]):
            start, end = starts[call.key], ends.get(call.key)
            found = RecordedCall(
                turn_id=turn.id,
                step=number,
                call=call,
                owner=turn.id,
                started_at=start.at,
                ended_at=end.at if end else math.inf,
                span=(end or start).span or NO_SNAPSHOTS,
                undone=undone.get(call.key),
                is_applied=call.key in applied,
            )
            if call.kind == "delegate" or (isinstance(start, Started) and start.child_id):
                delegated += _delegated(tx, found)
            elif call in checking:
                yield from [found] if start.span and found.has_changed else []
            elif start.span or call.kind in ("write", "unreviewed"):
                yield from sorted(delegated, key=lambda each: each.started_at)
                yield found
                delegated = []
        yield from sorted(delegated, key=lambda each: each.started_at)  # since they ran side by side


def _as_call(check: CheckStarted) -> Call:
    """What a check changes, as a formatter does, is part of its turn's work."""
    return Call(key=check.key, id=check.key, tool="shell", arguments=json.dumps({"command": check.command or "check"}))


def _delegated(tx: Transaction, parent: RecordedCall) -> list[RecordedCall]:
    child = turns.find(tx, child_id(parent.turn_id, parent.call.key))
    if child is None or _is_pruned(child):
        return [parent._replace(span=Span(gap="A delegated turn has been pruned or deleted."))]
    return [each._replace(turn_id=parent.turn_id, step=parent.step) for each in timeline(tx, child.id).calls]


def _later(tx: Transaction, turn: TurnRow, *, with_retries: bool) -> list[TurnRow]:
    found, lines = [], [(turn.conversation_id, turns.of_conversation(tx, turn.conversation_id, after=turn.number))]
    for id, later in lines:
        found += later
        for fork in conversations.forks(tx, turn.tree, id) if with_retries else ():
            theirs = turns.of_conversation(tx, fork, after=turn.number)
            lines += [(fork, theirs)] if any(each.retry_of for each in theirs) else []
    return sorted(found, key=lambda each: each.number)


def _is_pruned(turn: TurnRow) -> bool:
    return turn.end_reason is not None and turn.prunable_since is None
