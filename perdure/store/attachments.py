"""The bytes of images and PDFs. They belong to a transcript's tree, and stay while any of its messages has them."""

from collections.abc import Iterable

from sqlalchemy import delete, select

from perdure.store.schema import BlobRow, MessageRow
from perdure.store.transaction import Transaction
from perdure.types.messages import AttachmentRef, Message
from perdure.types.tenants import tenant_of


def keep(tx: Transaction, tree: str, files: Iterable[AttachmentRef]) -> None:
    """Store each file that the tree lacks. One that comes without its bytes is from another tree of its tenant."""
    for file in files:
        if tx.db.scalar(select(BlobRow.hash).where(BlobRow.hash == file.hash, BlobRow.owner == tree)):
            continue
        if data := file.data or _from_another(tx, tree, file.hash):
            tx.run(tx.insert_new(BlobRow), {"hash": file.hash, "owner": tree, "data": data})


def of(messages: Iterable[Message]) -> list[AttachmentRef]:
    return [file for message in messages for file in message.attachments or ()]


def get(tx: Transaction, tree: str, hash: str) -> bytes | None:
    return tx.db.scalar(select(BlobRow.data).where(BlobRow.hash == hash, BlobRow.owner == tree))


def collect(tx: Transaction, tree: str, on_their_way: Iterable[AttachmentRef]) -> None:
    """Delete those that no message has, less those that live turns have yet to put in one."""
    carriers = select(MessageRow.body).where(MessageRow.tree == tree, MessageRow.body.contains('"attachments":['))
    used = {file.hash for file in (*on_their_way, *of(map(Message.model_validate_json, tx.db.scalars(carriers))))}
    for hash in set(tx.db.scalars(select(BlobRow.hash).where(BlobRow.owner == tree))) - used:
        tx.run(delete(BlobRow).where(BlobRow.hash == hash, BlobRow.owner == tree))


def _from_another(tx: Transaction, tree: str, hash: str) -> bytes | None:
    owners = tx.db.scalars(select(BlobRow.owner).where(BlobRow.hash == hash)).all()
    return next((get(tx, owner, hash) for owner in owners if tenant_of(owner) == tenant_of(tree)), None)
