"""Messages as chat/completions spells them. The stored form is the same for every provider."""

from collections.abc import Sequence
from typing import Annotated, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, JsonValue
from pydantic.json_schema import SkipJsonSchema

from perdure.text import cut

_T = TypeVar("_T")

Omittable = Annotated[_T | None, Field(exclude_if=lambda value: value is None)]
"""A field that is left out of the JSON when it is None."""


class Documented(BaseModel, frozen=True):
    """A type whose fields' docstrings are in the OpenAPI description. Reading them slows the import."""

    model_config = ConfigDict(use_attribute_docstrings=True)


class Given(Documented, frozen=True, extra="forbid", hide_input_in_errors=True):
    """What a caller sends. A misspelt field is an error, and an error quotes no value, since that may be secret."""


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


class AttachmentRef(BaseModel, frozen=True):
    """An image, a PDF or a text file whose bytes are in the store."""

    hash: str
    media_type: str
    name: str
    size: int
    """In bytes."""
    tokens: int
    """About how much of a window it takes."""
    data: SkipJsonSchema[bytes | None] = Field(default=None, exclude=True, repr=False)
    """The bytes, while they are on their way to the store. They are never serialised, so no history can hold them."""


class Block(BaseModel, frozen=True):
    """One part of a reply, in the order in which its API gave them."""

    kind: Literal["reasoning", "text", "call"]
    length: Omittable[int] = None
    """For text, how many characters of the message's `content` it is."""
    fields: dict[str, JsonValue] = {}
    """What the API wants back untouched: for reasoning, the whole signed block."""


class Message(BaseModel, frozen=True):
    role: Literal["user", "assistant", "tool"]
    content: str = ""
    tool_calls: Omittable[list[ToolCall]] = None
    tool_call_id: Omittable[str] = None
    reasoning_content: Omittable[str] = None
    reasoning_details: Omittable[list[dict[str, JsonValue]]] = None
    attachments: Omittable[list[AttachmentRef]] = None
    blocks: Omittable[list[Block]] = None
    left_out: Omittable[list[str]] = None
    """What the request for this reply had to do without, and so later ones to the same `origin` do too."""
    origin: Omittable[str] = None
    """Names the endpoint and model that made this reply. Only they are sent its signed reasoning."""
    hooked: Omittable[bool] = None
    """Set once it has been through the hooks, so that it does not go through them again."""

    @property
    def is_signed(self) -> bool:
        return bool(self.blocks or self.reasoning_details or any(call.extra_content for call in self.tool_calls or ()))

    @property
    def tokens(self) -> int:
        """About how much of a window it takes."""
        text = len(self.content) + sum(len(call.function.arguments) + 40 for call in self.tool_calls or ())
        return 8 + text // 4 + sum(each.tokens for each in self.attachments or ())


class Usage(BaseModel, frozen=True):
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    cost: float | None = None
    """In dollars. None if the cost of any of these tokens is unknown."""

    @property
    def total(self) -> int:
        return self.prompt_tokens + self.completion_tokens

    def __add__(self, other: Self) -> "Usage":
        costs = [each.cost for each in (self, other) if each.total or each.cost is not None]
        return Usage(
            cost=None if not costs or None in costs else round(sum(filter(None, costs)), 12),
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
    attachments: Omittable[list[AttachmentRef]] = None
    hosts: Omittable[list[str]] = None
    """Those that a sandboxed command reached. They are for the turn's record, and not for the model."""
    hooked: Omittable[bool] = None
    """As in a message."""


def attachments_of(messages: Sequence[Message]) -> list[AttachmentRef]:
    return [file for message in messages for file in message.attachments or ()]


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
