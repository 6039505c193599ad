"""`client.batches`: many turns with one budget. A best of n and an evaluation are batches too."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from perdure.attachments import prepare_all
from perdure.errors import Conflict, InvalidRequest, TooLarge, checking
from perdure.snapshots.history import History
from perdure.store import batches as stored
from perdure.store.transaction import Transaction
from perdure.turns import batches, evaluation
from perdure.turns.batches import Submission
from perdure.types.batches import MAX_BYTES, MAX_ITEMS, Batch, BatchKind, Bounds, Item, ItemResult
from perdure.types.requests import TurnRequest, is_stored_id, new_id
from perdure.types.turns import MAX_PAGE, Page

if TYPE_CHECKING:
    from perdure.client import Client

MAX_ATTEMPTS = 100
_EACH_TURNS_OWN = ("conversation_id", "turn_id", "ephemeral", "message")


class Batches:
    def __init__(self, client: Client) -> None:
        self._client = client

    async def start(
        self,
        items: Iterable[str | Item | Mapping[str, Any]],
        *,
        batch_id: str | None = None,
        title: str | None = None,
        concurrency: int | None = None,
        max_cost: float | None = None,
        **choices: Any,
    ) -> Batch:
        """Start a turn for each item: a message, or its `message`, `id`, `metadata` and `attachments`.

        With the id of an earlier batch, only what is new starts. `max_cost` is for the whole. `choices` are those of
        `Client.start`, and hold for every turn.
        """
        found = await asyncio.to_thread(self._items, items)
        return await self._submit("items", batch_id, title or found[0].message, found, concurrency, max_cost, choices)

    async def best_of(
        self, attempts: int, message: str, *, batch_id: str | None = None, max_cost: float | None = None, **choices: Any
    ) -> Batch:
        """Make several isolated attempts at one task, from one base. The batch's `best` is one that passed `until`."""
        if not 2 <= attempts <= MAX_ATTEMPTS:
            raise InvalidRequest(f"best_of: must be from 2 to {MAX_ATTEMPTS}.")
        if not (choices.get("until") or self._client.settings.until):
            raise InvalidRequest("best_of: it needs `until`, a command that tells which attempts pass.")
        items = self._items({"message": message, "id": str(each + 1)} for each in range(attempts))
        return await self._submit("best_of", batch_id, message, items, attempts, max_cost, choices | {"isolated": True})

    async def evaluate(
        self,
        turn_ids: Sequence[str],
        *,
        from_step: int = 1,
        model: str | None = None,
        agent: str | None = None,
        system_prompt: str | None = None,
        batch_id: str | None = None,
        concurrency: int | None = None,
        max_cost: float | None = None,
    ) -> Batch:
        """Try stored turns again, with no side effect. Those that have no such step on record are left out."""

        def usable(tx: Transaction, ids: Sequence[str]) -> list[str]:
            return [id for id in map(tx.reach.stored, ids) if evaluation.can_replay(tx, id, from_step)]

        ids, found = list(dict.fromkeys(turn_ids)), []
        for at in range(0, len(ids), 100):
            found += await self._client._store.read(usable, ids[at : at + 100])
        if not found:
            raise InvalidRequest(f"None of the {len(ids):,} turns has ended and has step {from_step} on record.")
        items = [Item.model_construct(message="An evaluation", id=id) for id in found]
        choices = {"model": model, "agent": agent, "system_prompt": system_prompt}
        title = f"Evaluate {model or agent or 'the agents as they are now'}"
        return await self._submit("evaluation", batch_id, title, items, concurrency, max_cost, choices, from_step)

    async def get(self, batch_id: str) -> Batch:
        """Read how a batch stands."""
        return await self._client._store.read(batches.view, self._id(batch_id))

    async def wait(self, batch_id: str) -> Batch:
        """Return the batch once it has ended, or can do no more without a person."""
        while not ((batch := await self.get(batch_id)).ended_at or batch.needs_a_person):
            await asyncio.sleep(0.1 + batch.total / 100_000)
        return batch

    async def page(self, *, limit: int = 50, after: str | None = None) -> Page[Batch]:
        """List batches, newest first."""
        return await self._client._store.read(batches.page, limit, after)

    async def results(self, batch_id: str) -> AsyncIterator[ItemResult]:
        """Yield each item's result so far, in the input's order."""
        after = None
        while True:
            page = await self.results_page(batch_id, limit=MAX_PAGE, after=after)
            for each in page.items:
                yield each
            if (after := page.next) is None:
                return

    async def results_page(self, batch_id: str, *, limit: int = 50, after: str | None = None) -> Page[ItemResult]:
        """Read a page of the items' results, in the input's order."""
        return await self._client._store.read(batches.results, self._id(batch_id), limit, after)

    async def resume(self, batch_id: str, *, concurrency: int | None = None, max_cost: float | None = None) -> Batch:
        """Let a paused or stopped batch go on, perhaps with a higher budget. Its paused turns go on too."""
        return await self._go_on(batch_id, concurrency, max_cost, None)

    async def retry(
        self, batch_id: str, *, concurrency: int | None = None, max_cost: float | None = None, **changes: Any
    ) -> Batch:
        """Resume it, and carry its failed and stopped items on from where they stood, with any `model` or limits."""
        return await self._go_on(batch_id, concurrency, max_cost, TurnRequest.changes(**changes))

    async def stop(self, batch_id: str) -> Batch:
        """Stop its turns and keep their work. The items that have not started stay, for `resume` or `retry`."""
        await self._client._store.write(batches.stop, self._id(batch_id))
        return await self.get(batch_id)

    async def delete(self, batch_id: str) -> None:
        """Forget a batch that has ended. Its turns stay."""
        await self._client._store.write(batches.delete, self._id(batch_id))

    async def _submit(
        self,
        kind: BatchKind,
        batch_id: str | None,
        title: str,
        items: list[Item],
        concurrency: int | None,
        max_cost: float | None,
        choices: Mapping[str, Any],
        from_step: int = 1,
    ) -> Batch:
        client, id = self._client, self._id(batch_id or new_id(title))
        if not is_stored_id(id):
            raise InvalidRequest("batch_id: must be 1 to 200 characters, with no control characters and no '/'.")
        if own := [name for name in _EACH_TURNS_OWN if choices.get(name)]:
            raise InvalidRequest(f"{own[0]}: a batch gives each of its turns a conversation and an id of its own.")
        with checking():
            bounds = Bounds(concurrency=concurrency, max_cost=max_cost)
        request = await client._request({**choices, "message": title[:1000]})
        given = Submission(id, kind, request, await asyncio.to_thread(batches.rows, id, items), bounds, from_step)
        batch = await client._store.write(batches.submit, await client._admission(), given)
        if request.isolated and (first := (await client._store.read(stored.get, id)).last_turn):
            await History(client.settings, client._store, first).begin()
        if not batch.ended_at:  # if this is cut short, the sweep starts it
            await client._cluster.wake_batch(id, client.settings.task_queue)
        return batch

    async def _go_on(
        self, batch_id: str, concurrency: int | None, max_cost: float | None, changes: Mapping[str, Any] | None
    ) -> Batch:
        client, id = self._client, self._id(batch_id)
        with checking():
            bounds = Bounds(concurrency=concurrency, max_cost=max_cost)
        await client._cluster.check()
        client._lend_keys_to((await client._store.read(stored.get, id)).request.origin)
        await client._store.write(batches.resume, id, bounds, changes)
        if not (await self.get(batch_id)).ended_at:
            await client._cluster.wake_batch(id, client.settings.task_queue)
        for turn in await client._store.read(batches.paused_turns, id):
            with suppress(Conflict):  # it has gone on by itself, or the budget is still used up
                await client.retry(client.reach.shown(turn.root_id or turn.id), model=(changes or {}).get("model"))
        return await self.get(batch_id)

    def _id(self, batch_id: str) -> str:
        return self._client.reach.stored(batch_id)

    def _items(self, given: Iterable[str | Item | Mapping[str, Any]]) -> list[Item]:
        if isinstance(given, str | Mapping):
            raise InvalidRequest("items: must be a list.")
        items, size = list[Item](), 0
        for number, each in enumerate(given, 1):
            fields: dict[str, Any] = {"message": each} if isinstance(each, str) else dict(each)
            with checking(f"Item {number}: "):
                items.append(Item.model_validate(fields | {"attachments": prepare_all(fields.get("attachments", ()))}))
            size += len(items[-1].message) + sum(file.size for file in items[-1].attachments)
            if number > MAX_ITEMS or size > MAX_BYTES:
                raise TooLarge(f"items: the limit is {MAX_ITEMS:,} items and {MAX_BYTES // 1024**2} MiB. Split them.")
        if not items:
            raise InvalidRequest("items: there are none.")
        return items
