"""`call_model`: one attempt at a step's model call, streamed to the log and stored before Temporal hears of it."""

import logging
from typing import Literal

from temporalio import activity

from perdure import provider
from perdure.activities import asking
from perdure.activities.attempts import attempting
from perdure.activities.services import Services
from perdure.store import steps, transcript
from perdure.store.transaction import Transaction
from perdure.store.writer import Stream
from perdure.tools import Tool, specs_for
from perdure.types.events import Event, Frames
from perdure.types.messages import Message, ToolCall, Usage
from perdure.types.payloads import MAX_CALLS_A_STEP, ModelCall, Plan, Reply

logger = logging.getLogger(__name__)


class ModelCalls:
    services: Services

    @activity.defn
    async def call_model(self, call: ModelCall) -> Reply:
        async with attempting() as turn_id:
            store = self.services.store
            opened = await store.insist(_open, turn_id, call, None)
            if isinstance(opened, Reply):
                return opened
            attempt, _, messages = opened
            answered, frames = await self._stream(attempt, messages)
            return await store.insist(steps.record_reply, attempt, answered, frames)

    async def _stream(self, attempt: steps.Attempt, messages: list[Message]) -> tuple[steps.Answered, list[Event]]:
        """The reply, and those of its frames that are not yet in the log."""
        plan, writer = attempt.plan, self.services.store.writer
        tools = {name: tool for name in plan.tools if (tool := self.services.toolbox.get(name))}
        specs = specs_for(plan.model, tools.values())
        request = provider.Ask(plan.model, plan.system_prompt, messages, specs, attempt.cache_scope)
        stream, frames = Stream(attempt.turn_id, attempt.message_id), Frames(attempt.message_id)

        def on_delta(delta: provider.Delta) -> None:
            writer.put(stream, frames.text(delta.text) if delta.kind == "text" else frames.reasoning(delta.text))

        reply = await asking.ask(self.services, attempt, request, on_delta, lambda event: writer.put(stream, [event]))
        events = await writer.take(stream)
        if reply.message.reasoning_content and not frames.thoughts:
            events += frames.reasoning(reply.message.reasoning_content)
        if reply.message.content and not frames.has_text:
            events += frames.text(reply.message.content)
        return self._review(reply, request, tools, plan), [*events, *frames.close()]

    def _review(
        self, reply: provider.Reply, request: provider.Ask, tools: dict[str, Tool], plan: Plan
    ) -> steps.Answered:
        asked = reply.message.tool_calls or []
        calls = asked[:MAX_CALLS_A_STEP]
        verdicts = [self._verdict(call, reply.malformed.get(at), tools, plan) for at, call in enumerate(calls)]
        if len(asked) > len(calls):
            dropped = len(asked) - len(calls)
            verdicts[-1] = steps.Verdict(
                "read", refusal=f"Too many calls at once: this and {dropped} more did not run."
            )
        usage, estimate = reply.usage or Usage(), asking.estimate_tokens(request)
        if 0 < usage.prompt_tokens < estimate / 3 and estimate > 2000:
            logger.warning(
                "The model read %d tokens of about %d, so its server may be cutting the prompt. Set "
                "PERDURE_CONTEXT_TOKENS to its real window.",
                *(usage.prompt_tokens, estimate),
            )
        message = reply.message.model_copy(update={"tool_calls": calls or None})
        return steps.Answered(message, verdicts, reply.cut_off, usage, usage.prompt_tokens or estimate)

    def _verdict(self, call: ToolCall, malformed: str | None, tools: dict[str, Tool], plan: Plan) -> steps.Verdict:
        """A call that cannot run is never put to a person for approval."""
        name = call.function.name
        if (tool := tools.get(name)) is None:
            return steps.Verdict(
                "read", refusal=f"There is no tool {name!r}. The tools are: {', '.join(tools) or 'none'}."
            )
        if refusal := malformed or tool.check(call.function.arguments):
            return steps.Verdict("read", refusal=refusal)
        approval = self._approval(tool, plan)
        if name == "sleep" or name == "delegate":
            return steps.Verdict("sleep" if name == "sleep" else "delegate", approval)
        return steps.Verdict("read" if tool.read_only else "write", approval)

    def _approval(self, tool: Tool, plan: Plan) -> Literal["auto", "ask", "operator"]:
        by_mode: Literal["auto", "ask"] = "ask" if plan.approval == "ask" and not tool.read_only else "auto"
        approval = self.services.settings.approvals.get(tool.name) or tool.approval or by_mode
        return "auto" if approval == "ask" and plan.approval == "waived" else approval


def _open(
    tx: Transaction, turn_id: str, call: ModelCall, since: str | None
) -> Reply | tuple[steps.Attempt, bool, list[Message]]:
    attempt = steps.open_attempt(tx, turn_id, call)
    return attempt if isinstance(attempt, Reply) else (attempt, *transcript.extension(tx, attempt.head, since))
