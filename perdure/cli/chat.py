"""`perdure chat`: one prompt that stays up, with the turns rendered above it."""

from __future__ import annotations

import asyncio
import shlex
import sys
from contextlib import aclosing, redirect_stderr, redirect_stdout, suppress
from functools import partial
from signal import SIGINT
from typing import TextIO, cast

from prompt_toolkit import ANSI, PromptSession
from prompt_toolkit.buffer import Buffer
from prompt_toolkit.filters import Condition
from prompt_toolkit.history import FileHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.patch_stdout import StdoutProxy
from prompt_toolkit.shortcuts import CompleteStyle
from rich.text import Text

import perdure
from perdure.cli import files as changed
from perdure.cli import hosting, options, rendering, screen
from perdure.cli.hosting import DETACH, Signalled, Signals
from perdure.cli.options import NO_CHOICES, Choices, Continued, Latest, MaxCost
from perdure.cli.prompting import Prompter
from perdure.cli.rendering import Renderer
from perdure.cli.run import Follower, answer_wait, first_of, is_for_the_user, show_wait, wait_prompt
from perdure.cli.screen import Prose
from perdure.errors import InvalidRequest, NotFound, PerdureError
from perdure.settings import EMBEDDED
from perdure.text import cut
from perdure.types.messages import Usage
from perdure.types.requests import TurnRequest, new_id
from perdure.types.turns import Turn

_HELP = {
    "/stop": "End the turn and keep its work. Ctrl-C does the same.",
    "/retry": "Go on after a pause or a failure.",
    "/new": "Start a new conversation.",
    "/model": "Show the model. `/model NAME` changes it from the next turn, or at /retry.",
    "/compact": "Have the model summarise the older messages.",
    "/context": "Show how full the window is, and what has been spent.",
    "/diff": "Show what the latest turn changed.",
    "/undo": "Take back its changes to the files. Again, those of the turn before.",
    "/redo": "Take back the latest /undo.",
    "/apply": "Merge an isolated conversation's changes into the workspace.",
    "/help": "Show this.",
    "/quit": "Leave, without stopping the turn. Ctrl-D does the same.",
    "/detach": "Leave, and have a background worker carry the turn on. Ctrl-\\ does the same.",
}
_KEYS = {"@file": "Attach a file.", "Tab": "Complete a command or a file.", "Alt-Enter": "Start another line."}

_CLOSING_EVENTS = 10


async def chat(
    *, conversation: Continued = None, latest: Latest = False, choices: Choices = NO_CHOICES, max_cost: MaxCost = None
) -> None:
    """Talk with the agent. Typing while it works steers it."""
    if not (screen.can_ask() and sys.stdout.isatty()):
        raise InvalidRequest("chat needs a terminal. In a script, use `perdure run -c CONVERSATION TASK`.")
    options.check_conversation(conversation, latest)
    request = choices.request("The messages are yet to be typed.", max_cost=max_cost)
    with suppress(EOFError), hosting.ctrl_d_as_a_key():
        signals = Signals(detaches=True)
        async with signals.opening(hosting.working(model=request.model)) as client:
            with signals.interruptible():
                conversation = await options.choose_conversation(client, conversation, latest, request.isolated)
            await _Chat(client, conversation or new_id(), request).run(signals)


