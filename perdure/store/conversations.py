"""Conversations: each is a pointer to a head of the transcript, with a revision."""

import json
import re
import secrets
from collections.abc import Sequence
from dataclasses import replace

from pydantic import JsonValue
from sqlalchemy import ColumnElement, and_, bindparam, delete, func, select

from perdure.errors import Conflict, NotFound
from perdure.store import copies, search, transcript
from perdure.store.schema import ConversationRow, conversations, seen, turns
from perdure.store.transaction import Transaction, columns
from perdure.text import digest
from perdure.types.conversations import ConversationFilter
from perdure.types.messages import attachments_of
from perdure.types.requests import TurnRequest, new_id
from perdure.types.tenants import EndUser, beside, tenant_of

_c = conversations.c
_GET = columns(ConversationRow).where(_c.id == bindparam("id"))


def lock(tx: Transaction, id: str) -> None:
    tx.lock("conversation", id)


def find(tx: Transaction, id: str) -> ConversationRow | None:
    if not tx.may_see(id):
        return None
    lock(tx, id)
    if (conversation := tx.known(ConversationRow, id)) is None and (row := tx.run(_GET, {"id": id}).first()):
        conversation = tx.record(ConversationRow, row)
    return conversation


def get(tx: Transaction, id: str) -> ConversationRow:
    if (conversation := find(tx, id)) is None:
        raise missing(tx, id)
    return conversation


def missing(tx: Transaction, id: str) -> NotFound:
    return NotFound(
        f"There is no conversation {tx.quoted(id)}.", for_operator="`perdure conversations list` shows them."
    )


def label(key: str, value: JsonValue) -> str:
    """Name an entry of metadata. It is the same for 42 and "42", since a query string cannot tell them apart."""
    return digest(ascii(key), ascii(value if isinstance(value, str) else json.dumps(value)))


def is_users(user: EndUser) -> ColumnElement[bool]:
    """Test whether a conversation has the end user's metadata and one of their agents, and is no operator's trial."""
    has_agent = _c.agent.in_(user.agents) if user.agents else _c.agent.is_(None)
    is_trial = _c.is_fork & (_c.source == "evaluation")
    return and_(has_agent, ~is_trial, *(_c.labels.contains(label(*entry)) for entry in user.metadata.items()))


def is_in_reach(tx: Transaction, id: str) -> bool:
    return bool(tx.run(select(_c.id).where(_c.id == id, *reach(tx))).first())


def reach(tx: Transaction) -> list[ColumnElement[bool]]:
    return [*tx.ours(conversations), *([is_users(tx.reach.user)] if tx.reach.user else [])]


def check_free(tx: Transaction, id: str) -> None:
    if find(tx, id):
        raise Conflict(f"There is already a conversation {tx.quoted(id)}. Choose another id.")


def create(tx: Transaction, id: str, title: str, request: TurnRequest) -> ConversationRow:
    """Add a conversation whose id the caller knows to be free."""
    return tx.add(
        ConversationRow(
            id=id,
            tenant=tenant_of(id),
            tree=new_tree(id),
            title=title,
            source=request.source,
            labels=" ".join(label(*entry) for entry in request.metadata.items()),
            created_at=tx.now,
            updated_at=tx.now,
        )
    )


def new_tree(id: str) -> str:
    return beside(id, secrets.token_hex(16))


def commit(tx: Transaction, conversation: ConversationRow, revision: int | None, head: str | None) -> ConversationRow:
    """Move the conversation to `head`, if it is still at `revision`. Otherwise save to a fork."""
    if conversation.revision == revision:  # its lock makes the comparison and the swap one act
        conversation.revision, conversation.updated_at = conversation.revision + 1, tx.now
    else:
        conversation = fork(tx, conversation, new_id())
    conversation.head = head
    return conversation


def fork(tx: Transaction, parent: ConversationRow, id: str) -> ConversationRow:
    """Add a conversation with the same messages. That of an isolated one has a copy of its own."""
    number = tx.run(select(func.count()).where(_c.tree == parent.tree, _c.is_fork)).scalar_one() + 1
    new = _offspring(tx, parent, id)
    new.title = f"{re.sub(r' [(]fork [0-9]+[)]$', '', parent.title)} (fork {number})"
    new.is_fork, new.key_hash, new.lineage = True, None, None
    new.copy_id = parent.copy_id and copies.create(tx, parent.copy_id)
    return new


