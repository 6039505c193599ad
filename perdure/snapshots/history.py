"""Diff, undo, redo, apply and retry from a turn's snapshots. They need the home and the store, and no worker.

All but diff make a plan, check that the caller agrees to it, and carry it out, under one lock.
"""

import asyncio
import secrets
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

from perdure.errors import Conflict, ConsentNeeded
from perdure.settings import Settings
from perdure.snapshots import TurnFiles, collect, diffs, plans, root_of, writing
from perdure.snapshots.copies import bring_up
from perdure.snapshots.objects import NoSnapshot, edit_tree, locked
from perdure.snapshots.plans import ELSEWHERE, Planner, Request
from perdure.store import Store, copies, workers
from perdure.store.transaction import Transaction
from perdure.text import clean
from perdure.threads import in_thread
from perdure.tools.shell import sandbox
from perdure.turns import files
from perdure.turns.admission import Admission
from perdure.turns.files import RecordedCall, Timeline
from perdure.types.journal import Undone
from perdure.types.snapshots import Diff, FilePlan, LastingCall

_T = TypeVar("_T")
_D = TypeVar("_D", bound=Diff)

PLAN_SECONDS = 10
"""How long a launch waits for a worker to say which folder a turn works in."""
LAST_SNAPSHOT_SECONDS = 6
"""Seconds after a stop in which a worker may yet take the last snapshot of the call that was running."""


class Consent(NamedTuple):
    """What the caller agrees to: the plan with this id, or with `yes` whichever there is."""

    plan: str | None = None
    yes: bool = False

    def check(self, plan: FilePlan) -> None:
        if self.plan not in (None, plan.id):
            raise ConsentNeeded("the plan is no longer the one that was agreed to", plan)
        if plan.needs_consent and not (self.plan or self.yes):
            why = "some of the changes may not be the turn's" if plan.uncertain else "not all can be taken back"
            raise ConsentNeeded(why, plan)


class History:
    def __init__(self, settings: Settings, store: Store, turn_id: str) -> None:
        self._settings, self._store, self._turn_id = settings, store, turn_id

    async def diff(self, step: int | None, with_patches: bool) -> Diff:
        def work(turn: TurnFiles, timeline: Timeline) -> Diff:
            calls = timeline.between(step or 1, step)
            found = Diff(gaps=plans.gaps(timeline, calls), isolated=bool(turn.plan.copy_id))
            if not any(each.has_changed for each in calls):
                return found
            with turn.open() as objects:
                at_hand = plans.at_hand(turn, objects, calls)
                here = [each for each in at_hand if each.has_changed and each.span.after]
                changes = [change for each in here for change in plans.changes_of(objects, each)]
                left_out = [change for each in here for change in plans.left_out_by(objects, each)]
                shown = {
                    "files": diffs.file_diffs(objects, diffs.net(objects, changes), with_patches=with_patches),
                    "left_out": diffs.left_out([*changes, *left_out]),
                    "gaps": found.gaps + [ELSEWHERE] * (at_hand != calls),
                }
            return _with_steps(found.model_copy(update=shown), calls)

        return await self._run(work, step, Diff())

    async def patch(self, step: int | None) -> bytes:
        def work(turn: TurnFiles, timeline: Timeline) -> bytes:
            calls = timeline.between(step or 1, step)
            with turn.open() as objects:
                if plans.at_hand(turn, objects, calls) != calls:
                    raise NoSnapshot(ELSEWHERE)
                changes = (change for each in calls for change in plans.changes_of(objects, each))
                return diffs.patch(objects, diffs.net(objects, changes))

        return await self._run(work, step, b"")

    async def plan(self, request: Request) -> FilePlan:
        def work(turn: TurnFiles, timeline: Timeline) -> FilePlan:
            with _planning(turn, request) as planner:
                return _with_steps(planner.make(), timeline.calls)

        return await self._run(work, request.step, FilePlan())

    async def carry_out(self, request: Request, consent: Consent) -> FilePlan:
        def work(turn: TurnFiles, _: Timeline) -> FilePlan:
            with _planning(turn, request) as planner:
                consent.check(plan := _with_steps(planner.make(), planner.timeline.calls))
                is_done_already = plan.complete and planner.calls and not planner.kept
                if planner.branch:
                    planner.branch.publish()
                    turn.write(copies.mark_branched, turn.plan.copy_id or "", planner.branch.name, plan.complete)
                elif plan.files or plan.folders or is_done_already:
                    _carry_out(planner, plan, lambda _: None)
                return _with_steps(plan, turn.read(files.timeline, turn.turn_id).calls)

        return await self._run(work, request.step, FilePlan())

    async def retry(self, request: Request, consent: Consent, to: Admission, changes: Mapping[str, object]) -> str:
        """Take the workspace back to before the step, and start a turn there. If that is refused, no file changes."""

        def start(tx: Transaction) -> str:
            return files.retry_from(tx, self._turn_id, request.step or 1, to, changes)

        def work(turn: TurnFiles, timeline: Timeline) -> str:
            with _planning(turn, request) as planner:
                consent.check(plan := _with_steps(planner.make(), timeline.calls))
                return _carry_out(planner, plan, start)

        return await self._run(work, request.step, None) or await self._store.write(start)

    async def lasting_calls(self, step: int) -> list[LastingCall]:
        return await self._run(
            lambda turn, _: plans.lasting(turn.read(files.since_step, turn.turn_id, step), turn), step, []
        )

    async def begin(self) -> None:
        """Fix an isolated turn's base now, if its workspace is here. If that fails, its worker tries, and says why."""
        deadline = time.monotonic() + PLAN_SECONDS
        while not (plan := await self._store.read(files.plan_of, self._turn_id)):
            if time.monotonic() > deadline or not await self._store.read(workers.taking):
                return
            await asyncio.sleep(0.02)
        if plan.copy_id and not (await self._store.read(copies.get, plan.copy_id)).snapshot:
            turn = TurnFiles(self._settings, self._store, self._turn_id, plan)
            with suppress(NoSnapshot):
                await in_thread(lambda: bring_up(turn))

    async def discard(self, yes: bool) -> None:
        id = await self._store.write(files.discard, self._turn_id, yes)
        await in_thread(lambda: sandbox.forget(self._settings, id))
        await collect(self._settings, self._store)

    async def folder(self) -> Path:
        plan = await self._store.read(files.plan_of, self._turn_id)
        if plan and plan.copy_id and (await self._store.read(copies.get, plan.copy_id)).snapshot:
            return root_of(self._settings, plan)
        return Path(plan.workspace) if plan else self._settings.workspace_of(self._store.reach.tenant)

    async def _run(self, work: Callable[[TurnFiles, Timeline], _T], step: int | None, unplanned: _T) -> _T:
        timeline = await self._store.read(files.timeline, self._turn_id)
        deadline = (timeline.ended_at or 0) + LAST_SNAPSHOT_SECONDS
        while any(each.span.is_open for each in timeline.calls) and time.time() < deadline:
            await asyncio.sleep(0.1)
            timeline = await self._store.read(files.timeline, self._turn_id)
        if step is not None:
            timeline.check_step(step)
        if timeline.plan is None:
            return unplanned
        turn = TurnFiles(self._settings, self._store, timeline.turn_id, timeline.plan)
        try:
            await writing.recover_soon(turn)
            return await in_thread(lambda: work(turn, timeline))
        except OSError as error:
            raise Conflict(clean(f"Nothing was changed: {error}. Mend that, and try again.")) from None


