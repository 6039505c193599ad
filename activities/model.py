"""`call_model`: one attempt at a step's model call, streamed to the log and stored before Temporal hears of it."""

from functools import partial

from temporalio import activity

from perdure import provider
from perdure.activities import asking, contexts, tooling
from perdure.activities.attempts import attempting
from perdure.activities.services import Services
from perdure.activities.verdicts import Reviewer, typed_answer
from perdure.store import asks, attachments, blobs, transcript
from perdure.store.transaction import Transaction
from perdure.store.writer import Stream
from perdure.text import cut
from perdure.tools import specs_for
from perdure.types.events import Event, Frames
from perdure.types.messages import Message, Usage
from perdure.types.payloads import ModelCall, ModelResult, Plan
from perdure.types.steps import INLINE_CHARS, Excerpt, ModelReply


class ModelCalls:
    services: Services

    def __init__(self) -> None:
        self._contexts = contexts.cache()

    @activity.defn
    async def call_model(self, call: ModelCall) -> ModelResult:
        async with attempting(self.services) as turn_id:
            plan = await self.services.plan(call.plan)
            services = await self.services.for_turn(plan)
            output = await tooling.output(services, plan)
            known = self._contexts.get(plan.conversation_id, contexts.Context())
            opened = await services.store.persist(contexts.open_attempt, turn_id, call, known)
            if isinstance(opened, ModelResult):
                return opened
            attempt, context, new = opened
            tools = {name: await tooling.usable(services, plan, name) for name in plan.tools}
            specs = specs_for(call.asked, [*tooling.specs(plan, tools), *([output.spec] if output else [])])
            load = partial(self._attachment, plan)
            request = provider.Ask(
                call.asked, plan.system_prompt, [*context.messages, *new], specs, plan.cache_scope, load
            )
            reply, frames = await self._stream(services, call, attempt, request)
            calls = await Reviewer(services, plan, turn_id).review_all(reply, attempt.message_id, tools, output)
            message = reply.message.model_copy(
                update={"tool_calls": (reply.message.tool_calls or [])[: len(calls)] or None}
            )
            said = [*new, message] if calls or message.content.strip() else new
            usage = reply.usage or Usage()
            tokens = (usage.prompt_tokens or request.tokens) + usage.completion_tokens
            answered = ModelReply(text=cut(message.content, INLINE_CHARS), calls=calls, cut_off=reply.cut_off)
            if output and not reply.cut_off:
                answered = answered.model_copy(update=typed_answer(output, message.content, calls))
            result = asking.result(call, attempt, usage, reply=answered, context_tokens=tokens)
            result = await services.store.persist(_record, plan, attempt, result, said, frames)
            if calls:
                self._contexts[plan.conversation_id] = context.extended(result.step.head, said)
            else:
                self._contexts.pop(plan.conversation_id, None)
            return result

    async def _attachment(self, plan: Plan, hash: str) -> bytes | None:
        return await self.services.store.read(attachments.get, plan.tree, hash)

    async def _stream(
        self, services: Services, call: ModelCall, attempt: asks.Attempt, request: provider.Ask
    ) -> tuple[provider.Reply, list[Event]]:
        """The reply, and those of its frames that are not yet in the log."""
        writer = services.store.writer
        stream, frames = Stream(attempt.turn_id, attempt.message_id), Frames(attempt.message_id)

        def on_delta(delta: provider.Delta) -> None:
            writer.put(stream, frames.text(delta.text) if delta.kind == "text" else frames.reasoning(delta.text))

        reply = await asking.ask(services, call, attempt, request, on_delta, lambda event: writer.put(stream, [event]))
        events = await writer.take(stream)
        if reply.message.reasoning_content and not frames.thoughts:
            events += frames.reasoning(reply.message.reasoning_content)
        if reply.message.content and not frames.has_text:
            events += frames.text(reply.message.content)
        return reply, [*events, *frames.close()]


def _record(
    tx: Transaction, plan: Plan, attempt: asks.Attempt, result: ModelResult, said: list[Message], frames: list[Event]
) -> ModelResult:
    """Add the request's new messages and the reply to the transcript, and announce the reply's calls."""
    reply, events = result.step.reply, [*frames, asking.replied(result)]
    assert reply
    for call in reply.calls:
        events += [
            Event(
                type="TOOL_CALL_START",
                tool_call_id=call.key,
                tool_call_name=call.tool,
                parent_message_id=attempt.message_id,
            ),
            Event(type="TOOL_CALL_ARGS", tool_call_id=call.key, delta=call.arguments),
            Event(type="TOOL_CALL_END", tool_call_id=call.key),
        ]
    reply = reply.model_copy(update={"calls": [blobs.shorten_call(tx, attempt.turn_id, call) for call in reply.calls]})
    if reply.output:
        text, whole = blobs.shorten(tx, attempt.turn_id, reply.output.text, INLINE_CHARS)
        reply = reply.model_copy(update={"output": Excerpt(text=text, whole=whole)})
    step = {"head": transcript.append(tx, plan.tree, attempt.step.head, said), "reply": reply}
    return asks.record(tx, attempt, result.model_copy(update={"step": result.step.model_copy(update=step)}), events)
