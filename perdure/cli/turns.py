"""`perdure turns`: choosing turns by id or by filter, and doing one thing to each."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from json import dumps, loads
from typing import Annotated, Literal, get_args

from cyclopts import App, Parameter

import perdure
from perdure.cli import files, hosting, options, rendering, screen, trust
from perdure.cli.hosting import Signals
from perdure.cli.options import FIRST_PAGE, Json, MaxCost, MaxSeconds, MaxSteps, MaxTokens, Paging, TurnId
from perdure.cli.run import follow
from perdure.errors import Conflict, InvalidRequest
from perdure.types.tenants import within
from perdure.types.turns import EndReason, Page, PauseReason, Status, Turn

LIVE: tuple[Status, ...] = ("queued", "running", "waiting", "paused")

app = App(name="turns")


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Filters:
    status: Annotated[tuple[Status, ...], Parameter(help="Only turns with this status; it can be repeated.")] = ()
    reason: Annotated[Literal[EndReason, PauseReason] | None, Parameter(help="Only turns with this reason.")] = None
    conversation: Annotated[str | None, Parameter(alias="-c", help="Only this conversation's turns.")] = None
    metadata: Annotated[tuple[str, ...], Parameter(help="Only turns with this NAME=VALUE; it can be repeated.")] = ()
    unknown: Annotated[bool, Parameter(help="Only turns with a call whose outcome is unknown.")] = False
    unapplied: Annotated[bool, Parameter(help="Only isolated jobs whose work awaits review.")] = False
    tenant: Annotated[str | None, Parameter(help="Only this tenant's turns.")] = None

    async def page(self, client: perdure.Client, status: Sequence[Status], limit: int, after: str | None) -> Page[Turn]:
        page = await (client.tenant(self.tenant) if self.tenant else client).turns(
            status=status,
            reason=self.reason,
            conversation_id=self.conversation,
            metadata=options.metadata(self.metadata),
            unknown=self.unknown,
            unapplied=self.unapplied,
            limit=limit,
            after=after,
        )
        # The other commands take a turn's id as the operator knows it.
        found = [await client.turn(within(self.tenant, each.id)) for each in page.items] if self.tenant else page.items
        return Page(items=found, next=page.next)

    def names_failures(self) -> bool:
        return "failed" in self.status or self.reason in get_args(EndReason)


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Selection(Filters):
    all: Annotated[bool, Parameter(help="Every turn that this can be done to.")] = False
    dry_run: Annotated[bool, Parameter(help="List the turns, and change nothing.")] = False

    async def turns(self, client: perdure.Client, ids: Sequence[str], eligible: Sequence[Status]) -> list[Turn]:
        """The turns with these ids, or else every eligible turn that matches, newest first."""
        if bool(ids) == any(value for name, value in vars(self).items() if name != "dry_run"):
            raise InvalidRequest("Give either turn ids, or --all or a filter such as --reason auth.")
        if ids:
            return [await client.turn(each) for each in dict.fromkeys(ids)]
        statuses = [each for each in eligible if each in self.status or not self.status]
        if not statuses:
            raise InvalidRequest(f"--status: this is only for turns that are {' or '.join(eligible)}.")
        return [turn async for turn in options.every(functools.partial(self.page, client, statuses))]


NO_FILTERS, NO_SELECTION = Filters(), Selection()


def _list(page: Page[Turn], json: bool) -> None:
    columns: screen.Columns[Turn] = {
        "TURN": lambda turn: turn.id,
        "STATUS": screen.status,
        "AGE": lambda turn: screen.age(turn.created_at),
        "COPY": _copy_of,
        "TASK": lambda turn: turn.title,
    }
    if not any(turn.isolated for turn in page.items):
        del columns["COPY"]
    screen.listing(page, json, columns, "No turns match.")


def _copy_of(turn: Turn) -> str:
    if (copy := turn.isolated) is None:
        return ""
    base = f"from {copy.base.branch or copy.base.commit[:8]}" if copy.base else ""
    return ", ".join(filter(None, [base, files.work_of(copy), files.fate_of(copy)]))


_ON_FILES: list[Callable[..., object]] = [files.diff, files.undo, files.redo, files.apply, files.discard]
for place, command in enumerate(_ON_FILES, 20):
    app.command(command, sort_key=place)

TurnIds = Annotated[str, Parameter(help="The turns' ids. Leave them out to choose by filter.")]
ApprovalId = Annotated[str | None, Parameter(help="The approval's id, if the turn has more than one.")]
By = Annotated[str | None, Parameter(help="Who answers, for the record.")]
Always = Annotated[bool, Parameter(help="Give calls like this one the same answer for the rest of the turn.")]


@app.command(name="list", sort_key=1)
async def list_(*, filters: Filters = NO_FILTERS, paging: Paging = FIRST_PAGE, json: Json = False) -> None:
    """List turns, newest first."""
    async with hosting.connect() as client:
        _list(await filters.page(client, filters.status, paging.limit, paging.after), json)


@app.command(sort_key=2)
async def show(turn: TurnId, /, *, json: Json = False) -> None:
    """Show how a turn stands, with its checkpoint, approvals, background commands and answer."""
    async with hosting.connect() as client:
        found = await client.turn(turn)
    if json:
        screen.as_json(found)
    else:
        _describe(found)
        await rendering.show_next_steps(client, found)
        rendering.show_commands(found)


@app.command(sort_key=3)
async def attach(turn: TurnId, /, *, json: Json = False) -> int:
    """Follow a turn from its start, as `run` does. Ctrl-C stops it.

    If only a URL is set, it takes the model's name from the turn.
    """
    trust.require()
    signals = Signals(detaches=True)
    with signals.interruptible():
        async with hosting.connect() as client:
            found = await _latest_retry(client, await client.turn(turn))
            model = await client.model_of(found.id)
    goes_on = found.status in ("queued", "running") or (found.status == "waiting" and screen.can_ask())
    async with signals.opening(hosting.working(turns_model=model) if goes_on else hosting.connect()) as client:
        return await follow(client, found, signals, json=json)


@app.command(sort_key=3.5)
async def wait(*turns: Annotated[str, Parameter(help="The turns' ids.")], json: Json = False) -> int:
    """Wait until turns have ended or need a person, and exit as `run` would. Ctrl-C leaves them running."""
    if not turns:
        raise InvalidRequest("Give the ids of the turns to wait for.")
    async with hosting.connect() as client:
        found = [await _latest_retry(client, await client.turn(each)) for each in dict.fromkeys(turns)]
        found = [await _settled(client, each) for each in found]
    if json and len(turns) == 1:
        screen.as_json(found[0])
    else:
        _list(Page(items=found, next=None), json)
    return next(filter(None, (rendering.EXIT_CODES[each.status] for each in found)), 0)


async def _settled(client: perdure.Client, turn: Turn) -> Turn:
    """Wait for a turn, and through the pauses that end by themselves."""
    is_warned = False
    while turn.status in ("queued", "running") or (turn.status == "paused" and turn.next_retry_at):
        if turn.no_worker and not is_warned:
            is_warned = await hosting.warn_if_no_worker(client, turn.id)
        await asyncio.sleep(turn.status == "paused")
        turn = await client.turn(turn.id, wait=5)
    return turn


@app.command(sort_key=4)
async def stop(*turns: TurnIds, chosen: Selection = NO_SELECTION, json: Json = False) -> int:
    """End turns, and keep their work."""
    async with hosting.connect() as client:
        if len(turns) == 1 and chosen == NO_SELECTION:
            stopped = await client.stop(turns[0])
            said = "Stopped. The work so far is kept." if stopped else "The turn had already ended."
            screen.report({"stopped": stopped}, json, said)
            return 0

        async def stop_one(turn_id: str) -> Turn:
            if not await client.stop(turn_id):
                raise Conflict(f"Turn {turn_id!r} had already ended.")
            return await client.turn(turn_id)

        return await _each(client, stop_one, "Stopped", turns, chosen, LIVE, json, needs_worker=False)


@app.command(sort_key=5)
async def shutdown(*turns: TurnIds, chosen: Selection = NO_SELECTION, json: Json = False) -> int:
    """Pause turns once their running calls have finished, and keep their checkpoints."""
    async with hosting.connect() as client:
        return await _each(client, client.shutdown, "Asked for a pause of", turns, chosen, LIVE, json)


@app.command(sort_key=6)
async def resume(*turns: TurnIds, chosen: Selection = NO_SELECTION, json: Json = False) -> int:
    """Let paused turns go on, or those whose worker has died."""

    async def go_on(id: str) -> Turn:
        try:
            return await client.resume(id)
        except Conflict:
            is_stranded = not had_worker and (await client.turn(id)).status in ("queued", "running")
            if not is_stranded or await hosting.warn_if_no_worker(client, id):
                raise
        return await client.turn(id)

    async with hosting.connect() as client:
        had_worker = await hosting.has_worker(client)
        return await _each(client, go_on, "Resumed", turns, chosen, ["paused"], json)


@app.command(sort_key=7)
async def retry(
    *turns: TurnIds,
    chosen: Selection = NO_SELECTION,
    from_step: Annotated[int | None, Parameter(help="Go back to before this step, and on in a fork.")] = None,
    message: Annotated[str | None, Parameter(help="With --from-step: what to tell the model there.")] = None,
    keep: files.Keep = (),
    yes: files.Yes = False,
    model: Annotated[str | None, Parameter(help="Go on with this model.")] = None,
    max_steps: MaxSteps = None,
    max_tokens: MaxTokens = None,
    max_seconds: MaxSeconds = None,
    max_cost: MaxCost = None,
    max_checks: options.MaxChecks = None,
    json: Json = False,
) -> int:
    """Carry on paused turns, or failed ones as new turns. No finished step runs again.

    `--all` takes only paused turns. Ask for failed ones with `--status failed` or an end reason.

    With `--from-step`, the files and the messages go back to just before that step, and a new turn goes on from there
    in a fork. The conversation's later turns are undone too, and must have ended. The original keeps its messages and
    its diff, and an isolated turn's retry gets a new copy.
    """
    # Old failures are retried only when they are asked for by name, never by `--all`.
    eligible: list[Status] = ["paused", "failed"] if chosen.names_failures() else ["paused"]
    if from_step is not None and len(turns) != 1:
        raise InvalidRequest("--from-step takes exactly one turn's id.")
    async with hosting.connect() as client:
        plan = None if from_step is None else await client.plan(turns[0], "retry", step=from_step, keep=keep)
        if plan and not files.Review(keep=keep, yes=yes, dry_run=chosen.dry_run, json=json).agrees(plan, turns[0]):
            return int(not chosen.dry_run)
        action = functools.partial(
            client.retry,
            from_step=from_step,
            keep=keep,
            plan=plan.id if plan else None,
            message=message and options.message(message),
            model=model,
            max_steps=max_steps,
            max_tokens=max_tokens,
            max_seconds=max_seconds,
            max_cost=max_cost,
            max_checks=max_checks,
        )
        code = await _each(client, action, "Retried", turns, chosen, eligible, json)
        return code or int(plan is not None and not plan.complete)


@app.command(sort_key=8)
async def approve(
    turn: TurnId,
    approval: ApprovalId = None,
    /,
    *,
    always: Always = False,
    arguments: Annotated[str | None, Parameter(help="Run it with these instead, as a JSON object.")] = None,
    by: By = None,
    json: Json = False,
) -> None:
    """Let a tool call run."""
    try:
        changed = None if arguments is None else loads(arguments)
    except ValueError as error:
        raise InvalidRequest(f"""--arguments must be JSON, such as '{{"cents": 100}}': {error}.""") from None
    async with hosting.connect() as client:
        key, is_open = await _approval(client, turn, approval)
        answered = await client.approve(turn, key, always=always, arguments=changed, by=by)
        await _confirm(client, answered, "Approved." if is_open else "It had already been approved.", json)


@app.command(sort_key=9.5)
async def answer(turn: TurnId, key: str, value: str | None = None, /, *, json: Json = False) -> None:
    """Answer a question, or a tool that waits.

    Args:
        key: The question's key. Leave it out, and give just the value, when one is open.
        value: The answer; `-` reads it from stdin.
    """
    async with hosting.connect() as client:
        questions = (await client.turn(turn)).questions
        if value is None:
            if len(questions) != 1 or key == questions[0].key:
                keys = ", ".join(each.key for each in questions) or "none"
                raise InvalidRequest(f"Give a key and a value. The open questions of turn {turn!r}: {keys}.")
            key, value = questions[0].key, key
        is_open = any(each.key == key for each in questions)
        said = "Answered." if is_open else "No question is open under that key. The answer is on record."
        await _confirm(client, await client.answer(turn, key, options.message(value)), said, json)


@app.command(sort_key=9)
async def deny(
    turn: TurnId,
    approval: ApprovalId = None,
    /,
    *,
    reason: Annotated[str | None, Parameter(help="Why not, for the model.")] = None,
    always: Always = False,
    by: By = None,
    json: Json = False,
) -> None:
    """Refuse a tool call. The model is told, and goes on."""
    async with hosting.connect() as client:
        key, is_open = await _approval(client, turn, approval)
        answered = await client.deny(turn, key, reason, always=always, by=by)
        await _confirm(client, answered, "Denied." if is_open else "It had already been denied.", json)


@app.command(sort_key=10)
async def send(
    turn: TurnId,
    message: Annotated[str, Parameter(help="What to tell the model; `-` reads it from stdin.")],
    /,
    *,
    json: Json = False,
) -> None:
    """Steer a turn: the model sees the message at its next step."""
    text = options.message(message)
    async with hosting.connect() as client:
        holder = await client.send(turn, text)
        said = "Sent." if holder.id == turn else f"The turn could not take the message, so it became turn {holder.id}"
        await _confirm(client, holder, said, json)


@app.command(sort_key=11)
async def stop_command(
    turn: TurnId, command: Annotated[str, Parameter(help="The command's id.")], /, *, json: Json = False
) -> int:
    """Stop a command that a turn started in the background."""
    async with hosting.connect() as client:
        stopped = await client.stop_command(turn, command)
    said = "It was told to stop, but has not yet." if stopped.running else "The command has ended."
    screen.report(stopped, json, said)
    return int(stopped.running)


async def _each(
    client: perdure.Client,
    action: Callable[[str], Awaitable[Turn]],
    did: str,
    ids: Sequence[str],
    chosen: Selection,
    eligible: Sequence[Status],
    json: bool,
    *,
    needs_worker: bool = True,
) -> int:
    """Do `action` to the chosen turns, and report it. The exit code is 1 if any turn refused."""
    turns, done = await chosen.turns(client, ids, eligible), []
    for turn in turns:
        try:
            done.append(turn if chosen.dry_run else await action(turn.id))
        except Conflict as error:  # One that has moved on does not hold up the others.
            screen.problem(str(error))
    if json and len(ids) == 1 and done:
        screen.as_json(done[0])
    elif json or done or not turns:
        _list(Page(items=done, next=None), json)
    if chosen.dry_run:
        screen.note(f"A dry run: {screen.count(len(done), 'turn')} chosen, and nothing changed.")
    elif done:
        screen.note(f"{did} {screen.count(len(done), 'turn')}.")
        if needs_worker:
            await hosting.warn_if_no_worker(client, done[0].id)
    return int(len(done) < len(turns))


async def _confirm(client: perdure.Client, turn: Turn, said: str, json: bool) -> None:
    screen.report(turn, json, said)
    if not turn.end_reason:
        await hosting.warn_if_no_worker(client, turn.id)


async def _approval(client: perdure.Client, turn_id: str, key: str | None) -> tuple[str, bool]:
    """Return the approval that is named, or else the only one, and whether it is open."""
    turn = await client.turn(turn_id)
    if key:
        return key, any(each.id == key for each in turn.approvals)
    if not turn.approvals:
        raise Conflict(f"Turn {turn_id!r} is {turn.status}, and has no approval to answer.")
    if len(turn.approvals) > 1:
        choices = ", ".join(f"{each.id} ({each.tool})" for each in turn.approvals)
        raise InvalidRequest(f"Turn {turn_id!r} has several approvals. Name one: {choices}.")
    return turn.approvals[0].id, True


async def _latest_retry(client: perdure.Client, turn: Turn) -> Turn:
    """Follow a failed turn to its newest retry, which is where the work now is."""
    if turn.status == "failed":
        for later in reversed((await client.turns(conversation_id=turn.conversation_id)).items):
            if later.retry_of == turn.id:
                screen.note(f"Turn {turn.id} was retried as {later.id}.")
                turn = later
    return turn


def _describe(turn: Turn) -> None:
    checkpoint, copy = turn.checkpoint, turn.isolated
    screen.fields(
        {
            "turn": turn.id,
            "task": turn.title,
            "status": screen.status(turn),
            "error": turn.error,
            "check": rendering.verdict(turn.check) if turn.check else None,
            "held up": turn.held_up,
            "next retry": f"{turn.next_retry_at.astimezone():%F %X}" if turn.next_retry_at else None,
            "wakes": f"{turn.wakes_at.astimezone():%F %X}" if turn.wakes_at else None,
            "agent": turn.agent,
            "model": turn.model,
            "checkpoint": f"step {checkpoint.iteration + 1}, {checkpoint.phase}" if checkpoint else None,
            "conversation": turn.conversation_id,
            "isolated": ", ".join(filter(None, [files.work_of(copy), files.fate_of(copy)])) if copy else None,
            "base": str(copy.base) if copy and copy.base else None,
            "copy": copy.path if copy else None,
            "hosts": ", ".join(turn.hosts),
            "retry of": turn.retry_of,
            "delegated by": turn.parent_id,
            "metadata": dumps(turn.metadata, ensure_ascii=False) if turn.metadata else None,
            "created": f"{turn.created_at.astimezone():%F %X}",
            "usage": rendering.cost(turn),
            "Temporal UI": turn.temporal_ui_url,
        }
    )
    for call in checkpoint.pending_tool_calls if checkpoint else []:
        screen.out.print(screen.text("○", "cyan"), rendering.call_line(call.function.name, call.function.arguments))
    if turn.check and not turn.check.passed:
        screen.out.print(screen.text(turn.check.output, "dim"), soft_wrap=True)
    rendering.show_answer(turn)
    for line in rendering.outcome_lines(turn):
        screen.out.print(screen.text(line, "yellow"), soft_wrap=True)
