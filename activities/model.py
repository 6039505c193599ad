"""`call_model`: one attempt at a step's model call, streamed to the journal and stored before Temporal hears of it.

Temporal is the only retry layer. This decides what to tell it.
"""

import asyncio
import logging
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Literal, NamedTuple

from cachetools import LRUCache
from temporalio import activity

from perdure import metrics, provider, tracing
from perdure.activities import review
from perdure.activities.hooks import Hooks
from perdure.activities.preparing import prepare_copy
from perdure.activities.services import Services, again, attempting, give_up, until_sealed
from perdure.provider import Delta, ProviderError, Reply
from perdure.snapshots import root_of
from perdure.store import patiently, transcript, turns
from perdure.store.following import Stream
from perdure.store.transaction import Transaction
from perdure.text import clean, cut, headline, redact
from perdure.threads import in_thread
from perdure.tools import Tool, TransientError, notes, specs_for
from perdure.tools.declared import Output
from perdure.turns import budget, receipts
from perdure.turns.receipts import Asking
from perdure.types.events import Event, Frames, ModelChanged, Retrying, WindowGuessed
from perdure.types.journal import Failed
from perdure.types.messages import Message, ToolCall, Usage, attachments_of
from perdure.types.payloads import CROWDED, Failure, ModelCall, ModelResult, Plan
from perdure.types.steps import INLINE_CHARS, Call, Excerpt, ModelReply

CACHED_CHARS = 64 * 1024 * 1024
LONGEST_BACKOFF = 60
ATTEMPTS_BEFORE_FALLBACK = 3
STALE_AFTER = 1.0
"""Seconds. An attempt that was held up or frozen for longer may have been overtaken by another worker's."""
VALIDATOR_DELAYS = (0, 0.5, 1, 2, 4)
QUOTA_SLOWDOWN = 8
"""A quota that names no time is tried again this many times more slowly than a provider that is down."""

_FIXES = {
    "auth": "Set a valid PERDURE_API_KEY or `api_key_command` for the worker, then run `perdure turns retry`.",
    "quota": "The turn tries again by itself. Once you have added credit, `perdure turns retry` goes on at once.",
    "model": "Run `perdure turns retry --model NAME` with a model that the endpoint has.",
    "overflow": "It does not fit the model's window. Shorten it, or retry with a larger model.",
}
logger = logging.getLogger(__name__)


class Context(NamedTuple):
    """A conversation's messages as they were last sent, so that a step reads only what is new.

    A head names its whole history, so this is never stale: at worst a later head does not extend it.
    """

    head: str | None = None
    messages: tuple[Message, ...] = ()
    size: int = 0

    def extended(self, head: str | None, messages: list[Message]) -> "Context":
        return Context(head, (*self.messages, *messages), self.size + size(messages))


class ModelCalls:
    services: Services

    def __init__(self) -> None:
        self._contexts = LRUCache[str, Context](CACHED_CHARS, lambda context: min(context.size + 1000, CACHED_CHARS))

    @activity.defn
    async def call_model(self, call: ModelCall) -> ModelResult:
        async with attempting(self.services) as turn_id:
            plan = await self.services.plan(call.plan)
            services = await self.services.for_turn(plan)
            if plan.copy_id and not call.step.asks:
                await prepare_copy(services, plan, turn_id)
            output = await review.output_of(services, plan)
            attempt = await Attempt.begin(services, plan, turn_id, call, self._contexts.get(plan.conversation_id))
            if isinstance(attempt, ModelResult):
                return attempt
            notices = await attempt.check_window()
            tools = {name: await review.usable(services, plan, name) for name in plan.tools}
            specs = specs_for(call.asked, [*review.specs(plan, tools), *([output.spec] if output else [])])
            load = partial(_attachment, services, plan)
            prompt = await Hooks(services, plan, turn_id).system_prompt()
            prompt = f"{prompt}\n\n{plan.mcp_instructions}" if plan.mcp_instructions else prompt
            request = provider.Ask(call.asked, prompt, attempt.messages, specs, plan.cache_scope, load)
            reply, frames = await attempt.stream(request)
            answered = await attempt.review(reply, tools, output)
            calls = answered.calls
            tool_calls = list(map(_as_it_runs, reply.message.tool_calls or [], calls)) or None
            message = reply.message.model_copy(update={"tool_calls": tool_calls})
            said = [*attempt.new, message] if calls or message.content.strip() else attempt.new
            usage = reply.usage or Usage()
            result = await attempt.result(usage, reply=answered, context_tokens=reply.context_tokens)
            result = await services.store.persist(_record, attempt, result, said, [*frames, *notices])
            if calls:
                self._contexts[plan.conversation_id] = attempt.context.extended(result.step.head, said)
            else:
                self._contexts.pop(plan.conversation_id, None)
            return result


