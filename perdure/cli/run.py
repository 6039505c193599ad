"""`perdure run`: starting a turn, following it, and asking the person at the terminal for approvals and answers."""

from __future__ import annotations

import asyncio
import re
import sys
import termios
from collections.abc import Coroutine
from contextlib import aclosing, nullcontext, suppress
from signal import SIGINT
from typing import TypeVar

from rich.live import Live

import perdure
from perdure.cli import files, hosting, options, rendering, screen
from perdure.cli.hosting import DETACH, Signalled, Signals
from perdure.cli.options import NO_CHOICES, Choices, Continued, Json, Latest, MaxCost
from perdure.cli.rendering import Renderer
from perdure.errors import InvalidRequest
from perdure.tools import permissions
from perdure.tools.base import BUILT_IN, traits_of
from perdure.types.events import GOES_ON, NEEDS_SOMEONE, Event
from perdure.types.requests import TurnRequest
from perdure.types.turns import Question, Turn

_T = TypeVar("_T")
_LOOK_FOR_WORKERS_EVERY = 2
_LOOK_AT_CHILDREN_EVERY = 0.25
_WAIT_FOR_THE_CHECK = 15

_told_of_the_sandbox: set[str] = set()


def run(
    task: str,
    /,
    *,
    conversation: Continued = None,
    latest: Latest = False,
    turn_id: str | None = None,
    key: str | None = None,
    ephemeral: bool = False,
    detach: bool = False,
    best_of: int | None = None,
    choices: Choices = NO_CHOICES,
    max_cost: MaxCost = None,
    json: Json = False,
) -> int:
    """Run one turn, and print its answer.

    With the embedded Temporal, `run`, `chat` and `turns attach` host a worker, which also picks up the home's other
    unfinished turns. If no model is set and a worker with a real one is running, they leave the turn to it. With a
    cluster, they leave it to `serve` or `worker`.

    With `--best-of`, the best is the attempt that passes and changed the fewest tests and settings, then the fewest
    files, and then cost the least. The others stay for `turns list --unapplied`. `--max-cost` is for all of them.

    Args:
        task: What to do; `-` reads it from stdin.
        turn_id: Makes the command safe to repeat: the same id gives the same turn.
        key: Conversations with the same key share a provider's cache.
        ephemeral: Read the conversation, and save nothing.
        detach: Leave the turn to a worker, starting one in the background if need be, and print its id.
        best_of: With --until: make this many isolated attempts, and give the best that passes.
    """
    options.check_conversation(conversation, latest)
    request = choices.request(
        options.message(task),
        conversation_id=conversation,
        turn_id=turn_id,
        conversation_key=key,
        ephemeral=ephemeral,
        isolated=choices.isolated or best_of is not None,
        unattended=detach or not screen.can_ask(),
        max_cost=max_cost,
    )
    if best_of is not None:
        from perdure.cli import batch

        if latest:
            raise InvalidRequest("--best-of: each attempt has a new conversation, so leave out --continue.")
        return asyncio.run(batch.best_of(best_of, request.choices(), detach=detach, json=json))
    return asyncio.run((_detach if detach else _stay)(request, latest, json))


async def _start(client: perdure.Client, request: TurnRequest, latest: bool) -> Turn:
    chosen = await options.choose_conversation(client, request.conversation_id, latest, request.isolated)
    return await client.start(**request.model_copy(update={"conversation_id": chosen}).choices())


async def _stay(request: TurnRequest, latest: bool, json: bool) -> int:
    signals = Signals(detaches=True)
    async with signals.opening(hosting.working(model=request.model)) as client:
        return await follow(client, await _start(client, request, latest), signals, json=json)


async def _detach(request: TurnRequest, latest: bool, json: bool) -> int:
    async with hosting.leaving_work(request.model) as client:
        turn = await _start(client, request, latest)
        if request.until or request.protect or client.settings.until or client.settings.protect:
            turn = await _with_its_check_tried(client, turn)
    screen.report(turn, json, turn.id)
    if turn.status == "failed" and turn.check is None:
        rendering.show_ending(turn)
        return 1
    screen.offer({"follow it": screen.command("turns attach", turn.id)})
    return 0


async def _with_its_check_tried(client: perdure.Client, turn: Turn) -> Turn:
    """Wait a moment for a worker to try the check, so that nobody walks away from a mistyped one."""
    with suppress(TimeoutError):
        async with asyncio.timeout(_WAIT_FOR_THE_CHECK), aclosing(client.events(turn.id)) as events:
            async for event in events:
                if turn.held_up or event.kind in ("check_ready", *NEEDS_SOMEONE):
                    break
    return await client.turn(turn.id)


