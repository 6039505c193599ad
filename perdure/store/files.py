"""What a turn's receipts say about the files: which call changed them from which snapshot to which."""

import secrets
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from sqlalchemy import or_, select, update

from perdure.errors import Conflict, InvalidRequest
from perdure.store import admission, conversations, copies, log, queue, requests, steering
from perdure.store.admission import Planner, Route
from perdure.store.schema import AskRow, ConversationRow, CopyRow, MessageRow, ReceiptRow, RequestRow, TurnRow
from perdure.store.transaction import Transaction
from perdure.text import cut
from perdure.types.events import custom
from perdure.types.payloads import Plan
from perdure.types.snapshots import Span
from perdure.types.steps import Call, Step
from perdure.types.turns import new_id
from perdure.types.waits import child_id

_Owner = tuple[Literal["turn", "copy"], str]


class Rehearsed(Exception):
    """Nothing stands in the way. It rolls the transaction back."""


class Act(NamedTuple):
    """A call that started and can have effects. A delegated turn's counts as one of the step that delegated it."""

    turn_id: str
    step: int
    started_at: float
    call: Call
    span: Span | None
    undone_at: float | None

    @property
    def is_open(self) -> bool:
        return self.span is not None and self.span.is_open

    @property
    def snapshots(self) -> list[str]:
        """Before and after, if they differ."""
        span = self.span
        return [span.before, span.after] if span and span.before and span.after and span.before != span.after else []

    @property
    def has_changed(self) -> bool:
        return bool(self.snapshots)


class Past(NamedTuple):
    turn_id: str
    plan: Plan | None
    ended_at: float | None
    is_pruned: bool
    steps: dict[int, Step]
    acts: list[Act]

    def between(self, first: int, last: int | None) -> list[Act]:
        self._check_kept()
        return [act for act in self.acts if first <= act.step <= (last or act.step)]

    def check_step(self, step: int) -> None:
        self._check_kept()
        if type(step) is not int or step not in self.steps:
            has = f"steps 1 to {max(self.steps)}" if self.steps else "taken no step"
            raise InvalidRequest(f"There is no step {str(step)[:20]}: turn {self.turn_id!r} has {has}.")

    def _check_kept(self) -> None:
        if self.is_pruned:
            raise Conflict(f"Turn {self.turn_id!r} is older than `event_retention`, so its snapshots have been pruned.")


def past(tx: Transaction, turn_id: str) -> Past:
    turn = tx.turn(turn_id)
    results = tx.db.scalars(select(AskRow.result).where(AskRow.turn_id == turn.id).order_by(AskRow.number))
    steps = {each.step.iteration + 1: each.step for each in results if each and each.step.reply}
    acts = sorted(_acts(tx, turn, steps), key=lambda act: act.step)
    return Past(
        turn.id, requests.row(tx, turn.id).plan or _earlier_plan(tx, turn), turn.ended_at, _is_pruned(turn), steps, acts
    )


def since_step(tx: Transaction, turn_id: str, step: int) -> list[Act]:
    """From that step on, with the conversation's later turns. In a shared workspace, also those of earlier retries."""
    first = past(tx, turn_id)
    first.check_step(step)
    later = _later(tx, tx.turn(turn_id), with_retries=not (first.plan and first.plan.copy_id))
    return [*first.between(step, None), *(act for turn in later for act in past(tx, turn.id).acts)]


def check_quiet(tx: Transaction, turn_id: str) -> None:
    """A running command's changes could not be told from those of an undo."""
    for row in queue.waiting_for(tx, tx.root(tx.turn(turn_id)).conversation_id)[:1]:
        if running := [act for act in past(tx, row.turn_id).acts if act.is_open and _is_running(tx, act)]:
            tool = running[0].call.tool
            raise Conflict(f"Turn {row.turn_id!r} is in a {tool} call. Stop it, or pause it: perdure turns shutdown")


def is_idle(tx: Transaction, turn_id: str) -> bool:
    return not queue.waiting_for(tx, tx.root(tx.turn(turn_id)).conversation_id)


