"""The checkpoint: all that a turn needs in order to take its next step. It is pure, and is told the time."""

import random
from itertools import takewhile

from pydantic import BaseModel, Field

from perdure.types.agents import GIVE_UP
from perdure.types.messages import Message
from perdure.types.payloads import (
    CROWDED,
    BeginReply,
    CheckRequest,
    CheckResult,
    Draft,
    Ending,
    Failure,
    ModelCall,
    ModelResult,
    PinnedLimits,
    Report,
    ReportReply,
    StartingPoint,
    ToolRequest,
)
from perdure.types.steps import Call, CallResult, NewMessage, Steering, Step
from perdure.types.turns import PauseReason
from perdure.types.waits import MAX_EARLY_ANSWERS, OpenWait, Resolution
from perdure.workflows import rules

SIDE_BY_SIDE = 16
MAX_OVERFLOWS = 2
MAX_UNKNOWN_OUTCOMES = 3
TOO_MANY_UNKNOWN = (
    f"{MAX_UNKNOWN_OUTCOMES} tool calls have an unknown outcome; a tool may be killing its worker. "
    "Check what they did, then retry the turn."
)


class Waits(BaseModel):
    """An answer is first offered, by a signal or a deadline. It settles its wait once the store has it on record.

    So an answer that a client gave while no worker was up cannot lose to a signal that came later.
    """

    open: dict[str, OpenWait] = {}
    offered: dict[str, Resolution] = {}

    def add(self, wait: OpenWait) -> None:
        self.open[wait.key] = wait

    def of(self, kind: str) -> list[OpenWait]:
        return [wait for wait in self.open.values() if wait.kind == kind]

    def offer(self, answer: Resolution) -> None:
        self.offered.setdefault(answer.key, answer)
        for key in [key for key in self.offered if key not in self.open][:-MAX_EARLY_ANSWERS]:
            del self.offered[key]

    def answers(self, now: float) -> list[Resolution]:
        """Return what is on offer for the open waits."""
        for wait in self.open.values():
            if wait.deadline is not None and wait.deadline <= now:
                self.offer(Resolution(key=wait.key, expired=True))
        return [self.offered[key] for key in self.open if key in self.offered]

    def close(self, key: str) -> OpenWait | None:
        self.offered.pop(key, None)
        return self.open.pop(key, None)

    def seconds_left(self, now: float) -> float | None:
        """Return the time until the first deadline."""
        return min((max(wait.deadline - now, 0.001) for wait in self.open.values() if wait.deadline), default=None)


