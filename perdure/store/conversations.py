"""Conversations: each is a pointer to a head of the transcript, with a revision."""

import secrets
import time
from typing import Any

from sqlalchemy import select

from perdure.errors import Conflict, NotFound
from perdure.store import attachments, paging, transcript
from perdure.store.schema import ConversationRow
from perdure.store.transaction import Transaction
from perdure.types.conversations import Conversation, ConversationSummary
from perdure.types.turns import Page, is_id, new_id


def create(tx: Transaction, id: str, **columns: Any) -> ConversationRow:
    if find(tx, id):
        raise Conflict(f"There is already a conversation {id!r}. Choose another id.")
    columns = {"tree": secrets.token_hex(16), **columns}
    conversation = ConversationRow(id=id, number=tx.next_number(ConversationRow), **columns)
    tx.db.add(conversation)
    tx.db.flush()
    return conversation


def find(tx: Transaction, id: str) -> ConversationRow | None:
    tx.lock_conversation(id)
    return tx.db.get(ConversationRow, id) if is_id(id) else None


def row(tx: Transaction, id: str) -> ConversationRow:
    if (conversation := find(tx, id)) is None:
        raise NotFound(f"There is no conversation {id[:200]!r}. `perdure conversations list` shows them.")
    return conversation


def cache_scope(conversation: ConversationRow) -> str:
    """The routing key that lets a provider keep this conversation on one warm cache."""
    if conversation.source == "tool" or conversation.is_fork:
        return conversation.id
    if conversation.key_hash:
        return f"gwk_{conversation.key_hash}"
    return conversation.lineage or conversation.id


def commit(tx: Transaction, conversation: ConversationRow, revision: int | None, head: str | None) -> ConversationRow:
    """Move the conversation to `head`, if it is still at `revision`. Otherwise save to a fork."""
    if conversation.revision == revision:  # its lock makes the comparison and the swap one act
        conversation.revision, conversation.updated_at = conversation.revision + 1, time.time()
    else:
        conversation = _fork(tx, conversation, new_id())
    conversation.head = head
    return conversation


def continue_into(tx: Transaction, old: ConversationRow, id: str, head: str | None) -> ConversationRow:
    """End `old`, and go on from the context at `head` in a new conversation that shares no rows with it."""
    new = _offspring(tx, old, id, key_hash=old.key_hash, lineage=old.lineage or old.id)
    context = transcript.context(tx, head)
    new.head, old.continued_in = transcript.append(tx, new.tree, None, context), id
    attachments.keep(tx, new.tree, attachments.of(context))
    return new


def fork(tx: Transaction, id: str, into: str) -> Conversation:
    return get(tx, _fork(tx, row(tx, id), into).id)


def get(tx: Transaction, id: str, *, context: bool = False) -> Conversation:
    conversation = row(tx, id)
    messages = (transcript.context if context else transcript.history)(tx, conversation.head)
    return Conversation(**dict(_summary(conversation)), messages=messages)


def page(tx: Transaction, source: str | None, limit: int, after: str | None) -> Page[ConversationSummary]:
    query = select(ConversationRow).where(*([ConversationRow.source == source] if source else []))
    rows, next = paging.fetch(tx, query, ConversationRow.number, limit, after)
    return Page(items=[_summary(each) for each in rows], next=next)


def _fork(tx: Transaction, parent: ConversationRow, id: str) -> ConversationRow:
    shared = {"tree": parent.tree, "head": parent.head, "context_tokens": parent.context_tokens}
    return _offspring(tx, parent, id, is_fork=True, **shared)


def _offspring(tx: Transaction, parent: ConversationRow, id: str, **columns: Any) -> ConversationRow:
    inherited = {name: getattr(parent, name) for name in ("title", "source", "workspace", "agent", "project_prompt")}
    return create(tx, id, parent_id=parent.id, revision=1, **inherited, **columns)


def _summary(conversation: ConversationRow) -> ConversationSummary:
    own = {name: getattr(conversation, name) for name in ConversationSummary.model_fields.keys() - {"cache_scope"}}
    return ConversationSummary(**own, cache_scope=cache_scope(conversation))
