"""The tables. A change here needs a migration; a test compares the two.

JSON is kept as text, because PostgreSQL's jsonb reorders keys. Times are seconds since the epoch.
"""

import time
from typing import Any, ClassVar, Literal

from sqlalchemy import BigInteger, Double, Index, Text
from sqlalchemy.orm import DeclarativeBase, Mapped, MappedAsDataclass, mapped_column

from perdure.types.messages import Usage
from perdure.types.turns import EndReason, PauseReason, Status

Place = Literal["behind", "ready", "returning", "running", "aside", "child"]
"""Where a live turn stands: behind another turn of its conversation, ready or returning for a slot, running in one,
aside with its conversation but no slot, or a child in the slot of its root."""


def _optional() -> Any:
    return mapped_column(Text, default=None)


class Row(MappedAsDataclass, DeclarativeBase, eq=False):
    type_annotation_map: ClassVar = {str: Text, int: BigInteger, float: Double}


class MessageRow(Row, kw_only=True):
    """One immutable message of the transcript, named by the hash of its parent and its body."""

    __tablename__ = "messages"

    hash: Mapped[str] = mapped_column(primary_key=True)
    family: Mapped[str] = mapped_column(index=True)
    """Shared by a conversation and its forks, and by nothing else: deleting looks no further."""
    parent: Mapped[str | None]
    replaces: Mapped[str | None]
    """On a summary: the head that it stands for."""
    copies: Mapped[int]
    """On a summary: how many of the messages after it were carried over from that head."""
    body: Mapped[str]


class ConversationRow(Row, kw_only=True):
    __tablename__ = "conversations"
    __table_args__ = (Index("ix_conversations_source", "source", "number"),)

    id: Mapped[str] = mapped_column(primary_key=True)
    number: Mapped[int] = mapped_column(index=True, unique=True)
    family: Mapped[str] = mapped_column(index=True)
    title: Mapped[str]
    source: Mapped[str]
    head: Mapped[str | None] = _optional()
    revision: Mapped[int] = mapped_column(default=0)
    context_tokens: Mapped[int] = mapped_column(default=0)
    workspace: Mapped[str | None] = _optional()
    parent_id: Mapped[str | None] = _optional()
    is_fork: Mapped[bool] = mapped_column(default=False)
    key_hash: Mapped[str | None] = _optional()
    lineage: Mapped[str | None] = _optional()
    """The first of the conversations that compaction continued into this one."""
    continued_in: Mapped[str | None] = _optional()
    created_at: Mapped[float] = mapped_column(default_factory=time.time)
    updated_at: Mapped[float] = mapped_column(default_factory=time.time)


class TurnRow(Row, kw_only=True):
    """Written at every append to the log, so what is large and constant is in `RequestRow`."""

    __tablename__ = "turns"
    __table_args__ = (
        Index("ix_turns_conversation", "conversation_id", "number"),
        Index("ix_turns_place", "place", "number"),
        Index("ix_turns_status", "status", "number"),
    )

    id: Mapped[str] = mapped_column(primary_key=True)
    number: Mapped[int] = mapped_column(index=True, unique=True)
    conversation_id: Mapped[str]
    family: Mapped[str]
    title: Mapped[str]
    namespace_id: Mapped[str]
    task_queue: Mapped[str]
    ephemeral: Mapped[bool]
    has_message: Mapped[bool]
    only_compacts: Mapped[bool] = mapped_column(default=False)
    compact_into: Mapped[str | None] = _optional()
    retry_of: Mapped[str | None]
    parent_id: Mapped[str | None]
    root_id: Mapped[str | None] = mapped_column(index=True)
    children: Mapped[int] = mapped_column(default=0)
    followed_by: Mapped[str | None] = _optional()

    place: Mapped[Place | None] = mapped_column(Text)
    idle: Mapped[bool] = mapped_column(default=False)
    """Paused, asleep or waiting for an approval: it needs no slot."""
    status: Mapped[Status] = mapped_column(Text, default="queued")
    pause_reason: Mapped[PauseReason | None] = _optional()
    pauses: Mapped[int] = mapped_column(default=0)
    end_reason: Mapped[EndReason | None] = _optional()
    """The seal: once it is set, nothing is appended and no tool starts."""

    base_revision: Mapped[int | None] = mapped_column(default=None)
    saved_revision: Mapped[int | None] = mapped_column(default=None)
    task: Mapped[str | None] = _optional()
    """The hash of the message that set the task."""
    iteration: Mapped[int] = mapped_column(default=0)
    has_steers: Mapped[bool] = mapped_column(default=False)
    """Whether any steering message is still unseen."""

    last_event: Mapped[int] = mapped_column(default=0)
    attempt: Mapped[str | None] = _optional()
    """The message id of the one attempt at a model call that may append to the log."""
    attempt_from: Mapped[int] = mapped_column(default=0)
    last_batch: Mapped[str | None] = _optional()
    ending_from: Mapped[int] = mapped_column(default=0)

    prompt_tokens: Mapped[int] = mapped_column(default=0)
    cached_tokens: Mapped[int] = mapped_column(default=0)
    completion_tokens: Mapped[int] = mapped_column(default=0)
    context_tokens: Mapped[int] = mapped_column(default=0)

    created_at: Mapped[float] = mapped_column(default_factory=time.time)
    started_at: Mapped[float | None] = mapped_column(default=None)
    ended_at: Mapped[float | None] = mapped_column(default=None)
    next_retry_at: Mapped[float | None] = mapped_column(default=None)
    check_at: Mapped[float | None] = mapped_column(default=None, index=True)
    """When the sweeper should next ask Temporal about this live turn."""
    prunable_since: Mapped[float | None] = mapped_column(default=None, index=True)
    error: Mapped[str | None] = _optional()
    answer: Mapped[str | None] = _optional()

    @property
    def usage(self) -> Usage:
        return Usage(
            prompt_tokens=self.prompt_tokens,
            cached_tokens=self.cached_tokens,
            completion_tokens=self.completion_tokens,
        )

    def spend(self, usage: Usage) -> None:
        self.prompt_tokens += usage.prompt_tokens
        self.cached_tokens += usage.cached_tokens
        self.completion_tokens += usage.completion_tokens


