"""Conversations: each is a pointer to a head of the transcript, with a revision."""

import re
import secrets
import time
from typing import Any

from sqlalchemy import select

from perdure.errors import Conflict, NotFound
from perdure.store import attachments, copies, paging, transcript
from perdure.store.schema import ConversationRow
from perdure.store.transaction import Transaction
from perdure.text import digest
from perdure.types.conversations import Conversation, ConversationFilter, ConversationSummary
from perdure.types.tenants import beside, tenant_of
from perdure.types.turns import Page, new_id


def create(tx: Transaction, id: str, **columns: Any) -> ConversationRow:
    if find(tx, id):
        raise Conflict(f"There is already a conversation {id!r}. Choose another id.")
    columns = {"tree": new_tree(id), "tenant": tenant_of(id), **columns}
    conversation = ConversationRow(id=id, number=tx.next_number(ConversationRow), **columns)
    tx.add(conversation, id)
    tx.db.flush()
    return conversation


def new_tree(id: str) -> str:
    return beside(id, secrets.token_hex(16))


def find(tx: Transaction, id: str) -> ConversationRow | None:
    tx.lock_conversation(id)
    return tx.get(ConversationRow, id) if tx.may_see(id) else None


def row(tx: Transaction, id: str) -> ConversationRow:
    if (conversation := find(tx, id)) is None:
        raise NotFound(f"There is no conversation {id[:200]!r}. `perdure conversations list` shows them.")
    return conversation


def agent_of(tx: Transaction, id: str) -> str | None:
    return conversation.agent if (conversation := find(tx, id)) else None


def cache_scope(conversation: ConversationRow) -> str:
    """The routing key that lets a provider keep this conversation on one warm cache."""
    if conversation.source == "tool" or conversation.is_fork:
        return own_scope(conversation.id)
    if conversation.key_hash:
        return f"gwk_{conversation.key_hash}"
    return own_scope(conversation.lineage or conversation.id)


def own_scope(id: str) -> str:
    """A provider is not told a tenant's name."""
    return digest(id) if tenant_of(id) else id


def commit(tx: Transaction, conversation: ConversationRow, revision: int | None, head: str | None) -> ConversationRow:
    """Move the conversation to `head`, if it is still at `revision`. Otherwise save to a fork."""
    if conversation.revision == revision:  # its lock makes the comparison and the swap one act
        conversation.revision, conversation.updated_at = conversation.revision + 1, time.time()
    else:
        conversation = branch(tx, conversation, new_id())
    conversation.head = head
    return conversation


def continue_into(tx: Transaction, old: ConversationRow, id: str, head: str | None) -> ConversationRow:
    """End `old`, and go on from the context at `head` in a new conversation that shares no rows with it."""
    new = _offspring(tx, old, id, key_hash=old.key_hash, copy_id=old.copy_id, lineage=old.lineage or old.id)
    context = transcript.context(tx, head)
    new.head, old.continued_in = transcript.append(tx, new.tree, None, context), new.id
    attachments.keep(tx, new.tree, attachments.of(context))
    return new


def fork(tx: Transaction, id: str, into: str) -> Conversation:
    return get(tx, branch(tx, row(tx, id), into).id)


def get(tx: Transaction, id: str, *, context: bool = False, before: str | None = None) -> Conversation:
    conversation = row(tx, id)
    messages = (transcript.context if context else transcript.history)(tx, head(tx, conversation, before))
    return Conversation(**dict(summary(conversation)), messages=messages)


def head(tx: Transaction, conversation: ConversationRow, before: str | None) -> str | None:
    return conversation.head if before is None else transcript.checked_head(tx, conversation.tree, before)


def attachment(tx: Transaction, id: str, hash: str) -> bytes:
    """The bytes of a file that the conversation, a fork of it or one of their live turns has."""
    tree = row(tx, id).tree
    if (data := attachments.get(tx, tree, hash) if re.fullmatch("[0-9a-f]{1,128}", hash) else None) is None:
        raise NotFound(f"Conversation {id!r} has no attachment {hash[:128]!r}.")
    return data


def page(tx: Transaction, wanted: ConversationFilter, limit: int, after: str | None) -> Page[ConversationSummary]:
    query = select(ConversationRow).where(*tx.ours(ConversationRow.tenant))
    if wanted.source:
        query = query.where(ConversationRow.source == wanted.source)
    if not wanted.delegated:
        query = query.where(ConversationRow.source != "tool")
    if wanted.search:
        has_title = ConversationRow.title.icontains(wanted.search, autoescape=True)
        query = query.where(has_title | transcript.mentions(ConversationRow.tree, wanted.search))
    keys: list[Any] = [*[ConversationRow.updated_at] * (wanted.order == "activity"), ConversationRow.number]
    rows, next = paging.fetch(tx, query, keys, limit, after)
    return Page(items=[summary(each) for each in rows], next=next)


def branch(tx: Transaction, parent: ConversationRow, id: str) -> ConversationRow:
    """The fork of an isolated conversation has a copy of its own."""
    shared = {"tree": parent.tree, "head": parent.head, "context_tokens": parent.context_tokens}
    return _offspring(
        tx, parent, id, is_fork=True, copy_id=parent.copy_id and copies.create(tx, parent.copy_id), **shared
    )


def _offspring(tx: Transaction, parent: ConversationRow, id: str, **columns: Any) -> ConversationRow:
    inherited = {
        name: getattr(parent, name) for name in ("title", "source", "workspace", "agent", "project_prompt", "notices")
    }
    return create(tx, beside(parent.id, id), parent_id=parent.id, revision=1, **inherited, **columns)


def summary(conversation: ConversationRow) -> ConversationSummary:
    own = {name: getattr(conversation, name) for name in ConversationSummary.model_fields.keys() - {"cache_scope"}}
    return ConversationSummary(**own, cache_scope=cache_scope(conversation))
