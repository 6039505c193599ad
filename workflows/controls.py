"""What signals have asked of a turn, and the waits that answer them. Signals only set these fields."""

from contextlib import suppress

from temporalio import workflow

from perdure.types.payloads import ApproveSignal, Pause
from perdure.workflows import effects
from perdure.workflows.display import Display


class Controls:
    def __init__(self) -> None:
        self.stopping = False
        self.shutting_down = False
        self.resumes = 0
        self.woken = False
        self.has_slot = False
        self.ended = False
        self.asking: str | None = None
        self.answers: dict[str, ApproveSignal] = {}
        self.for_children: list[tuple[str, list[object]]] = []
        self.display = Display()

    async def proceed(self) -> None:
        """Return when something new may start: no shutdown is in force, and the turn has a slot."""
        while True:
            await self.honour_shutdown()
            if self.has_slot:
                return
            # Cleared before the claim, so that a wake which overtakes its answer is not lost.
            self.woken = False
            self.has_slot = await effects.claim()
            if not self.has_slot:
                self.display.show("queued", "waiting for its conversation or for a slot")
                await workflow.wait_condition(lambda: self.woken or self.shutting_down)

    async def honour_shutdown(self) -> None:
        while self.shutting_down:
            await self.pause(Pause(reason="shutdown"))
        # A turn that is ending starts nothing, even if its cancellation is still on the way.
        if self.stopping:
            await workflow.wait_condition(lambda: False)

    async def pause(self, why: Pause) -> None:
        """Give up the slot until `resume`, or until it is time to try again. A shutdown takes over any other pause."""
        resumes = self.resumes
        self.has_slot = False
        await effects.pause(why)
        self.display.show("paused", f"{why.reason}. {why.error or ''}")
        with suppress(TimeoutError):
            await workflow.wait_condition(
                lambda: self.resumes > resumes or (self.shutting_down and why.reason != "shutdown"),
                timeout=why.retry_after,
                timeout_summary="try the model again",
            )