@dataclass(frozen=True)
class Attempt:
    """One attempt at a model call, for a step or for a summary."""

    services: Services
    plan: Plan
    call: ModelCall
    asking: Asking
    context: Context
    new: list[Message]
    """What the request has after the context."""
    looked_at: float
    """When the call was found to have no reply."""
    replaced: Sequence[str | None] = ()
    """The hashes of the stored messages whose place the first of `new` take."""

    @classmethod
    async def begin(
        cls, services: Services, plan: Plan, turn_id: str, call: ModelCall, known: Context | None = None
    ) -> "Attempt | ModelResult":
        """Begin an attempt, or return the call's result if it has one. That writes nothing, as a rule."""
        store, cached, looked_at = services.store, known or Context(), time.monotonic()

        def look(tx: Transaction) -> Attempt | ModelResult:
            if recorded := receipts.recorded_reply(tx, turn_id, call.step):
                return recorded
            asking = receipts.begin_attempt(tx, turn_id, call.step)
            extends, messages = transcript.extension(tx, asking.step.head, cached.head)
            context = (cached if extends else Context()).extended(asking.step.head, messages)
            new = [transcript.restore_message(tx, each) for each in asking.step.new]
            return cls(services, plan, call, asking, context, new, looked_at)

        found = await patiently(lambda: store.read(look))
        if isinstance(found, Attempt) and (plan.tenant or plan.batch_id):
            await found._check_budget()
        if isinstance(found, Attempt) and (call.steering or not found.asking.is_clear):
            await store.persist(receipts.clear_the_way, turn_id, call)
            found = await patiently(lambda: store.read(look))
        if isinstance(found, Attempt) and plan.reads_notes and not call.draft:
            found = await found._with_notes()
        return await found._screened() if isinstance(found, Attempt) and plan.hooks else found

    async def _with_notes(self) -> "Attempt":
        """Add the notes of the folders in which the last reply's calls have worked, unless the model has them."""
        settings, messages = self.services.settings, self.messages
        if not (named := notes.named_paths(messages)):
            return self
        root = root_of(settings, self.plan)
        told = await in_thread(lambda: notes.on_arrival(settings, root, named, self.plan.system_prompt, messages))
        return replace(self, new=[*self.new, Message(role="user", content=told)]) if told else self

    async def _screened(self) -> "Attempt":
        """Pass the messages through the hooks. If a stored one changes, the transcript goes on from before it."""
        store, asking, stored = self.services.store, self.asking, self.context.messages
        hooks, task = Hooks(self.services, self.plan, asking.turn_id), await store.persist(task_of, asking.turn_id)
        screened = await until_sealed(self.services, asking.turn_id, hooks.screen(self.messages, task))
        same = next((at for at, message in enumerate(stored) if message != screened[at]), len(stored))
        if same == len(stored):
            return replace(self, new=screened[same:])
        head, *replaced = await store.persist(transcript.last_hashes, asking.step.head, len(stored) - same + 1)
        return replace(self, context=Context().extended(head, screened[:same]), new=screened[same:], replaced=replaced)

    def append(self, tx: Transaction, messages: list[Message]) -> str | None:
        """Add `new` and what follows it to the transcript, and return the head."""
        if not self.replaced:
            return transcript.append(tx, self.plan.tree, self.asking.step.head, messages)
        head = transcript.rewrite(tx, self.plan.tree, self.replaced[0] or "", messages)
        moved = dict(zip(self.replaced, transcript.last_hashes(tx, head, len(messages)), strict=False))
        if first := (turn := turns.get(tx, self.asking.turn_id, alone=True)).first_step:
            turn.task = moved.get(turn.task, turn.task)
            turn.first_step = first.model_copy(update={"head": moved.get(first.head, first.head)})
        return head

    @property
    def message_id(self) -> str:
        return self.asking.attempt.message_id

    @property
    def messages(self) -> list[Message]:
        return [*self.context.messages, *self.new]

    async def _check_budget(self) -> None:
        """Pause a turn that may not spend more, until its budget is raised. A tenant's tries again at midnight."""
        store, model = self.services.store, self.services.models.chain(self.call.asked)[0]
        unpriced = None if model.priced else model.name
        if why := await patiently(lambda: store.read(budget.bars_call, self.asking.turn_id, unpriced)):
            seconds = budget.seconds_to_next_day(store.clock()) if self.plan.tenant else None
            raise give_up(Failure(kind="budget", message=why, retry_after=seconds))

    async def check_window(self) -> list[Event]:
        """At a model's first call, have the turn compact if its window is too small. Return any notice about it."""
        if self.call.window:
            return []
        model = await self.services.models.describe(self.call.model)
        if model.window < self.plan.limits.context_tokens and self.call.step.context_tokens > CROWDED * model.window:
            message = f"The conversation is too long for {model.name}. {_FIXES['overflow']}"
            raise give_up(Failure(kind="overflow", message=message, window=model.window))
        return [WindowGuessed(model=model.name, window=model.window).event()] if model.window_is_guess else []

    async def stream(self, request: provider.Ask) -> tuple[Reply, list[Event]]:
        """Return the reply, and those of its frames that are not yet in the journal."""
        writer = self.services.store.writer
        stream, frames = Stream(self.asking.turn_id, self.asking.attempt), Frames(self.message_id)

        def on_delta(delta: Delta) -> None:
            writer.put_token(stream, delta.text, frames.text if delta.kind == "text" else frames.reasoning)

        reply = await self.ask(request, on_delta, partial(writer.put, stream))
        events = await writer.take(stream)
        if reply.message.reasoning_content and not frames.thoughts:
            events += frames.reasoning(reply.message.reasoning_content)
        if reply.message.content and not frames.has_text:
            events += frames.text(reply.message.content)
        return reply, [*events, *frames.close()]

    async def ask(
        self,
        request: provider.Ask,
        on_delta: Callable[[Delta], None] = lambda delta: None,
        on_notice: Callable[[Event], None] = lambda event: None,
        *,
        if_rejected: Literal["rejected", "compaction"] = "rejected",
    ) -> Reply:
        """Return the model's reply, within its rate limit. If the turn ends meanwhile, close the request."""
        try:
            return await until_sealed(self.services, self.asking.turn_id, self._paced(request, on_delta, on_notice))
        except ProviderError as error:
            _measure(error.usage)
            raise await self._failed(request, error, if_rejected) from None

    async def _paced(
        self, request: provider.Ask, on_delta: Callable[[Delta], None], on_notice: Callable[[Event], None]
    ) -> Reply:
        services, model = self.services, self.services.models.chain(request.model)[0]
        tokens = request.tokens if model.tokens_per_minute else 0
        known = await services.pacer.wait(services.store, self.asking.turn_id, model, tokens)
        if time.monotonic() - self.looked_at > STALE_AFTER:
            await patiently(lambda: services.store.read(receipts.require_unanswered, self.asking))
        started, about = time.monotonic(), {"gen_ai.request.model": model.name, "gen_ai.provider.name": model.provider}
        with tracing.span("chat", model.name, about | {"gen_ai.conversation.id": self.plan.conversation_id}) as note:
            try:
                reply = await services.models.ask(request, on_delta, on_notice)
            except ProviderError as error:
                note(tracing.tokens(error.usage))
                if error.is_rate_limit:
                    await services.pacer.refused(services.store, model, known, error.retry_after)
                raise
            note(tracing.tokens(reply.usage))
            if tracing.wants_content():
                reason = "length" if reply.cut_off else "tool_call" if reply.message.tool_calls else "stop"
                note({"gen_ai.input.messages": tracing.messages(request.messages)})
                note({"gen_ai.output.messages": tracing.messages([reply.message], finish_reason=reason)})
        metrics.model_seconds.observe(time.monotonic() - started)
        _measure(reply.usage)
        await services.pacer.answered(services.store, model, tokens, reply.usage.total if reply.usage else 0)
        return reply

    async def review(self, reply: Reply, tools: dict[str, Tool | None], output: Output | None) -> ModelReply:
        """Work out what the reply's calls and answer are. A validator that meets the network gets a few attempts."""
        reviewer, text = review.Reviewer(self.services, self.plan, self.asking.turn_id), reply.message.content
        for delay in VALIDATOR_DELAYS:
            if delay:
                await asyncio.sleep(delay)
            try:
                found = await reviewer.review_all(reply, self.message_id, tools, output)
                calls = [review.guarded(call, self.plan, self.asking.doubts) for call in found]
                typed = review.typed_answer(output, text, calls) if output and not reply.cut_off else {}
            except TransientError as error:
                why = headline(redact(clean(f"A validator failed with {error}"), self.services.settings.secrets), 500)
            else:
                reviewed = ModelReply(text=cut(text, INLINE_CHARS), calls=calls, cut_off=reply.cut_off)
                return reviewed.model_copy(update=typed)
        await self.record_failure(why, reply.usage)
        message = f"{why.removesuffix('.')}. The turn tries again by itself."
        raise give_up(Failure(kind="internal", message=message, retry_after=self.plan.limits.retry_paused_after))

    async def result(self, usage: Usage, **changes: object) -> ModelResult:
        """Make what the workflow hears once the call is answered, with these changes to its step."""
        step, call = self.asking.step, self.call
        step = step.model_copy(update={"asks": step.asks + 1, "new": [], "usage": step.usage + usage} | changes)
        window = None if call.window else (await self.services.models.describe(call.model)).window
        return ModelResult(
            model=call.asked, usage=usage, step=step, seen=[each.id for each in call.steering], window=window
        )

    async def record_failure(
        self, reason: str, usage: Usage | None, delay: float | None = None, events: Sequence[Event] = ()
    ) -> None:
        ask, spent = self.asking.step.asks, usage or Usage()
        failed = Failed(key=self.message_id, ask=ask, reason=reason, delay=delay, usage=spent, events=events)
        await self.services.store.persist(receipts.record_failure, self.asking, self.call.asked, failed)

    async def _failed(
        self, request: provider.Ask, error: ProviderError, if_rejected: Literal["rejected", "compaction"]
    ) -> Exception:
        failures, reason, limits = self.asking.failures, str(error), self.plan.limits
        if error.usage and error.kind != "refused" and (limit := limits.reached(self.asking.step.usage + error.usage)):
            await self.record_failure(reason, error.usage)
            return give_up(Failure(kind="limit", message=f"{limit} Its last attempt failed: {reason}"))
        failing_for = time.time() - failures[0].at if failures else 0
        fallback = self._fallback() if error.kind in ("transient", "quota") else None
        is_patient = not fallback or len(failures) + 1 < ATTEMPTS_BEFORE_FALLBACK
        if error.kind == "transient" and is_patient and failing_for < self.services.settings.retry_for:
            backoff = min(0.5 * 2 ** min(len(failures), 10), LONGEST_BACKOFF)
            delay = (backoff if error.retry_after is None else error.retry_after) * random.uniform(1, 1.25)
            logger.info("The model call failed, and is retried in %.1f s: %s", delay, error)
            metrics.model_retries.inc()
            retrying = Retrying(attempt=len(failures) + 2, delay=round(delay, 3), reason=reason)
            await self.record_failure(reason, error.usage, delay, [retrying.event()])
            return again(reason, delay)
        changed = [ModelChanged(model=fallback, reason=reason).event()] if fallback else []
        await self.record_failure(reason, error.usage, events=changed)
        kind = "provider" if error.kind == "transient" else if_rejected if error.kind == "rejected" else error.kind
        # A provider that does not say how large its window is has still shown that it is smaller than this request.
        window = min(error.window or 10**9, max(request.tokens, 256)) if kind == "overflow" else None
        retry_after = None
        if kind == "quota":
            soonest = limits.retry_paused_after
            retry_after = max(error.retry_after, soonest) if error.retry_after else QUOTA_SLOWDOWN * soonest
        message = f"{reason.removesuffix('.')}. {_FIXES[kind]}" if kind in _FIXES else reason
        return give_up(Failure(kind=kind, message=message, window=window, fallback=fallback, retry_after=retry_after))

    def _fallback(self) -> str | None:
        names = (model.name for model in self.services.models.chain(self.call.model))
        return dict(pairwise(names)).get(self.call.asked)