@contextmanager
def _planning(turn: TurnFiles, request: Request) -> Iterator[Planner]:
    """Keep other plans, and the start of any call, out of the workspace."""
    with locked(turn.gate), ExitStack() as stack:
        writing.recover(turn)
        if request.action == "retry":
            turn.read(files.check_retry, turn.turn_id, request.step or 1)
        elif request.action != "apply":
            turn.read(files.check_quiet, turn.turn_id)
        objects = stack.enter_context(turn.open(alone=True))
        if turn.plan.copy_id and turn.read(copies.get, turn.plan.copy_id).snapshot:
            stack.enter_context(turn.open(turn.workspace, alone=True))
        yield Planner(turn, objects, turn.read(files.timeline, turn.turn_id), request)


def _carry_out(planner: Planner, plan: FilePlan, then: Callable[[Transaction], _T]) -> _T:
    """Write the plan, and record it in one transaction with `then`. A copy's folder follows what is recorded."""
    turn, objects, action, key = planner.turn, planner.objects, planner.request.action, secrets.token_hex(8)
    copy, head = planner.copy if turn.plan.copy_id else None, planner.head
    if copy and planner.copy_writes:
        head = edit_tree(objects, head, {path: new for path, _, new in planner.copy_writes})
        objects.pin(copy.owner, head)
        copy.share(head, planner.head)
    if copy and planner.applied:
        objects.pin(copy.owner, planner.applied)
        copy.share(planner.applied, turn.read(copies.get, copy.id).snapshot)

    changed = copy.count_files(planner.head, head) if copy and head else None

    def commit(tx: Transaction) -> _T:
        result = then(tx)
        if action == "apply":
            files.record_apply(tx, turn.turn_id, planner.calls, key)
        else:
            kept = sorted(map(clean, {*planner.kept, *planner.skipped}))
            entry = Undone(key=key, calls=[], redone=action == "redo", kept=kept, snapshot=planner.stand_in)
            files.record_undo(tx, turn.turn_id, planner.calls, entry, [each.path for each in plan.files])
        if copy and head and not copies.move(tx, copy.id, planner.head, head, changed):
            raise Conflict("Nothing was changed, because the job has gone on meanwhile. Try again.")
        if copy and planner.applied:
            copies.mark_applied(tx, copy.id, planner.applied, action == "apply" and plan.complete and not planner.kept)
        return result

    result = writing.write(turn, objects, planner.writes, key, commit)
    if copy and planner.copy_writes:
        copy.bring_up()
    return result


def _with_steps(diff: _D, calls: Sequence[RecordedCall]) -> _D:
    changed = [each for each in calls if each.has_changed]
    steps, undone = {each.step for each in changed}, {each.step for each in changed if each.undone}
    return diff.model_copy(update={"steps": sorted(steps), "undone": sorted(undone)})
