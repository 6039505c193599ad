"""`perdure turns diff`, `undo`, `redo`, `apply` and `discard`, and the same in chat."""

from __future__ import annotations

import functools
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Annotated

from cyclopts import Parameter
from rich.console import Console
from rich.text import Text

import perdure
from perdure.cli import hosting, rendering, screen
from perdure.cli.options import Json, TurnId
from perdure.errors import Conflict, ConsentNeeded, FileConflict
from perdure.types.snapshots import Action, Diff, FilePlan, Isolation, Omission
from perdure.types.turns import Turn

_WHY: dict[Omission, str] = {
    "ignored": "ignored by git",
    "private": "settings or state",
    "too_large": "too large",
    "special": "not a file or a link",
    "unreadable": "unreadable",
    "repository": "a repository's own folder",
}
_STYLES = {"+": "green", "-": "red", "@": "cyan", "d": "bold"}
MAX_SKIPPED = 20

Keep = Annotated[tuple[str, ...], Parameter(help="Leave this file or folder as it is; it can be repeated.")]
Yes = Annotated[bool, Parameter(alias="-y", help="Agree to the plan without being asked.")]


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Review:
    """How the user reviews a plan that would change their files."""

    keep: Keep = ()
    yes: Yes = False
    dry_run: Annotated[bool, Parameter(help="Show the plan, and change nothing.")] = False
    json: Json = False

    def agrees(self, plan: FilePlan, turn_id: str) -> bool:
        """Show a plan, and say whether to carry it out. If it needs consent, ask for that at a terminal."""
        _show_plan(plan, turn_id)
        if self.dry_run:
            screen.note("A dry run: nothing was changed.")
        elif (
            self.yes
            or not plan.needs_consent
            or _confirms("Add --yes, with any --keep PATH.", "--keep PATH leaves a path out.")
        ):
            return True
        if self.json:
            screen.as_json(plan)
        return False

    async def carry_out(self, client: perdure.Client, turn: str, action: Action, step: int | None = None) -> int:
        plan = await client.plan(turn, action, step=step, keep=self.keep)
        is_asked = self.dry_run or (plan.needs_consent and not self.yes)
        if is_asked and not self.agrees(plan, turn):
            return int(not self.dry_run)
        method = functools.partial(client.undo, step=step) if action == "undo" else getattr(client, action)
        done = await method(turn, keep=self.keep, plan=plan.id if is_asked else None, yes=self.yes)
        if self.json:
            screen.as_json(done)
            return int(not done.complete)
        _report(done, action)
        if done.files and action == "undo":
            screen.offer({"take that back": screen.command("turns redo", turn)})
        if done.commits:
            commits = screen.count(len(done.commits), "commit")
            screen.note(f"The job made {commits}, which a plain apply does not bring.")
            screen.offer({"get them": _as_a_branch(turn)})
        return int(not done.complete)


NO_OPTIONS = Review()


async def diff(
    turn: TurnId,
    /,
    *,
    step: Annotated[int | None, Parameter(help="Just this step, counted from 1.")] = None,
    stat: Annotated[bool, Parameter(help="List the files, with their counts of lines.")] = False,
    json: Json = False,
) -> None:
    """Show what a turn changed, as a patch that `git apply` takes."""
    async with hosting.connect() as client:
        found = await client.diff(turn, step=step, patches=json and not stat)
        if json:
            screen.as_json(found)
            return
        if stat:
            _list(found, screen.out)
            screen.result(_total(found))
        else:
            _show(await client.patch(turn, step=step))
    if found.steps and step is None:
        screen.note(f"Changed in step {', '.join(map(str, found.steps))}. See one with --step.")
    _caveats(found)


async def undo(
    turn: TurnId,
    /,
    *,
    step: Annotated[int | None, Parameter(help="The first step to take back, counted from 1.")] = None,
    review: Review = NO_OPTIONS,
) -> int:
    """Take back a turn's changes to the files. It asks first if some may be yours."""
    async with hosting.connect() as client:
        return await review.carry_out(client, turn, "undo", step)


async def redo(turn: TurnId, /, *, review: Review = NO_OPTIONS) -> int:
    """Take back a turn's latest undo."""
    async with hosting.connect() as client:
        return await review.carry_out(client, turn, "redo")


async def apply(
    turn: TurnId,
    /,
    *,
    branch: Annotated[str | None, Parameter(help="Make this branch of the job's commits, and touch no file.")] = None,
    review: Review = NO_OPTIONS,
) -> int:
    """Merge an isolated turn's changes into the workspace, or make a branch of them. A conflict changes nothing.

    It takes all that the conversation has changed since its last apply, so name its latest turn. An edit follows its
    file through a rename, and `turns undo` takes an applied turn out of your files again.

    A branch starts at the job's base and has its commits, with what it left uncommitted as one more. Changes that you
    had not committed at the launch are taken out of each commit, except where the job built on those very lines. A
    branch cannot hold changes inside a submodule, or commits that are only on another of the job's branches. Those are
    named, with the way to get them, and the exit code is 1.
    """
    async with hosting.connect() as client:
        try:
            if branch is None:
                return await review.carry_out(client, turn, "apply")
            act = functools.partial(client.plan, action="apply") if review.dry_run else client.apply
            done = await act(turn, branch=branch, keep=review.keep)
        except FileConflict as conflict:
            _show_conflict(conflict, await client.turn(turn), client.settings.workspace)
            return 1
    if review.json:
        screen.as_json(done)
    else:
        _report_branch(done, review.dry_run)
    return int(not (done.complete or review.dry_run))