class _Chat:
    def __init__(self, client: perdure.Client, conversation_id: str, request: TurnRequest) -> None:
        """Each turn is started like `request`, with the message that is typed."""
        self._client, self._conversation_id, self._request = client, conversation_id, request
        self._model, self._model_changed = request.model, False
        self._files = list(request.attachments)
        """They go with the first message that starts a turn."""
        self._prompter = Prompter(client.settings, _HELP)
        self._lines = asyncio.Queue[str]()
        self._to_follow = asyncio.Queue[str]()
        self._seen: set[str] = set()
        self._plan_shown: str | None = None
        """The plan that the last line showed, to which the same line again agrees."""
        self._live: list[str] = []
        """The conversation's turns that have not been followed to their end, oldest first."""
        self._renderer: Renderer | None = None
        self._settled: Turn | None = None
        """The newest turn, while it needs a person or once it has ended."""

    async def run(self, signals: Signals) -> None:
        try:
            with signals.interruptible(), suppress(EOFError):
                await self._talk()
        except Signalled as signalled:
            if signalled.number == SIGINT:
                await self._stop()
            raise
        finally:
            if self._live:
                screen.note("The turn goes on at the next worker, unless it was stopped.")
            if self._seen:
                option = shlex.quote(f"--conversation={self._conversation_id}")
                screen.offer({"come back": f"{screen.command('chat')} {option}"})

    async def _talk(self) -> None:
        live = await self._client.turns(
            status=["queued", "running", "waiting", "paused"], conversation_id=self._conversation_id
        )
        for turn in reversed(live.items):
            self._add(turn.id)
        screen.note(f"conversation {self._conversation_id} · /help lists the commands")
        await _show_last_exchange(self._client, self._conversation_id)
        with StdoutProxy(sleep_between_writes=0.02, raw=True) as proxy:
            above_prompt = cast(TextIO, proxy)
            with redirect_stdout(above_prompt), redirect_stderr(above_prompt):
                await first_of(self._read(), self._obey(), self._follow_each())

    async def _stop(self) -> None:
        for turn_id in reversed(self._live.copy()):
            await self._client.stop(turn_id)

    async def _read(self) -> None:
        keys = KeyBindings()

        @keys.add("c-c")
        def interrupt(event: KeyPressEvent) -> None:
            if self._live or not event.current_buffer.text:
                self._lines.put_nowait("/stop")
            else:
                event.current_buffer.reset()

        @keys.add("c-d", filter=Condition(lambda: not session.default_buffer.text))
        def leave(event: KeyPressEvent) -> None:
            self._lines.put_nowait("/quit")  # behind the lines that were typed before it

        @keys.add("c-\\")
        def detach(event: KeyPressEvent) -> None:
            self._lines.put_nowait("/detach")

        @keys.add("escape", "enter")
        def break_line(event: KeyPressEvent) -> None:
            event.current_buffer.newline()

        def accept(buffer: Buffer) -> bool:
            self._lines.put_nowait(buffer.text.strip())
            return False

        history = FileHistory(self._client.settings.home / "chat-history")
        session: PromptSession[str] = PromptSession(
            self._prompt,
            history=history,
            key_bindings=keys,
            completer=self._prompter,
            complete_while_typing=False,
            reserve_space_for_menu=0,
            complete_style=CompleteStyle.READLINE_LIKE,
            refresh_interval=0.1,
            erase_when_done=True,
        )
        session.default_buffer.accept_handler = accept
        await session.prompt_async(handle_sigint=False, set_exception_handler=False)

    def _prompt(self) -> ANSI:
        with screen.err.capture() as captured:
            if self._renderer:
                screen.err.print(self._renderer)
            elif self._settled and is_for_the_user(self._settled):
                what, how = wait_prompt(self._settled)
                screen.err.print(Text.assemble((what, "bold"), how))
            screen.err.print(Text("\n> ", "bold cyan"), end="")
        return ANSI(captured.get())

    async def _obey(self) -> None:
        while (line := await self._lines.get()) != "/quit":
            if line:
                screen.err.print(Text.assemble(("\n> ", "bold cyan"), screen.text(line, "bold")))
                try:
                    await self._take(line)
                except PerdureError as error:
                    screen.problem(str(error))

    async def _take(self, line: str) -> None:
        client, settled = self._client, self._settled
        agreed, self._plan_shown = self._plan_shown, None
        match line:
            case "/detach":
                raise Signalled(DETACH)
            case "/help":
                for name, does in (_HELP | _KEYS | self._prompter.commands()).items():
                    screen.err.print(screen.text(f"  {name:<10}", "cyan"), does)
                screen.note("  What you type while the agent works reaches the model at its next step.")
            case "/stop" if self._live:
                await self._stop()
            case "/stop":
                screen.note("Nothing is running. /quit or Ctrl-D leaves.")
            case "/retry" if settled:
                self._add((await client.retry(settled.id, model=self._model if self._model_changed else None)).id)
            case "/retry":
                screen.note("There is nothing to retry.")
            case "/model":
                screen.note(f"model {await self._current_model()}")
            case _ if line.split()[0] == "/model":
                self._model, self._model_changed = line.removeprefix("/model").strip(), True
                screen.note(f"model {self._model}, from the next turn")
            case "/context":
                await _show_context(client, self._conversation_id, await self._current_model())
            case "/diff" | "/undo" | "/redo" | "/apply":
                self._plan_shown = await changed.in_chat(client, self._conversation_id, line, agreed)
            case "/compact":
                self._add((await client.compact(self._conversation_id)).id)
            case "/new" if self._live:
                screen.note("A turn is under way. Wait for it, or /stop it first.")
            case "/new":
                self._conversation_id, self._settled = new_id(), None
                screen.note(f"conversation {self._conversation_id}")
            case _:
                await self._say(line)

    async def _say(self, line: str) -> None:
        """Send a message: as the answer to an open wait, to steer the turn under way, or to start one."""
        client, settled, message = self._client, self._settled, self._prompter.expand(line)
        if settled and is_for_the_user(settled) and await answer_wait(client, settled, message):
            return
        if self._live:  # Steering is text, so the model reads a file that it names.
            self._add((await client.send(self._live[-1], message)).id)
            return
        files = [*self._files, *self._prompter.mentioned(message, line)]
        own = {"message": message, "conversation_id": self._conversation_id, "model": self._model, "attachments": files}
        turn = await client.start(**self._request.model_copy(update=own).choices())
        self._files = []
        self._add(turn.id)

    async def _current_model(self) -> str:
        """Name the model in use. On a cluster the choice is the worker's, which only a turn can tell."""
        ran = self._settled and not self._model and await self._client.model_of(self._settled.id)
        return self._model or ran or self._client.settings.model

    def _add(self, turn_id: str) -> None:
        if turn_id not in self._seen:
            self._seen.add(turn_id)
            self._live.append(turn_id)
            self._to_follow.put_nowait(turn_id)

    async def _follow_each(self) -> None:
        while True:
            turn = await self._follow(await self._to_follow.get())
            self._live.remove(turn.id)
            self._conversation_id = turn.conversation_id
            if turn.followed_by:
                self._add(turn.followed_by)
            rendering.show_answer(turn)
            rendering.show_ending(turn)
            rendering.show_loose_ends(turn)
            await changed.summarise(self._client, turn, offer=False)
            screen.note(rendering.cost(turn))

    async def _follow(self, turn_id: str) -> Turn:
        follower = Follower(self._client, turn_id)
        if link := (await self._client.turn(turn_id)).temporal_ui_url:
            screen.note(link)
        while True:
            self._renderer, self._settled = follower.renderer, None
            turn = await follower.settle()
            self._renderer, self._settled = None, turn
            if turn.end_reason:
                return turn
            if turn.status == "waiting":
                await show_wait(self._client, turn)
            else:
                rendering.show_ending(turn)
                screen.note("/retry goes on, and /stop ends the turn.")
            await follower.moved_on(turn)


