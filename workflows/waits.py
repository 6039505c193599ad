"""The one mechanism for waiting on something outside: an approval, an answer, a timer, a child or a resume."""

from pydantic import BaseModel

from perdure.types.steps import CallResult
from perdure.types.waits import MAX_EARLY_ANSWERS, OpenWait, Resolution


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
        """What is on offer for the open waits."""
        for wait in self.open.values():
            if wait.deadline is not None and wait.deadline <= now:
                self.offer(Resolution(key=wait.key, expired=True))
        return [self.offered[key] for key in self.open if key in self.offered]

    def close(self, key: str) -> OpenWait | None:
        self.offered.pop(key, None)
        return self.open.pop(key, None)

    def seconds_left(self, now: float) -> float | None:
        """Until the first deadline."""
        return min((max(wait.deadline - now, 0.001) for wait in self.open.values() if wait.deadline), default=None)


def result_of(wait: OpenWait, answer: Resolution, now: float) -> CallResult | None:
    """What the model is told about the call that waited. None if the call may now run."""
    waited = f"{(wait.deadline if answer.expired and wait.deadline else now) - wait.since:.0f} s"
    if wait.kind == "sleep":
        return CallResult(content=f"Slept for {waited}." if answer.expired else f"A message woke you after {waited}.")
    if answer.expired and wait.kind == "approval":
        told = f"Nobody answered the request to approve this call within {waited}, so it did not run."
        return CallResult(content=told, outcome="error")
    if answer.expired:
        told = f"No answer came within {waited}: the wait timed out. What the call had started was not undone."
        return CallResult(content=told, outcome="error")
    if wait.kind == "approval" and not answer.approved:
        reason = f" Reason: {answer.reason}" if answer.reason else ""
        return CallResult(content=f"The user denied this call, so it did not run.{reason}", outcome="denied")
    return answer.result
