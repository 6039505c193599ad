"""The agent as an OpenAI-compatible model. Each request is a fresh conversation made from its messages.

This protocol can neither withdraw text nor ask a question. Fields that mean nothing to an agent are ignored.
"""

import asyncio
import json
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Annotated, Any, Literal, Self

from fastapi import APIRouter, Body, Header, HTTPException, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel, BeforeValidator, FailFast, Field, JsonValue, model_validator
from pydantic_core import from_json

from perdure.attachments import Attachment, user_message
from perdure.client import Client
from perdure.errors import InvalidRequest, PerdureError, Unavailable
from perdure.server.requests import Perdure, is_end_user
from perdure.server.responses import STREAMS, EventStream, hold, status_of
from perdure.text import clean, digest
from perdure.types.messages import Function, Message, Omittable, ToolCall
from perdure.types.requests import Line, Prose
from perdure.types.turns import Turn

MODEL = "perdure"
PLAIN_MODEL = "perdure-plain"
"""Has no tools and saves no conversation: for the titles, tags and the like that a front end asks for."""

_Kind = Literal["chat.completion", "chat.completion.chunk"]
_PLAIN_PROMPT = "Answer in the form that is asked for."

router = APIRouter(prefix="/v1", tags=["protocols"])


def _parts(content: object) -> object:
    return [{"type": "text", "text": content or ""}] if isinstance(content, str | None) else content


def _json_object(given: object) -> str:
    """Give a past call's arguments, or empty ones if they are missing or broken: the sender cannot mend them."""
    text = given if isinstance(given, str) else json.dumps(given)
    with suppress(ValueError, TypeError):
        if isinstance(from_json(text, allow_inf_nan=False), dict):
            return text
    return "{}"


class Part(BaseModel):
    """A part of a message. One that cannot be read, such as audio or a file by its id, is not yet an error."""

    type: Annotated[str, Field(pattern="^[a-z_]{1,40}$")]
    text: Prose | None = None
    image_url: Any = None
    file: Any = None

    @model_validator(mode="after")
    def _has_its_text(self) -> Self:
        if self.type == "text" and self.text is None:
            raise ValueError("a text part needs its `text`")
        return self

    def attachment(self) -> Attachment:
        match self:
            case Part(type="image_url", image_url={"url": str(url)}):
                return Attachment.from_url(url)
            case Part(type="file", file={"file_data": str(data), **rest}):
                name = clean(str(rest.get("filename") or ""))
                return Attachment.from_url(data if data.startswith("data:") else f"data:;base64,{data}", name)
        raise ValueError("must be an image, a PDF or text, sent as data")


class ChatFunction(BaseModel):
    name: Line
    arguments: Annotated[Prose, BeforeValidator(_json_object, json_schema_input_type=JsonValue)] = "{}"


class ChatToolCall(BaseModel):
    id: Line
    function: ChatFunction


class ChatMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[
        list[Part], FailFast(), BeforeValidator(_parts, json_schema_input_type=str | list[Part] | None)
    ] = []
    tool_calls: Annotated[list[ChatToolCall], Field(fail_fast=True, max_length=1000)] | None = None
    tool_call_id: Line | None = None

    @property
    def text(self) -> str:
        return "\n".join(part.text or "" for part in self.content if part.type == "text")

    def _said(self, is_new: bool) -> Message:
        """Make a user's message. A refused attachment in an old one becomes a note, since it comes each time."""
        texts, attachments = [self.text], []
        for part in self.content:
            try:
                attachments += [] if part.type == "text" else [part.attachment()]
            except ValueError as error:
                if is_new:
                    raise InvalidRequest(f"messages: an attachment {error}.") from None
                texts.append(f"[An attachment is left out: it {error}.]")
        return user_message("\n".join(filter(None, texts)), attachments)

    def stored(self, *, is_new: bool) -> Message | None:
        """Give the message for the transcript. An instruction has none, nor an empty reply, which providers refuse."""
        match self.role:
            case "user":
                return self._said(is_new)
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
    model: str | None = None
    """The name of an agent. Any other name is the default agent."""
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: Literal[1] | None = None

    def transcript(self) -> list[Message]:
        return _paired([it for each in self.messages if (it := each.stored(is_new=each is self.messages[-1]))])

    def system_prompt(self) -> str | None:
        return "\n\n".join(each.text for each in self.messages if each.role in ("system", "developer")) or None


def _paired(messages: list[Message]) -> list[Message]:
    """Give each call one result, in order. A front end loses results at a stop, and calls when it trims a thread."""
    paired: list[Message] = []
    places: list[tuple[str, int]] = []
    for message in messages:
        if message.role != "tool":
            calls = message.tool_calls or []
            places = [(call.id, at) for at, call in enumerate(calls, len(paired) + 1)]
            paired += [message, *map(_no_result, calls)]
        elif place := next((each for each in places if each[0] == message.tool_call_id), None):
            places.remove(place)
            paired[place[1]] = message
    return paired