async def _show_last_exchange(client: perdure.Client, conversation_id: str) -> None:
    try:
        messages = (await client.conversation(conversation_id)).messages
    except NotFound:
        return
    asked = [each.content for each in messages if each.role == "user" and not each.content.startswith("[perdure]")]
    if asked:
        screen.err.print(screen.text("\n>", "bold cyan"), screen.text(cut(asked[-1], 1000), "bold"))
    if messages and messages[-1].role == "assistant":
        screen.err.print("", Prose(cut(messages[-1].content, 4000)))


async def _show_context(client: perdure.Client, conversation_id: str, model: str) -> None:
    from perdure.embedded import CONTEXT_TOKENS
    from perdure.provider import Models

    turns = [turn async for turn in options.every(partial(client.turns, conversation_id=conversation_id))]
    async with aclosing(Models(client.settings)) as models:
        embedded = client.settings.context_tokens or CONTEXT_TOKENS
        window = embedded if model == EMBEDDED else (await models.describe(model)).window
    used = await _context_tokens(client, conversation_id, turns)
    stale = ", before the turn that is under way" * any(not turn.end_reason for turn in turns)
    screen.note(f"window  {used:,} of {window:,} tokens ({used / window:.0%}){stale}", "")
    spent = rendering.tokens(sum((turn.usage for turn in turns), Usage()))
    screen.note(f"so far  {screen.count(len(turns), 'turn')} · {spent}", "")


async def _context_tokens(client: perdure.Client, conversation_id: str, turns: list[Turn]) -> int:
    """The provider's count at the last save, or else an estimate."""
    if last := next((turn for turn in turns if turn.end_reason and not turn.ephemeral), None):
        async with aclosing(client.events(last.id, after=max(last.last_event_id - _CLOSING_EVENTS, 0))) as events:
            async for event in events:
                if event.kind == "conversation_saved" and event.value:
                    return int(str(event.value["prompt_tokens"]))
    try:
        messages = (await client.conversation(conversation_id, context=True)).messages
    except NotFound:
        return 0
    return sum(message.tokens for message in messages)
