"""The tables. A change here needs a migration; a test compares the two. Times are seconds since the epoch."""

import dataclasses
import json
import types
from dataclasses import dataclass
from typing import Any, Literal, Union, get_args, get_origin

from pydantic import JsonValue, TypeAdapter
from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Dialect,
    Double,
    ForeignKeyConstraint,
    Index,
    LargeBinary,
    MetaData,
    PrimaryKeyConstraint,
    Sequence,
    Table,
    Text,
    TypeDecorator,
    text,
)

from perdure.types.agents import Catalogue
from perdure.types.batches import Batch, BatchKind, BatchPause, BatchStatus, Item
from perdure.types.changes import ChangeType
from perdure.types.messages import Usage
from perdure.types.requests import TurnRequest
from perdure.types.schedules import Timing
from perdure.types.snapshots import Base
from perdure.types.steps import Step
from perdure.types.turns import Check, EndReason, LateResult, PauseReason, Status, Turn, UnknownOutcome
from perdure.types.waits import OpenWait

Place = Literal["behind", "ready", "returning", "running", "aside", "child"]
"""Where a live turn stands: behind another turn of its conversation, ready or returning for a slot, running in one,
aside with its conversation but no slot, or a child in the slot of its root."""


@dataclass(kw_only=True)
class ConversationRow:
    id: str
    number: int = 0
    tenant: str | None
    tree: str
    """Names the messages that it shares with its forks, and with nothing else: deleting looks no further."""
    title: str
    source: str
    head: str | None = None
    revision: int = 0
    context_tokens: int = 0
    workspace: str | None = None
    copy_id: str | None = None
    """Set if it is isolated."""
    notices: list[str] | None = None
    """What the model is to be told as the next turn begins."""
    doubts: list[str] | None = None
    """The fingerprints of its calls whose outcome is unknown."""
    labels: str = ""
    """Those of its first turn's metadata, with spaces between. They say which end user it belongs to."""
    agent: str | None = None
    project_prompt: str | None = None
    """The default system prompt, as it was when a turn first needed it."""
    parent_id: str | None = None
    is_fork: bool = False
    key_hash: str | None = None
    lineage: str | None = None
    """The first of the conversations that compaction continued into this one."""
    continued_in: str | None = None
    created_at: float
    updated_at: float


