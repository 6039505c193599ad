"""When a turn must end, and what it tells the model on the way."""

from pydantic import BaseModel

from perdure.text import digest
from perdure.types.messages import Usage
from perdure.types.payloads import Ending, Limits
from perdure.types.steps import Step

MAX_CUT_OFFS = 3
MAX_EMPTY_REPLIES = 2
WARN_AT_REPEATS = 3
MAX_REPEATS = 5

CONTINUE = (
    "[perdure] Your reply was cut off at the length limit, and no tool call in it ran. "
    "Continue exactly where it stopped, and make any tool call again, smaller."
)
REPEATING = (
    "[perdure] The same call has now failed the same way several times. Try something else, or say what blocks you."
)


class Streaks(BaseModel):
    """The signs of a model that is stuck."""

    cut_offs: int = 0
    empty_replies: int = 0
    last_failure: str | None = None
    repeats: int = 0

    def judge(self, step: Step) -> Ending | str | None:
        """Count a finished step that gave no answer. Gives the turn's ending, or a note for the model."""
        cut_off = bool(step.reply and step.reply.cut_off)
        self.cut_offs = self.cut_offs + 1 if cut_off else 0
        self.empty_replies = 0 if step.calls or cut_off else self.empty_replies + 1
        failure = _failure(step)
        self.repeats = 0 if failure is None else self.repeats + 1 if failure == self.last_failure else 1
        self.last_failure = failure
        if self.empty_replies > MAX_EMPTY_REPLIES:
            return Ending(reason="no_output", error=f"The model gave {self.empty_replies} empty replies in a row.")
        if self.cut_offs > MAX_CUT_OFFS:
            return Ending(reason="limit", error="The model's replies keep being cut off. Raise max_output_tokens.")
        if self.repeats >= MAX_REPEATS:
            return Ending(reason="limit", error=f"The model made the same failing call {MAX_REPEATS} times in a row.")
        return CONTINUE if cut_off else REPEATING if self.repeats >= WARN_AT_REPEATS else None


def over_budget(limits: Limits, step: Step) -> Ending | None:
    if limits.max_steps and step.iteration + 1 >= limits.max_steps:
        return _limit(f"{limits.max_steps} step{'s' * (limits.max_steps > 1)}", "--max-steps")
    if limits.max_tokens and step.spent.total >= limits.max_tokens:
        return _limit(f"{limits.max_tokens:,} tokens", "--max-tokens")
    return None


def share(limits: Limits, spent: Usage, children: int) -> Limits | None:
    """The limits of each of these children, which run at once. None if too little is left to share."""
    tokens = (limits.max_tokens - spent.total) // children if limits.max_tokens else 0
    return None if limits.max_tokens and tokens <= 0 else limits.model_copy(update={"max_tokens": tokens})


def out_of_time(limits: Limits) -> Ending:
    return _limit(f"{limits.max_seconds:g} s", "--max-seconds")


def _failure(step: Step) -> str | None:
    """A name for a step in which every call failed, the same for the same calls with the same results."""
    results = [step.results[call.key] for call in step.calls]
    if not results or any(result.outcome not in ("error", "denied") for result in results):
        return None
    return digest(*(f"{call.tool} {call.arguments}" for call in step.calls), *(result.content for result in results))


def _limit(budget: str, flag: str) -> Ending:
    error = f"The turn reached its limit of {budget}. Its work is kept: `perdure turns retry {flag} N` carries on."
    return Ending(reason="limit", error=error)
