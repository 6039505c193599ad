"""One turn: ask the model, run the tools that it asks for, and go round until it answers."""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, TypeVar

from pydantic import ValidationError
from temporalio import workflow
from temporalio.exceptions import ApplicationError, FailureError

from perdure.types.payloads import ApproveSignal, Ending, Outcome, Pause, Progress, Steer, TurnInput, checkpoint
from perdure.types.turns import Checkpoint
from perdure.workflows import effects, rules
from perdure.workflows.controls import Controls
from perdure.workflows.step import Step

_T = TypeVar("_T")


# Not sandboxed: importing this package anew for each run would cost more than a step. The import contracts keep I/O
# out of it, and the replay tests keep it deterministic.
@workflow.defn(name="Turn", sandboxed=False, failure_exception_types=[ValidationError])
class Turn:
    def __init__(self) -> None:
        self._controls = Controls()
        self._progress: Progress | None = None
        self._step: Step | None = None
        self._cancelled = False

    async def _loop(self, progress: Progress) -> Ending | None:
        """Work until the turn has an ending, or (None) until this run's history is long enough."""
        while self._controls.shutting_down or not workflow.info().is_continue_as_new_suggested():
            self._step = step = Step(progress, self._controls)
            reply = await step.ask_model()
            results = await step.run_tools(reply.calls) if reply else []
            await self._controls.honour_shutdown()
            if ending := rules.judge(progress, reply, results):
                return ending
            if progress.unknown_outcomes >= rules.MAX_UNKNOWN_OUTCOMES:
                await self._controls.pause(Pause(reason="unknown_outcome", error=rules.TOO_MANY_UNKNOWN))
                progress.unknown_outcomes = 0
        return None

    @workflow.run
    async def run(self, input: TurnInput) -> Outcome:
        try:
            self._progress = progress = await self._see_through(self._begin(input))
            ending = await self._work(progress)
        except FailureError as error:
            ending = Ending(reason="failed", error=effects.reason(error))
        if ending is None:
            workflow.continue_as_new(input.model_copy(update={"progress": self._progress}))
        return await self._end(ending)

    @workflow.signal
    def stop(self) -> None:
        """End the turn now, and keep its work."""
        self._controls.stopping = True

    @workflow.signal
    def shutdown(self) -> None:
        """Start nothing new, and pause once what is running has finished."""
        self._controls.shutting_down = True
        self._controls.for_children.append(("shutdown", []))

    @workflow.signal
    def resume(self) -> None:
        """Go on after any pause."""
        self._controls.shutting_down = False
        self._controls.resumes += 1
        self._controls.for_children.append(("resume", []))

    @workflow.signal
    def approve(self, answer: ApproveSignal = ApproveSignal()) -> None:  # noqa: B008
        """Answer an approval."""
        # With no id and no question, the answer is dropped: it must not approve a call that nobody has seen.
        if key := answer.id or self._controls.asking:
            self._controls.answers.setdefault(key, answer)
        if answer.id:
            self._controls.for_children.append(("approve", [answer]))

    @workflow.signal
    async def steer(self, message: Steer | str) -> None:
        """Give the model a message at its next step."""
        await workflow.wait_condition(lambda: self._progress is not None)
        assert self._progress is not None
        # Numbered, so that a reset which applies this signal again does not deliver it again.
        self._progress.steers += 1
        text = message if isinstance(message, str) else message.message
        with suppress(FailureError):  # a blank or oversized message; the history shows why
            await effects.steer(Steer(message=text, id=str(self._progress.steers)))
        self._controls.woken = True

    @workflow.signal
    def wake(self) -> None:
        """A hint that the store has something for this turn: a slot, or a message."""
        self._controls.woken = True

    @workflow.query
    def checkpoint(self) -> Checkpoint | None:
        """How far the turn has got; None once it has ended."""
        if self._controls.ended:
            return None
        step = self._step
        return checkpoint(step.iteration, step.reply, step.results) if step else Checkpoint()

    async def _begin(self, input: TurnInput) -> Progress:
        progress = input.progress
        if progress is None:
            beginning = await effects.begin(input)
            progress, self._controls.has_slot = beginning.progress, beginning.has_slot
        self._controls.display.adopt(progress)
        return progress

    async def _work(self, progress: Progress) -> Ending | None:
        """Run the loop until it is done, a stop comes or time is up. Nothing waits for the calls in flight."""
        loop = asyncio.create_task(self._loop(progress))
        loop.add_done_callback(lambda task: task.cancelled() or task.exception())
        try:
            if progress.deadline is None:  # time in the queue is not the turn's own
                await workflow.wait_condition(lambda: self._controls.stopping or self._controls.has_slot or loop.done())
            await workflow.wait_condition(
                lambda: self._controls.stopping or (loop.done() and workflow.all_handlers_finished()),
                timeout=rules.seconds_left(progress, workflow.time()),
                timeout_summary="time budget",
            )
        except TimeoutError:
            return rules.out_of_time(progress)
        except asyncio.CancelledError:
            self._controls.stopping = self._cancelled = True
        finally:
            loop.cancel()
        if self._controls.stopping:
            return Ending(reason="stopped")
        # Signals do not cross to a new run, so one that came after the loop's last look is honoured here.
        if loop.result() is None and self._controls.shutting_down:
            return await self._work(progress)
        return loop.result()

    async def _end(self, ending: Ending) -> Outcome:
        try:
            outcome = await self._see_through(effects.end(ending))
        except FailureError:  # the store never accepted this turn, or has deleted it
            raise ApplicationError(ending.error or "The turn was deleted.", non_retryable=True) from None
        self._controls.ended = True
        self._controls.display.show(Ending(reason=outcome.end_reason).status, outcome.error or outcome.end_reason)
        await workflow.wait_condition(lambda: workflow.all_handlers_finished() or self._progress is None)
        if self._cancelled:
            raise asyncio.CancelledError
        if outcome.end_reason == "failed":
            raise ApplicationError(outcome.error or "The turn failed.", outcome, type="TurnFailed", non_retryable=True)
        return outcome

    async def _see_through(self, work: Coroutine[Any, Any, _T]) -> _T:
        """Finish `work` even if the workflow is cancelled meanwhile, which counts as a stop."""
        task = asyncio.create_task(work)
        while not task.done():
            try:
                await workflow.wait_condition(task.done)
            except asyncio.CancelledError:
                self._controls.stopping = self._cancelled = True
        return task.result()