def size(messages: list[Message]) -> int:
    """Measure messages in characters, at four for each token of an attachment."""
    files = sum(file.tokens for file in attachments_of(messages))
    return sum(len(message.model_dump_json()) for message in messages) + 4 * files


def task_of(tx: Transaction, turn_id: str) -> Message | None:
    task = turns.get(tx, turn_id, alone=True).task
    return transcript.message(tx, task) if task else None


def _as_it_runs(asked: ToolCall, call: Call) -> ToolCall:
    """The transcript has a call's arguments as a hook has left them."""
    return asked.model_copy(update={"function": call.tool_call.function}) if call.rewritten else asked


async def _attachment(services: Services, plan: Plan, hash: str) -> bytes | None:
    return await services.store.read(transcript.attachment, plan.tree, hash)


def _measure(usage: Usage | None) -> None:
    if usage:
        for kind in ("prompt", "cached", "completion"):
            metrics.tokens.labels(kind).inc(getattr(usage, f"{kind}_tokens"))
        metrics.cost.inc(usage.cost or 0)


def _record(
    tx: Transaction, attempt: Attempt, result: ModelResult, said: list[Message], events: list[Event]
) -> ModelResult:
    """Add the request's new messages and the reply to the transcript, and close the call's receipt."""
    reply, turn_id = result.step.reply, attempt.asking.turn_id
    assert reply
    reply = reply.model_copy(update={"calls": [transcript.shorten_call(tx, turn_id, call) for call in reply.calls]})
    if reply.output:
        text, whole = transcript.shorten(tx, turn_id, reply.output.text, INLINE_CHARS)
        reply = reply.model_copy(update={"output": Excerpt(text=text, whole=whole)})
    head = attempt.append(tx, said)
    result = result.model_copy(update={"step": result.step.model_copy(update={"head": head, "reply": reply})})
    receipts.record_reply(tx, attempt.asking, result, events, head if len(said) > len(attempt.new) else None)
    return result
