"""The transcript: immutable messages, each named by the hash of its parent and its body. A head names a history."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from sqlalchemy import bindparam, delete, literal, select

from perdure.store.schema import MessageRow, Row
from perdure.store.transaction import Transaction
from perdure.text import digest
from perdure.types.messages import Message

_messages = Row.metadata.tables["messages"]
_newest = select(_messages, literal(0).label("depth")).where(_messages.c.hash == bindparam("head")).cte(recursive=True)
_chain = _newest.union_all(
    select(_messages, _newest.c.depth + 1).where(
        _messages.c.hash == _newest.c.parent, _newest.c.hash != bindparam("since")
    )
)
_CHAIN = select(*_chain.c["hash", "replaces", "copies", "body"]).order_by(_chain.c.depth.desc())


def append(
    tx: Transaction, tree: str, head: str | None, messages: Sequence[Message], *, replaces: str | None = None
) -> str | None:
    """The head after `messages`. With `replaces`, the first is a summary of that head and the rest are kept from it."""
    rows = []
    for message in messages:
        body = json.dumps(message.model_dump(), ensure_ascii=False, sort_keys=True, separators=(",", ":"))
        parent, head = head, digest(head or replaces or tree, body, "summary" if replaces else "")
        copies = len(messages) - 1 if replaces else 0
        rows.append(dict(hash=head, tree=tree, parent=parent, replaces=replaces, copies=copies, body=body))  # noqa: C408
        replaces = None
    if rows:
        tx.connection.execute(tx.insert_new(MessageRow), rows)
    return head


def context(tx: Transaction, head: str | None) -> list[Message]:
    """What the model sees at `head`."""
    return _parse(_walk(tx, head))


def extension(tx: Transaction, head: str | None, since: str | None) -> tuple[bool, list[Message]]:
    """(True, the messages after `since`) if `head` extends it, and (False, the whole context) if not."""
    if head == since:
        return True, []
    rows = _walk(tx, head, since)
    extends = bool(rows) and rows[0].hash == since
    return extends, _parse(rows[1:] if extends else rows)


def history(tx: Transaction, head: str | None) -> list[Message]:
    """Everything that was said up to `head`: each summary gives way to what it stands for."""
    parts = []
    while rows := _walk(tx, head):
        head = rows[0].replaces
        parts.append(rows[1 + rows[0].copies :] if head else rows)
    return [message for part in reversed(parts) for message in _parse(part)]


def message(tx: Transaction, hash: str) -> Message:
    return Message.model_validate_json(tx.db.get_one(MessageRow, hash).body)


def collect(tx: Transaction, tree: str, heads: Iterable[str | None]) -> None:
    """Delete the tree's messages that none of `heads` leads to."""
    query = select(MessageRow.hash, MessageRow.parent, MessageRow.replaces).where(MessageRow.tree == tree)
    unreached = {hash: parent or replaces for hash, parent, replaces in tx.run(query)}
    for head in heads:
        while head and head in unreached:
            head = unreached.pop(head)
    if unreached:
        tx.run(delete(MessageRow).where(MessageRow.hash == bindparam("id")), [{"id": hash} for hash in unreached])


def _walk(tx: Transaction, head: str | None, since: str | None = None) -> Sequence[Any]:
    return tx.run(_CHAIN, {"head": head, "since": since or ""}).all() if head else []


def _parse(rows: Sequence[Any]) -> list[Message]:
    return [Message.model_validate_json(row.body) for row in rows]