def check_latest(tx: Transaction, turn_id: str) -> None:
    for turn in reversed(_later(tx, tx.turn(turn_id), with_retries=False)):
        if any(act.has_changed and not act.undone_at for act in past(tx, turn.id).acts):
            raise Conflict(f"Turn {turn.id!r} has changed the same copy since. Apply that turn, which includes this.")


def _earlier_plan(tx: Transaction, turn: TurnRow) -> Plan | None:
    """A turn that no worker has begun has no plan, and yet its conversation may have a copy to apply."""
    planned = (
        select(RequestRow.plan).join(TurnRow, TurnRow.id == RequestRow.turn_id).where(RequestRow.plan.is_not(None))
    )
    plan = tx.db.scalar(
        planned.where(TurnRow.conversation_id == turn.conversation_id).order_by(TurnRow.number.desc()).limit(1)
    )
    return plan if plan and plan.copy_id else None


def _check_retry(tx: Transaction, turn_id: str, step: int) -> None:
    turn, found = tx.turn(turn_id), past(tx, turn_id)
    if turn.ephemeral or turn.parent_id or turn.only_compacts:
        raise Conflict(f"Turn {turn_id!r} is ephemeral, delegated or a compaction, so it cannot go back to a step.")
    is_shared = not (found.plan and found.plan.copy_id)
    for each in (turn, *(_later(tx, turn, with_retries=True) if is_shared else ())):
        if each.end_reason is None:
            raise Conflict(f"Turn {each.id!r} is still {each.status}. Stop it first: perdure turns stop")
    if undone := [act.step for act in found.acts if act.undone_at and act.step < step and is_shared]:
        raise Conflict(f"Step {undone[0]} has been undone. Retry from there, or first: perdure turns redo")


def retry_from(
    tx: Transaction,
    turn_id: str,
    step: int,
    route: Route,
    changes: Mapping[str, object],
    planner: Planner,
    *,
    rehearse: bool = False,
) -> str:
    """A new turn's id, in a fork that has all that the model saw before it was asked for `step`."""
    _check_retry(tx, turn_id, step)
    old, taken = tx.turn(turn_id), past(tx, turn_id).steps[step]
    fork = conversations.branch(tx, conversations.row(tx, old.conversation_id), new_id())
    has_message = taken.reply and (taken.reply.calls or taken.reply.text.strip())
    fork.head = tx.db.get_one(MessageRow, taken.head).parent if has_message else taken.head
    fork.context_tokens, fork.notices = taken.context_tokens, None
    befores = (act.span.before for act in since_step(tx, turn_id, step) if act.span)
    if fork.copy_id and (before := next(filter(None, befores), None)):
        copies.move(tx, fork.copy_id, None, before)
    own: dict[str, object] = {"turn_id": None, "conversation_id": fork.id, "attachments": []}
    request = requests.row(tx, turn_id).body.model_copy(update={**changes, **own})
    new = admission.add(tx, route, request, planner, retry_of=turn_id, has_message="message" in changes, task=old.task)
    if rehearse:
        raise Rehearsed
    return new.id


def mark(tx: Transaction, acts: Sequence[Act], paths: Sequence[str], *, undone: bool) -> None:
    """Record an undo or a redo, and tell the model."""
    latest = {tx.turn(act.turn_id).conversation_id: act.turn_id for act in acts}
    values = {"undone_at": time.time() if undone else None}
    for act in acts:
        tx.run(update(ReceiptRow).where(ReceiptRow.key == act.call.key).values(values))
    did = "undid your changes to these files" if undone else "put back your changes to these files, after undoing them"
    text = f"[perdure] The user {did}: {cut(', '.join(paths), 1500)}. Read a file again before you rely on it."
    for turn_id in latest.values() if paths else ():
        tell(tx, turn_id, secrets.token_hex(8), text)


