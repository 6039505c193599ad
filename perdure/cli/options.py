"""The options that several commands take, and what they stand for."""

from __future__ import annotations

import os
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, TypeVar

from cyclopts import Parameter
from pydantic import JsonValue

import perdure
from perdure.attachments import Attachment, prepare
from perdure.cli import STDIN, hosting, screen, trust
from perdure.errors import InvalidRequest, NotFound, checking
from perdure.settings.sources import command_in, path_in
from perdure.types.requests import MAX_MESSAGE_BYTES, TurnRequest
from perdure.types.turns import Page, Turn

_T = TypeVar("_T")

Json = Annotated[bool, Parameter(help="Print JSON, for scripts.")]
Yes = Annotated[bool, Parameter(alias="-y", help="Approve every call, except those that need an operator.")]
Sandbox = Annotated[bool, Parameter(help="Run edits and commands without asking, in a sandbox.")]
Model = Annotated[str | None, Parameter(help="The model, instead of PERDURE_MODEL.")]
AgentName = Annotated[str | None, Parameter(help="The agent. A conversation remembers its own.")]
TurnId = Annotated[str, Parameter(help="The turn's id.")]
ConversationId = Annotated[str, Parameter(help="The conversation's id.")]
Continued = Annotated[str | None, Parameter(alias="-c", help="The conversation to continue, or to create.")]
Latest = Annotated[bool, Parameter(name="--continue", help="Continue this folder's latest conversation.")]
MaxSteps = Annotated[int | None, Parameter(help="The limit on steps; 0 is none.")]
MaxTokens = Annotated[int | None, Parameter(help="The limit on prompt and completion tokens; 0 is none.")]
MaxSeconds = Annotated[float | None, Parameter(help="The limit on running time; 0 is none.")]
MaxCost = Annotated[float | None, Parameter(help="The limit in dollars; 0 is none.")]
MaxChecks = Annotated[int | None, Parameter(help="How often the check may fail; 0 is no limit.")]
Protect = Annotated[tuple[str, ...], Parameter(help="A path that the turn may not change; it can be repeated.")]
Metadata = Annotated[tuple[str, ...], Parameter(help="KEY=VALUE for tools, hooks and filters; it can be repeated.")]


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Paging:
    limit: Annotated[int, Parameter(help="The size of a page, up to 500.", show_default=True)] = 50
    after: Annotated[str | None, Parameter(help="Go on from here: the `next` of the page before.")] = None


FIRST_PAGE = Paging()


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Choices:
    """How a turn is to work, whether it is run by itself, in chat, in a batch or on a schedule."""

    attach: Annotated[
        tuple[Path, ...], Parameter(help="An image, a PDF or a text file for the model. Repeat it for more.")
    ] = ()
    yes: Yes = False
    sandbox: Sandbox = False
    isolated: Annotated[bool, Parameter(help="Work in a private copy of the workspace, until `turns apply`.")] = False
    until: Annotated[str | None, Parameter(help="A command that must pass for the turn to complete.")] = None
    protect: Protect = ()
    metadata: Metadata = ()
    agent: AgentName = None
    model: Model = None
    max_steps: MaxSteps = None
    max_tokens: MaxTokens = None
    max_seconds: MaxSeconds = None
    max_checks: MaxChecks = None

    def request(self, message: str, **more: object) -> TurnRequest:
        """Check all that can be, so that a wrong request does not wait for Temporal or for a model's download."""
        given = {name: value for name, value in vars(self).items() if name in TurnRequest.model_fields}
        given |= {
            "message": message,
            "source": "cli",
            "approval": approval(self.yes, self.sandbox),
            "attachments": [prepare(Attachment.read(path)) for path in self.attach],
            "protect": _protected(self.protect) if self.protect else None,
            "until": until(self.until),
            "metadata": metadata(self.metadata),
        }
        with checking():
            request = TurnRequest.model_validate(given | more)
        trust.require(offer=True)
        if self.sandbox:
            hosting.check_sandbox()
        if request.isolated:
            hosting.check_isolation()
        return request


