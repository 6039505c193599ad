"""`run_tool`: one tool call, between the receipt that it started and the receipt of its result."""

import asyncio
import secrets
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from temporalio import activity

from perdure import metrics
from perdure.activities.attempts import again, attempting
from perdure.activities.services import Services
from perdure.activities.tool_output import ToolOutput
from perdure.store import Store, receipts, seen
from perdure.store.transaction import Sealed
from perdure.tools import Tool, ToolContext, TransientError
from perdure.types.events import custom
from perdure.types.messages import ToolResult
from perdure.types.payloads import Plan, ToolOrder
from perdure.types.steps import Call, CallResult

MAX_ATTEMPTS = 5


class ToolCalls:
    services: Services

    def __init__(self) -> None:
        self._running: dict[str, asyncio.Task[CallResult]] = {}
        self._late: set[asyncio.Task[None]] = set()

    @activity.defn
    async def run_tool(self, order: ToolOrder) -> CallResult:
        """The call runs in a task of its own. If Temporal gives up on this attempt, the next one joins that task."""
        async with attempting(self.services) as turn_id:
            call, plan = order.call, await self.services.plan(order.plan)
            task = self._running.get(call.key)
            if task is None:
                task = self._running[call.key] = asyncio.create_task(self._call(turn_id, plan, call))
                task.add_done_callback(lambda done: (self._running.pop(call.key), done.cancelled() or done.exception()))
            while True:
                try:
                    return await asyncio.shield(task)
                except asyncio.CancelledError:
                    details = activity.cancellation_details()
                    if task.done() or not (details and details.worker_shutdown):
                        raise

    async def finish(self) -> None:
        """Wait for the calls whose attempts Temporal gave up on. Each heeds the drain by itself."""
        await asyncio.gather(*self._running.values(), *self._late, return_exceptions=True)

    async def _call(self, turn_id: str, plan: Plan, call: Call) -> CallResult:
        services, tool = self.services, self.services.toolbox.get(call.tool)
        claim = (turn_id, call, services.worker_id, secrets.token_hex(8), _recovery(tool))
        while (permit := await services.store.persist(receipts.start, *claim)) is None:
            if activity.is_worker_shutdown():
                raise again("The worker is draining.", 0)
            await asyncio.sleep(0.25)
        if isinstance(permit, CallResult):
            return permit
        progress = ToolOutput(services.store.writer, turn_id, call.key, services.settings.secrets)
        try:
            gone = ToolResult(content=f"The tool {call.tool!r} is no longer available.", outcome="error")
            result = await self._supervise(tool, turn_id, plan, call, permit, progress) if tool else gone
        except TransientError as error:
            result = await self._retry_or_report(turn_id, call, error)
        finally:
            events = await progress.close()
        return await services.store.persist(receipts.finish, turn_id, call, result, events)

    async def _supervise(
        self, tool: Tool, turn_id: str, plan: Plan, call: Call, permit: receipts.Permit, progress: ToolOutput
    ) -> ToolResult:
        """Run the tool until it returns, the turn ends, or this worker has to leave it."""
        context = ToolContext(
            idempotency_key=call.key,
            turn_id=turn_id,
            conversation_id=plan.conversation_id,
            metadata=plan.metadata,
            workspace=Path(plan.workspace),
            settings=self.services.settings,
            progress=progress,
            stopping=threading.Event(),
            resumed=permit.resumed,
            seen=_Seen(self.services.store, f"/{turn_id}" if plan.ephemeral else plan.conversation_id),
            on_late=lambda result: self._record_late(turn_id, call, result),
        )
        started = time.monotonic()
        running = asyncio.create_task(tool.run(permit.arguments, context))
        sealed = asyncio.create_task(self.services.store.feed.sealed(turn_id))
        leaving = asyncio.create_task(self._time_to_leave(tool))
        done, pending = await asyncio.wait([running, sealed, leaving], return_when=asyncio.FIRST_COMPLETED)
        if sealed in done:
            context.stopping.set()
        for task in pending:
            task.cancel()
        if running in done:
            metrics.tool_seconds.labels(tool.name, running.result().outcome).observe(time.monotonic() - started)
            return running.result()
        await asyncio.wait([running], timeout=5)
        if sealed in done:
            raise Sealed("The turn has ended.")
        await self.services.store.write(receipts.let_go, turn_id, call.key)
        raise again("The worker is draining.", 0)

    def _record_late(self, turn_id: str, call: Call, result: ToolResult) -> None:
        task = asyncio.create_task(self.services.store.persist(receipts.finish_late, turn_id, call, result))
        self._late.add(task)
        task.add_done_callback(self._late.discard)

    async def _time_to_leave(self, tool: Tool) -> None:
        """A drain leaves a command at once and a repeatable call after the grace. It waits for any other."""
        settings = self.services.settings
        await activity.wait_for_worker_shutdown()
        if _recovery(tool) == "repeat":
            await asyncio.sleep(settings.shutdown_grace)
        elif not tool.detached or settings.drain_waits_for_commands:
            await asyncio.Future()

    async def _retry_or_report(self, turn_id: str, call: Call, error: TransientError) -> ToolResult:
        attempt = activity.info().attempt
        if attempt >= MAX_ATTEMPTS:
            return ToolResult(content=f"The tool failed {attempt} times: {error}", outcome="error")
        delay = 0.5 * 2 ** (attempt - 1)
        event = custom("retrying", attempt=attempt + 1, delay=delay, reason=str(error), toolCallId=call.key)
        await self.services.store.persist(receipts.let_go, turn_id, call.key, event)
        raise again(str(error), delay)


@dataclass(frozen=True)
class _Seen:
    store: Store
    owner: str

    async def get(self, path: str) -> str | None:
        return await self.store.persist(seen.get, self.owner, path)

    async def put(self, path: str, digest: str) -> None:
        await self.store.persist(seen.put, self.owner, path, digest)


def _recovery(tool: Tool | None) -> receipts.Recovery:
    if tool and tool.repeatable:
        return "repeat"
    return "reattach" if tool and tool.detached else "none"
