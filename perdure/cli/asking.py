"""Asking a person at the terminal for an approval, or for the answer to a question."""

from __future__ import annotations

import re
import sys
import termios
from signal import SIGINT

import perdure
from perdure.cli import calls, keyboard, screen
from perdure.cli.signals import DETACH, Signalled
from perdure.types.turns import Question, Turn

CHOICES = "[y]es, [n]o and why, or [a]lways in this turn"
_told_of_the_sandbox: set[str] = set()


class _ControlC(Signalled):
    """At a prompt, Ctrl-C is a key and not a signal."""

    def __init__(self) -> None:
        super().__init__(SIGINT)


def can_ask() -> bool:
    return sys.stdin.isatty() and sys.stderr.isatty()


def is_for_the_user(turn: Turn) -> bool:
    """A typed line must never pass for the callback that a tool waits for."""
    return turn.status == "waiting" and bool(turn.approvals or any(each.from_user for each in turn.questions))


async def show(client: perdure.Client, turn: Turn) -> None:
    if not turn.approvals:
        screen.err.print(calls.question(_question(turn)))
        return
    approval = turn.approvals[0]
    screen.err.print(await calls.whole(client, turn.id, approval))
    if like := _rules_for(turn):
        screen.note(f"[r]emember allows this from now on: {', '.join(like)}")
    if approval.tool == "shell" and approval.arguments.get("unsandboxed"):
        screen.note("It would run outside any sandbox, with all your rights.", "yellow")
    elif approval.tool in ("shell", "write_file", "edit_file") and turn.id not in _told_of_the_sandbox:
        _told_of_the_sandbox.add(turn.id)
        screen.note("With --sandbox, edits and commands run without asking, and can do little harm.")


def prompt(turn: Turn) -> tuple[str, str]:
    """What is asked, and how to answer."""
    if turn.approvals:
        return "Allow it? ", CHOICES
    return "Your answer", ""


def _question(turn: Turn) -> Question:
    return max(turn.questions, key=lambda question: question.from_user)


async def ask(client: perdure.Client, turn: Turn) -> None:
    """Prompt until the turn's first approval or question has an answer. Ctrl-D raises `EOFError`."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    termios.tcflush(sys.stdin, termios.TCIFLUSH)  # what was typed before the question is no answer to it
    keys = KeyBindings()
    keys.add("c-\\")(lambda event: event.app.exit(exception=Signalled(DETACH)))
    session = PromptSession[str](key_bindings=keys, output=create_output(sys.stderr), interrupt_exception=_ControlC)
    what, how = prompt(turn)
    with keyboard.ctrl_d_as_a_key():
        await show(client, turn)
        while not await answer(
            client, turn, await session.prompt_async([("bold", what), ("", f"{how}: ")], handle_sigint=False)
        ):
            pass


async def answer(client: perdure.Client, turn: Turn, line: str) -> bool:
    """Answer the turn's first approval or question with what a person typed. False if that is not an answer."""
    if not turn.approvals:
        return bool(line.strip() and await client.answer(turn.id, _question(turn).key, line.strip()))
    approval, word = turn.approvals[0], line.strip().lower()
    if word in ("y", "yes", "a", "always"):
        await client.approve(turn.id, approval.id, always=word.startswith("a"))
    elif word in ("r", "remember") and (like := _rules_for(turn)):
        from perdure.tools import rules

        screen.note(f"Saved in {rules.save(client.settings, like)}")
        await client.approve(turn.id, approval.id)
    elif denial := re.fullmatch(r"no?(?:[\s,.:;]+(.*))?", line.strip(), re.IGNORECASE | re.DOTALL):
        # Without its first word, "no force pushes" would tell the model the opposite.
        reason = line.strip() if re.match(r"no\s+\w", word) else denial[1]
        await client.deny(turn.id, approval.id, reason or None)
    else:
        return False
    return True


def _rules_for(turn: Turn) -> list[str]:
    from perdure.tools import rules

    approval = turn.approvals[0]
    return [] if approval.operator else rules.suggest(approval.tool, approval.arguments)
