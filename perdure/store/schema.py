"""The tables. A change here needs a migration; a test compares the two. Times are seconds since the epoch."""

import json
import time
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, JsonValue, TypeAdapter
from sqlalchemy import BigInteger, Dialect, Double, Index, Text, TypeDecorator
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from perdure.types.agents import Catalogue
from perdure.types.changes import ChangeType
from perdure.types.messages import Usage
from perdure.types.payloads import ModelResult, Plan
from perdure.types.snapshots import Span
from perdure.types.steps import CallResult, Step
from perdure.types.turns import EndReason, LateResult, PauseReason, Status, Turn, TurnRequest
from perdure.types.waits import OpenWait

Place = Literal["behind", "ready", "returning", "running", "aside", "child"]
"""Where a live turn stands: behind another turn of its conversation, ready or returning for a slot, running in one,
aside with its conversation but no slot, or a child in the slot of its root."""


class Json(TypeDecorator[Any]):
    """A typed value as text, because jsonb reorders keys. Fields that a newer release wrote are passed over."""

    impl = Text
    cache_ok = True

    def __init__(self, kind: Any) -> None:
        super().__init__()
        self.kind, self._adapter = kind, TypeAdapter(kind)

    def process_bind_param(self, value: Any, dialect: Dialect) -> str | None:
        return None if value is None else self._adapter.dump_json(value).decode()

    def process_result_value(self, value: str | None, dialect: Dialect) -> Any:
        return None if value is None else self._adapter.validate_json(value, extra="ignore")


class Row(DeclarativeBase):
    type_annotation_map: ClassVar[dict[Any, Any]] = {
        str: Text,
        int: BigInteger,
        float: Double,
        **dict.fromkeys((ChangeType, Place, Status, EndReason, PauseReason), Text),
        **{kind: Json(kind) for kind in (Usage, Plan, Turn, TurnRequest, Step, ModelResult, CallResult, OpenWait)},
    }


class MessageRow(Row):
    """One immutable message of the transcript, named by the hash of its parent and its body."""

    __tablename__ = "messages"

    hash: Mapped[str] = mapped_column(primary_key=True)
    tree: Mapped[str] = mapped_column(index=True)
    """Shared by a conversation and its forks, and by nothing else: deleting looks no further."""
    parent: Mapped[str | None]
    replaces: Mapped[str | None]
    """On a summary: the head that it stands for."""
    copies: Mapped[int]
    """On a summary: how many of the messages after it were carried over from that head."""
    body: Mapped[str]


class BlobRow(Row):
    """What is too large for Temporal's history, named by its hash. It goes with its owner, a turn or a tree."""

    __tablename__ = "blobs"

    hash: Mapped[str] = mapped_column(primary_key=True)
    owner: Mapped[str] = mapped_column(primary_key=True, index=True)
    data: Mapped[bytes]


class ConversationRow(Row):
    __tablename__ = "conversations"
    __table_args__ = (
        Index("ix_conversations_source", "source", "number"),
        Index("ix_conversations_tenant", "tenant", "number"),
    )

    id: Mapped[str] = mapped_column(primary_key=True)
    number: Mapped[int] = mapped_column(index=True, unique=True)
    tenant: Mapped[str | None]
    tree: Mapped[str] = mapped_column(index=True)
    title: Mapped[str]
    source: Mapped[str]
    head: Mapped[str | None]
    revision: Mapped[int] = mapped_column(default=0)
    context_tokens: Mapped[int] = mapped_column(default=0)
    workspace: Mapped[str | None]
    copy_id: Mapped[str | None] = mapped_column(index=True)
    """Set if it is isolated."""
    notices: Mapped[list[str] | None] = mapped_column(Json(list[str]))
    """What the model is to be told as the next turn begins."""
    agent: Mapped[str | None]
    project_prompt: Mapped[str | None] = mapped_column(deferred=True)
    """The default system prompt, as it was when a turn first needed it."""
    parent_id: Mapped[str | None]
    is_fork: Mapped[bool] = mapped_column(default=False)
    key_hash: Mapped[str | None]
    lineage: Mapped[str | None]
    """The first of the conversations that compaction continued into this one."""
    continued_in: Mapped[str | None]
    created_at: Mapped[float] = mapped_column(default=time.time)
    updated_at: Mapped[float] = mapped_column(default=time.time, index=True)