async def discard(
    turn: TurnId,
    /,
    *,
    yes: Annotated[bool, Parameter(alias="-y", help="Discard work that is not applied, without being asked.")] = False,
    json: Json = False,
) -> int:
    """Delete an isolated turn's private copy, with its commits. Its conversation then takes no more turns."""
    async with hosting.connect() as client:
        found = await client.turn(turn)
        if (copy := found.isolated) and copy.awaits_review and found.end_reason and not yes:
            screen.note(f"The copy has work that is not applied: {work_of(copy)}.", "yellow")
            if not _confirms("Add --yes."):
                return 1
            yes = True
        screen.report(await client.discard(turn, yes=yes), json, "Discarded.")
    return 0


def _confirms(with_no_terminal: str, after_a_no: str = "") -> bool:
    if not screen.can_ask():
        screen.problem(f"Nothing was changed, as there is no terminal to ask at. {with_no_terminal}")
        return False
    if screen.agrees("Go ahead?"):
        return True
    screen.note(f"Nothing was changed. {after_a_no}".strip())
    return False


def work_of(copy: Isolation) -> str:
    """Say what a private copy has changed."""
    parts = [screen.count(number, what) for number, what in ((copy.files, "file"), (copy.commits, "commit")) if number]
    return ", ".join(parts) or "no changes"


def fate_of(copy: Isolation) -> str:
    if copy.discarded:
        return "discarded"
    if copy.applied:
        return f"on {copy.branch}" if copy.branch else "applied"
    return "not applied" if copy.awaits_review else ""


async def summarise(client: perdure.Client, turn: Turn, *, offer: bool = True) -> None:
    """Print one line about the turn's changes, if it changed any file."""
    try:
        found = await client.diff(turn.id, patches=False)
    except Conflict:  # pruned, or in another home: `turns diff` says which
        return
    if found.files:
        screen.note(_total(found) + ", in a private copy" * found.isolated)
    copy = turn.isolated
    if offer and (copy.awaits_review if copy else found.files):
        commands = {name: screen.command(f"turns {name}", turn.id) for name in ("diff", "apply" if copy else "undo")}
        screen.offer(commands | ({"or take a branch": _as_a_branch(turn.id)} if copy and copy.base else {}))


async def in_chat(client: perdure.Client, conversation_id: str, command: str, agreed: str | None) -> str | None:
    """Carry out /diff, /undo, /redo or /apply on the newest turn for which it makes sense.

    If a plan needs consent, show it and return its id. The same command again gives that back as `agreed`.
    """
    verb, turns = command.removeprefix("/"), (await client.turns(conversation_id=conversation_id, limit=20)).items
    for turn in reversed(turns) if verb == "redo" else turns:
        found = Diff() if verb == "apply" else await client.diff(turn.id, patches=False)
        if verb == "diff" and found.steps:
            await _page(await client.patch(turn.id))
            _caveats(found)
            return None
        if {"undo": found.steps != found.undone, "redo": found.undone, "apply": True}.get(verb):
            try:
                _report(await getattr(client, verb)(turn.id, plan=agreed), verb)
            except ConsentNeeded as needed:
                _show_plan(needed.plan, turn.id)
                screen.note(f"Nothing has changed yet. To go ahead, type {command} again.", "yellow")
                return needed.plan.id
            return None
    screen.note("No turn has changed a file." if verb == "diff" else f"There is nothing to {verb}.")
    return None


def _as_a_branch(turn_id: str) -> str:
    return screen.command(f"turns apply --branch perdure/{re.sub(r'[^A-Za-z0-9]+', '-', turn_id)}", turn_id)


def _show_conflict(conflict: FileConflict, turn: Turn, workspace: Path) -> None:
    from perdure.snapshots.skipping import checkout_of

    screen.problem(str(conflict))
    for path, hunks in conflict.hunks.items():
        screen.err.print(screen.text(path, "bold"), screen.text(hunks), soft_wrap=True)
    ways = {"leave a file out": screen.command("turns apply --keep PATH", turn.id)}
    if turn.isolated and turn.isolated.base:
        now = checkout_of(Path(turn.workspace or workspace))
        newer = f"workspace/{now.branch}" if now and now.branch else "its HEAD"
        task = f"Commit your work, run git fetch workspace, merge {newer}, resolve the conflicts, and test again."
        again = screen.command("run --sandbox --conversation", turn.conversation_id, task)
        ways = {"take the branch": _as_a_branch(turn.id), "commit, and have the job merge": again, **ways}
    screen.offer(ways)


