"""Working out an undo, a redo, an apply or a retry. Making a plan changes nothing of the user's."""

import os
import shlex
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from perdure.errors import Conflict, InvalidRequest
from perdure.snapshots import TurnFiles, checking, diffs, disk, inventory, last_copies, merging, scanning
from perdure.snapshots.branches import Branch
from perdure.snapshots.copies import Copy
from perdure.snapshots.objects import (
    MARK,
    Change,
    Entry,
    NoSnapshot,
    Objects,
    compare_trees,
    edit_tree,
    entry_at,
    is_file,
    is_folder,
)
from perdure.snapshots.repository import Repository
from perdure.snapshots.skipping import checkout_of
from perdure.text import clean, cut, digest
from perdure.turns import files
from perdure.turns.files import RecordedCall, Timeline
from perdure.types.snapshots import Action, Base, FilePlan, LastingCall, Skipped
from perdure.types.tenants import local

ELSEWHERE = "Some snapshots are not in this home. Run the command where the turn's worker ran."
_NOT_RECORDED = "what it held or holds is in no snapshot"


class Request(NamedTuple):
    action: Action
    step: int | None = None
    keep: Sequence[str] = ()
    branch: str | None = None
    """For an apply: make this branch, and write no file."""


@dataclass
class Planner:
    """Makes one plan, and holds all that it takes to carry it out."""

    turn: TurnFiles
    objects: Objects
    timeline: Timeline
    request: Request

    calls: list[RecordedCall] = field(default_factory=list)
    """Those that it takes back, puts back or applies."""
    writes: list[Change] = field(default_factory=list)
    """To the workspace."""
    copy_writes: list[Change] = field(default_factory=list)
    """To the private copy, which is at `head`."""
    head: str | None = None
    applied: str | None = None
    """What the workspace will have of the copy, if the plan changes that."""
    stand_in: str | None = None
    """The files as they are now, for a call whose second snapshot is missing."""
    kept: set[str] = field(default_factory=set)
    """The paths that the caller leaves out."""
    skipped: dict[str, str] = field(default_factory=dict)
    gaps: list[str] = field(default_factory=list)
    branch: Branch | None = None
    _commits: list[str] = field(default_factory=list)
    _seen: list[Change] = field(default_factory=list)
    _uncertain: set[str] = field(default_factory=set)
    _lasting: list[LastingCall] = field(default_factory=list)

    def make(self) -> FilePlan:
        {"undo": self._undo, "redo": self._redo, "apply": self._apply, "retry": self._retry}[self.request.action]()
        for path in self._keep:
            if not any(disk.is_within(each.path, [path]) for each in self._seen):
                raise InvalidRequest(f"keep: the plan has no {path!r}. Give a path from the top of the workspace.")
        return self._shown()

    # Which calls, and which way.

    def _undo(self) -> None:
        calls = self.timeline.between(self.request.step or 1, None)
        if calls and not any(each.span.before for each in calls):
            raise Conflict(f"Turn {local(self.turn.turn_id)!r} has no snapshots to undo with. {calls[0].span.gap}")
        self._replay(calls, back=True)

    def _redo(self) -> None:
        undone = [(each.undone.at, each) for each in self.timeline.between(1, None) if each.undone]
        latest = max((at for at, _ in undone), default=0)
        self._replay([each for at, each in undone if at == latest], back=False)

    def _retry(self) -> None:
        turn, step = self.turn, self.request.step or 1
        calls = turn.read(files.since_step, turn.turn_id, step)
        self._lasting = lasting(calls, turn)
        if not turn.plan.copy_id:  # an isolated one gets a new copy
            self._replay(calls, back=True)

    def _replay(self, calls: list[RecordedCall], *, back: bool) -> None:
        """Plan to make the calls' changes again, or to take them back."""
        turn = self.turn
        calls = [each for each in calls if not (back and each.undone) or (each.undone and each.undone.kept)]
        self.gaps = gaps(self.timeline, [each for each in calls if not each.span.before])
        calls = [each for each in calls if each.has_changed or each.span.is_open]
        if at_hand(turn, self.objects, calls) != calls:
            raise NoSnapshot(ELSEWHERE)
        if turn.plan.copy_id and calls:
            self.head = self._catch_up()
        self.calls = [each for each in calls if not self._stays_on_its_branch(each)] if back else calls
        if back:
            self.gaps += gaps(self.timeline, [each for each in self.calls if each.span.after and not each.undone])
        made = list(self._changes(back))
        self._seen += [change for _, changes in made for change in changes]
        if turn.plan.copy_id:
            self.copy_writes = disk.plan(self.objects, turn.root, self._possible(_in_order(made, back), back))
            self._replay_applied(_in_order(self._applied(made), back))
        else:
            self._replay_shared(made, back)

    def _replay_shared(self, made: last_copies.Commands, back: bool) -> None:
        objects, root, changes = self.objects, self.turn.workspace, _in_order(made, back)
        commands = [(each, its) for each, its in made if not each.span.path]
        planned = disk.plan(objects, root, self._possible(changes, back))
        in_use = last_copies.in_use(root, planned)
        if back:
            self.skipped |= last_copies.in_undo(objects, root, commands, planned, {*self.kept, *in_use})
            self._name_left_out([each for each in self.calls if not each.undone])
            planned += self._beside(changes)
        self.skipped |= in_use
        self._write(planned)
        by_commands = {change.path for _, its in commands for change in its}
        self._uncertain = {path for path, old, _ in self.writes if path in by_commands and (back or old)}

    def _replay_applied(self, changes: list[Change]) -> None:
        """Plan the same for the workspace, as far as it has been given these changes."""
        if not changes or not (applied := self.copy.state().applied):
            return
        self.copy.fetch(applied)
        entries = {}
        for path, hops in disk.by_path(each for each in changes if not each.omission).items():
            entry = entry_at(self.objects, applied, path)
            for hop in hops:
                with suppress(disk.MergeConflict):  # the apply left it out
                    entries[path] = entry = disk.merge(self.objects, hop, entry)
        self._carry_over(applied, edit_tree(self.objects, applied, entries), [])

    def _apply(self) -> None:
        turn = self.turn
        if not turn.plan.copy_id:
            name = local(turn.turn_id)
            raise InvalidRequest(f"Turn {name!r} is not isolated, so its changes are already in the workspace.")
        turn.read(files.check_latest, turn.turn_id)
        if self.request.branch is not None:
            self._branch(self.request.branch)
            return
        if self.copy.state().snapshot and turn.root.is_dir() and turn.read(files.is_idle, turn.turn_id):
            self._catch_up()
        else:
            self.gaps = gaps(self.timeline, [each for each in self.timeline.calls if not each.span.after])
        calls, state = turn.read(files.of_conversation, turn.turn_id), self.copy.state()
        if not (state.applied and state.snapshot):
            return
        self.copy.fetch(state.applied, state.snapshot)
        calls = [each for each in calls if each.has_changed and not each.undone]
        self.calls = [each for each in calls if not each.is_applied]
        made = [(each, changes_of(self.objects, each)) for each in at_hand(turn, self.objects, calls)]
        self._carry_over(state.applied, state.snapshot, made)
        if state.base and (job := self.copy.repository):
            self._list_commits(job, job.find("HEAD"), state.base)

    def _branch(self, name: str) -> None:
        turn, copy = self.turn, self.copy
        if self.request.keep:
            raise InvalidRequest("keep: a branch has all the job's changes. Leave out either keep or branch.")
        turn.read(files.check_quiet, turn.turn_id)
        head, base, job = self._catch_up(), self.copy.state().base, copy.repository
        if not (base and job):
            fix = "It must begin in this release, in a repository's top on this machine, and not as a tenant's."
            raise Conflict(f"The job's copy lacks the workspace's history. {fix} A plain apply brings its changes.")
        self.branch = Branch(job, Repository(turn.workspace), base, name)
        self.branch.make(copy.tree_of_files(), *turn.read(files.last_words, turn.turn_id))
        self._list_commits(job, self.branch.tip, base)
        if self.branch.tip == base.commit:
            others = "".join(f" {clean(each)} is left, since {why}." for each, why in self.skipped.items())
            raise Conflict(f"The job's HEAD has no commit, and it has changed no file that git would add.{others}")
        changed = [each.path for each in compare_trees(self.objects, base.snapshot, head) if not each.omission]
        for path in self.branch.submodules():
            if any(disk.is_within(each, [path]) for each in changed):
                self.skipped[path] = "it is a submodule, whose changes only a plain apply brings"

    def _list_commits(self, job: Repository, tip: str, base: Base) -> None:
        lines = job.own_commits(tip, base.commit, "--oneline", "--max-count=100")
        self._commits = [cut(clean(line), 200) for line in lines]
        for ref in self.copy.commits_aside():
            name = ref.removeprefix("refs/").removeprefix("heads/")
            fetch = clean(shlex.join(["git", "fetch", str(job.top), f"{ref}:refs/heads/{name}"]))
            self.skipped[name] = f"it is another branch of the job's, which `{fetch}` brings"

    def _carry_over(self, applied: str, target: str, made: last_copies.Commands) -> None:
        """Plan to move the workspace from one of the copy's snapshots to another."""
        objects = self.objects
        # A copy may lack what its first snapshot left out. Its repository and its ignored files are its own.
        changes = [each for each in compare_trees(objects, applied, target) if each.new or not each.omission]
        changes = [each for each in changes if each.path != ".git"]
        self._seen += changes
        changes = [each for each in changes if not each.is_left_out_as(("ignored", "private"))]
        planned = merging.plan(self.turn, objects, applied, self._possible(changes, back=False))
        self.skipped |= last_copies.in_use(self.turn.workspace, planned)
        if self.request.action == "apply":
            by_commands = [change for each, its in made if not each.span.path for change in its]
            by_tools = {change.path for _, its in made for change in its} - {each.path for each in by_commands}
            marks = (path for path, _, new in (*changes, *by_commands) if new and new.mode == MARK)
            left_out = {path for path in marks if not inventory.is_cache(path)}
            held = [each for each in changes if each.path in self.kept or each.path in self.skipped]
            rest = [each for each in planned if each.path not in by_tools and each.path not in self.skipped]
            self.skipped |= last_copies.in_apply(objects, rest, left_out, held)
        self._write(planned)
        left = {*self.kept, *self.skipped}
        still_to_do = {each.path: each.old for each in changes if each.omission or each.path in left}
        self.applied = edit_tree(objects, target, still_to_do) if still_to_do else target

    # What the calls changed.

    def _changes(self, back: bool) -> Iterator[tuple[RecordedCall, list[Change]]]:
        """List each call's changes. One with no second snapshot is given all that has changed since its first."""
        turn, covered = self.turn, set[str]()
        is_shared = self.calls and not turn.plan.copy_id
        others = turn.read(files.file_tool_calls, turn.plan.workspace, self.calls[0].started_at) if is_shared else []
        for made in self.calls:
            changes = changes_of(self.objects, made, None if made.span.after else self._stand_in(made))
            changes = [each for each in self._less_others(made, changes, others) if each.path not in covered]
            if made.undone:  # an undo goes on with what it left, and a redo with what it did not
                left = set(made.undone.kept)
                changes = [each for each in changes if (clean(each.path) in left) == back]
            yield made, changes
            if not made.span.after:
                covered |= {made.span.path} if made.span.path else self._changed_by(self.calls)

    def _changed_by(self, calls: Sequence[RecordedCall]) -> set[str]:
        return {change.path for each in calls for change in changes_of(self.objects, each, self.stand_in)}

    def _stand_in(self, made: RecordedCall) -> str:
        turn, earlier = self.turn, made.undone and made.undone.snapshot
        self.stand_in = self.stand_in or earlier or self.head
        self.stand_in = self.stand_in or scanning.take(self.objects, turn.root, turn.private, turn.owner).id
        return self.stand_in

    def _less_others(self, made: RecordedCall, changes: list[Change], others: list[RecordedCall]) -> list[Change]:
        """Take out of a command's changes what another turn's file tool wrote while it ran."""
        found = {change.path: change for change in changes}
        meanwhile = [each for each in others if each.started_at < made.ended_at and each.ended_at > made.started_at]
        meanwhile = [] if made.span.path else at_hand(self.turn, self.objects, meanwhile)
        for other in sorted(meanwhile, key=lambda each: -each.started_at):
            for theirs in changes_of(self.objects, other):
                if (ours := found.get(theirs.path)) and not ours.omission:
                    with suppress(disk.MergeConflict):
                        found[ours.path] = ours._replace(new=disk.merge(self.objects, theirs.reversed(), ours.new))
        return [change for change in found.values() if change.old != change.new]

    def _applied(self, made: last_copies.Commands) -> last_copies.Commands:
        """Pick the calls that the workspace has. Older releases recorded only the snapshot that was applied."""
        if not made or made[0][0].span.at:
            return [(each, changes) for each, changes in made if each.is_applied]
        applied, calls = self.copy.state().applied, self.turn.read(files.of_conversation, self.turn.turn_id)
        until = next((each.started_at for each in calls if applied in (each.span.before, each.span.after)), 0)
        had = {each.call.key for each in calls if each.started_at <= until and each.span.before != applied}
        return [(each, changes) for each, changes in made if each.is_applied or each.call.key in had]

    def _stays_on_its_branch(self, made: RecordedCall) -> bool:
        """Whether the call checked out another branch, which would be left with the first one's files."""
        before, after = made.span.checkout_before, made.span.checkout_after
        if not (before and after and before.branch != after.branch and before.commit != after.commit):
            return False
        if (now := checkout_of(self.turn.root)) and now.branch == before.branch:
            return False
        went = f"Step {made.step} went from {before} to {after}, so its files stay."
        self.gaps.append(f"{went} To go back: git switch {before.branch or f'--detach {before.commit}'}")
        return True

    @cached_property
    def copy(self) -> Copy:
        return Copy(self.turn, self.objects)

    def _catch_up(self) -> str:
        """Snapshot the copy as it is, since the last call's snapshot may have failed."""
        head = self.copy.record(self.copy.bring_up().snapshot, self.copy.scan())
        self.copy.record_commits()
        return head

    # What is left alone.

    @property
    def _keep(self) -> list[str]:
        workspace = self.turn.workspace
        return [os.path.relpath(workspace / path, workspace) for path in self.request.keep]

    def _possible(self, changes: list[Change], back: bool) -> list[Change]:
        """Set aside the paths that the caller keeps, and those with a version that no snapshot has."""
        keep, unrecorded = self._keep, {change.path for change in changes if change.omission}
        self.kept |= {change.path for change in changes if disk.is_within(change.path, keep)}
        for path, hops in disk.by_path(each for each in changes if each.path in unrecorded).items():
            first = hops[-1].new if back else hops[0].old
            is_output = any(each.omission == "ignored" for each in hops) and self._is_output(path, first)
            is_routine = is_output or inventory.is_cache(path) or path in self.turn.private or path in self.kept
            if not (is_routine or self._is_already(path, hops[-1].new)):
                self.skipped[path] = _NOT_RECORDED
        return [each for each in changes if each.path not in unrecorded and each.path not in self.kept]

    def _is_output(self, path: str, first: Entry | None) -> bool:
        """Whether an ignored path is new, a log that is still there, or a build's. None of those is missed."""
        if first is None:
            return True
        if is_file(first) or self.turn.plan.copy_id:
            return False
        is_log = path.endswith(".log") and os.path.lexists(self.turn.root / path)
        return is_log or last_copies.is_built(self.objects, self.turn.root, self.calls[0], path)

    def _is_already(self, path: str, entry: Entry | None) -> bool:
        """Whether the workspace has this entry. A file that may be a secret is not read to find that out."""
        if is_file(entry):
            return disk.look(self.objects, self.turn.workspace, path) == entry
        return entry is None and not os.path.lexists(self.turn.workspace / path)

    def _name_left_out(self, calls: Sequence[RecordedCall]) -> None:
        """Name what the calls did inside ignored folders and to git's hooks. Their output is only listed."""
        changes = [change for each in calls for change in left_out_by(self.objects, each)]
        self._seen += changes
        for path, hops in disk.by_path(changes).items():
            old, why = hops[0].old, hops[0].omission or "ignored"
            is_same = inventory.version_of(self.turn.root, path, why) == old
            if not (is_same or (why == "ignored" and self._is_output(path, old)) or disk.is_within(path, self._keep)):
                self.skipped.setdefault(path, _NOT_RECORDED)

    def _beside(self, changes: list[Change]) -> Iterator[Change]:
        """Put the earlier content of each file that has to stay beside it, since that may be a last copy too."""
        earlier = {path: new for path, _, new in changes if path in self.skipped}
        for path, entry in earlier.items():
            if is_file(entry):
                names = (f"{path}.orig{number or ''}" for number in range(1000))
                name = next(each for each in names if disk.look(self.objects, self.turn.root, each) in (None, entry))
                self.skipped[path] += f". Its earlier content goes in {clean(name)}"
                yield Change(name, None, entry)

    def _write(self, planned: list[Change]) -> None:
        possible = [each for each in planned if each.path not in self.skipped]
        self.writes = disk.plan(self.objects, self.turn.workspace, possible) if self.skipped else planned

    def _shown(self) -> FilePlan:
        changes = sorted({each.path: each for each in (*self.copy_writes, *self.writes)}.values())
        skipped = [Skipped(path=clean(path), reason=why) for path, why in sorted(self.skipped.items())]
        complete, is_apply = not (skipped or self.gaps), self.request.action == "apply"
        merged = None if self.request.branch else self.writes
        plan = FilePlan(
            files=diffs.file_diffs(self.objects, changes, with_patches=False),
            folders=[clean(path) for path, old, new in changes if is_folder(old) or is_folder(new)],
            left_out=diffs.left_out(self._seen),
            gaps=self.gaps,
            isolated=bool(self.turn.plan.copy_id),
            in_workspace=bool(self.writes),
            uncertain=sorted(map(clean, self._uncertain)),
            skipped=skipped,
            calls=self._lasting,
            commits=self._commits,
            branch=self.request.branch,
            mixed=sorted(self.branch.mixed) if self.branch else [],
            needs_consent=bool(self._uncertain or self._lasting) or (self.request.action == "retry" and not complete),
            complete=complete,
            unchecked=checking.unchecked(self.turn, self.objects, merged) if is_apply else None,
        )
        exactly = ascii([self.turn.turn_id, self.request.action, self.request.step or 1, changes])
        return plan.model_copy(update={"id": digest(exactly, plan.model_dump_json(exclude={"left_out", "unchecked"}))})


