"""/v1/conversations"""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Response

from perdure.server.parameters import Paging, Perdure, Strict
from perdure.store.paging import MAX_LIMIT
from perdure.types.conversations import Conversation, ConversationSummary
from perdure.types.turns import Id, Page, Turn

router = APIRouter(prefix="/v1/conversations", tags=["conversations"])

_BYTES: dict[int | str, dict[str, Any]] = {200: {"content": {"application/octet-stream": {}}}}


class Filters(Paging):
    source: str | None = None
    search: str | None = None
    """Text in the title, or in what the user or the model said."""
    delegated: bool = True
    """Whether to list those of delegated turns."""
    order: Literal["created", "activity"] = "created"


class Into(Strict):
    into: Id | None = None
    """The id of the new conversation."""


@router.get("")
async def list_conversations(client: Perdure, filters: Annotated[Filters, Query()]) -> Page[ConversationSummary]:
    """Newest first, without their messages."""
    return await client.conversations(**dict(filters))


@router.get("/{conversation_id}")
async def get_conversation(
    client: Perdure,
    conversation_id: str,
    context: bool = False,
    limit: Annotated[int | None, Query(ge=1, le=MAX_LIMIT)] = None,
    before: str | None = None,
) -> Conversation:
    """With everything that was said or, with `context`, what the model now sees of it.

    `limit` gives only the newest messages, and that page's `earlier` is the `before` of the next.
    """
    return await client.conversation(conversation_id, context=context, limit=limit, before=before or None)


@router.get("/{conversation_id}/attachments/{hash}", response_class=Response, responses=_BYTES)
async def get_attachment(client: Perdure, conversation_id: str, hash: str) -> Response:
    """A file that one of its messages names. The message has its type, so no browser takes it for a page."""
    data = await client.attachment(conversation_id, hash)
    return Response(data, media_type="application/octet-stream", headers={"X-Content-Type-Options": "nosniff"})


@router.delete("/{conversation_id}", status_code=204)
async def delete_conversation(client: Perdure, conversation_id: str) -> None:
    """Delete its text, less what a fork shares, with its turns. Their workflows' histories go soon after."""
    await client.delete_conversation(conversation_id)


@router.post("/{conversation_id}/fork", status_code=201)
async def fork_conversation(client: Perdure, conversation_id: str, body: Into | None = None) -> Conversation:
    """A new conversation with the same messages so far."""
    return await client.fork(conversation_id, into=body.into if body else None)


@router.post("/{conversation_id}/compact", status_code=202)
async def compact_conversation(client: Perdure, conversation_id: str, body: Into | None = None) -> Turn:
    """Start a turn that summarises the older messages. With `into`, the conversation ends and goes on there."""
    return await client.compact(conversation_id, into=body.into if body else None)