def _report_branch(done: FilePlan, dry_run: bool) -> None:
    for line in done.commits:
        screen.result(line)
    if done.mixed:
        named = ", ".join(done.mixed[:MAX_SKIPPED])
        screen.note(f"The job built on lines that you had not committed, so the branch has them too: {named}", "yellow")
    _say_what_is_left(done)
    if dry_run:
        screen.note("A dry run: nothing was changed.")
    else:
        screen.result(f"The branch {done.branch} has the job's work. Your files are as they were.")
        screen.offer({"merge it": shlex.join(["git", "merge", done.branch or ""])})


def _show(patch: bytes) -> None:
    if not screen.stdout.isatty():
        screen.stdout.buffer.write(patch)
        screen.stdout.flush()
        return
    screen.out.print(_coloured(patch), soft_wrap=True)


async def _page(patch: bytes) -> None:
    """Show a patch in chat. One that does not fit the screen goes to the user's pager, as in git."""
    from prompt_toolkit.application import run_in_terminal

    pager = os.environ.get("PAGER") or shutil.which("less") or shutil.which("more")
    if not pager or patch.count(b"\n") < screen.out.height - 4:
        return _show(patch)
    with screen.out.capture() as captured:
        screen.out.print(_coloured(patch), soft_wrap=True)

    def run() -> int:
        variables, text = {"LESS": "FRX", **os.environ}, captured.get().encode()
        return subprocess.run(["sh", "-c", pager], input=text, env=variables, stdout=screen.stdout).returncode

    if await run_in_terminal(run, in_executor=True) in (126, 127):  # there is no such pager
        _show(patch)
    return None


def _coloured(patch: bytes) -> Text:
    lines = patch.decode(errors="replace").removesuffix("\n").split("\n") if patch else []
    return Text("\n").join(screen.text(line, _STYLES.get(line[:1], "")) for line in lines)


def _show_plan(plan: FilePlan, turn_id: str) -> None:
    screen.note("The plan:" if plan.files or plan.folders else "The plan changes no file.")
    _list(plan, screen.err, plan.uncertain)
    if plan.uncertain:
        screen.note("? changed while a command ran, so the change may be yours or another turn's.", "yellow")
    _say_what_is_left(plan)
    if plan.calls:
        screen.note("What these calls did outside the files is not taken back, and may be done again:", "yellow")
    for each in plan.calls:
        where = f"  step {each.step}" + f" of {each.turn_id}" * (each.turn_id != turn_id)
        screen.err.print(screen.text(where, "dim"), rendering.call_line(each.tool, each.arguments))


def _report(done: FilePlan, verb: str) -> None:
    _list(done, screen.out)
    did = {"undo": "Undone", "redo": "Redone", "apply": "Applied"}[verb] + " in part" * (not done.complete)
    if done.files or done.folders:
        total = _total(done) if done.files else f"{screen.count(len(done.folders), 'folder')} changed"
        screen.result(f"{did}: {total}" + ", in the private copy" * (not done.in_workspace))
    else:
        screen.result(f"There is nothing to {verb}." if done.complete else "Nothing was changed.")
    _say_what_is_left(done)


def _say_what_is_left(plan: FilePlan) -> None:
    for each in plan.skipped[:MAX_SKIPPED]:
        screen.note(f"Left as it is: {each.path}, since {each.reason}.", "yellow")
    if more := plan.skipped[MAX_SKIPPED:]:
        screen.note(f"And {len(more):,} more, which --json lists.", "yellow")
    if plan.unchecked:
        screen.note(plan.unchecked, "yellow")
    named = {each.path for each in plan.skipped}
    _caveats(Diff(left_out=[each for each in plan.left_out if each.path not in named], gaps=plan.gaps))


def _list(found: Diff, to: Console, uncertain: Iterable[str] = ()) -> None:
    doubted = set(uncertain)
    rows = [
        (file.status[0].upper(), file.path, "binary" if file.binary else f"+{file.additions} -{file.deletions}")
        for file in found.files
    ]
    holders = {str(above) for file in found.files for above in PurePosixPath(file.path).parents}
    rows += [(" ", path, "folder") for path in getattr(found, "folders", ()) if path not in holders]
    for status, path, counts in rows:
        name, counts = screen.text(path.replace("\n", "\\n")), counts + " ?" * (path in doubted)
        to.print(Text(status, "dim"), name, Text(counts, "dim"), soft_wrap=True)


def _total(found: Diff) -> str:
    added, removed = sum(file.additions for file in found.files), sum(file.deletions for file in found.files)
    return f"{screen.count(len(found.files), 'file')} changed, +{added:,} -{removed:,}"


def _caveats(found: Diff) -> None:
    for reason, why in _WHY.items():
        if paths := [each.path for each in found.left_out if each.reason == reason]:
            screen.note(f"Left out, as {why}: {', '.join(paths[:10])}" + ", …" * (len(paths) > 10))
    for gap in found.gaps:
        screen.note(f"Not covered: {gap}", "yellow")
    if found.undone:
        screen.note(f"Since undone: step {', '.join(map(str, found.undone))}.")