def _no_result(call: ToolCall) -> Message:
    return Message(role="tool", content="[The result of this call is not known.]", tool_call_id=call.id)


class ReplyMessage(BaseModel):
    role: Omittable[Literal["assistant"]] = None
    content: Omittable[str] = None


class Choice(BaseModel):
    """A completion's choice has a `message`, and a chunk's has a `delta`."""

    index: int = 0
    message: Omittable[ReplyMessage] = None
    delta: Omittable[ReplyMessage] = None
    finish_reason: Literal["stop", "length"] | None = None


class PromptDetails(BaseModel):
    cached_tokens: int


class ChatUsage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails
    cost: float | None


class Completion(BaseModel):
    """A whole reply, or a chunk of one."""

    id: str
    object: _Kind
    created: int
    model: str = MODEL
    choices: list[Choice]
    usage: Omittable[ChatUsage] = None


class ListedModel(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int = 0
    owned_by: str = "perdure"


class ModelList(BaseModel):
    object: Literal["list"] = "list"
    data: list[ListedModel]


def _completion(turn: Turn, kind: _Kind, *choices: Choice, usage: ChatUsage | None = None) -> Completion:
    return Completion(
        id=turn.id, object=kind, created=int(turn.created_at.timestamp()), choices=[*choices], usage=usage
    )


def _chunk(turn: Turn, *choices: Choice, usage: ChatUsage | None = None) -> str:
    return _data(_completion(turn, "chat.completion.chunk", *choices, usage=usage).model_dump())


def _finish_reason(turn: Turn) -> Literal["stop", "length"]:
    return "length" if turn.end_reason == "limit" else "stop"


def _usage(turn: Turn) -> ChatUsage:
    counts = turn.usage.model_dump(exclude={"cached_tokens"})
    details = PromptDetails(cached_tokens=turn.usage.cached_tokens)
    return ChatUsage(**counts, total_tokens=turn.usage.total, prompt_tokens_details=details)


@router.get("/models")
async def list_models(client: Perdure) -> ModelList:
    """`perdure`, which is the default agent, each named one, and `perdure-plain`, which has no tools."""
    return ModelList(data=[ListedModel(id=name) for name in (MODEL, *await _agents(client), PLAIN_MODEL)])


@router.post("/chat/completions", response_model=Completion, responses=STREAMS)
async def complete_chat(
    client: Perdure,
    request: Request,
    body: Annotated[ChatRequest, Body(examples=[{"messages": [{"role": "user", "content": "Say hello."}]}])],
    x_conversation_key: Annotated[str, Header(description="Declares which replies share a cache.")] = "",
    idempotency_key: Annotated[str, Header(description="The same key again gives the same turn.")] = "",
    x_openwebui_task: Annotated[str, Header(description="Marks a request as one for `perdure-plain`.")] = "",
) -> Response:
    """Run a turn on the last message. The tools, the model and the approvals are the agent's own.

    Each request is a new conversation, with the source `openai`. Its last message must be the user's, and may have
    `image_url` and `file` parts with `data:` URLs. System messages replace the system prompt, unless `model` names an
    agent. `tools` and sampling fields are ignored, and flaws in the earlier messages are mended. The reply's `id` is
    the turn's, and its `usage` covers all the steps, with `cost`.

    - A stream has each step's text once that step is finished, since this protocol cannot withdraw text.
    - If the turn needs an approval or pauses, the request waits. A stream first gets a note with the command that goes
      on.
    - A stop gives the text so far and `[Stopped.]`. A limit gives that text, a note and `finish_reason: "length"`.
    - A failure gives an `error` frame, or 502 with `X-Should-Retry: false`.
    """
    messages = await asyncio.to_thread(body.transcript)
    if not messages or messages[-1].role != "user":
        raise InvalidRequest("messages: the last one must be the user's.")
    # An Open WebUI that is too old to fill the header in sends its template with every request.
    is_plain = body.model == PLAIN_MODEL or x_openwebui_task not in ("", "{{TASK}}")
    may_be_agent = body.model != MODEL and not is_plain
    agent = body.model if may_be_agent and body.model in await _agents(client, body.model) else None
    prompt = body.system_prompt() or (_PLAIN_PROMPT if is_plain else None)
    turn = await client.start(
        messages[-1].content,
        attachments=messages[-1].attachments or (),
        history=messages[:-1],
        agent=agent,
        system_prompt=None if agent or is_end_user(client) else prompt,
        tools=[] if is_plain else None,
        ephemeral=is_plain,
        turn_id=f"chat-{digest(idempotency_key)}" if idempotency_key else None,
        conversation_key=x_conversation_key or None,
        source="openai",
    )
    # OpenAI's clients repeat a request after a 5xx. From here on that would be a second turn, with its side effects.
    headers = {"X-Turn-Id": turn.id, "X-Should-Retry": "false"}
    if body.stream:
        with_usage = bool(body.stream_options and body.stream_options.include_usage)
        return EventStream(_chunks(client, turn, with_usage), _error, headers)
    try:
        turn, text = await hold(request, _whole_reply(client, turn.id))
    except PerdureError as error:
        raise HTTPException(status_of(error), error.seen_by(client.reach), headers) from None
    if failure := _failure(turn):
        raise HTTPException(502, failure, headers)
    choice = Choice(message=ReplyMessage(role="assistant", content=text), finish_reason=_finish_reason(turn))
    return JSONResponse(_completion(turn, "chat.completion", choice, usage=_usage(turn)).model_dump(), headers=headers)


async def _agents(client: Client, wanted: str | None = None) -> list[str]:
    """List the agents. With no worker up, a `wanted` name must not fall to the default agent and all its tools."""
    offers = await client.offers()
    if offers is None and wanted:
        raise Unavailable(f"No worker is up to say whether {wanted[:100]!r} is an agent. Try again shortly.")
    return list(offers.agents if offers else client.settings.agents)


async def _chunks(client: Client, turn: Turn, with_usage: bool) -> AsyncGenerator[str]:
    yield _chunk(turn, Choice(delta=ReplyMessage(role="assistant", content="")))
    async with aclosing(_paragraphs(client, turn.id)) as paragraphs:
        gap = ""
        async for paragraph in paragraphs:
            yield _chunk(turn, Choice(delta=ReplyMessage(content=gap + paragraph)))
            gap = "\n\n"
    turn = await client.turn(turn.id)
    if failure := _failure(turn):
        yield _error(failure)
        return
    yield _chunk(turn, Choice(delta=ReplyMessage(), finish_reason=_finish_reason(turn)))
    if with_usage:
        yield _chunk(turn, usage=_usage(turn))
    yield "data: [DONE]\n\n"


def _error(message: str) -> str:
    return _data({"error": {"message": message, "type": "server_error"}})


def _data(value: object) -> str:
    return f"data: {json.dumps(value)}\n\n"


async def _paragraphs(client: Client, turn_id: str) -> AsyncGenerator[str]:
    """Yield each step's text once no retry can withdraw it, and a note wherever the turn waits or ends early."""
    unsent: dict[str | None, list[str]] = {}

    def finished() -> str:
        text = "".join(delta for deltas in unsent.values() for delta in deltas)
        unsent.clear()
        return text

    def waiting(why: str, to: str, command: str) -> str:
        return f"[{why}]" if is_end_user(client) else f"[{why} To {to}: `perdure turns {command}`]"

    async with aclosing(client.events(turn_id)) as events:
        async for event in events:
            value, text = event.value or {}, ""
            match event.kind:
                case "TEXT_MESSAGE_CONTENT":
                    unsent.setdefault(event.message_id, []).append(event.delta or "")
                case "message_discarded":
                    unsent.pop(str(value["messageId"]), None)
                case "TOOL_CALL_START" | "steered" | "stream_draining":
                    text = finished()
                case "approval_requested":
                    why = f"Waiting for the approval of `{value['tool']}`."
                    text = waiting(why, "give it", f"approve {turn_id} {value['id']}")
                case "question_asked":
                    text = waiting(str(value["prompt"]), "answer", f"answer {turn_id} {value['key']} VALUE")
                case "final_response" if (await client.turn(turn_id)).output is not None:
                    unsent.clear()
                    text = str(value["text"])
                case "paused":
                    text = waiting(f"Paused ({value['reason']}).", "go on", f"resume {turn_id}")
                case "RUN_FINISHED":
                    turn = await client.turn(turn_id)
                    text = {"stopped": "[Stopped.]", "limit": f"[{turn.error}]"}.get(turn.end_reason or "", "")
            if text.strip():
                yield text


async def _whole_reply(client: Client, turn_id: str) -> tuple[Turn, str]:
    """Wait for the turn's end, and return it with its answer or, if it has none, what it said on the way."""
    turn = await client.result(turn_id)
    return turn, turn.answer or "\n\n".join([each async for each in _paragraphs(client, turn_id)])


def _failure(turn: Turn) -> str | None:
    if turn.end_reason in ("failed", "no_output", "check_failed", "blocked", "refused"):
        return f"Turn {turn.id!r} failed: {turn.error}"
    return None