async def follow(client: perdure.Client, turn: Turn, signals: Signals, *, json: bool) -> int:
    """Stay with a turn until it ends or needs somebody who is not here. Gives the exit code."""
    screen.note(f"turn {turn.id} · conversation {turn.conversation_id}")
    if turn.temporal_ui_url:
        screen.note(turn.temporal_ui_url)
    if screen.can_ask() and not turn.end_reason:
        screen.note("Ctrl-C stops it. Ctrl-\\, or closing the terminal, lets it go on without you.")
    unattended = turn.status in ("queued", "running") and await hosting.warn_if_no_worker(client, turn.id)
    follower = Follower(client, turn.id, has_workers=not unattended)
    try:
        with signals.interruptible():
            turn = await _answer_approvals(client, follower)
    except Signalled as signalled:
        if signalled.number != SIGINT:
            screen.note("Leaving. The turn is not stopped: it goes on at the next worker.", "yellow")
            screen.offer({"follow it": screen.command("turns attach", turn.id)})
            raise
        await client.stop(turn.id)
        turn = await follower.settle()
    if json:
        screen.as_json(turn)
    else:
        rendering.show_answer(turn)
    rendering.show_ending(turn)
    await rendering.show_next_steps(client, turn)
    rendering.show_loose_ends(turn)
    if turn.end_reason:
        await files.summarise(client, turn)
        screen.note(rendering.cost(turn))
    return rendering.EXIT_CODES[turn.status]


async def _answer_approvals(client: perdure.Client, follower: Follower) -> Turn:
    while True:
        live = Live(follower.renderer, console=screen.err, transient=True, refresh_per_second=10, redirect_stdout=False)
        with live if screen.err.is_interactive else nullcontext():
            turn = await follower.settle()
        if not (is_for_the_user(turn) and screen.can_ask()):
            return turn
        try:
            with suppress(perdure.Conflict):  # it was answered or stopped elsewhere, a moment sooner
                await first_of(_ask(client, turn), follower.moved_on(turn))
        except EOFError:
            return turn


class Follower:
    def __init__(self, client: perdure.Client, turn_id: str, *, has_workers: bool = True, depth: int = 0) -> None:
        self.renderer = Renderer(depth)
        self._client, self._turn_id, self._depth = client, turn_id, depth
        self._rendered = 0
        self._had_workers = has_workers
        self._children: dict[str, Follower] = {}
        """By the call that delegated to each, until its result."""
        self._reading = asyncio.Lock()

    async def settle(self) -> Turn:
        """Render events until the turn has ended or needs a person."""
        turn = await first_of(self._until_idle(), self._follow_children(), self._look_for_workers())
        await self._catch_up_children()
        self.renderer.settle_text()
        return turn

    async def moved_on(self, turn: Turn) -> None:
        """Return once somebody, here or elsewhere, has dealt with what `turn` was waiting for."""
        async with aclosing(self._client.events(turn.id, after=turn.last_event_id)) as events:
            async for event in events:
                if event.kind in (*GOES_ON, "paused"):
                    return

    async def _until_idle(self) -> Turn:
        """Render events until the turn is idle. Its own state says when, since old events show waits that are over."""
        while True:
            turn = await self._client.turn(self._turn_id)
            busy = turn.status in ("queued", "running")
            if not busy and self._rendered >= turn.last_event_id:
                return turn
            async with aclosing(self._client.events(turn.id, after=self._rendered)) as events:
                async for event in events:
                    await self._render(event)
                    if event.id >= turn.last_event_id and (not busy or event.kind in NEEDS_SOMEONE):
                        break
                else:
                    return await self._client.turn(turn.id)

    async def _render(self, event: Event) -> None:
        value = event.value or {}
        if event.kind == "TOOL_CALL_RESULT" and (child := self._children.get(event.tool_call_id or "")):
            await child._catch_up()
            del self._children[event.tool_call_id or ""]
        elif event.kind == "tool_started" and "turnId" in value:
            child = Follower(self._client, str(value["turnId"]), depth=self._depth + 1)
            self._children[str(value["toolCallId"])] = child
        self.renderer.render(event)
        self._rendered = event.id

    async def _catch_up(self) -> None:
        """Render what is in the log now, and wait for nothing more."""
        async with self._reading:
            with suppress(perdure.NotFound):  # its conversation was deleted
                last = (await self._client.turn(self._turn_id)).last_event_id
                if self._rendered < last:
                    async with aclosing(self._client.events(self._turn_id, after=self._rendered)) as events:
                        while self._rendered < last and (event := await anext(events, None)):
                            await self._render(event)
            await self._catch_up_children()

    async def _catch_up_children(self) -> None:
        for child in list(self._children.values()):
            await child._catch_up()

    async def _follow_children(self) -> Turn:
        """Render the delegated turns' events, until cancelled."""
        while True:
            await asyncio.sleep(_LOOK_AT_CHILDREN_EVERY)
            with suppress(perdure.Unavailable):
                await self._catch_up_children()

    async def _look_for_workers(self) -> Turn:
        """Say so whenever the last worker has gone. It never returns."""
        while True:
            await asyncio.sleep(_LOOK_FOR_WORKERS_EVERY)
            with suppress(perdure.Unavailable):
                has_workers = await hosting.has_worker(self._client)
                if self._had_workers and not has_workers:
                    hosting.say_no_worker(self._client, self._turn_id)
                self._had_workers = has_workers


