"""`run_tool`: one tool call, between the receipt that it started and the receipt of its result."""

import asyncio
import json
import pickle
import secrets
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import JsonValue
from temporalio import activity
from temporalio.exceptions import ApplicationError

from perdure import metrics, tracing
from perdure.activities import review
from perdure.activities.hooks import Hooks
from perdure.activities.preparing import not_ready, prepare_copy
from perdure.activities.review import Reviewer, fits
from perdure.activities.services import Services, again, attempting, give_up, tool_context
from perdure.errors import NotFound
from perdure.settings import Settings
from perdure.snapshots import TurnFiles, root_of
from perdure.snapshots.objects import NoSnapshot, write_atomically
from perdure.snapshots.recording import Recording
from perdure.store import Store, conversations, journal, transcript
from perdure.store.following import Stream, Writer
from perdure.store.turns import Sealed
from perdure.text import URL_SO_FAR, clean, cut, redact
from perdure.tools import Tool, TransientError, Wait
from perdure.tools.base import CHECK_FIRST, Ask, calls_folder
from perdure.tools.builtin import ask_user
from perdure.tools.shell.commands import was_launched
from perdure.turns import evaluation, receipts, waits
from perdure.turns.receipts import Outcome
from perdure.types.events import Event, Retrying, ToolProgress
from perdure.types.journal import Started
from perdure.types.messages import ToolResult
from perdure.types.payloads import Failure, Plan, ToolRequest
from perdure.types.snapshots import Span
from perdure.types.steps import Call, CallResult
from perdure.types.waits import Callback, OpenWait, answer_key

MAX_ATTEMPTS = 5
EVENT_CHARS = 4_000
CHATTY = 500_000
"""After this many characters, a call's events come every five seconds instead of ten times a second."""


class ToolOutput:
    """Turns a running tool's output into `tool_progress` events of a bounded size and rate."""

    def __init__(self, writer: Writer, turn_id: str, key: str, settings: Settings, *, is_muted: bool = False) -> None:
        self._loop = asyncio.get_running_loop()
        self._writer, self._stream = writer, Stream(turn_id)
        self._key, self._settings = key, settings
        self._text, self._sent, self._closed = "", 0, is_muted
        self._timer: asyncio.TimerHandle | None = None

    @cached_property
    def _secrets(self) -> list[str]:
        return self._settings.secrets

    def __call__(self, text: str) -> None:
        """Add text, from any thread, even one that has outlived its worker's loop."""
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._add, text)

    async def close(self) -> list[Event]:
        """Return the events that are not yet in the journal. What is not yet an event is in the result anyway."""
        self._closed = True
        if self._timer:
            self._timer.cancel()
        return await self._writer.take(self._stream)

    def _add(self, text: str) -> None:
        if not self._closed:
            self._text = redact(self._text + clean(text), self._secrets)[-50 * EVENT_CHARS :]
            self._timer = self._timer or self._loop.call_later(5 if self._sent > CHATTY else 0.1, self._send)

    def _send(self) -> None:
        # An end that could be the start of a secret waits for what follows it.
        starts = (n for secret in self._secrets for n in range(1, len(secret)) if self._text.endswith(secret[:n]))
        url = URL_SO_FAR.search(self._text[-520:])
        ready = len(self._text) - max([*starts, len(url[0]) if url else 0])
        text, self._text, self._timer = cut(self._text[:ready], EVENT_CHARS), self._text[ready:], None
        if text:
            self._sent += len(text)
            self._writer.put(self._stream, ToolProgress(toolCallId=self._key, text=text).event())


