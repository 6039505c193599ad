"""When a turn ends, and what it tells the model on the way. Pure functions of its progress."""

from perdure.types.payloads import CallResult, Ending, Progress, Reply
from perdure.workflows.cycles import Cycles

CROWDED = 0.8
MAX_CUT_OFFS = 3
MAX_EMPTY_REPLIES = 2
MAX_UNKNOWN_OUTCOMES = 3

CONTINUE = (
    "[perdure] Your reply was cut off at the length limit, and no tool call in it ran. "
    "Continue exactly where it stopped, and make any tool call again, smaller."
)
TOO_MANY_UNKNOWN = (
    f"{MAX_UNKNOWN_OUTCOMES} tool calls have an unknown outcome; a tool may be killing its worker. "
    "Check what they did, then retry the turn."
)


def judge(progress: Progress, reply: Reply | None, results: list[CallResult]) -> Ending | None:
    """Take in a finished step. The turn's ending, or None if it goes on."""
    if reply is None or (reply.text.strip() and not reply.calls and not reply.cut_off):
        return Ending(reason="completed")
    _count(progress, reply, results)
    cycles = Cycles.model_validate(progress.cycles)
    verdict = cycles.take(
        [(c.tool, c.arguments, r.content, r.outcome) for c, r in zip(reply.calls, results, strict=True)]
    )
    progress.cycles = cycles.model_dump()
    if verdict.ending:
        return Ending(reason="limit", error=verdict.ending)
    if ending := _over_a_limit(progress):
        return ending
    progress.iteration += 1
    progress.note = CONTINUE if reply.cut_off else verdict.warning
    return None


def is_crowded(progress: Progress) -> bool:
    return progress.context_tokens > CROWDED * progress.window


def seconds_left(progress: Progress, now: float) -> float | None:
    """The time budget starts to run at the first asking."""
    if not progress.limits.max_seconds:
        return None
    progress.deadline = progress.deadline or now + progress.limits.max_seconds
    return max(progress.deadline - now, 0.001)


def out_of_time(progress: Progress) -> Ending:
    return _limit(f"{progress.limits.max_seconds:g} s", "--max-seconds")


def _count(progress: Progress, reply: Reply, results: list[CallResult]) -> None:
    progress.tokens = reply.turn_tokens
    progress.context_tokens = reply.context_tokens + sum(result.length for result in results) // 4
    progress.cut_offs = progress.cut_offs + 1 if reply.cut_off else 0
    progress.empty_replies = 0 if reply.calls or reply.cut_off else progress.empty_replies + 1
    progress.unknown_outcomes += sum(result.outcome == "unknown" for result in results)


def _over_a_limit(progress: Progress) -> Ending | None:
    limits = progress.limits
    if progress.empty_replies > MAX_EMPTY_REPLIES:
        return Ending(reason="no_output", error=f"The model gave {progress.empty_replies} empty replies in a row.")
    if progress.cut_offs > MAX_CUT_OFFS:
        return Ending(reason="limit", error="The model's replies keep being cut off. Raise its limit in extra_body.")
    if limits.max_steps and progress.iteration + 1 >= limits.max_steps:
        return _limit(f"{limits.max_steps} step{'s' * (limits.max_steps > 1)}", "--max-steps")
    if limits.max_tokens and progress.tokens >= limits.max_tokens:
        return _limit(f"{limits.max_tokens:,} tokens", "--max-tokens")
    return None


def _limit(budget: str, flag: str) -> Ending:
    error = f"The turn reached its limit of {budget}. Its work is kept: `perdure turns retry {flag} N` carries on."
    return Ending(reason="limit", error=error)