@dataclass(kw_only=True)
class TurnRow:
    """A turn, less its `request` and a migration's `checkpoint`, which are large and are read by themselves."""

    id: str
    number: int = 0
    tenant: str | None
    conversation_id: str
    tree: str
    title: str
    namespace_id: str
    task_queue: str
    execution: str | None = None
    """Names the workflow that called `begin` for this turn."""
    fingerprint: str = ""
    """Tells a repeat of its request from another request with the same id."""
    metadata: dict[str, JsonValue]
    origin: str | None = None
    agent: str | None = None
    plan: str | None = None
    """The hash of the plan that it has pinned, which also settles its model and its workspace."""
    model: str | None = None
    workspace: str | None = None
    ephemeral: bool = False
    has_message: bool = True
    only_compacts: bool = False
    compact_into: str | None = None
    retry_of: str | None = None
    parent_id: str | None = None
    root_id: str | None = None
    children: int = 0
    batch_id: str | None = None
    replay_of: str | None = None
    follows: str | None = None
    """The turn that its message was meant to steer."""
    followed_by: str | None = None
    first_step: Step | None = None
    """With `base_revision` and `task`: the conversation as the turn found it, and the message that it added."""
    base_revision: int | None = None
    task: str | None = None
    doubts: list[str] | None = None
    """Its conversation's, and its own since."""
    budget: float | None = None
    """Its tenant's for a day, if it was accepted by a process that has one set and has no worker to publish it."""
    is_pausing: bool = False
    """Whether a client has asked for a shutdown that has not been called off."""
    has_early_answers: bool = False

    # Its place in the queue. Slots and seats are numbered, so that taking one needs no count and no common lock.
    place: Place | None = "behind"
    """None once it has ended."""
    round: int = 0
    """Each of a tenant's turns is a round after its last, so free slots go round the tenants."""
    idle: bool = False
    slot: int | None = None
    """One of `max_concurrent`. It counts while the turn runs."""
    seat: int | None = None
    """One of `max_pending`. It counts while the turn is behind or ready."""
    tenant_slot: int | None = None
    tenant_seat: int | None = None
    check_at: float | None = None
    """When the sweep should next look at it. None once the sweep has counted its ending."""

    # Its model call. An attempt may write only while these three are as it found them.
    asks: int = 0
    """How many model calls have been answered."""
    attempts: int = 0
    """How many attempts at the next one have been closed or taken over."""
    streaming: str | None = None
    """The id of the message whose first tokens are in the journal."""
    step_from: int = 0
    """The id of the last event before its newest reply."""

    end_reason: EndReason | None = None
    """The seal: once it is set, no event is appended and no tool starts."""
    saved_revision: int | None = None
    prunable_since: float | None = None

    # What lists show.
    status: Status = "queued"
    pause_reason: PauseReason | None = None
    waits: list[OpenWait] | None = None
    usage: Usage = dataclasses.field(default_factory=Usage)
    unknown_outcomes: list[UnknownOutcome] | None = None
    late_results: list[LateResult] | None = None
    hosts: list[str] | None = None
    verdict: Check | None = None
    created_at: float
    started_at: float | None = None
    ended_at: float | None = None
    error: str | None = None
    answer: str | None = None
    is_typed: bool | None = None
    """Whether the answer is JSON."""

    @property
    def output(self) -> Any:
        return json.loads(self.answer) if self.is_typed and self.answer else None


@dataclass(frozen=True, kw_only=True)
class CopyRow:
    """An isolated conversation's private copy."""

    id: str
    family: str
    """Shared with the copies of its forks."""
    snapshot: str | None = None
    """None until it has begun."""
    applied: str | None = None
    """The snapshot that the workspace has been given."""
    is_full: bool = False
    base: Base | None = None
    """None for one that began in format 2."""
    refs: str | None = None
    """Names the increment that has its branches."""
    files: int = 0
    commits: int = 0
    is_applied: bool = False
    branch: str | None = None
    is_discarded: bool = False


@dataclass(kw_only=True)
class BatchRow:
    id: str
    tenant: str | None
    tree: str
    """Owns the attachments of the items that have yet to start."""
    namespace_id: str
    task_queue: str
    kind: BatchKind
    request: TurnRequest
    """What its turns share. Its message is the batch's title."""
    from_step: int
    concurrency: int
    max_cost: float | None = None
    usage: Usage = dataclasses.field(default_factory=Usage)
    """Of the turns that it has seen end."""
    copy_id: str | None = None
    """The copy like which its isolated items begin."""
    alike: list[str] | None = dataclasses.field(default_factory=list)
    """How each of its first items has failed, for as long as all have failed alike."""
    last_turn: str | None = None
    status: BatchStatus = "running"
    pause_reason: BatchPause | None = None
    error: str | None = None
    created_at: float
    ended_at: float | None = None


ItemState = Literal["new", "again", "open", "completed", "failed", "stopped"]
"""An item that is `new` or to be tried `again` waits for its turn. An `open` one has a turn that may have ended."""


@dataclass(frozen=True, kw_only=True)
class ItemRow:
    batch_id: str
    id: str
    position: int
    fingerprint: str
    item: Item | None
    """None once its turn has it, so that deleting a conversation leaves none of its text."""
    state: ItemState = "new"
    turn_id: str | None = None
    """Its latest attempt."""
    usage: Usage = dataclasses.field(default_factory=Usage)
    """Of the attempts that its batch has seen end."""


