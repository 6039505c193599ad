"""The agent as an OpenAI-compatible model. Each request is a fresh conversation made from its messages."""

import asyncio
import json
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated

from fastapi import APIRouter, Body, Header, HTTPException, Request, Response

from perdure.client import Client
from perdure.errors import InvalidRequest, PerdureError, Unavailable
from perdure.server.chat import narration
from perdure.server.chat.wire import (
    MODEL,
    PLAIN_MODEL,
    ChatRequest,
    Completion,
    Model,
    Models,
    chunk,
    completion,
    finish_reason,
    usage,
)
from perdure.server.parameters import Perdure, is_end_user
from perdure.server.problems import status_of
from perdure.server.streaming import STREAMS, EventStream, hold
from perdure.text import digest
from perdure.types.turns import Turn

_PLAIN_PROMPT = "Answer in the form that is asked for."

router = APIRouter(prefix="/v1", tags=["protocols"])


@router.get("/models")
async def list_models(client: Perdure) -> Models:
    """`perdure`, which is the default agent, each named one, and `perdure-plain`, which has no tools."""
    return Models(data=[Model(), *(Model(id=name) for name in await _agents(client)), Model(id=PLAIN_MODEL)])


@router.post("/chat/completions", response_model=Completion, responses=STREAMS)
async def complete_chat(
    client: Perdure,
    request: Request,
    response: Response,
    body: Annotated[ChatRequest, Body(examples=[{"messages": [{"role": "user", "content": "Say hello."}]}])],
    x_conversation_key: Annotated[str, Header(description="Declares which replies share a cache.")] = "",
    idempotency_key: Annotated[str, Header(description="The same key again gives the same turn.")] = "",
    x_openwebui_task: Annotated[str, Header(description="Marks a request as one for `perdure-plain`.")] = "",
) -> Completion | EventStream:
    """Run a turn on the last message. The tools, the model and the approvals are the agent's own."""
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
        return EventStream(_chunks(client, turn, with_usage), lambda error: _error(str(error)), headers)
    try:
        turn, text = await hold(request, narration.whole(client, turn.id))
    except PerdureError as error:
        raise HTTPException(status_of(error), str(error), headers) from None
    if failure := narration.failure(turn):
        raise HTTPException(502, failure, headers)
    response.headers.update(headers)
    return completion(turn, text)


async def _agents(client: Client, wanted: str | None = None) -> list[str]:
    """With no worker up, a name that may be an agent's must not fall to the default agent and all its tools."""
    offers = await client.offers()
    if offers is None and wanted:
        raise Unavailable(f"No worker is up to say whether {wanted[:100]!r} is an agent. Try again shortly.")
    return list(offers.agents if offers else client.settings.agents)


async def _chunks(client: Client, turn: Turn, with_usage: bool) -> AsyncGenerator[str]:
    yield _data(chunk(turn, {"role": "assistant", "content": ""}))
    async with aclosing(narration.paragraphs(client, turn.id)) as paragraphs:
        gap = ""
        async for paragraph in paragraphs:
            yield _data(chunk(turn, {"content": gap + paragraph}))
            gap = "\n\n"
    turn = await client.turn(turn.id)
    if failure := narration.failure(turn):
        yield _error(failure)
        return
    yield _data(chunk(turn, {}, finish_reason(turn)))
    if with_usage:
        yield _data(chunk(turn, {}) | {"choices": [], "usage": usage(turn).model_dump()})
    yield "data: [DONE]\n\n"


def _error(message: str) -> str:
    return _data({"error": {"message": message, "type": "server_error"}})


def _data(value: object) -> str:
    return f"data: {json.dumps(value)}\n\n"
