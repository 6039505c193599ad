"""Requests and replies as chat/completions spells them. Fields that mean nothing to an agent are ignored."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, JsonValue
from pydantic_core import from_json

from perdure.types.messages import Function, Message, ToolCall
from perdure.types.turns import Line, Prose, Turn

MODEL = "perdure"

FinishReason = Literal["stop", "length"]


def _parts(content: object) -> object:
    return [{"type": "text", "text": content or ""}] if isinstance(content, str | None) else content


def _json_object(text: str) -> str:
    if not isinstance(from_json(text), dict):
        raise ValueError("must be the text of a JSON object")
    return text


class TextPart(BaseModel):
    type: Literal["text"]
    text: Prose


class ChatFunction(BaseModel):
    name: Line
    arguments: Annotated[Prose, AfterValidator(_json_object)]


class ChatToolCall(BaseModel):
    id: Line
    function: ChatFunction


class ChatMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[TextPart], BeforeValidator(_parts, json_schema_input_type=str | list[TextPart] | None)] = []
    tool_calls: list[ChatToolCall] | None = None
    tool_call_id: Line | None = None

    @property
    def text(self) -> str:
        return "\n".join(part.text for part in self.content)

    def stored(self) -> Message | None:
        """None for what is no part of a transcript: an instruction, or an empty reply, which providers refuse."""
        match self.role:
            case "user":
                return Message(role="user", content=self.text)
            case "tool":
                return Message(role="tool", content=self.text, tool_call_id=self.tool_call_id)
            case "assistant" if self.text or self.tool_calls:
                calls = [
                    ToolCall(id=each.id, function=Function(**dict(each.function))) for each in self.tool_calls or []
                ]
                return Message(role="assistant", content=self.text, tool_calls=calls or None)
        return None


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChatRequest(BaseModel):
    messages: Annotated[list[ChatMessage], Field(max_length=10_000)]
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: Literal[1] | None = None

    def transcript(self) -> list[Message]:
        return [message for each in self.messages if (message := each.stored())]

    def system_prompt(self) -> str | None:
        return "\n\n".join(each.text for each in self.messages if each.role in ("system", "developer")) or None


class PromptDetails(BaseModel):
    cached_tokens: int


class ChatUsage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails


class Choice(BaseModel):
    index: int = 0
    message: Message
    finish_reason: FinishReason


class Completion(BaseModel):
    id: str
    object: Literal["chat.completion"] = "chat.completion"
    created: int
    model: str = MODEL
    choices: list[Choice]
    usage: ChatUsage


class Model(BaseModel):
    id: str = MODEL
    object: Literal["model"] = "model"
    created: int = 0
    owned_by: str = "perdure"


class Models(BaseModel):
    object: Literal["list"] = "list"
    data: list[Model] = [Model()]


def completion(turn: Turn, text: str) -> Completion:
    choice = Choice(message=Message(role="assistant", content=text), finish_reason=finish_reason(turn))
    return Completion(id=turn.id, created=int(turn.created_at.timestamp()), choices=[choice], usage=usage(turn))


def chunk(turn: Turn, delta: dict[str, JsonValue], finish: FinishReason | None = None) -> dict[str, object]:
    return {
        "id": turn.id,
        "object": "chat.completion.chunk",
        "created": int(turn.created_at.timestamp()),
        "model": MODEL,
        "choices": [{"index": 0, "delta": delta, "finish_reason": finish}],
    }


def finish_reason(turn: Turn) -> FinishReason:
    return "length" if turn.end_reason == "limit" else "stop"


def usage(turn: Turn) -> ChatUsage:
    return ChatUsage(
        prompt_tokens=turn.usage.prompt_tokens,
        completion_tokens=turn.usage.completion_tokens,
        total_tokens=turn.usage.total,
        prompt_tokens_details=PromptDetails(cached_tokens=turn.usage.cached_tokens),
    )