@dataclass(kw_only=True)
class ScheduleRow:
    id: str
    tenant: str | None
    tree: str
    """Owns its attachments."""
    namespace_id: str
    task_queue: str
    request: TurnRequest
    """Its message is a template."""
    timing: Timing
    paused: bool = False
    handled_until: float
    """Each time up to this one has its run."""
    last_turn: str | None = None
    failures: int = 0
    created_at: float


@dataclass(frozen=True, kw_only=True)
class RunRow:
    schedule_id: str
    due_at: float
    turn_id: str | None = None
    skipped: str | None = None
    times: int = 1


@dataclass(frozen=True, kw_only=True)
class RateRow:
    model: str
    """Names a model at an endpoint."""
    next_at: float = 0
    rate: float = 0
    """The requests a second to which a 429 has cut it."""
    cut_at: float = 0


@dataclass(kw_only=True)
class OutboxRow:
    """Something to be sent once its transaction has committed. It stays until it has arrived."""

    id: str
    kind: Literal["signal", "notify", "webhook", "tombstone"]
    route: str
    """Whose it is to send: a namespace's id or, for a change, a task queue."""
    turn_id: str | None = None
    """None for a tombstone, whose turn is gone."""
    tenant: str | None = None
    origin: str | None = None
    """The terminal whose settings have the sink's address."""
    change: int | None = None
    body: dict[str, Any]
    attempts: int = 0
    created_at: float
    due_at: float | None
    """None for a tombstone whose history has been deleted. It stays for the homes that have yet to read it."""
    error: str | None = None


class Json(TypeDecorator[Any]):
    """Stores a typed value as text, because jsonb reorders keys. Fields that a newer release wrote are passed over."""

    impl = Text
    cache_ok = True

    def __init__(self, kind: Any) -> None:
        super().__init__()
        self.kind, self._adapter = kind, TypeAdapter(kind)

    def process_bind_param(self, value: Any, dialect: Dialect) -> str | None:
        return None if value is None else self._adapter.dump_json(value).decode()

    def process_result_value(self, value: str | None, dialect: Dialect) -> Any:
        return None if value is None else self._adapter.validate_json(value, extra="ignore")


metadata = MetaData()
_TYPES = {str: Text, int: BigInteger, float: Double, bool: Boolean, bytes: LargeBinary}


def _table(name: str, key: str, row: type | None = None, /, **columns: Any) -> Table:
    """Declare a table with a column for each field of `row` and each keyword, by its Python type."""
    declared = {field.name: field.type for field in dataclasses.fields(row)} if row else {}
    typed = [_column(*each) for each in (declared | columns).items()]
    return Table(name, metadata, *typed, PrimaryKeyConstraint(*key.split()))


def _column(name: str, kind: Any) -> Column[Any]:
    is_optional = get_origin(kind) in (Union, types.UnionType)
    kind = get_args(kind)[0] if is_optional else kind
    stored = Text if get_origin(kind) is Literal else _TYPES.get(kind) or Json(kind)
    return Column(name, stored, nullable=is_optional, autoincrement=False)


def _index(table: Table, *indexes: str, unique: bool = False, where: str | None = None) -> None:
    """Declare each index as its columns, perhaps after its name and a colon."""
    partial: dict[str, Any] = {f"{dialect}_where": text(where) for dialect in ("sqlite", "postgresql") if where}
    for name, _, columns in (each.rpartition(": ") for each in indexes):
        Index(f"ix_{table.name}_{name or columns}", *table.c[tuple(columns.split())], unique=unique, **partial)


def _goes_with_its_turn(table: Table, column: str = "turn_id", key: str = "id") -> None:
    table.append_constraint(ForeignKeyConstraint([column], [f"turns.{key}"], ondelete="CASCADE"))


conversations = _table("conversations", "id", ConversationRow)
_index(conversations, "number", unique=True)
_index(conversations, "tree", "copy_id", "updated_at", "source: source number", "tenant: tenant number")

# A summary `replaces` the head that it stands for, and is followed by this many `copies` of that head's messages.
# The `words` are for the index that `search.py` adds.
messages = _table(
    "messages",
    "hash",
    hash=str,
    tree=str,
    parent=str | None,
    replaces=str | None,
    copies=int,
    body=str,
    words=str | None,
)
_index(messages, "tree")

