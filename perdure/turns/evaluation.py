"""Trying a stored turn again, with nothing done twice: its calls get their recorded results, or the try ends there."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from perdure.store import conversations, copies, journal, turns
from perdure.store.schema import BatchRow, TurnRow
from perdure.store.transaction import Transaction
from perdure.text import cut
from perdure.tools.base import BUILT_IN, traits_of
from perdure.turns import admission, files, outcomes
from perdure.turns.admission import Admission
from perdure.types.batches import Attempt, Verdict
from perdure.types.journal import Finished, Replied
from perdure.types.messages import ToolResult
from perdure.types.payloads import Plan
from perdure.types.requests import Replay
from perdure.types.snapshots import Base
from perdure.types.steps import Call
from perdure.types.tenants import beside

DIVERGED = "The evaluation diverged. The stored turn has no result for this call, which did not run:"
_LEFT_UNDONE = "The stored turn made this call, and the new one did not:"


def can_replay(tx: Transaction, turn_id: str, step: int) -> bool:
    """Say whether a turn has ended, has that step on record, and began with a task of its own."""
    turn = turns.find(tx, turn_id)
    if not turn or not turn.end_reason or turn.ephemeral or turn.parent_id or turn.only_compacts:
        return False
    conversation = conversations.find(tx, turn.conversation_id)
    if not conversation or (conversation.copy_id and copies.get(tx, conversation.copy_id).is_discarded):
        return False
    return step in files.timeline(tx, turn_id).steps and not turn.replay_of


def start(tx: Transaction, to: Admission, turn_id: str, batch: BatchRow, own: Mapping[str, object]) -> TurnRow | None:
    """Add the new try, in a fork that has all that the model saw before the step. None if the record has gone."""
    if not can_replay(tx, turn_id, batch.from_step):
        return None
    old = turns.get(tx, turn_id)
    fork = files.fork_before(tx, old, batch.from_step, beside(old.id, str(own["turn_id"])))
    chosen = batch.request.model_dump(include={"model", "agent", "system_prompt"}, exclude_none=True)
    replay = Replay(turn_id=turn_id, from_step=batch.from_step)
    changes = {**own, **chosen, "conversation_id": fork.id, "origin": batch.request.origin, "replays": replay}
    request = turns.request(tx, old.id).model_copy(update=changes | {"attachments": [], "source": "evaluation"})
    fork.doubts, fork.source = None, "evaluation"
    plan = to.planner(tx, request.model_copy(update={"agent": request.agent or fork.agent}))
    if fork.copy_id or plan is None or _uses_files(plan):
        request = request.model_copy(update={"approval": "sandbox"})
        if not fork.copy_id:
            fork.copy_id = copies.create(tx)
            if span := files.span_before(tx, turn_id, batch.from_step):
                copies.begin(tx, fork.copy_id, Base(snapshot=span.before or ""))
    new = admission.draft(tx, to.route, request)
    new.task, new.has_message = old.task, False
    return admission.admit(tx, new, request, to.planner, bounded=False)


def recorded(tx: Transaction, turn_id: str, replay: Replay, call: Call) -> ToolResult | None:
    """Find the result of the same call in the stored turn. The second such call gets the second result."""
    ours = [*_calls(tx, turns.root(tx, turns.get(tx, turn_id, alone=True)), 1)]
    wanted = next(fingerprint for each, fingerprint, _ in ours if each.key == call.key)
    before = [each.key for each, fingerprint, _ in ours if fingerprint == wanted].index(call.key)
    stored = turns.find(tx, replay.turn_id, alone=True)
    theirs = _calls(tx, stored, replay.from_step) if stored else ()
    return next(iter([result for _, fingerprint, result in theirs if fingerprint == wanted][before:]), None)


def drop_copy(tx: Transaction, turn: TurnRow) -> None:
    """Nobody applies an evaluation. Its diff stays with its turn."""
    if (conversation := conversations.find(tx, turn.conversation_id)) and conversation.copy_id:
        copies.discard(tx, conversation.copy_id)


def attempt(tx: Transaction, turn: TurnRow) -> Attempt:
    shown = {name: getattr(turn, name) for name in ("status", "end_reason", "error", "answer", "output")}
    return Attempt(
        **shown,
        turn_id=tx.reach.shown(turn.id),
        check=turn.verdict,
        steps=turn.asks,
        cost=turn.usage.cost,
        unknown_outcomes=turn.unknown_outcomes or [],
    )


def left_undone(tx: Transaction, old: TurnRow, tries: Sequence[TurnRow], from_step: int) -> str | None:
    """Name a side effect that the stored turn had through a tool of the user's, and its completed try would not."""
    if not old.status == tries[-1].status == "completed":
        return None
    made = Counter(fingerprint for turn in tries for _, fingerprint, _ in _calls(tx, turn, 1))
    for call, fingerprint, result in _calls(tx, old, from_step):
        if call.kind == "write" and call.tool not in BUILT_IN and result and result.outcome == "ok":
            made[fingerprint] -= 1
            if made[fingerprint] < 0:
                return f"{_LEFT_UNDONE} {call.tool} {cut(call.arguments, 1000)}"
    return None


def compare(old: TurnRow, new: TurnRow, error: str | None) -> Verdict | None:
    """Other words are no regression, since a model seldom repeats itself. Another typed output is one."""
    if new.end_reason is None:
        return None
    if error and error.startswith(DIVERGED):
        return "diverged"
    if old.status != "completed":
        return "improved" if new.status == "completed" else "same"
    if new.status != "completed" or error or old.output != new.output:
        return "regressed"
    return "same" if old.is_typed or old.answer == new.answer else "changed"


def _uses_files(plan: Plan) -> bool:
    has_tools = any(traits.path or traits.needs_shell for traits in map(traits_of, plan.tools))
    return has_tools or bool(plan.until or plan.delegates) or any(hook.command for hook in plan.hooks)


def _calls(tx: Transaction, turn: TurnRow, from_step: int) -> Iterator[tuple[Call, str, ToolResult | None]]:
    """Yield each call of a turn and of those that it delegated, with its fingerprint and any result."""
    entries, restore = journal.read(tx, turn.id, Replied, Finished), journal.Texts(tx, turn.id).restore
    results = {
        each.key: ToolResult.model_validate(
            dict(each.result) | {"content": restore(each.result.content, each.result.whole)}
        )
        for each in entries.of(Finished)
    }
    for step in (each.result.step for each in entries.of(Replied) if each.result.step.iteration + 1 >= from_step):
        for call in step.calls:
            yield call, outcomes.fingerprint(call.tool, restore(call.arguments, call.whole)), results.get(call.key)
    for child in turns.children(tx, turn):
        yield from _calls(tx, child, 1)