class TurnRow(Row):
    __tablename__ = "turns"
    __table_args__ = (
        Index("ix_turns_conversation", "conversation_id", "number"),
        Index("ix_turns_status", "status", "number"),
        Index("ix_turns_tenant", "tenant", "number"),
    )

    id: Mapped[str] = mapped_column(primary_key=True)
    number: Mapped[int] = mapped_column(index=True, unique=True)
    tenant: Mapped[str | None]
    conversation_id: Mapped[str]
    tree: Mapped[str]
    title: Mapped[str]
    namespace_id: Mapped[str]
    task_queue: Mapped[str]
    execution: Mapped[str | None]
    """Of the workflow that has begun this turn."""
    agent: Mapped[str | None]
    ephemeral: Mapped[bool]
    has_message: Mapped[bool] = mapped_column(default=True)
    only_compacts: Mapped[bool] = mapped_column(default=False)
    compact_into: Mapped[str | None]
    retry_of: Mapped[str | None]
    parent_id: Mapped[str | None]
    root_id: Mapped[str | None] = mapped_column(index=True)
    children: Mapped[int] = mapped_column(default=0)
    follows: Mapped[str | None]
    """The turn that its message was meant to steer."""
    followed_by: Mapped[str | None]
    first_step: Mapped[Step | None]
    """With `base_revision` and `task`: the conversation as the turn found it, and the message that it added."""
    base_revision: Mapped[int | None]
    task: Mapped[str | None]
    last_batch: Mapped[str | None]

    end_reason: Mapped[EndReason | None]
    """The seal: once it is set, nothing is appended and no tool starts."""
    saved_revision: Mapped[int | None]
    prunable_since: Mapped[float | None] = mapped_column(index=True)

    # A projection of the workflow's state, for lists. Nothing decides from it.
    status: Mapped[Status] = mapped_column(default="queued")
    pause_reason: Mapped[PauseReason | None]
    waits: Mapped[list[OpenWait] | None] = mapped_column(Json(list[OpenWait]))
    usage: Mapped[Usage] = mapped_column(default=Usage())
    late_results: Mapped[list[LateResult] | None] = mapped_column(Json(list[LateResult]))
    created_at: Mapped[float] = mapped_column(default=time.time)
    started_at: Mapped[float | None]
    ended_at: Mapped[float | None]
    next_retry_at: Mapped[float | None]
    error: Mapped[str | None]
    answer: Mapped[str | None]
    is_typed: Mapped[bool | None]
    """Whether the answer is JSON."""

    @property
    def output(self) -> Any:
        return json.loads(self.answer) if self.is_typed and self.answer else None


class RequestRow(Row):
    """What is large and constant about a turn."""

    __tablename__ = "requests"

    turn_id: Mapped[str] = mapped_column(primary_key=True)
    digest: Mapped[str]
    caller_metadata: Mapped[dict[str, JsonValue]] = mapped_column(Json(dict[str, JsonValue]))
    plan: Mapped[Plan | None]
    body: Mapped[TurnRequest]
    taken_over: Mapped[dict[str, JsonValue] | None] = mapped_column(Json(dict[str, JsonValue]))
    """For a turn that format 1 left unfinished: the state that its new workflow starts with."""


class LabelRow(Row):
    """Finds turns by one entry of their metadata."""

    __tablename__ = "labels"

    label: Mapped[str] = mapped_column(primary_key=True)
    number: Mapped[int] = mapped_column(primary_key=True, index=True)


class QueueRow(Row):
    """A live turn's place. Slots and seats are numbered, so that taking one needs no count and no common lock."""

    __tablename__ = "queue"
    __table_args__ = (Index("ix_queue_place", "task_queue", "place", "round", "number"),)

    turn_id: Mapped[str] = mapped_column(primary_key=True)
    number: Mapped[int]
    round: Mapped[int]
    """Each of a tenant's turns is a round after its last, so free slots go round the tenants."""
    tenant: Mapped[str | None] = mapped_column(index=True)
    task_queue: Mapped[str]
    conversation_id: Mapped[str | None] = mapped_column(index=True)
    """The conversation that it holds or waits for. An ephemeral turn needs none."""
    place: Mapped[Place]
    idle: Mapped[bool] = mapped_column(default=False)
    slot: Mapped[int | None]
    """One of `max_concurrent`. It counts while the turn runs."""
    seat: Mapped[int | None]
    """One of `max_pending`. It counts while the turn is behind or ready."""
    tenant_slot: Mapped[int | None]
    tenant_seat: Mapped[int | None]
    """The same, of its tenant's bounds."""
    check_at: Mapped[float] = mapped_column(index=True)
    """When the sweep should next ask Temporal about it."""


class AskRow(Row):
    """The receipt for a model call."""

    __tablename__ = "asks"

    turn_id: Mapped[str] = mapped_column(primary_key=True)
    number: Mapped[int] = mapped_column(primary_key=True)
    asked: Mapped[Step | None]
    """Until there is a result."""
    attempt: Mapped[str | None]
    """The message id of the one attempt that may append to the log."""
    attempt_from: Mapped[int]
    failures: Mapped[int] = mapped_column(default=0)
    failing_since: Mapped[float | None]
    result: Mapped[ModelResult | None]


class ReceiptRow(Row):
    """The receipt for a tool call."""

    __tablename__ = "receipts"

    key: Mapped[str] = mapped_column(primary_key=True)
    turn_id: Mapped[str] = mapped_column(index=True)
    started_at: Mapped[float | None]
    worker: Mapped[str | None]
    attempt: Mapped[str | None]
    crashes: Mapped[int] = mapped_column(default=0)
    wait: Mapped[OpenWait | None]
    """The tool has done its part, and the result is to come from outside."""
    result: Mapped[CallResult | None]
    span: Mapped[Span | None] = mapped_column(Json(Span))
    undone_at: Mapped[float | None]