class ToolCalls:
    services: Services

    def __init__(self) -> None:
        self._running: dict[str, asyncio.Task[Outcome | Call]] = {}
        self._late: set[asyncio.Task[None]] = set()
        self._draining: asyncio.Task[None] | None = None

    @activity.defn
    async def run_tool(self, order: ToolRequest) -> Outcome | Call:
        """The call runs in a task of its own. If Temporal gives up on this attempt, the next one joins that task."""
        async with attempting(self.services) as turn_id:
            key, plan = order.call.key, await self.services.plan(order.plan)
            if (task := self._running.get(key)) is None:
                task = self._running[key] = asyncio.create_task(self._check_and_call(turn_id, plan, order))
                task.add_done_callback(lambda done: (self._running.pop(key), done.cancelled() or done.exception()))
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

    async def _check_and_call(self, turn_id: str, plan: Plan, order: ToolRequest) -> Outcome | Call:
        """A call is looked at again if its tool or its arguments are not those that were reviewed."""
        services, store, call = await self.services.for_turn(plan), self.services.store, order.call
        if plan.hooks and (answer := await store.persist(waits.unrecorded_answer, turn_id, call.key)):
            arguments = await store.persist(transcript.restore, call.arguments, call.whole)
            result = await Hooks(services, plan, turn_id).after_tool(call.key, call.tool, arguments, answer)
            return await store.persist(receipts.finish, turn_id, call, result, [])
        tool = await review.usable(services, plan, call.tool)
        if tool and call.kind != "unreviewed" and not order.edited and review.is_as_pinned(plan, tool.spec):
            return await self._call(turn_id, plan, call, tool)
        if known := await store.persist(receipts.outcome, turn_id, call.key):
            return known
        if tool is None:
            raise await review.leave_tool(services, call.tool)
        arguments = await store.persist(transcript.restore, call.arguments, call.whole)
        if call.kind != "unreviewed" and not order.edited:
            if call.approval and not fits(tool, arguments):
                raise review.changed(f"The tool {call.tool!r} has changed, and the approved arguments no longer fit.")
            return await self._call(turn_id, plan, call, tool)
        key, whole = (
            f"{call.key}/edited" if order.edited else call.key,
            call.model_copy(update={"arguments": arguments}),
        )
        reviewed = await Reviewer(services, plan, turn_id).review_again(key, whole, tool)
        if not order.edited:
            doubts = (await store.persist(journal.receipt, turn_id, call.key)).doubts
            return await store.persist(transcript.shorten_call, turn_id, review.guarded(reviewed, plan, doubts))
        short = await store.persist(transcript.shorten_call, turn_id, reviewed)
        if reviewed.refusal or reviewed.rewritten:
            why = reviewed.refusal or "A hook would change them again."
            told = f"The call did not run: its approver changed the arguments. {why}"
            result = ToolResult(content=told, outcome="error", hooked=bool(plan.hooks) or None)
            return await store.persist(receipts.finish, turn_id, short, result, [])
        return await self._call(turn_id, plan, short, tool, json.loads(reviewed.arguments))

    async def _call(
        self, turn_id: str, plan: Plan, call: Call, tool: Tool, edited: dict[str, JsonValue] | None = None
    ) -> Outcome:
        about = {"gen_ai.tool.name": call.tool, "gen_ai.tool.call.id": call.id, "gen_ai.tool.type": "function"}
        with tracing.span("execute_tool", call.tool, about) as note:
            outcome = await self._carry_out(turn_id, plan, call, tool, edited)
            if isinstance(outcome, CallResult):
                note({"error.type": None if outcome.outcome == "ok" else outcome.outcome})
                if tracing.wants_content():
                    note({"gen_ai.tool.call.arguments": call.arguments, "gen_ai.tool.call.result": outcome.content})
            return outcome

    async def _carry_out(
        self, turn_id: str, plan: Plan, call: Call, tool: Tool, edited: dict[str, JsonValue] | None
    ) -> Outcome:
        services = await self.services.for_turn(plan)
        if plan.replays and (replayed := await self._replay(turn_id, plan, call, tool)):
            return replayed
        if plan.copy_id and plan.setup:
            await prepare_copy(services, plan, turn_id)
        recording = Recording(TurnFiles(services.settings, services.store, turn_id, plan, is_worker=True), tool, call)
        hooks, held = Hooks(services, plan, turn_id), calls_folder(services.settings) / call.key / "unhooked"
        is_held = bool(plan.hooks) and held.exists()
        try:
            async with recording.starting() as span:
                attempt = secrets.token_hex(16)
                start = Started(key=call.key, worker=services.worker_id, attempt=attempt, span=span, edited=edited)
                claim = await self._claim(turn_id, call, start, "reattach" if is_held else _recovery(tool))
        except NoSnapshot as error:
            raise not_ready(str(error)) from None
        span = claim.started.span if claim.started and (span or not claim.known) else None
        if claim.known:
            await self._close_span(recording, turn_id, call, span)  # it may have been cut off
            is_ours = plan.hooks and isinstance(claim.known, CallResult) and claim.known.outcome != "ok"
            return claim.known.model_copy(update={"hooked": True}) if is_ours else claim.known
        is_hooked = bool(hooks.after(call.tool, claim.arguments))
        progress = ToolOutput(services.store.writer, turn_id, call.key, services.settings, is_muted=is_hooked)
        try:
            if is_held:
                result: ToolResult = pickle.loads(held.read_bytes())
            else:
                result = await self._supervise(tool, services, turn_id, plan, call, claim, progress)
        except Sealed:
            await self._close_span(recording, turn_id, call, span)
            raise
        except Wait as wait:
            await self._close_span(recording, turn_id, call, span)
            opened = _opened(wait, call, services.settings.secrets)
            if isinstance(wait, Ask):
                holder = services.worker_id if wait.is_held else None
                return await services.store.persist(
                    receipts.ask, turn_id, opened, wait.state, holder, await progress.close()
                )
            return await services.store.persist(
                receipts.defer, turn_id, call, opened, await progress.close(), is_hooked
            )
        except TransientError as error:
            result = await self._retry_or_report(turn_id, call, tool, error)
        finally:
            events = await progress.close()
        if is_hooked:
            _hold(held, result)
            try:
                result = await hooks.after_tool(call.key, call.tool, claim.arguments, result)
            except ApplicationError:
                await self._close_span(recording, turn_id, call, span)
                await services.store.persist(receipts.let_go, turn_id, call.key)
                raise
        span = await recording.after(span)
        finished = await services.store.persist(receipts.finish, turn_id, call, result, events, span)
        if is_hooked:
            held.unlink(missing_ok=True)
        return finished

    async def _replay(self, turn_id: str, plan: Plan, call: Call, tool: Tool) -> CallResult | None:
        """In an evaluation, give the recorded result, or None for a call that may run. Any other ends the turn."""
        store, traits = self.services.store, tool.traits
        if (traits.path or traits.needs_shell) and not call.concern:  # they are kept to a sandboxed copy
            return None
        if plan.replays and (result := await store.persist(evaluation.recorded, turn_id, plan.replays, call)):
            return await store.persist(receipts.finish, turn_id, call, result, [])
        if tool.read_only and not call.concern and tool is not ask_user and call.tool not in plan.declared:
            return None
        raise give_up(
            Failure(kind="rejected", message=f"{evaluation.DIVERGED} {call.tool} {cut(call.arguments, 1000)}")
        )

    async def _claim(self, turn_id: str, call: Call, start: Started, recovery: receipts.Recovery) -> receipts.Claim:
        """Wait for as long as a live worker is running the call."""
        while True:
            try:
                with suppress(receipts.Held):
                    return await self.services.store.persist(receipts.start, turn_id, call, start, recovery)
            except receipts.Elsewhere as why:
                raise again(str(why), 0.1) from None
            if activity.is_worker_shutdown():
                raise again("The worker is draining.", 0)
            await asyncio.sleep(0.25)

    async def _close_span(self, recording: Recording, turn_id: str, call: Call, span: Span | None) -> None:
        if span and span.is_open and (closed := await recording.after(span)):
            await self.services.store.persist(receipts.close_span, turn_id, call.key, closed)

    async def _supervise(
        self,
        tool: Tool,
        services: Services,
        turn_id: str,
        plan: Plan,
        call: Call,
        claim: receipts.Claim,
        progress: ToolOutput,
    ) -> ToolResult:
        """Run the tool until it returns, the turn ends, or this worker has to leave it."""
        inside = f"{root_of(services.settings, plan)}/" if plan.copy_id else ""
        context = tool_context(
            *(services, plan, turn_id, call.key),
            progress=progress,
            resumed=claim.resumed,
            answered=claim.answered,
            callback=Callback(turn_id, call.key, (claim.started and claim.started.attempt) or ""),
            seen=_Seen(self.services.store, f"/{turn_id}" if plan.ephemeral else plan.conversation_id, inside),
            on_late=lambda result: self._record_late(Hooks(services, plan, turn_id), call, claim.arguments, result),
        )
        started = time.monotonic()
        running = asyncio.create_task(tool.run(claim.arguments, context))
        draining = self._draining = self._draining or asyncio.create_task(activity.wait_for_worker_shutdown())
        with self.services.store.follower.sealing(turn_id) as sealed:
            endings: list[asyncio.Future[Any]] = [running, sealed]
            done, _ = await asyncio.wait([*endings, draining], return_when=asyncio.FIRST_COMPLETED)
            if done == {draining}:
                # The next worker can only join a command, so one that is about to start must start here.
                folder = calls_folder(services.settings) / call.key
                while tool.detached and not (was_launched(folder) or running.done() or sealed.done()):
                    await asyncio.sleep(0.01)
                done, _ = await asyncio.wait(endings, timeout=self._grace(tool), return_when=asyncio.FIRST_COMPLETED)
        if sealed in done:
            context.stopping.set()
        running.cancel()
        if running in done:
            metrics.tool_seconds.labels(tool.name, running.result().outcome).observe(time.monotonic() - started)
            return running.result()
        await asyncio.wait([running], timeout=5)
        if sealed in done:
            raise Sealed("The turn has ended.")
        await self.services.store.write(receipts.let_go, turn_id, call.key)
        raise again("The worker is draining.", 0)

    def _record_late(self, hooks: Hooks, call: Call, arguments: str, result: ToolResult) -> None:
        async def record() -> None:
            try:
                shown = await hooks.after_tool(call.key, call.tool, arguments, result)
            except ApplicationError:
                shown = ToolResult(content="A hook failed, so the result is withheld.", outcome=result.outcome)
            with suppress(NotFound):  # the turn has been deleted since
                await self.services.store.persist(receipts.finish_late, hooks.turn_id, call, shown)

        task = asyncio.create_task(record())
        self._late.add(task)
        task.add_done_callback(self._late.discard)

    def _grace(self, tool: Tool) -> float | None:
        """A drain leaves a command once it runs, and a repeatable call after the grace. It waits for any other."""
        settings = self.services.settings
        if _recovery(tool) == "repeat":
            return settings.shutdown_grace
        return 0 if tool.detached and not settings.drain_waits_for_commands else None

    async def _retry_or_report(self, turn_id: str, call: Call, tool: Tool, error: TransientError) -> ToolResult:
        attempt = activity.info().attempt
        if attempt >= MAX_ATTEMPTS:
            failed = f"The tool failed {attempt} times: {error}"
            if tool.read_only:
                return ToolResult(content=failed, outcome="error")
            return ToolResult(content=f"{failed} {CHECK_FIRST}", outcome="unknown")
        delay = 0.5 * 2 ** (attempt - 1)
        event = Retrying(attempt=attempt + 1, delay=delay, reason=str(error), toolCallId=call.key).event()
        await self.services.store.persist(receipts.let_go, turn_id, call.key, event)
        raise again(str(error), delay)


@dataclass(frozen=True)
class _Seen:
    store: Store
    owner: str
    inside: str
    """A private copy's path, which differs from home to home."""

    async def get(self, path: str) -> str | None:
        return await self.store.persist(conversations.seen_version, self.owner, path.removeprefix(self.inside))

    async def put(self, path: str, digest: str) -> None:
        await self.store.persist(conversations.see, self.owner, path.removeprefix(self.inside), digest)


def _hold(path: Path, result: ToolResult) -> None:
    """Keep a result in the home until its hooks have passed it, so that their failure does not cost the call."""
    with suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(path, pickle.dumps(result))  # JSON would leave out its attachments' bytes


def _opened(wait: Wait, call: Call, secrets: list[str]) -> OpenWait:
    now = time.time()
    return OpenWait(
        key=answer_key(wait.key or call.key),
        kind="question",
        since=now,
        deadline=now + wait.timeout if wait.timeout else None,
        call=call,
        text=cut(redact(clean(wait.prompt), secrets), call.inline),
        from_user=wait.from_user,
    )


def _recovery(tool: Tool) -> receipts.Recovery:
    return "repeat" if tool.repeatable else "reattach" if tool.detached else "none"