async def first_of(*jobs: Coroutine[object, object, _T]) -> _T:
    """The result of whichever finishes first, once the others are cancelled and gone."""
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    return next(task for task in tasks if task in done).result()


class _ControlC(Signalled):
    """Raised for Ctrl-C at a prompt, where it is a key and not a signal."""

    def __init__(self) -> None:
        super().__init__(SIGINT)


def is_for_the_user(turn: Turn) -> bool:
    """Whether the turn waits for the user. A typed line must never pass for the callback that a tool waits for."""
    return turn.status == "waiting" and bool(turn.approvals or any(each.from_user for each in turn.questions))


async def show_wait(client: perdure.Client, turn: Turn) -> None:
    if not turn.approvals:
        screen.err.print(rendering.question_line(_question(turn)))
        return
    approval = turn.approvals[0]
    screen.err.print(await rendering.approval_panel(client, turn.id, approval))
    if like := _rules_for(turn):
        screen.note(f"[r]emember allows this from now on: {', '.join(like)}")
    if traits_of(approval.tool).command and approval.arguments.get("unsandboxed"):
        screen.note("It would run outside any sandbox, with all your rights.", "yellow")
    elif traits_of(approval.tool).command and approval.arguments.get("hosts"):
        screen.note("In the sandbox, it could also reach the hosts that it names.", "yellow")
    elif (tool := BUILT_IN.get(approval.tool)) and tool.changes_workspace and turn.id not in _told_of_the_sandbox:
        _told_of_the_sandbox.add(turn.id)
        screen.note("With --sandbox, edits and commands run without asking, and can do little harm.")


def wait_prompt(turn: Turn) -> tuple[str, str]:
    """What is asked, and how to answer."""
    if turn.approvals:
        return "Allow it? ", "[y]es, [n]o and why, or [a]lways in this turn"
    return "Your answer", ""


def _question(turn: Turn) -> Question:
    return max(turn.questions, key=lambda question: question.from_user)


async def _ask(client: perdure.Client, turn: Turn) -> None:
    """Prompt until the turn's first approval or question has an answer. Ctrl-D raises `EOFError`."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    termios.tcflush(sys.stdin, termios.TCIFLUSH)  # what was typed before the question is no answer to it
    keys = KeyBindings()
    keys.add("c-\\")(lambda event: event.app.exit(exception=Signalled(DETACH)))
    session = PromptSession[str](key_bindings=keys, output=create_output(sys.stderr), interrupt_exception=_ControlC)
    what, how = wait_prompt(turn)
    with hosting.ctrl_d_as_a_key():
        await show_wait(client, turn)
        while not await answer_wait(
            client, turn, await session.prompt_async([("bold", what), ("", f"{how}: ")], handle_sigint=False)
        ):
            pass


async def answer_wait(client: perdure.Client, turn: Turn, line: str) -> bool:
    """Answer the turn's first approval or question with what a person typed. False if that is not an answer."""
    if not turn.approvals:
        return bool(line.strip() and await client.answer(turn.id, _question(turn).key, line.strip()))
    approval, word = turn.approvals[0], line.strip().lower()
    if word in ("y", "yes", "a", "always"):
        await client.approve(turn.id, approval.id, always=word.startswith("a"))
    elif word in ("r", "remember") and (like := _rules_for(turn)):
        screen.note(f"Saved in {permissions.save(client.settings, like)}")
        await client.approve(turn.id, approval.id)
    elif denial := re.fullmatch(r"no?(?:[\s,.:;]+(.*))?", line.strip(), re.IGNORECASE | re.DOTALL):
        # Without its first word, "no force pushes" would tell the model the opposite.
        reason = line.strip() if re.match(r"no\s+\w", word) else denial[1]
        await client.deny(turn.id, approval.id, reason or None)
    else:
        return False
    return True


def _rules_for(turn: Turn) -> list[str]:
    approval = turn.approvals[0]
    return [] if approval.operator else permissions.suggest(approval.tool, approval.arguments)