def continue_into(tx: Transaction, old: ConversationRow, id: str, head: str | None) -> ConversationRow:
    """End `old`, and go on from the context at `head` in a new conversation that shares no rows with it."""
    new, context = _offspring(tx, old, id), transcript.context(tx, head)
    new.tree, new.lineage, new.is_fork = new_tree(new.id), old.lineage or old.id, False
    new.head, old.continued_in = transcript.append(tx, new.tree, None, context), new.id
    transcript.keep_attachments(tx, new.tree, attachments_of(context))
    return new


def _offspring(tx: Transaction, parent: ConversationRow, id: str) -> ConversationRow:
    check_free(tx, id := beside(parent.id, id))
    new = replace(parent, id=id, parent_id=parent.id, revision=1, continued_in=None)
    new.created_at = new.updated_at = tx.now
    return tx.add(new)


def forks(tx: Transaction, tree: str, parent_id: str) -> Sequence[str]:
    return tx.run(select(_c.id).where(_c.tree == tree, _c.parent_id == parent_id)).scalars().all()


def heads(tx: Transaction, tree: str) -> Sequence[str | None]:
    """Lock the conversations that share a tree, and return their heads."""
    for id in tx.run(select(_c.id).where(_c.tree == tree).order_by(_c.id)).scalars().all():
        lock(tx, id)
    return tx.run(select(_c.head).where(_c.tree == tree)).scalars().all()


def page(
    tx: Transaction, wanted: ConversationFilter, limit: int, after: str | None
) -> tuple[list[ConversationRow], str | None]:
    query = columns(ConversationRow).where(*reach(tx))
    if wanted.source:
        query = query.where(_c.source == wanted.source)
    if not wanted.delegated:
        query = query.where(_c.source.not_in(["tool", "batch", "evaluation"]))
    if wanted.search:
        query = query.where(search.mentions(_c.tree, wanted.search, is_postgres=tx.is_postgres))
    if wanted.search and tx.reach.user:  # a tree also has what was said in an operator's forks and ephemeral turns
        is_saying = and_(turns.c.conversation_id == _c.id, turns.c.end_reason.is_(None), ~turns.c.ephemeral)
        task = select(turns.c.task).where(is_saying, turns.c.has_message, turns.c.task.is_not(None)).limit(1)
        heads = query.with_only_columns(_c.id, func.coalesce(task.scalar_subquery(), _c.head).label("hash"))
        query = query.where(search.said_in(_c.id, heads, wanted.search))
    rows, next = tx.page(query, [*[_c.updated_at] * (wanted.order == "activity"), _c.number], limit, after)
    return [tx.record(ConversationRow, row) for row in rows], next


def some(tx: Transaction, limit: int) -> list[str]:
    """Return some of the caller's conversations, with those that only ephemeral turns name."""
    used = select(turns.c.conversation_id).where(*tx.ours(turns)).order_by(turns.c.number).limit(limit)
    saved = select(_c.id).where(*tx.ours(conversations)).limit(limit)
    return list(dict.fromkeys([*tx.run(used).scalars(), *tx.run(saved).scalars()]))


def idle(tx: Transaction, since: float, id: str | None = None) -> str | None:
    """Find a conversation, or check the one with this id, in which nothing has happened since then."""
    theirs = select(turns.c.id).where(turns.c.conversation_id == _c.id)
    is_live = theirs.where(turns.c.end_reason.is_(None) | (turns.c.ended_at >= since)).exists()
    goes_with_its_parent = theirs.where(turns.c.parent_id.is_not(None)).exists()
    query = select(_c.id).where(_c.updated_at < since, ~is_live, ~goes_with_its_parent)
    return tx.run((query.where(_c.id == id) if id else query).limit(1)).scalar()


def remove(tx: Transaction, id: str) -> None:
    tx.run(delete(conversations).where(_c.id == id))
    forget_files(tx, [id])
    if conversation := tx.known(ConversationRow, id):
        tx.forget(conversation)


# What the model has seen of each file. The file tools write the version, and only they read it.


def seen_version(tx: Transaction, owner: str, path: str) -> str | None:
    return tx.run(select(seen.c.version).where(seen.c.owner == owner, seen.c.path == digest(ascii(path)))).scalar()


def see(tx: Transaction, owner: str, path: str, version: str) -> None:
    insert = tx.insert(seen).values(owner=owner, path=digest(ascii(path)), version=version)
    tx.run(insert.on_conflict_do_update(index_elements=["owner", "path"], set_={"version": version}))


def forget_files(tx: Transaction, owners: Sequence[str]) -> None:
    tx.run(delete(seen).where(seen.c.owner.in_(owners)))