def changes_of(objects: Objects, made: RecordedCall, stand_in: str | None = None) -> list[Change]:
    """List what a call changed. A file tool's changes are its path's alone, whatever else happened meanwhile."""
    span, others = made.span, set(made.span.others)
    if not (span.before and (after := span.after or stand_in)):
        return []
    return [
        change
        for change in compare_trees(objects, span.before, after)
        if span.path is None or f"{span.path}/".startswith(f"{change.path}/")
        if clean(change.path) not in others
    ]


def left_out_by(objects: Objects, made: RecordedCall) -> list[Change]:
    """List the left-out files that a call changed. With no second snapshot, that may be any of them."""
    changes = compare_trees(objects, made.span.inventory_before, made.span.inventory_after)
    return [change for change in changes if change.omission]


def at_hand(turn: TurnFiles, objects: Objects, calls: list[RecordedCall]) -> list[RecordedCall]:
    """Pick the calls whose snapshots this home has, or can get from the store."""
    if turn.plan.copy_id:
        Copy(turn, objects).fetch(*(id for each in calls for id in each.snapshots))
    return [each for each in calls if all(map(objects.has, each.snapshots))]


def lasting(calls: Sequence[RecordedCall], turn: TurnFiles) -> list[LastingCall]:
    shown = turn.store.reach.shown
    return [
        LastingCall(turn_id=shown(each.turn_id), step=each.step, tool=each.call.tool, arguments=each.call.arguments)
        for each in calls
        if not (each.span.path and each.span.after)
    ]


def gaps(timeline: Timeline, calls: Sequence[RecordedCall]) -> list[str]:
    """Say what these calls did that their snapshots do not have."""

    def why(made: RecordedCall) -> str | None:
        span = made.span
        if span.is_open:
            state = "was cut off before its last snapshot" if timeline.ended_at else "is still running"
            return f"A {made.call.tool} call of step {made.step} {state}."
        if others := cut(", ".join(span.others), 500):
            return f"These were written after step {made.step}'s command had ended, so they count as yours: {others}"
        if span.checkout_before and span.checkout_after and span.checkout_before != span.checkout_after:
            return f"Step {made.step} moved git's HEAD from {span.checkout_before} to {span.checkout_after}."
        return span.gap

    return list(dict.fromkeys(filter(None, map(why, calls))))


def _in_order(made: last_copies.Commands, back: bool) -> list[Change]:
    changes = [change for _, its in made for change in its]
    return [change.reversed() for change in reversed(changes)] if back else changes