class CopyRow(Row):
    """An isolated conversation's private copy of its workspace."""

    __tablename__ = "copies"

    id: Mapped[str] = mapped_column(primary_key=True)
    family: Mapped[str] = mapped_column(index=True)
    """Shared with the copies of its forks."""
    snapshot: Mapped[str | None]
    """None until its first tool call."""
    applied: Mapped[str | None]
    """What the workspace already has of it: at first, the snapshot that it began with."""
    is_full: Mapped[bool]


class PackRow(Row):
    """A git pack of what a copy's snapshot adds to an earlier one."""

    __tablename__ = "packs"

    family: Mapped[str] = mapped_column(primary_key=True)
    snapshot: Mapped[str] = mapped_column(primary_key=True)
    since: Mapped[str | None]
    size: Mapped[int]
    data: Mapped[bytes]


class InboxRow(Row):
    """A signal for a turn's workflow. It is recorded first, so that no crash and no ending can lose it."""

    __tablename__ = "inbox"

    turn_id: Mapped[str] = mapped_column(primary_key=True)
    signal: Mapped[str] = mapped_column(primary_key=True)
    key: Mapped[str] = mapped_column(primary_key=True)
    number: Mapped[int] = mapped_column(default=0)
    payload: Mapped[str | None]
    taken: Mapped[bool] = mapped_column(default=False)
    """Whether a steering message has reached the transcript, or an answer its wait."""
    unsent_since: Mapped[float | None] = mapped_column(index=True)


class SeenRow(Row):
    __tablename__ = "seen"

    owner: Mapped[str] = mapped_column(primary_key=True)
    """A conversation's id, or a slash and the id of an ephemeral turn."""
    path: Mapped[str] = mapped_column(primary_key=True)
    version: Mapped[str]


class UsageRow(Row):
    __tablename__ = "usage"
    __table_args__ = (Index("ix_usage_tenant", "tenant", "day"),)

    id: Mapped[str] = mapped_column(primary_key=True)
    day: Mapped[int] = mapped_column(index=True)
    """Since the epoch."""
    tenant: Mapped[str | None]
    model: Mapped[str]
    prompt_tokens: Mapped[int]
    cached_tokens: Mapped[int]
    completion_tokens: Mapped[int]
    cost: Mapped[float | None]


class TallyRow(Row):
    __tablename__ = "tallies"

    id: Mapped[str] = mapped_column(primary_key=True)
    end_reason: Mapped[EndReason]
    turns: Mapped[int]


class Traces(BaseModel, frozen=True):
    """What names a deleted turn's files in a home: its calls' keys, and the digests of its ids."""

    call_keys: list[str]
    turn: str
    conversation: str
    sandbox: str


class LeftoverRow(Row):
    __tablename__ = "leftovers"

    id: Mapped[str] = mapped_column(primary_key=True)
    traces: Mapped[Traces] = mapped_column(Json(Traces))
    created_at: Mapped[float] = mapped_column(default=time.time, index=True)
    namespace_id: Mapped[str]
    # These three are cleared once the workflow's history is deleted.
    turn_id: Mapped[str | None]
    tenant: Mapped[str | None]
    due_at: Mapped[float | None] = mapped_column(index=True)


class EventRow(Row):
    __tablename__ = "events"

    turn_id: Mapped[str] = mapped_column(primary_key=True)
    id: Mapped[int] = mapped_column(primary_key=True)
    body: Mapped[str]


class ChangeRow(Row):
    __tablename__ = "changes"
    __table_args__ = (Index("ix_changes_tenant", "tenant", "position"),)

    number: Mapped[int] = mapped_column(primary_key=True)
    """In order for one turn, though not across turns."""
    position: Mapped[int | None] = mapped_column(index=True)
    """In the feed."""
    turn_id: Mapped[str] = mapped_column(index=True)
    tenant: Mapped[str | None]
    type: Mapped[ChangeType]
    created_at: Mapped[float] = mapped_column(default=time.time, index=True)
    turn: Mapped[Turn | None]
    """None once its conversation is deleted."""


class DeliveryRow(Row):
    """A change that an outlet has yet to take."""

    __tablename__ = "deliveries"

    number: Mapped[int] = mapped_column(primary_key=True)
    outlet: Mapped[str] = mapped_column(primary_key=True)
    turn_id: Mapped[str] = mapped_column(index=True)
    task_queue: Mapped[str]
    origin: Mapped[str | None]
    attempts: Mapped[int] = mapped_column(default=0)
    due_at: Mapped[float] = mapped_column(default=0, index=True)
    error: Mapped[str | None]


class WorkerRow(Row):
    __tablename__ = "workers"

    id: Mapped[str] = mapped_column(primary_key=True)
    task_queue: Mapped[str]
    draining: Mapped[bool]
    seen_at: Mapped[float]
    backend: Mapped[int | None]
    """On PostgreSQL, the server's process for the connection that it last reported on."""
    rescued_at: Mapped[float | None]
    catalogue: Mapped[Catalogue | None] = mapped_column(Json(Catalogue), deferred=True)