class TurnState(BaseModel, extra="allow"):
    conversation_id: str = ""
    searchable: bool = False
    start: StartingPoint | None = None
    """The pinned plan and budgets. None until the turn has had its conversation and a slot."""
    model: str | None = None
    """Set where an operator has replaced the plan's."""
    deadline: float | None = None

    step: Step = Field(default_factory=Step)
    answer: list[str] = []
    ending: Ending | None = None

    fallback: str | None = None
    window: int | None = None
    """The model's, as its endpoint has told it or an overflow has shown it. Until then, the plan's counts."""
    draft: Draft | None = None
    overflows: int = 0
    streaks: rules.Streaks = Field(default_factory=rules.Streaks)
    checks: rules.Checks | None = None
    """None until the turn's check, if it has one, is known to be able to run."""
    unknown_outcomes: int = 0
    children: int = 0

    waits: Waits = Field(default_factory=Waits)
    has_slot: bool = False
    shutting_down: bool = False
    shutdowns: int = 0
    pauses: int | None = None
    """These two number its pauses, so that a workflow task that is done again reports the same one."""
    approved: dict[str, Resolution] = {}
    always: dict[str, Resolution] = {}
    """By tool, the answers that hold for the rest of the turn."""
    decided: list[tuple[Call, CallResult]] = []
    steering: list[Steering] = []
    steer_signals: int = 0

    @property
    def pinned(self) -> StartingPoint:
        assert self.start
        return self.start

    def begin(self, beginning: BeginReply, now: float) -> None:
        self.conversation_id, self.searchable = beginning.conversation_id, beginning.searchable
        self.pauses = 0 if beginning.counts_pauses else None
        if beginning.taken_over:
            carried = self.model_validate(beginning.taken_over)
            carried.waits.offered = self.waits.offered
            for name in carried.model_fields_set:
                setattr(self, name, getattr(carried, name))
        early, self.steering = self.steering, list(beginning.steering)
        for message in early:
            self.steer(message)
        self.hear(beginning.standing, now)

    # The model.

    def ask(self) -> ModelCall:
        return ModelCall(
            plan=self.pinned.plan,
            model=self.model or self.pinned.model,
            fallback=self.fallback,
            step=self.step,
            steering=list(self.steering),
            draft=self.draft,
            window=self.window,
        )

    def take(self, result: ModelResult) -> None:
        self.step, self.draft, self.window = result.step, result.draft, self.window or result.window
        self.steering = [message for message in self.steering if message.id not in result.seen]
        if self.pinned.only_compacts and not self.draft:
            self.ending = Ending(reason="completed")

    def fail(self, failure: Failure, now: float) -> None:
        """Compact, fall back or pause where that can help, and otherwise end."""
        kind = failure.kind
        if kind == "overflow" and self.overflows < MAX_OVERFLOWS:
            self.overflows, self.window = self.overflows + 1, failure.window or self.window
            self._compact()
        elif failure.fallback:
            self.fallback = failure.fallback
        elif kind == "refused" or kind == "limit":
            self.ending = Ending(reason=kind, error=failure.message)
        # A compaction on request fails, so as not to block its conversation.
        elif kind == "overflow" or kind == "rejected" or (kind == "compaction" and self.pinned.only_compacts):
            self.ending = Ending(reason="failed", error=failure.message)
        else:
            tries_again = kind in ("provider", "tool_changed", "hook") or (
                kind not in ("internal", "budget") and self.fallback is not None
            )
            delay = self.pinned.limits.retry_paused_after * random.Random(now).uniform(0.75, 1.25) if tries_again else 0
            self.fallback = None
            self.pause(kind, failure.message, now, delay or failure.retry_after or 0)

    # The tools.

    def next_calls(self, now: float) -> list[ToolRequest]:
        """Return what may start now. Neighbours that only read run side by side, and any other call alone."""
        first = self.step.pending[0]
        if first.approval and first.key not in self.approved:
            self._ask_approval(first, now)
            return []
        batch = list(takewhile(_only_reads, self.step.pending[:SIDE_BY_SIDE])) or [first]
        room = self.pinned.limits.max_children - self.children
        delegating = min(sum(call.kind == "delegate" for call in self.step.pending), max(room, 1))
        limits = rules.share(self.pinned.limits, self.step.spent, delegating) if delegating else None
        return [order for call in batch if (order := self._order(call, limits))]

    def record(self, call: Call, outcome: CallResult | OpenWait | Call) -> None:
        """Take in a call's result, the wait that it has opened, or the call itself as a worker has reviewed it."""
        if isinstance(outcome, CallResult):
            self.step = self.step.model_copy(update={"results": self.step.results | {call.key: outcome}})
        elif isinstance(outcome, OpenWait):
            self.waits.add(outcome)
        elif reply := self.step.reply:
            calls = [outcome if each.key == call.key else each for each in reply.calls]
            self.step = self.step.model_copy(update={"reply": reply.model_copy(update={"calls": calls})})

    def finish_step(self, now: float) -> None:
        """Every call has its result: end the turn, or make ready for the next model call."""
        if (reason := self._given_up) is not None:
            self.ending = Ending(reason="blocked", error=f"The model gave up: {reason}")
        elif self.step.has_answer:
            self.ending = self._completion
        elif isinstance(verdict := self.streaks.judge(self.step), Ending):
            self.ending = verdict
        elif ending := rules.over_budget(self.pinned.limits, self.step, self.checks):
            self.ending = ending
        else:
            self._next_step(verdict, now)

    def _next_step(self, note: str | None, now: float) -> None:
        step, message = self.step, Message(role="user", content=note or "", hooked=self.pinned.has_hooks)
        self.answer = self._completion.answer if step.reply and step.reply.cut_off else []
        self.step = step.following(*[NewMessage(message=message)] * bool(note))
        self.approved, self.overflows, self.fallback = {}, 0, None
        self._compact_if_crowded()
        self.unknown_outcomes += sum(result.outcome == "unknown" for result in step.results.values())
        if self.unknown_outcomes >= MAX_UNKNOWN_OUTCOMES:
            self.unknown_outcomes = 0
            self.pause("unknown_outcome", TOO_MANY_UNKNOWN, now)

    @property
    def _completion(self) -> Ending:
        step, reply = self.step, self.step.reply
        assert reply
        said = [*self.answer, step.head] if step.head and reply.text.strip() else self.answer
        return Ending(reason="completed", answer=said, output=reply.output)

    # The check.

    @property
    def must_check(self) -> bool:
        """A check is prepared before the first model call, and then judges each answer."""
        has_answer = not self.step.pending and self.step.has_answer and self._given_up is None
        return bool(self.pinned.has_check) and (self.checks is None or has_answer)

    def to_check(self) -> CheckRequest:
        answer, output, step = self._completion.answer, self._completion.output, self.step
        return CheckRequest(plan=self.pinned.plan, ask=step.asks, step=step.iteration + 1, answer=answer, output=output)

    def judge(self, result: CheckResult, now: float) -> None:
        """A failure is the next message even if the turn ends here, so that a retry begins from it."""
        assert self.checks
        if result.check.passed:
            self.ending = self._completion
            return
        limits, step = self.pinned.limits, self.step
        self.ending = self.checks.judge(result, limits, step) or rules.over_budget(limits, step, self.checks)
        self.streaks = rules.Streaks()
        self._next_step(rules.NOT_DONE.format(result.check.output), now)

    @property
    def _given_up(self) -> str | None:
        results = (self.step.results.get(call.key) for call in self.step.calls if self.checks and call.tool == GIVE_UP)
        return next((result.content for result in results if result and result.outcome == "ok"), None)

    # Waiting.

    def must_wait(self, now: float) -> bool:
        """A shutdown takes over any other pause. Children are calls in flight, and pause by themselves."""
        paused = any(wait.reason == "shutdown" for wait in self.waits.of("pause"))
        if self.shutting_down and not paused and not self.waits.of("child"):
            self.pause("shutdown", None, now)
        return bool(self.waits.open or self.decided or not self.has_slot)

    def report(self, now: float) -> Report:
        for wait in self.waits.of("sleep") if self.steering else ():
            self.waits.offer(Resolution(key=wait.key))
        waits, answers = list(self.waits.open.values()), self.waits.answers(now)
        return Report(waits=waits, answers=answers, decided=list(self.decided), needs_start=self.start is None)

    def hear(self, standing: ReportReply, now: float) -> None:
        if standing.results:
            self.step = self.step.model_copy(update={"results": self.step.results | standing.results})
        self.has_slot, self.decided = standing.has_slot, []
        if standing.start and self.start is None:
            self.start, seconds = standing.start, standing.start.limits.max_seconds
            self.deadline = self.deadline or (now + seconds if seconds else None)
            self.step = self.step if self.step.asks else standing.start.step
            self._compact_if_crowded()
        for notice in standing.notices:
            self.steer(notice)
        for answer in standing.answers:
            is_news = answer.key not in self.waits.offered
            if wait := self.waits.close(answer.key):
                self.shutting_down &= not (is_news and wait.kind == "pause")  # its `resume` signal is on the way
                self._settle(wait, answer, now)

    def pause(self, reason: PauseReason, error: str | None, now: float, delay: float = 0) -> None:
        for wait in self.waits.of("pause"):
            self.waits.close(wait.key)
        if self.pauses is None:
            key = f"pause-{reason}-{now:.6f}"
        else:
            self.pauses += reason != "shutdown"
            key = f"pause-{reason}-{self.shutdowns}-{self.pauses}"
        deadline, step = now + delay if delay else None, self.step.iteration
        self.waits.add(
            OpenWait(key=key, kind="pause", since=now, deadline=deadline, reason=reason, text=error, iteration=step)
        )

    def resume(self, model: str | None) -> None:
        self.shutting_down = False
        self._change_model(model)
        for wait in self.waits.of("pause"):
            self.waits.offer(Resolution(key=wait.key))

    def steer(self, message: Steering) -> None:
        if all(message.id != each.id for each in self.steering):
            self.steering.append(message)

    def _ask_approval(self, call: Call, now: float) -> None:
        deadline = now + call.approval_timeout if call.approval_timeout else None
        answer = None if call.concern == "repeat" else self.always.get(call.likeness)
        wait = OpenWait(key=call.key, kind="approval", since=now, deadline=deadline, call=call)
        if answer and not (answer.approved and call.approval == "operator"):  # an operator's is never waived
            self._settle(wait, answer, now)
        else:
            self.waits.add(wait)

    def _order(self, call: Call, limits: PinnedLimits | None) -> ToolRequest | None:
        refusal, most = call.refusal, self.pinned.limits.max_children
        if call.kind == "delegate" and self.children >= most:
            refusal = f"A turn may delegate at most {most} tasks. Do the rest yourself."
        elif call.kind == "delegate" and limits is None:
            refusal = "The turn's budget is used up, so this task was not delegated."
        if refusal or call.kind == "answer":
            self._decide(
                call, CallResult(content=refusal or "The answer is valid.", outcome="error" if refusal else "ok")
            )
            return None
        order = ToolRequest(plan=self.pinned.plan, call=call)
        if (answer := self.approved.get(call.key)) and answer.arguments:
            edited = call.model_copy(update={"arguments": answer.arguments, "whole": answer.whole})
            order = ToolRequest(plan=order.plan, call=edited, edited=True)
        if call.kind != "delegate":
            return order
        self.children += 1
        return order.model_copy(update={"model": self.model or self.pinned.model, "limits": limits})

    def _settle(self, wait: OpenWait, answer: Resolution, now: float) -> None:
        if wait.call is None:
            self._change_model(answer.model)
        elif wait.takes_value and answer.result and (self.pinned.has_hooks or wait.goes_on):
            return  # the call is still pending, and a worker passes the value to the hooks or to the tool
        elif result := _result_of(wait, answer, now):
            self._decide(wait.call, result, is_ours=result is not answer.result)
        else:
            self.approved[wait.key] = answer
        if wait.call and answer.always:
            self.always[wait.call.likeness] = answer.model_copy(update={"arguments": None, "whole": None})

    def _decide(self, call: Call, result: CallResult, *, is_ours: bool = True) -> None:
        """No hook is to see what perdure itself says of a call."""
        result = result.model_copy(update={"hooked": self.pinned.has_hooks}) if is_ours else result
        self.decided.append((call, result))
        self.record(call, result)

    def _change_model(self, model: str | None) -> None:
        if model:
            self.model, self.window = model, None

    def _compact_if_crowded(self) -> None:
        window = self.window or self.pinned.limits.context_tokens
        if self.step.reply is None and (self.pinned.only_compacts or self.step.context_tokens > CROWDED * window):
            self._compact()

    def _compact(self) -> None:
        self.draft = Draft(window=self.window or self.pinned.limits.context_tokens)


def _only_reads(call: Call) -> bool:
    return call.kind in ("read", "delegate", "answer") and not call.approval


def _result_of(wait: OpenWait, answer: Resolution, now: float) -> CallResult | None:
    """Return what the model is told about the call that waited. None if the call may now run."""
    waited = f"{(wait.deadline if answer.expired and wait.deadline else now) - wait.since:.0f} s"
    if wait.kind == "sleep":
        return CallResult(content=f"Slept for {waited}." if answer.expired else f"A message woke you after {waited}.")
    if answer.expired and wait.kind == "approval":
        told = f"Nobody answered the request to approve this call within {waited}, so it did not run."
        return CallResult(content=told, outcome="error")
    if answer.expired:
        told = f"No answer came within {waited}: the wait timed out. What the call had started may have taken effect."
        return CallResult(content=told, outcome="error")
    if wait.kind == "approval" and not answer.approved:
        reason = f" Reason: {answer.reason}" if answer.reason else ""
        return CallResult(content=f"The user denied this call, so it did not run.{reason}", outcome="denied")
    return answer.result
