"""The transcript: immutable messages, each named by the hash of its parent and its body. A head names a history."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

from sqlalchemy import ColumnElement, Executable, bindparam, delete, exists, literal, select
from sqlalchemy.orm import InstrumentedAttribute

from perdure.errors import InvalidRequest
from perdure.store.schema import MessageRow, Row
from perdure.store.transaction import Transaction
from perdure.text import digest
from perdure.types.messages import Message

_messages = Row.metadata.tables["messages"]


def _chain(*more: str) -> Executable:
    columns = _messages.c["hash", "parent", "replaces", "copies", *more]
    newest = select(*columns, literal(0).label("depth")).where(columns.hash == bindparam("head")).cte(recursive=True)
    chain = newest.union_all(
        select(*columns, newest.c.depth + 1).where(columns.hash == newest.c.parent, newest.c.hash != bindparam("since"))
    )
    return select(chain).order_by(chain.c.depth.desc())


_CHAIN, _LINKS = _chain("body"), _chain()
_BODY = select(MessageRow.body).where(MessageRow.hash == bindparam("hash"))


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
    return _parse(list(_backwards(tx, head, _CHAIN))[::-1])


def page(tx: Transaction, head: str | None, limit: int, *, context: bool) -> tuple[dict[str, Message], str | None]:
    """The last `limit` messages by hash, and the head of those before. It grows to keep a result with its call."""
    hashes = (
        row.hash for row in (reversed(_walk(tx, head, None, _LINKS)) if context else _backwards(tx, head, _LINKS))
    )
    wanted = list(islice(hashes, limit))
    query = select(MessageRow.hash, MessageRow.body).where(MessageRow.hash.in_(wanted))
    rows = {row.hash: row for row in tx.run(query)}
    found = _parse([rows[hash] for hash in wanted])
    while (earlier := next(hashes, None)) and found[-1].role == "tool":
        wanted.append(earlier)
        found.append(message(tx, earlier))
    return dict(zip(wanted[::-1], found[::-1], strict=True)), earlier


def mentions(tree: InstrumentedAttribute[str], text: str) -> ColumnElement[bool]:
    """Whether the user or the model said `text` there. A body's keys are sorted, and no string holds a bare quote."""
    needle = re.sub("[%_!]", r"!\g<0>", json.dumps(text, ensure_ascii=False)[1:-1])
    has_it = MessageRow.body.ilike(f'%"content":"%{needle}%"role":"%', escape="!")
    return exists().where(MessageRow.tree == tree, ~MessageRow.body.contains('"role":"tool"'), has_it)


def checked_head(tx: Transaction, tree: str, given: str) -> str:
    found = tx.db.get(MessageRow, given) if re.fullmatch("[0-9a-f]{1,128}", given) else None
    if found is None or found.tree != tree:
        raise InvalidRequest("before: must be the `earlier` of a page of this conversation.")
    return given


def message(tx: Transaction, hash: str) -> Message:
    return Message.model_validate_json(tx.run(_BODY, {"hash": hash}).scalar_one())


def collect(tx: Transaction, tree: str, heads: Iterable[str | None]) -> None:
    """Delete the tree's messages that none of `heads` leads to."""
    query = select(MessageRow.hash, MessageRow.parent, MessageRow.replaces).where(MessageRow.tree == tree)
    unreached = {hash: parent or replaces for hash, parent, replaces in tx.run(query)}
    for head in heads:
        while head and head in unreached:
            head = unreached.pop(head)
    if unreached:
        tx.run(delete(MessageRow).where(MessageRow.hash == bindparam("id")), [{"id": hash} for hash in unreached])


def _backwards(tx: Transaction, head: str | None, chain: Executable) -> Iterator[Any]:
    while rows := _walk(tx, head, None, chain):
        head = rows[0].replaces
        yield from reversed(rows[1 + rows[0].copies :] if head else rows)


def _walk(tx: Transaction, head: str | None, since: str | None = None, chain: Executable = _CHAIN) -> Sequence[Any]:
    return tx.run(chain, {"head": head, "since": since or ""}).all() if head else []


def _parse(rows: Sequence[Any]) -> list[Message]:
    return [Message.model_validate_json(row.body) for row in rows]
