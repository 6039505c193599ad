"""Content by hash: a turn's plan, and whatever is too large to travel through Temporal."""

import hashlib

from sqlalchemy import bindparam, select

from perdure.errors import NotFound
from perdure.store.schema import BlobRow
from perdure.store.transaction import Transaction
from perdure.text import cut
from perdure.types.messages import Message
from perdure.types.steps import Call, NewMessage

_GET = select(BlobRow.data).where(BlobRow.hash == bindparam("hash")).limit(1)


def put(tx: Transaction, owner: str, data: bytes) -> str:
    hash = hashlib.sha256(data).hexdigest()
    tx.connection.execute(tx.insert_new(BlobRow), {"hash": hash, "owner": owner, "data": data})
    return hash


def get(tx: Transaction, hash: str) -> bytes:
    if (data := tx.run(_GET, {"hash": hash}).scalar()) is None:
        raise NotFound(f"The content {hash[:64]} is no longer in the store.")
    return bytes(data)


def shorten(tx: Transaction, turn_id: str, text: str, limit: int) -> tuple[str, str | None]:
    """What of `text` travels inline, and the hash of the whole if that is not all."""
    return (text, None) if len(text) <= limit else (cut(text, limit), put(tx, turn_id, text.encode()))


def shorten_call(tx: Transaction, turn_id: str, call: Call) -> Call:
    arguments, whole = shorten(tx, turn_id, call.arguments, call.inline)
    return call.model_copy(update={"arguments": arguments, "whole": whole})


def restore(tx: Transaction, text: str, whole: str | None) -> str:
    return get(tx, whole).decode() if whole else text


def message(tx: Transaction, new: NewMessage) -> Message:
    return new.message.model_copy(update={"content": restore(tx, "", new.whole)}) if new.whole else new.message