def tell(tx: Transaction, turn_id: str, key: str, text: str) -> None:
    """For the model's next step in that turn's conversation, whichever turn takes it."""
    turn = tx.turn(turn_id)
    conversation = tx.db.get(ConversationRow, turn.conversation_id)
    while conversation and conversation.continued_in:
        conversation = conversations.find(tx, conversation.continued_in)
    holder = queue.waiting_for(tx, conversation.id)[:1] if conversation and turn.end_reason else []
    turn = tx.turn(holder[0].turn_id) if holder else turn
    if turn.end_reason is None and not turn.only_compacts:
        steering.post(tx, turn.id, f"files-{key}", text, send=True, is_notice=True)
    elif conversation and not turn.ephemeral:
        conversation.notices = [*(conversation.notices or ()), text][-20:]


def warn(tx: Transaction, turn_id: str, reason: str) -> None:
    if tx.turn(turn_id, alone=True).end_reason is None:
        log.append(tx, turn_id, custom("snapshots_limited", reason=reason))


def gone(tx: Transaction, owners: Collection[_Owner]) -> set[_Owner]:
    """Those of these turns and copies that keep no snapshots any more."""
    kept = {
        "turn": select(TurnRow.id).where(or_(TurnRow.end_reason.is_(None), TurnRow.prunable_since.is_not(None))),
        "copy": select(CopyRow.id),
    }
    found, listed = set(owners), list(owners)
    for kind, query in kept.items():
        for at in range(0, len(listed), 500):
            ids = [id for _, id in listed[at : at + 500]]
            found -= {(kind, id) for id in tx.db.scalars(query.where(query.selected_columns[0].in_(ids)))}
    return found


def _acts(tx: Transaction, turn: TurnRow, steps: dict[int, Step]) -> Iterator[Act]:
    columns = (ReceiptRow.key, ReceiptRow.started_at, ReceiptRow.span, ReceiptRow.undone_at)
    receipts = {row.key: row for row in tx.run(select(*columns).where(ReceiptRow.turn_id == turn.id)) if row.started_at}
    for number, step in steps.items():
        delegated: list[Act] = []
        for call in step.calls:
            receipt = receipts.get(call.key)
            if receipt and call.kind == "delegate":
                delegated += _delegated(tx, Act(turn.id, number, receipt.started_at, call, None, None))
            elif receipt and (receipt.span or call.kind in ("write", "unreviewed")):
                yield from sorted(delegated, key=lambda act: act.started_at)
                yield Act(turn.id, number, receipt.started_at, call, receipt.span, receipt.undone_at)
                delegated = []
        yield from sorted(delegated, key=lambda act: act.started_at)  # since they ran side by side


def _delegated(tx: Transaction, act: Act) -> list[Act]:
    child = tx.db.get(TurnRow, child_id(act.turn_id, act.call.key))
    if child is None or _is_pruned(child):
        return [act._replace(span=Span(gap="A delegated turn has been pruned or deleted."))]
    return [each._replace(turn_id=act.turn_id, step=act.step) for each in past(tx, child.id).acts]


def _later(tx: Transaction, turn: TurnRow, *, with_retries: bool) -> list[TurnRow]:
    found: dict[str, TurnRow] = {}
    ids = [turn.conversation_id]
    for id in ids:
        after = select(TurnRow).where(TurnRow.conversation_id == id, TurnRow.number > turn.number)
        found |= {each.id: each for each in tx.db.scalars(after)}
        forks = select(ConversationRow.id).where(ConversationRow.tree == turn.tree, ConversationRow.parent_id == id)
        retries = select(TurnRow.conversation_id).where(TurnRow.conversation_id.in_(forks))
        if with_retries:
            ids += set(tx.db.scalars(retries.where(TurnRow.retry_of.is_not(None), TurnRow.number > turn.number)))
    return sorted(found.values(), key=lambda each: each.number)


def _is_running(tx: Transaction, act: Act) -> bool:
    return tx.db.get_one(ReceiptRow, act.call.key).result is None


def _is_pruned(turn: TurnRow) -> bool:
    return turn.end_reason is not None and turn.prunable_since is None
