"""The routes under /v1/batches."""

from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import Field

from perdure.attachments import Attachment
from perdure.errors import InvalidRequest
from perdure.server.requests import Paging, Perdure
from perdure.server.routes import NewTurn
from perdure.types.batches import MAX_ITEMS, Batch, Bounds, Item, ItemResult
from perdure.types.requests import MAX_ATTACHMENTS, Count, Id, Line, Prose, UserText
from perdure.types.turns import Page

batches = APIRouter(prefix="/v1/batches", tags=["batches"])


class NewItem(Item, frozen=True):
    attachments: list[Attachment] = Field(default=[], max_length=MAX_ATTACHMENTS)  # type: ignore[assignment]


class NewBatch(Bounds, NewTurn, frozen=True):
    """A batch: its items, and the fields of a turn that they share. `max_cost` is for the whole."""

    items: list[UserText | NewItem] = Field(default=[], max_length=MAX_ITEMS)
    id: Id | None = None
    """With that of an earlier batch, only the items that are new start."""
    message: UserText | None = None  # type: ignore[assignment]
    """Its title or, with `best_of`, the task."""
    best_of: int | None = None
    """In place of `items`: make this many isolated attempts at the task."""


class NewEvaluation(Bounds, frozen=True):
    """Stored turns to try again, and what to change."""

    turn_ids: Annotated[list[str], Field(max_length=MAX_ITEMS)]
    id: Id | None = None
    from_step: int = 1
    model: Line | None = None
    agent: Line | None = None
    system_prompt: Prose | None = None


class BatchRetry(Bounds, frozen=True):
    model: Line | None = None
    max_steps: Count | None = None


@batches.post("", status_code=202)
async def start_batch(client: Perdure, body: NewBatch) -> Batch:
    """Accept a batch. It never meets a full queue."""
    fields = body.choices()
    items, id, title, attempts = (fields.pop(name) for name in ("items", "id", "message", "best_of"))
    if attempts is None:
        return await client.batches.start(items, batch_id=id, title=title, **fields)
    if items or not title or fields.pop("concurrency"):
        raise InvalidRequest("best_of: it takes a `message`, and neither `items` nor `concurrency`.")
    return await client.batches.best_of(attempts, title, batch_id=id, **fields)


@batches.post("/evaluations", status_code=202)
async def start_evaluation(client: Perdure, body: NewEvaluation) -> Batch:
    """Accept a batch that tries stored turns again, with no side effect."""
    return await client.batches.evaluate(batch_id=body.id, **body.model_dump(exclude={"id"}))


@batches.get("")
async def list_batches(client: Perdure, paging: Annotated[Paging, Query()]) -> Page[Batch]:
    """Batches, newest first."""
    return await client.batches.page(**dict(paging))


@batches.get("/{batch_id}")
async def get_batch(client: Perdure, batch_id: str) -> Batch:
    """How a batch stands."""
    return await client.batches.get(batch_id)


@batches.get("/{batch_id}/results")
async def list_results(client: Perdure, batch_id: str, paging: Annotated[Paging, Query()]) -> Page[ItemResult]:
    """A result for each item, in the input's order."""
    return await client.batches.results_page(batch_id, **dict(paging))


@batches.post("/{batch_id}/resume")
async def resume_batch(client: Perdure, batch_id: str, body: Bounds | None = None) -> Batch:
    """Let a paused or stopped batch go on."""
    return await client.batches.resume(batch_id, **dict(body or Bounds()))


@batches.post("/{batch_id}/retry")
async def retry_batch(client: Perdure, batch_id: str, body: BatchRetry | None = None) -> Batch:
    """Resume it, and carry its failed and stopped items on from where they stood."""
    return await client.batches.retry(batch_id, **dict(body or BatchRetry()))


@batches.post("/{batch_id}/stop")
async def stop_batch(client: Perdure, batch_id: str) -> Batch:
    """Stop it, and keep all its work."""
    return await client.batches.stop(batch_id)


@batches.delete("/{batch_id}", status_code=204)
async def delete_batch(client: Perdure, batch_id: str) -> None:
    """Forget a batch that has ended. Its turns stay."""
    await client.batches.delete(batch_id)
