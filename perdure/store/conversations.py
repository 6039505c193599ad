"""Conversations: each is a pointer to a head of the transcript, with a revision."""

import secrets
import time
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import func, select

from perdure.errors import Conflict, NotFound
from perdure.store import paging, transcript
from perdure.store.rows import Prepared
from perdure.store.schema import ConversationRow, TurnRow
from perdure.store.transaction import Transaction
from perdure.text import digest
from perdure.types.conversations import Conversation, ConversationSummary
from perdure.types.turns import Page, is_id, new_id

_LAST_NUMBER = Prepared(select(func.max(ConversationRow.number)))


def create(tx: Transaction, id: str, *, family: str | None = None, **columns: Any) -> ConversationRow:
    if tx.db.get(ConversationRow, id):
        raise Conflict(f"There is already a conversation {id!r}. Choose another id.")
    number = (tx.db.value(_LAST_NUMBER) or 0) + 1
    conversation = ConversationRow(id=id, number=number, family=family or secrets.token_hex(16), **columns)
    tx.db.add(conversation)
    return conversation


def row(tx: Transaction, id: str) -> ConversationRow:
    conversation = tx.db.get(ConversationRow, id) if is_id(id) else None
    if conversation is None:
        raise NotFound(f"There is no conversation {id[:200]!r}. `perdure conversations list` shows them.")
    return conversation


def declare_key(conversation: ConversationRow, key: str | None) -> None:
    if key and not conversation.key_hash and not conversation.is_fork:
        conversation.key_hash = digest(conversation.source, key)


def cache_scope(conversation: ConversationRow) -> str:
    """The routing key that lets a provider keep this conversation on one warm cache."""
    if conversation.source == "tool" or conversation.is_fork:
        return conversation.id
    if conversation.key_hash:
        return f"gwk_{conversation.key_hash}"
    return conversation.lineage or conversation.id


def commit(tx: Transaction, turn: TurnRow, head: str | None) -> ConversationRow:
    """Move the turn's conversation to `head`, if it is as the turn found it. Otherwise save to a fork."""
    saved = row(tx, turn.conversation_id)  # the line's lock makes the comparison and the swap one act
    if saved.revision == turn.base_revision:
        saved.revision += 1
        saved.context_tokens, saved.updated_at = turn.context_tokens, time.time()
    else:
        saved = _fork(tx, saved, new_id())
    saved.head = head
    return saved


def continue_into(tx: Transaction, old: ConversationRow, id: str, head: str | None, tokens: int) -> ConversationRow:
    """End `old`, and go on from the context at `head` in a new conversation that shares no rows with it."""
    new = _offspring(tx, old, id, key_hash=old.key_hash, lineage=old.lineage or old.id)
    new.head = transcript.append(tx, new.family, None, transcript.context(tx, head))
    new.context_tokens = tokens
    old.continued_in = id
    return new


def fork(tx: Transaction, id: str, into: str) -> Conversation:
    tx.lock_line()
    return get(tx, _fork(tx, row(tx, id), into).id)


def get(tx: Transaction, id: str, *, context: bool = False) -> Conversation:
    conversation = row(tx, id)
    messages = (transcript.context if context else transcript.history)(tx, conversation.head)
    return Conversation(**dict(_summary(conversation)), messages=messages)


def page(tx: Transaction, source: str | None, limit: int, after: str | None) -> Page[ConversationSummary]:
    query = select(ConversationRow).where(*([ConversationRow.source == source] if source else []))
    rows, next = paging.fetch(tx, ConversationRow, query, ConversationRow.number, limit, after)
    return Page(items=[_summary(each) for each in rows], next=next)


def _fork(tx: Transaction, parent: ConversationRow, id: str) -> ConversationRow:
    shared = {"family": parent.family, "head": parent.head, "context_tokens": parent.context_tokens}
    return _offspring(tx, parent, id, is_fork=True, **shared)


def _offspring(tx: Transaction, parent: ConversationRow, id: str, **columns: Any) -> ConversationRow:
    inherited = {"title": parent.title, "source": parent.source, "workspace": parent.workspace}
    return create(tx, id, parent_id=parent.id, revision=1, **inherited, **columns)


def _summary(conversation: ConversationRow) -> ConversationSummary:
    return ConversationSummary(
        id=conversation.id,
        title=conversation.title,
        revision=conversation.revision,
        source=conversation.source,
        parent_id=conversation.parent_id,
        continued_in=conversation.continued_in,
        cache_scope=cache_scope(conversation),
        created_at=datetime.fromtimestamp(conversation.created_at, UTC),
        updated_at=datetime.fromtimestamp(conversation.updated_at, UTC),
    )
