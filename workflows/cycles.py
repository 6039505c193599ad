"""Noticing that the model goes in circles: the same few steps, with the same results, over and over."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from pydantic import BaseModel

from perdure.text import clean, digest

LONGEST_CYCLE = 6
WARN_AT_ROUNDS = 3
END_AT_ROUNDS = 5

FAILING = "[perdure] The same calls have now failed the same way {} times. Try something else, or say what blocks you."
UNCHANGED = (
    "[perdure] You have made the same calls {} times, with the same results. Use what you have, or try something else. "
    "If you are waiting for a change, sleep between the calls."
)
ENDING = "The model made the same failing calls {} times in a row."

_SLEEPS = re.compile(r"(?:^|[;&|(\n]|\bdo\b)\s*sleep\s+0*\.?0*[1-9]")


class FinishedCall(NamedTuple):
    tool: str
    arguments: str
    content: str
    outcome: str


class Verdict(NamedTuple):
    """At most one is set: what to tell the model, or why the turn ends."""

    warning: str | None = None
    ending: str | None = None


class _Step(BaseModel, frozen=True):
    digest: str
    failed: bool
    waited: bool


class Cycles(BaseModel):
    recent: list[_Step] = []
    """The last few steps, newest first."""
    echoes: list[int] = [0] * LONGEST_CYCLE
    """For each length of cycle from 1, how many steps in a row were the same as the step that long before."""

    def take(self, calls: Sequence[tuple[str, str, str, str]]) -> Verdict:
        """Take in a finished step: the tool, arguments, result and outcome of each call."""
        step = _step([FinishedCall(*call) for call in calls])
        same = [bool(calls) and step == earlier for earlier in self.recent] + [False] * LONGEST_CYCLE
        self.echoes = [count + 1 if again else 0 for count, again in zip(self.echoes, same, strict=False)]
        self.recent = [step, *self.recent][:LONGEST_CYCLE]
        for length, echoes in enumerate(self.echoes, 1):
            rounds, into_round = divmod(echoes + length, length)
            if rounds >= WARN_AT_ROUNDS:
                return Verdict() if into_round else _judge(self.recent[:length], rounds)
        return Verdict()


def _judge(cycle: list[_Step], rounds: int) -> Verdict:
    if any(step.waited for step in cycle):
        return Verdict()  # Polling: to wait for a server is to fail the same way until it is up.
    if not any(step.failed for step in cycle):
        # It may yet be polling, so it is told ever less often: at 3 rounds, 6, 12 and so on.
        due = rounds % WARN_AT_ROUNDS == 0 and (rounds // WARN_AT_ROUNDS).bit_count() == 1
        return Verdict(warning=UNCHANGED.format(rounds) if due else None)
    return Verdict(ending=ENDING.format(rounds)) if rounds >= END_AT_ROUNDS else Verdict(warning=FAILING.format(rounds))


def _step(calls: list[FinishedCall]) -> _Step:
    parts = sorted(
        digest(*map(clean, (call.tool, json.dumps(_parsed(call), sort_keys=True), call.content))) for call in calls
    )
    failed = any(call.outcome in ("error", "denied") for call in calls)
    return _Step(digest=digest(*parts), failed=failed, waited=any(map(_waits, calls)))


def _waits(call: FinishedCall) -> bool:
    match call.tool, _parsed(call):
        case "sleep", {"seconds": seconds}:
            return call.outcome == "ok" and seconds not in (0, "0")
        case "shell", {"command": str(command)}:
            return call.outcome != "denied" and bool(_SLEEPS.search(command))
    return False


def _parsed(call: FinishedCall) -> object:
    with suppress(ValueError, RecursionError):
        return json.loads(call.arguments)
    return call.arguments
