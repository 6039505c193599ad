"""/v1/changes"""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated

from fastapi import APIRouter, Header, Query

from perdure.errors import Forbidden
from perdure.server.parameters import Perdure, is_end_user
from perdure.server.streaming import STREAMS, EventStream
from perdure.types.changes import Change, start_of

router = APIRouter(prefix="/v1/changes", tags=["changes"])


@router.get("", response_class=EventStream, responses=STREAMS)
async def follow_changes(
    client: Perdure,
    last_event_id: Annotated[str | None, Header()] = None,
    after: Annotated[str | None, Query()] = None,
) -> EventStream:
    """Each time that a turn waits, pauses or ends: from the oldest that is kept, after an id, or after `now`."""
    # The client checks both too, but only once the stream has begun, when it is too late for a status.
    start_of(after := last_event_id or after)
    if is_end_user(client):
        raise Forbidden("An end user's token may not follow the changes, since that stream would outlive it.")
    return EventStream(_frames(client.changes(after=after)), lambda _: ": reconnect with Last-Event-ID\n\n")


async def _frames(changes: AsyncGenerator[Change]) -> AsyncGenerator[str]:
    async with aclosing(changes):
        async for change in changes:
            yield f"id: {change.id}\ndata: {change.model_dump_json()}\n\n"