# Plans, long texts and attachments, by hash. The owner is a turn or a tree.
blobs = _table("blobs", "hash owner", hash=str, owner=str, data=bytes)
_index(blobs, "owner")

turns = _table("turns", "id", TurnRow, checkpoint=dict[str, JsonValue] | None, request=TurnRequest)
_index(turns, "number", unique=True)
_index(turns, "root_id", "prunable_since", "check_at", "status: status number", "tenant: tenant number")
_index(turns, "conversation: conversation_id number")
_index(turns, "queue: task_queue place round number", "line: conversation_id place", where="place IS NOT NULL")
_index(turns, "unknown: batch_id", where="unknown_outcomes IS NOT NULL")

# An entry expands to `width` events, of which the last has the id `last_event`. It may refer to a `message`.
journal = _table(
    "journal",
    "turn_id last_event seq",
    turn_id=str,
    last_event=int,
    seq=int,
    width=int,
    kind=str,
    key=str,
    message=str | None,
    body=str,
)
_index(journal, "once: turn_id kind key", unique=True)
_goes_with_its_turn(journal)

# Finds turns by one entry of their metadata.
labels = _table("labels", "label number", label=str, number=int)
_index(labels, "number")
_goes_with_its_turn(labels, "number", "number")

outbox = _table("outbox", "id", OutboxRow)
_index(outbox, "turn_id", "due_at", "kind: kind created_at")
_goes_with_its_turn(outbox)

# A `number` is in order for one turn, and a `position` is in order across them. The `turn` leaves out its answer.
changes = _table(
    "changes",
    "number",
    number=int,
    position=int | None,
    turn_id=str,
    tenant=str | None,
    type=ChangeType,
    created_at=float,
    turn=Turn,
    batch=Batch | None,
    schedule=str | None,
)
_index(changes, "position", "turn_id", "created_at", "tenant: tenant position")
_goes_with_its_turn(changes)

# A row for each model call, by its `day` since the epoch. It holds no text, and outlives its conversation.
usage = _table(
    "usage",
    "id",
    id=str,
    day=int,
    tenant=str | None,
    model=str,
    prompt_tokens=int,
    cached_tokens=int,
    completion_tokens=int,
    cost=float | None,
)
_index(usage, "day", "tenant: tenant day")

# Named numbers: the turns of each end reason, the last position in the feed, and when each end user's token expires.
counters = _table("counters", "name", name=str, value=int)

# On PostgreSQL, `backend` is the server's process for the connection that the worker last reported on.
workers = _table(
    "workers",
    "id",
    id=str,
    task_queue=str,
    draining=bool,
    seen_at=float,
    backend=int | None,
    rescued_at=float | None,
    budget=float | None,
    catalogue=Catalogue | None,
)

rates = _table("rates", "model", RateRow)

schedules = _table("schedules", "id", ScheduleRow)
runs = _table("runs", "schedule_id due_at", RunRow)

batches = _table("batches", "id", BatchRow)
_index(batches, "status", "created_at")
items = _table("items", "batch_id id", ItemRow)
_index(items, "order: batch_id position", "state: batch_id state position", "turn_id")

copies = _table("copies", "id", CopyRow)
_index(copies, "family")

# A git pack of what a copy's snapshot adds to an earlier one. One of its commits has a list of refs and a NUL first.
packs = _table("packs", "family snapshot", family=str, snapshot=str, since=str | None, size=int, data=bytes)

# What the model has seen of each file. The owner is a conversation, or a slash and the id of an ephemeral turn.
seen = _table("seen", "owner path", owner=str, path=str, version=str)

NUMBERS = {each: Sequence(f"{each.name}_numbers", metadata=metadata) for each in (conversations, turns, changes)}
"""PostgreSQL numbers these tables' rows by a sequence, so that no insert waits for another."""
