"""Whether the store can take a turn's writes, which a mere answer does not show."""

import secrets

from sqlalchemy import delete, select, text

from perdure.store.database import DAMAGED, Fault, disk_fault
from perdure.store.engines import shown
from perdure.store.schema import Row, WorkerRow
from perdure.store.transaction import Transaction


def write(tx: Transaction) -> None:
    """A small write can still fit into SQLite's files when the disk is full."""
    if not tx.is_postgres and (cause := disk_fault(url := tx.connection.engine.url)):
        raise Fault(shown(url), cause)
    tx.db.add(probe := WorkerRow(id=secrets.token_hex(16), task_queue="", draining=True, seen_at=0))
    tx.run(delete(WorkerRow).where(WorkerRow.id == probe.id))


def read(tx: Transaction, *, whole: bool = False) -> None:
    """The start of each table or, on SQLite, the `whole` file."""
    for table in Row.metadata.tables.values():
        tx.run(select(*table.primary_key).limit(1)).all()
    if whole and not tx.is_postgres and tx.run(text("PRAGMA quick_check(1)")).scalar() != "ok":
        raise Fault(shown(tx.connection.engine.url), DAMAGED)
