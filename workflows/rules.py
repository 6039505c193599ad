"""When a turn must end, and what it tells the model on the way."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from pydantic import BaseModel, Field

from perdure.text import clean, digest
from perdure.types.messages import Usage
from perdure.types.payloads import CheckResult, Ending, PinnedLimits, at_limit
from perdure.types.steps import Step

MAX_CUT_OFFS = 3
MAX_EMPTY_REPLIES = 2
MAX_WRONG_ANSWERS = 3
LONGEST_CYCLE = 6
WARN_AT_ROUNDS = 3
END_AT_ROUNDS = 5
MAX_IDLE_ROUNDS = 3

CONTINUE = (
    "[perdure] Your reply was cut off at the length limit, and no tool call in it ran. "
    "Continue exactly where it stopped, and make any tool call again, smaller."
)
PREMATURE = "[perdure] Another call of that reply failed, so its answer was not taken. Give one when you are done."
FAILING = "[perdure] The same calls have now failed the same way {} times. Try something else, or say what blocks you."
UNCHANGED = (
    "[perdure] You have made the same calls {} times, with the same results. Use what you have, or try something else. "
    "If you are waiting for a change, sleep between the calls."
)
NOT_DONE = (
    "[perdure] The task is not done: its check failed.\n\n{}\n\n"
    "Mend the cause, without weakening the check, and then answer again. If that cannot be done, call give_up."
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
    """Notices that the model goes in circles: the same few steps, with the same results, over and over."""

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


class Streaks(BaseModel):
    """The signs of a model that is stuck."""

    cut_offs: int = 0
    empty_replies: int = 0
    wrong_answers: int = 0
    cycles: Cycles = Field(default_factory=Cycles)

    def judge(self, step: Step) -> Ending | str | None:
        """Count a finished step that gave no answer. Return the turn's ending, or a note for the model."""
        assert step.reply
        cut_off, wrong = step.reply.cut_off, step.reply.wrong
        self.wrong_answers += bool(wrong)
        self.cut_offs = self.cut_offs + 1 if cut_off else 0
        self.empty_replies = 0 if step.calls or cut_off or wrong else self.empty_replies + 1
        results = [(call, step.results[call.key]) for call in step.calls]
        circling = self.cycles.take([(call.tool, call.arguments, each.content, each.outcome) for call, each in results])
        if self.empty_replies > MAX_EMPTY_REPLIES:
            return Ending(reason="no_output", error=f"The model gave {self.empty_replies} empty replies in a row.")
        if self.wrong_answers > MAX_WRONG_ANSWERS:
            return Ending(reason="no_output", error=f"The model gave {self.wrong_answers} invalid answers. {wrong}")
        if self.cut_offs > MAX_CUT_OFFS:
            return Ending(reason="limit", error="The model's replies keep being cut off. Raise max_output_tokens.")
        if circling.ending:
            return Ending(reason="limit", error=circling.ending)
        if wrong and not step.calls:
            return f"[perdure] {wrong}"
        return CONTINUE if cut_off else PREMATURE if step.reply.output else circling.warning


class Checks(BaseModel):
    """Whether a turn's checks are making progress."""

    idle_rounds: int = 0
    renewed_at: int = 0
    """How many steps had been taken when a check last found new work."""

    def judge(self, result: CheckResult, limits: PinnedLimits, step: Step) -> Ending | None:
        """Count a failed check. Return the turn's ending, if it is not to try again."""
        self.idle_rounds = self.idle_rounds + 1 if result.is_idle else 0
        if limits.renews_steps and not result.is_idle:
            self.renewed_at = step.iteration + 1
        if self.idle_rounds >= MAX_IDLE_ROUNDS:
            why = f"The check failed, and {self.idle_rounds} rounds in a row changed nothing."
        elif limits.max_checks and (failures := result.check.attempts) >= limits.max_checks:
            why = f"The check failed {failures} time{'s' * (failures > 1)}."
        else:
            return None
        return Ending(reason="check_failed", error=f"{why} The work is kept: `perdure turns retry` carries on.")


def over_budget(limits: PinnedLimits, step: Step, checks: Checks | None = None) -> Ending | None:
    error = limits.reached(step.spent)
    if limits.max_steps and step.iteration + 1 - (checks.renewed_at if checks else 0) >= limits.max_steps:
        error = at_limit(f"{limits.max_steps} step{'s' * (limits.max_steps > 1)}", "--max-steps")
    return Ending(reason="limit", error=error) if error else None


def share(limits: PinnedLimits, spent: Usage, children: int) -> PinnedLimits | None:
    """Return the limits of each of these children, which run at once. None if too little is left to share."""
    tokens = (limits.max_tokens - spent.total) // children if limits.max_tokens else 0
    cost = (limits.max_cost - (spent.cost or 0)) / children if limits.max_cost else 0
    if (limits.max_tokens and tokens <= 0) or (limits.max_cost and cost <= 0):
        return None
    return limits.model_copy(update={"max_tokens": tokens, "max_cost": cost})


def out_of_time(limits: PinnedLimits) -> Ending:
    return Ending(reason="limit", error=at_limit(f"{limits.max_seconds:g} s", "--max-seconds"))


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
