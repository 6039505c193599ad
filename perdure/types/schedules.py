"""What starts a turn at a time."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from perdure.types.batches import Attempt
from perdure.types.messages import Documented, Given

Overlap = Literal["skip", "allow", "replace"]


def temporal_id(task_queue: str, schedule_id: str) -> str:
    """Name a schedule in Temporal, and its workflows. No turn's id begins with a slash."""
    return f"/schedules/{task_queue}/{schedule_id}"


class Timing(Given, frozen=True):
    """When a schedule is due. It has either `cron` or `every`."""

    cron: Annotated[str, Field(max_length=200)] | None = None
    """Minute, hour, day of the month, month and day of the week, such as `0 3 * * MON-FRI`."""
    every: Annotated[int, Field(ge=1, le=10**9)] | None = None
    """Seconds, counted from its creation."""
    timezone: Annotated[str, Field(max_length=100)] = "UTC"
    """Such as `Europe/Berlin`."""
    overlap: Overlap = "skip"
    """What to do if the last run has not ended: `skip` this one, `allow` both, or stop the last and `replace` it."""


class Due(BaseModel, frozen=True):
    """The time for which Temporal has woken a schedule."""

    schedule_id: str
    at: float


class Run(Documented, frozen=True):
    """What came of a time that was due: one turn, or a skip."""

    due_at: datetime
    turn: Attempt | None
    skipped: str | None
    """Why it has no turn."""
    times: int
    """How many times in a row, from this one on, were skipped for that reason."""


class Schedule(Timing, frozen=True):
    """A schedule, with its next times and its latest runs."""

    name: str
    tenant: str | None
    message: str
    in_words: str
    paused: bool
    failures: int
    """How many of its latest runs in a row have failed, or were skipped for one that had not ended."""
    next_at: list[datetime]
    runs: list[Run]
    """Newest first."""
    no_worker: bool
    created_at: datetime
