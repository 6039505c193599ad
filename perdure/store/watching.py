"""Following the feed of changes."""

import asyncio
from collections.abc import AsyncGenerator

from perdure.store import Store, changes
from perdure.types.changes import Change, start_of

LOOK_EVERY = 0.25


async def follow(store: Store, after: int | None) -> AsyncGenerator[Change]:
    """It never ends. With no position, it starts at the present."""
    while True:
        while await store.read(changes.has_unplaced):
            await store.write(changes.place)
            if after is not None:
                break
        after = await store.read(changes.last) if after is None else after
        page = await store.read(changes.page, after)
        for change in page:
            yield change
        if page:
            after = start_of(page[-1].id)
        else:
            await asyncio.sleep(LOOK_EVERY)
