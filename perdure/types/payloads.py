"""What the workflow and its activities say to each other. All of it is in Temporal's history, so all of it is small.

A text of ordinary size travels whole, to be read in the Temporal UI. A long one is cut in the middle, and whoever
needs it whole reads the receipt that its step or key names.
"""

from collections.abc import Mapping
from datetime import timedelta
from typing import Literal

from pydantic import BaseModel, JsonValue

from perdure.text import clean, cut, headline
from perdure.types.messages import Function, Message, Omittable, ToolCall, ToolResult, Usage
from perdure.types.turns import Answer, Checkpoint, EndReason, PauseReason, Status, TurnRequest

INLINE_CHARS = 8_000
INLINE_CHARS_A_STEP = 64_000
MAX_CALLS_A_STEP = 256

# How soon a dead worker's turns go on elsewhere: whichever of the two timeouts it was in, and a second more.
HEARTBEAT_TIMEOUT = timedelta(seconds=8)
HEARTBEAT_EVERY = timedelta(seconds=4)
TASK_TIMEOUT = timedelta(seconds=5)

SEARCH_ATTRIBUTES = ("PerdureConversation", "PerdureStatus")


def as_label(text: str, limit: int = 80) -> str:
    """One line for the Temporal UI, which renders Markdown and allows 400 bytes. What could make a link is disarmed."""
    return headline(clean(text), limit).replace("](", "] (").replace("<", "\u2039")


def inline_limit(calls: int) -> int:
    """How much of each call's arguments and result travels inline, in a step with this many calls."""
    return min(INLINE_CHARS, INLINE_CHARS_A_STEP // max(calls, 1))


class Limits(BaseModel, frozen=True):
    max_steps: int
    max_tokens: int
    max_seconds: float
    context_tokens: int
    retry_paused_after: float


class Plan(BaseModel, frozen=True):
    """What a turn pins when it starts, so that any worker runs it the same way. It stays in the store."""

    model: str
    system_prompt: str
    tools: list[str]
    workspace: str
    approval: Literal["ask", "auto", "waived"]
    metadata: dict[str, JsonValue]
    limits: Limits


class Progress(BaseModel):
    """All that a turn carries from one step to the next, and so through continue-as-new."""

    conversation_id: str
    limits: Limits
    only_compacts: bool
    window: int
    context_tokens: int
    searchable: bool = False
    deadline: float | None = None
    iteration: int = 0
    note: str | None = None
    """What perdure has to tell the model at its next step."""
    tokens: int = 0
    cut_offs: int = 0
    empty_replies: int = 0
    unknown_outcomes: int = 0
    cycles: dict[str, JsonValue] = {}
    steers: int = 0


class TurnInput(TurnRequest, frozen=True):
    """The workflow's input: the request, with `progress` after a continue-as-new."""

    progress: Omittable[Progress] = None

    @property
    def summary(self) -> str:
        return as_label(self.message)

    @classmethod
    def preview(cls, request: TurnRequest) -> "TurnInput":
        """For a turn that the store has accepted, and so holds whole."""
        return cls(message=cut(request.message, INLINE_CHARS), conversation_id=request.conversation_id)


class Beginning(BaseModel, frozen=True):
    progress: Progress
    has_slot: bool


class ModelCall(BaseModel, frozen=True):
    iteration: int
    note: str | None


class Compaction(ModelCall, frozen=True):
    window: int


class Call(BaseModel, frozen=True):
    """A tool call, and how to run it."""

    key: str
    """Names the call's receipt, approval, events and child workflow, since providers reuse call ids."""
    id: str
    tool: str
    arguments: str
    kind: Literal["read", "write", "sleep", "delegate"]
    needs_approval: bool

    @property
    def tool_call(self) -> ToolCall:
        return ToolCall(id=self.id, function=Function(name=self.tool, arguments=self.arguments))


class Reply(BaseModel, frozen=True):
    text: str
    calls: list[Call]
    cut_off: bool
    context_tokens: int
    """The size of the request and this reply."""
    turn_tokens: int


class CallResult(ToolResult, frozen=True):
    length: int
    """Of the whole content."""


class Trouble(BaseModel, frozen=True):
    """The details of a model call's failure that retrying will not mend."""

    kind: PauseReason | Literal["overflow", "rejected"]
    message: str
    window: int | None = None


class Pause(BaseModel, frozen=True):
    reason: PauseReason
    error: str | None = None
    retry_after: float | None = None


class ApproveSignal(Answer, frozen=True):
    id: str | None = None
    """The approval; by default, the one that the turn is waiting for."""
    approved: bool = True


class Steer(BaseModel, frozen=True):
    message: str
    id: str | None = None


class Child(BaseModel, frozen=True):
    id: str
    input: TurnInput


class Ending(BaseModel, frozen=True):
    reason: EndReason
    error: str | None = None

    @property
    def status(self) -> Status:
        return self.reason if self.reason in ("completed", "stopped") else "failed"


class Outcome(BaseModel, frozen=True):
    """The workflow's result. An answer of more than 64,000 characters is cut; `Client.turn` has it whole."""

    turn_id: str
    conversation_id: str
    end_reason: EndReason
    answer: str | None
    error: str | None
    usage: Usage


def checkpoint(iteration: int, reply: Reply | None, results: Mapping[str, ToolResult]) -> Checkpoint:
    """The checkpoint of a step that has this reply and these results, by key, so far."""
    if reply is None:
        return Checkpoint(iteration=iteration)
    tool_calls = [call.tool_call for call in reply.calls]
    return Checkpoint(
        phase="awaiting_tools" if reply.calls else "final_response",
        iteration=iteration,
        assistant_message=Message(role="assistant", content=reply.text, tool_calls=tool_calls or None),
        completed_tool_results=[
            Message(role="tool", content=results[call.key].content, tool_call_id=call.id)
            for call in reply.calls
            if call.key in results
        ],
        pending_tool_calls=[call.tool_call for call in reply.calls if call.key not in results],
    )
