"""Many turns from one list of inputs, with one budget."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, Field, JsonValue

from perdure.text import clean
from perdure.types.messages import AttachmentRef, Documented, Given, Omittable, Usage
from perdure.types.requests import MAX_ATTACHMENTS, Dollars, Metadata, UserText
from perdure.types.tenants import Reach
from perdure.types.turns import Check, EndReason, LateResult, Status, UnknownOutcome

MAX_ITEMS = 100_000
MAX_BYTES = 256 * 1024**2
"""Of all a batch's messages and attachments."""
MAX_OPEN = 1000
"""How many of its items may have started and not ended, with those that wait for a person or a callback."""
CONCURRENCY = 8

BatchStatus = Literal["running", "paused", "completed", "failed", "stopped"]
BatchPause = Literal["budget", "failures", "error"]
BatchKind = Literal["items", "best_of", "evaluation"]
Verdict = Literal["same", "changed", "improved", "regressed", "diverged"]


def workflow_id(batch_id: str) -> str:
    """No turn's id begins with a slash."""
    return f"/batches/{batch_id}"


class Item(Given, frozen=True):
    """What one of a batch's turns is asked."""

    message: UserText
    id: Annotated[str, Field(min_length=1, max_length=200), AfterValidator(clean)] | None = None
    """An item that has started is never started again under its id. The default comes from its content."""
    metadata: Metadata = {}
    attachments: Annotated[list[AttachmentRef], Field(max_length=MAX_ATTACHMENTS)] = []


class Bounds(Given, frozen=True):
    """What holds for a batch as a whole. None leaves it as it is."""

    concurrency: Annotated[int, Field(ge=1, le=MAX_OPEN)] | None = None
    """How many items may be at work at once; 8 by default. Those that wait for an answer do not count."""
    max_cost: Dollars | None = None
    """In dollars, for all its items and all their attempts. 0 is no limit."""


class Batch(Documented, frozen=True):
    """How a batch stands."""

    id: str
    tenant: str | None
    kind: BatchKind
    title: str
    status: BatchStatus
    """`failed` once every item has ended and not all have completed; for a best of n, if none has."""
    pause_reason: BatchPause | None
    error: str | None
    total: int
    counts: dict[Status, int]
    """Its items by status. One that has yet to start is `queued`."""
    unknown: int
    """How many items have a call whose outcome is unknown, whatever their status."""
    usage: Usage
    concurrency: int
    max_cost: float | None
    needs_a_person: bool
    """Whether it is unfinished, and nothing more will happen until somebody acts."""
    held_up: str | None = None
    """What its running turns wait for, such as a rate limit or a provider that is down."""
    best: str | None
    """For a best of n that has ended: the turn that is chosen."""
    no_worker: bool
    created_at: datetime
    ended_at: datetime | None
    added: Omittable[int] = None
    """In the reply to a start: how many items are new."""
    changed: Omittable[int] = None
    """In the reply to a start: how many items had already started with other content."""

    def seen_by(self, reach: Reach) -> "Batch":
        return self.model_copy(update={"id": reach.shown(self.id), "best": self.best and reach.shown(self.best)})


class Attempt(BaseModel, frozen=True):
    """What came of a turn, in brief."""

    turn_id: str | None = None
    status: Status = "queued"
    end_reason: EndReason | None = None
    error: str | None = None
    answer: str | None = None
    output: JsonValue = None
    check: Check | None = None
    steps: int = 0
    cost: float | None = None
    unknown_outcomes: list[UnknownOutcome] = []


class ItemResult(Attempt, frozen=True):
    """An item's latest attempt. Its cost, unknown outcomes and late results include those of the attempts before."""

    id: str
    title: str | None
    late_results: list[LateResult] = []
    original: Omittable[Attempt] = None
    """In an evaluation: what came of the stored turn."""
    verdict: Omittable[Verdict] = None
    """In an evaluation: how the new turn compares, once it has ended."""