NO_CHOICES = Choices()


def approval(yes: bool, sandbox: bool) -> Literal["auto", "sandbox"] | None:
    if yes and sandbox:
        screen.note("With --sandbox, --yes does nothing: whatever would leave the sandbox still asks.")
    return "sandbox" if sandbox else "auto" if yes else None


def metadata(pairs: Sequence[str]) -> dict[str, JsonValue]:
    if wrong := [pair for pair in pairs if "=" not in pair]:
        raise InvalidRequest(f"--metadata: write NAME=VALUE, not {wrong[0]!r}.")
    return {name: value for name, _, value in (pair.partition("=") for pair in pairs)}


def _protected(paths: Sequence[str]) -> list[str]:
    """Give the paths from the project's root. A mistyped one would protect nothing, so one that is missing is named."""
    for path in paths:
        if "*" not in path and not os.path.lexists(path):
            screen.note(f"There is no {path} in this folder, so --protect only keeps it from being made.", "yellow")
    here = _here()
    return [path_in(here, path) for path in paths]


def until(command: str | None) -> str | None:
    """The check runs in the folder where it was typed, though the turn's commands start at the project's root."""
    return command and command_in(_here(), command)


def _here() -> Path:
    """Give the current folder's path in the workspace."""
    from perdure.tools.paths import subfolder

    return subfolder(settings := trust.settings(), settings.workspace)


async def every(fetch: Callable[..., Awaitable[Page[_T]]]) -> AsyncIterator[_T]:
    """Yield the items of a list, page after page."""
    after = None
    while True:
        page = await fetch(limit=500, after=after)
        for item in page.items:
            yield item
        if (after := page.next) is None:
            return


def message(argument: str) -> str:
    """The argument, or stdin for `-`. One byte past the limit is enough to have it refused."""
    return sys.stdin.buffer.read(MAX_MESSAGE_BYTES + 1).decode(errors="replace") if argument == STDIN else argument


def check_conversation(named: str | None, latest: bool) -> None:
    if named is not None and latest:
        raise InvalidRequest("Give either --continue or --conversation.")


async def choose_conversation(client: perdure.Client, named: str | None, latest: bool, isolated: bool) -> str | None:
    """The conversation that the flags mean. A mistyped name would start afresh, so a new one is pointed out."""
    if latest:
        named = await _latest(client, isolated)
        if named is None:
            screen.note("There is no conversation to continue here, so this is a new one.", "yellow")
    elif named and not (await client.turns(conversation_id=named, limit=1)).items:
        try:
            await client.conversation(named, context=True)  # a fork has messages, and no turns
        except NotFound:
            screen.note(f"There is no conversation {named} yet, so this is a new one.", "yellow")
    return named


async def _latest(client: perdure.Client, isolated: bool) -> str | None:
    """Find this folder's latest conversation by its newest turn, since an old one may have been used last.

    A job's is passed over, since its work would not be in this folder, or a message would wait behind it.
    """
    here = [
        turn
        for turn in (await client.turns(workspace=str(client.settings.workspace))).items
        if not (turn.ephemeral or turn.batch_id)
    ]
    jobs = {
        turn.conversation_id for turn in here if (not isolated if turn.isolated else await _is_detached(client, turn))
    }
    if here and here[0].conversation_id in jobs:
        screen.note(f"The latest conversation is a job's. To go on there: --conversation {here[0].conversation_id}")
    fit = (turn for turn in here if turn.conversation_id not in jobs and (turn.isolated or not isolated))
    return next((turn.conversation_id for turn in fit if not (turn.isolated and turn.isolated.discarded)), None)


async def _is_detached(client: perdure.Client, turn: Turn) -> bool:
    return turn.status in ("queued", "running") and (await client.request_of(turn.id)).unattended
