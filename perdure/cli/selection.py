"""Choosing turns by id or by filter, and doing one thing to each."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal, get_args

from cyclopts import Parameter

import perdure
from perdure.cli import screen
from perdure.errors import Conflict, InvalidRequest
from perdure.types.turns import EndReason, Page, PauseReason, Status, Turn

LIVE: tuple[Status, ...] = ("queued", "running", "waiting", "paused")


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Filters:
    status: Annotated[tuple[Status, ...], Parameter(help="Only turns with this status; it can be repeated.")] = ()
    reason: Annotated[Literal[EndReason, PauseReason] | None, Parameter(help="Only turns with this reason.")] = None
    conversation: Annotated[str | None, Parameter(alias="-c", help="Only this conversation's turns.")] = None
    metadata: Annotated[tuple[str, ...], Parameter(help="Only turns with this NAME=VALUE; it can be repeated.")] = ()

    async def page(self, client: perdure.Client, status: Sequence[Status], limit: int, after: str | None) -> Page[Turn]:
        return await client.turns(
            status=status,
            reason=self.reason,
            conversation_id=self.conversation,
            metadata=dict(map(_entry, self.metadata)),
            limit=limit,
            after=after,
        )

    def names_failures(self) -> bool:
        return "failed" in self.status or self.reason in get_args(EndReason)


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Selection(Filters):
    all: Annotated[bool, Parameter(help="Every turn that this can be done to.")] = False
    dry_run: Annotated[bool, Parameter(help="List the turns, and change nothing.")] = False

    async def turns(self, client: perdure.Client, ids: Sequence[str], eligible: Sequence[Status]) -> list[Turn]:
        """The turns with these ids, or else every eligible turn that matches, newest first."""
        if bool(ids) == bool(self.all or self.status or self.reason or self.conversation or self.metadata):
            raise InvalidRequest("Give either turn ids, or --all or a filter such as --reason auth.")
        if ids:
            return [await client.turn(each) for each in dict.fromkeys(ids)]
        statuses = [each for each in eligible if each in self.status or not self.status]
        if not statuses:
            raise InvalidRequest(f"--status: this is only for turns that are {' or '.join(eligible)}.")
        pages = [await self.page(client, statuses, 500, None)]
        while pages[-1].next:
            pages.append(await self.page(client, statuses, 500, pages[-1].next))
        return [turn for page in pages for turn in page.items]


NO_FILTERS, NO_SELECTION = Filters(), Selection()


async def apply(action: Callable[[str], Awaitable[Turn]], turns: Sequence[Turn]) -> list[Turn]:
    """The results of those that it could be done to. One that has moved on does not hold up the others."""
    done = []
    for turn in turns:
        try:
            done.append(await action(turn.id))
        except Conflict as error:
            screen.problem(str(error))
    return done


def table(turns: Sequence[Turn]) -> None:
    rows = [
        (screen.text(turn.id), screen.status(turn), screen.text(screen.age(turn.created_at)), screen.text(turn.title))
        for turn in turns
    ]
    if rows:
        screen.table(["TURN", "STATUS", "AGE", "TASK"], rows)
    else:
        screen.note("No turns match.")


def _entry(pair: str) -> tuple[str, str]:
    name, equals, value = pair.partition("=")
    if not equals:
        raise InvalidRequest(f"--metadata: write NAME=VALUE, not {pair!r}.")
    return name, value
