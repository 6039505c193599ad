"""What a conversation's model has seen of each file. The file tools write the text, and only they read it."""

from perdure.store.schema import SeenRow
from perdure.store.transaction import Transaction
from perdure.text import digest


def get(tx: Transaction, owner: str, path: str) -> str | None:
    row = tx.db.get(SeenRow, (owner, digest(ascii(path))))
    return row.version if row else None


def put(tx: Transaction, owner: str, path: str, version: str) -> None:
    key = {"owner": owner, "path": digest(ascii(path))}
    if not tx.run(tx.insert_new(SeenRow).returning(SeenRow.path), key | {"version": version}).first():
        tx.db.merge(SeenRow(**key, version=version))
