"""/v1/changes"""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated

from fastapi import APIRouter, Header, Query

from perdure.server.holding import STREAMS, EventStream
from perdure.server.parameters import Perdure
from perdure.types.changes import Change, start_of

router = APIRouter(prefix="/v1/changes", tags=["changes"])


@router.get("", response_class=EventStream, responses=STREAMS)
async def follow_changes(
    client: Perdure,
    last_event_id: Annotated[str | None, Header()] = None,
    after: Annotated[str | None, Query()] = None,
) -> EventStream:
    """Each time that a turn waits, pauses or ends: from the oldest that is kept, after an id, or after `now`."""
    start_of(after := last_event_id or after)  # a wrong id is a 422, which cannot be said once the stream has begun
    return EventStream(_frames(client.changes(after=after)), lambda _: ": reconnect with Last-Event-ID\n\n")


async def _frames(changes: AsyncGenerator[Change]) -> AsyncGenerator[str]:
    async with aclosing(changes):
        async for change in changes:
            yield f"id: {change.id}\ndata: {change.model_dump_json()}\n\n"
