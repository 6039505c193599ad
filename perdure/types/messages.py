"""Messages as chat/completions spells them. The stored form is the same for every provider."""

from collections.abc import Sequence
from typing import Annotated, Literal, Self, TypeVar

from pydantic import BaseModel, Field, JsonValue

from perdure.text import cut

_T = TypeVar("_T")

Omittable = Annotated[_T | None, Field(exclude_if=lambda value: value is None)]
"""A field that is left out of the JSON when it is None."""


class Function(BaseModel, frozen=True):
    name: str
    arguments: str = "{}"
    """The text of a JSON object."""


class ToolCall(BaseModel, frozen=True):
    id: str
    type: Literal["function"] = "function"
    function: Function
    extra_content: Omittable[dict[str, JsonValue]] = None
    """A provider's signature for the call, which it wants back."""

    def preview(self, limit: int) -> "ToolCall":
        function = Function(name=self.function.name, arguments=cut(self.function.arguments, limit))
        return ToolCall(id=self.id, function=function)


class Message(BaseModel, frozen=True):
    role: Literal["user", "assistant", "tool"]
    content: str = ""
    tool_calls: Omittable[list[ToolCall]] = None
    tool_call_id: Omittable[str] = None
    reasoning_content: Omittable[str] = None
    reasoning_details: Omittable[list[dict[str, JsonValue]]] = None


class Usage(BaseModel, frozen=True):
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0

    @property
    def total(self) -> int:
        return self.prompt_tokens + self.completion_tokens

    def __add__(self, other: Self) -> "Usage":
        return Usage(
            prompt_tokens=self.prompt_tokens + other.prompt_tokens,
            cached_tokens=self.cached_tokens + other.cached_tokens,
            completion_tokens=self.completion_tokens + other.completion_tokens,
        )


class ToolSpec(BaseModel, frozen=True):
    """What the model is told about a tool."""

    name: str
    description: str
    parameters: dict[str, JsonValue]


class ToolResult(BaseModel, frozen=True):
    """What the model is told about a call."""

    content: str
    outcome: Literal["ok", "error", "denied", "unknown", "interrupted"] = "ok"


def unpaired(messages: Sequence[Message]) -> str | None:
    """Why `messages` is not valid to send, or None if each call has exactly one result, in call order."""
    awaited: list[str] = []
    for index, message in enumerate(messages):
        if message.role == "tool":
            if not awaited or awaited.pop(0) != message.tool_call_id:
                return f"message {index} is a tool result that does not answer the next tool call"
        elif awaited:
            return f"message {index} comes before the result of tool call {awaited[0]!r}"
        else:
            awaited = [call.id for call in message.tool_calls or []]
    return f"tool call {awaited[0]!r} has no result" if awaited else None
