"""One step: a model call and the tool calls that it asks for. Its fields are the turn's checkpoint."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress

from temporalio import workflow
from temporalio.exceptions import ActivityError

from perdure.types.payloads import Call, CallResult, Compaction, ModelCall, Pause, Progress, Reply, Trouble
from perdure.workflows import children, effects, rules
from perdure.workflows.controls import Controls

SIDE_BY_SIDE = 16
MAX_OVERFLOWS = 2


class Step:
    def __init__(self, progress: Progress, controls: Controls) -> None:
        self.iteration = progress.iteration
        self.reply: Reply | None = None
        self.results: dict[str, CallResult] = {}
        self._progress = progress
        self._controls = controls

    async def ask_model(self) -> Reply | None:
        """The model's reply, after any compaction and any pause that it takes. None if the turn only compacts."""
        progress, overflows = self._progress, 0
        call = ModelCall(iteration=self.iteration, note=progress.note)
        must_compact = progress.only_compacts or rules.is_crowded(progress)
        while must_compact or not (self.reply or progress.only_compacts):
            await self._controls.proceed()
            self._controls.display.show("running", "compacting" if must_compact else "asking the model")
            try:
                if must_compact:
                    must_compact = not await effects.summarise(Compaction(**dict(call), window=progress.window))
                else:
                    self.reply = await effects.call_model(call)
            except ActivityError as error:
                trouble = effects.trouble(error)
                if trouble and trouble.kind == "overflow" and overflows < MAX_OVERFLOWS:
                    overflows, must_compact = overflows + 1, True
                    progress.window = trouble.window or progress.window
                elif trouble and (pause := self._pause_for(trouble)):
                    await self._controls.pause(pause)
                else:
                    raise
        return self.reply

    async def run_tools(self, calls: list[Call]) -> list[CallResult]:
        for batch in _batches(calls):
            await self._controls.proceed()
            if batch[0].needs_approval:
                await self._await_approval(batch[0])
            self._controls.display.show("running", ", ".join(map(effects.label, batch)))
            await asyncio.gather(*map(self._run, batch))
        return [self.results[call.key] for call in calls]

    async def _run(self, call: Call) -> None:
        if call.kind == "sleep":
            self.results[call.key] = await self._sleep(call)
        elif call.kind == "delegate":
            self.results[call.key] = await children.delegate(call, self._controls)
        else:
            self.results[call.key] = await effects.run_tool(call)

    async def _await_approval(self, call: Call) -> None:
        controls = self._controls
        controls.asking = call.key
        while not await effects.ask_approval(call, controls.answers.get(call.key)):
            controls.has_slot = False
            controls.display.show("waiting", f"for the approval of {effects.label(call)}")
            await workflow.wait_condition(lambda: call.key in controls.answers or controls.shutting_down)
            await controls.honour_shutdown()
        controls.asking = None
        await controls.proceed()

    async def _sleep(self, call: Call) -> CallResult:
        controls = self._controls
        while True:
            controls.woken = controls.has_slot = False
            left = await effects.nap(call)
            if isinstance(left, CallResult):
                return left
            with suppress(TimeoutError):
                await workflow.wait_condition(
                    lambda: controls.woken or controls.shutting_down, timeout=left, timeout_summary=effects.label(call)
                )
            await controls.honour_shutdown()

    def _pause_for(self, trouble: Trouble) -> Pause | None:
        """None where nobody can mend it. A compaction on request fails, so as not to block its conversation."""
        if trouble.kind == "overflow" or trouble.kind == "rejected":
            return None
        if trouble.kind == "compaction" and self._progress.only_compacts:
            return None
        wait = self._progress.limits.retry_paused_after * workflow.random().uniform(0.75, 1.25)
        return Pause(
            reason=trouble.kind, error=trouble.message, retry_after=wait if trouble.kind == "provider" else None
        )


def _batches(calls: list[Call]) -> Iterator[list[Call]]:
    """Neighbours that only read run side by side. Any other call runs alone, in its place."""
    batch: list[Call] = []
    for call in calls:
        if batch and not (_shares(call) and _shares(batch[0]) and len(batch) < SIDE_BY_SIDE):
            yield batch
            batch = []
        batch.append(call)
    if batch:
        yield batch


def _shares(call: Call) -> bool:
    return call.kind in ("read", "delegate") and not call.needs_approval
