"""What the user keeps."""

from datetime import datetime

from pydantic import BaseModel

from perdure.types.messages import Message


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
    agent: str | None = None
    created_at: datetime
    updated_at: datetime


class Conversation(ConversationSummary, frozen=True):
    messages: list[Message]
    """Everything that was said, less the system prompt. A compaction takes nothing away from it."""