class RequestRow(Row, kw_only=True):
    __tablename__ = "requests"

    turn_id: Mapped[str] = mapped_column(primary_key=True)
    digest: Mapped[str]
    caller_metadata: Mapped[str]
    plan: Mapped[str | None] = _optional()
    body: Mapped[str]


class LabelRow(Row, kw_only=True):
    """Finds turns by one entry of their metadata."""

    __tablename__ = "labels"

    label: Mapped[str] = mapped_column(primary_key=True)
    number: Mapped[int] = mapped_column(primary_key=True, index=True)


class StepRow(Row, kw_only=True):
    """A model call's request and, once there is one, the receipt for its reply."""

    __tablename__ = "steps"

    turn_id: Mapped[str] = mapped_column(primary_key=True)
    iteration: Mapped[int] = mapped_column(primary_key=True)
    head: Mapped[str | None]
    failures: Mapped[int] = mapped_column(default=0)
    failing_since: Mapped[float | None] = mapped_column(default=None)
    draft: Mapped[str | None] = _optional()
    """The receipt for the pieces of a compaction that is under way."""
    compacted_for: Mapped[int | None] = mapped_column(default=None)
    reply: Mapped[str | None] = _optional()
    """As the workflow got it."""
    message: Mapped[str | None] = _optional()
    """Whole."""


class ReceiptRow(Row, kw_only=True):
    """A tool call: its approval, that it started, and its result."""

    __tablename__ = "receipts"
    __table_args__ = (Index("ix_receipts_step", "turn_id", "iteration"),)

    key: Mapped[str] = mapped_column(primary_key=True)
    turn_id: Mapped[str]
    iteration: Mapped[int]
    position: Mapped[int]
    call_id: Mapped[str]
    tool: Mapped[str]
    approval: Mapped[Literal["auto", "ask", "operator"]] = mapped_column(Text)
    inline_limit: Mapped[int]
    refusal: Mapped[str | None]
    """Why the call must not run: the model is told this instead."""
    asked: Mapped[bool] = mapped_column(default=False)
    answer: Mapped[str | None] = _optional()
    always: Mapped[bool] = mapped_column(default=False)
    started_at: Mapped[float | None] = mapped_column(default=None)
    started_from: Mapped[int] = mapped_column(default=0)
    worker: Mapped[str | None] = _optional()
    attempt: Mapped[str | None] = _optional()
    crashes: Mapped[int] = mapped_column(default=0)
    arguments: Mapped[str]
    result: Mapped[str | None] = _optional()


class SteerRow(Row, kw_only=True):
    __tablename__ = "steers"

    turn_id: Mapped[str] = mapped_column(primary_key=True)
    id: Mapped[str] = mapped_column(primary_key=True)
    number: Mapped[int]
    seen: Mapped[bool] = mapped_column(default=False)
    text: Mapped[str]


class EventRow(Row, kw_only=True):
    __tablename__ = "events"

    turn_id: Mapped[str] = mapped_column(primary_key=True)
    id: Mapped[int] = mapped_column(primary_key=True)
    body: Mapped[str]


class WorkerRow(Row, kw_only=True):
    __tablename__ = "workers"

    id: Mapped[str] = mapped_column(primary_key=True)
    task_queue: Mapped[str]
    draining: Mapped[bool]
    seen_at: Mapped[float]
