"""A conversation: as the user keeps it, and as it is shown, which is one list of items for live and saved turns."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from perdure.types.messages import AttachmentRef, Documented, Message
from perdure.types.requests import Id, Line
from perdure.types.tenants import Reach
from perdure.types.turns import HELD_UP, Turn
from perdure.types.waits import Resolution


class ConversationSummary(BaseModel, frozen=True):
    """A conversation in a list."""

    id: str
    tenant: str | None = None
    title: str
    revision: int
    source: str
    parent_id: str | None
    continued_in: str | None
    """Set once a compaction has ended this conversation and moved it to a new one."""
    cache_scope: str
    """What keeps it on one of a provider's caches: a conversation's id, or `gwk_` and a hash of the source and key."""
    agent: str | None = None
    created_at: datetime
    updated_at: datetime


class ConversationFilter(BaseModel, frozen=True):
    source: Id | None = None
    search: Line | None = None
    delegated: bool = True
    order: Literal["created", "activity"] = "created"


class Delegated(BaseModel, frozen=True):
    conversation_id: str
    title: str


class Ended(BaseModel, frozen=True):
    """Where in a page of messages a turn ended."""

    at: int
    """How many of the page's messages come before it."""
    turn: Turn
    delegated: list[Delegated]


class Conversation(ConversationSummary, frozen=True):
    """A conversation with its messages, which are those of chat/completions with a few more fields."""

    messages: list[Message]
    """Everything that was said, less the system prompt. A compaction takes nothing away from it."""
    earlier: str | None = None
    """If a `limit` left older messages out, the `before` that gives them."""
    ended: list[Ended] = []
    """With a `limit`: the turns that ended among these messages, oldest first."""


class Decision(Documented, frozen=True):
    """The answer to an approval that stands."""

    approved: bool
    expired: bool
    always: bool
    edited: bool
    reason: str | None
    by: str | None
    """The name that came with the answer, or the end user whose token gave it. None for the main token."""

    @classmethod
    def of(cls, given: Resolution) -> "Decision":
        return cls(
            approved=given.approved and not given.expired,
            expired=given.expired,
            always=given.always,
            edited=given.arguments is not None,
            reason=given.reason,
            by=given.by or given.user,
        )


class UserItem(BaseModel, frozen=True):
    type: Literal["user"] = "user"
    id: str
    text: str
    attachments: list[AttachmentRef] = []


class ReplyItem(Documented, frozen=True):
    """What the model said in one step."""

    type: Literal["reply"] = "reply"
    id: str
    text: str
    reasoning: str
    step: int | None = None
    message_id: str | None = None
    """While it streams: the events with this id, after the turn's `last_event_id`, have the rest."""


class CallItem(Documented, frozen=True):
    """A tool call. Once its turn is pruned, and in an imported history, it has only its arguments and its output."""

    type: Literal["call"] = "call"
    id: str
    key: str | None = None
    """Its `tool_call_id` in events and waits."""
    step: int | None = None
    tool: str
    arguments: str
    """JSON. They are those that it ran with."""
    state: Literal["pending", "running", "ok", "error", "denied", "unknown", "interrupted", "finished"]
    """`finished` if its outcome is not on record."""
    started_at: datetime | None = None
    seconds: float | None = None
    output: str
    """Its result or, while it runs, the end of its output so far."""
    attachments: list[AttachmentRef] = []
    retrying: str | None = None
    """Why its last attempt failed, while it waits for the next."""
    decision: Decision | None = None
    child: Turn | None = None
    """The turn that it delegated to."""


class NoteItem(BaseModel, frozen=True):
    """Something that perdure told the model, or that it has to say of a step."""

    type: Literal["note"] = "note"
    id: str
    text: str


class Mark(Documented, frozen=True):
    """Something that was done with a turn afterwards."""

    action: Literal["undone", "redone", "applied", "retried"]
    at: datetime
    conversation_id: str | None = None
    """Where a retry went on."""


class TurnItem(Documented, frozen=True):
    """How a turn stands, or how it ended. It comes after the turn's other items."""

    type: Literal["turn"] = "turn"
    id: str
    turn: Turn
    behind: bool
    """Whether it waits for another turn of its conversation, and so has no other item yet."""
    checking: bool
    """Whether its check is running."""
    marks: list[Mark]
    delegated: list[Delegated]


Item = Annotated[UserItem | ReplyItem | CallItem | NoteItem | TurnItem, Field(discriminator="type")]


class Choices(BaseModel, frozen=True):
    """What a turn's request chose that its conversation does not remember."""

    model: str | None = None
    approval: str | None = None
    until: str | None = None
    protect: list[str] | None = None


class Items(Documented, frozen=True):
    """A page of items, oldest first. An item keeps its `id` when its turn is saved."""

    conversation: ConversationSummary | None
    """None for an ephemeral turn that has none."""
    choices: Choices
    """Those of the newest turn. A next turn has them only if it asks for them again."""
    items: list[Item]
    earlier: str | None
    """The `before` of the page before this one. None at the start."""

    def seen_by(self, reach: Reach) -> "Items":
        """Return the page, for an end user less what was written for the model or an operator."""
        if reach.user is None:
            return self
        items = [
            each.model_copy(update={"retrying": HELD_UP}) if each.type == "call" and each.retrying else each
            for each in self.items
            if each.type != "note"
        ]
        return self.model_copy(update={"items": items, "choices": Choices()})
