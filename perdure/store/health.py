"""Whether the store can take a turn's writes, which a mere answer does not show."""

import secrets
import shutil
from pathlib import Path

from sqlalchemy import delete, select, text

from perdure.store.database import DAMAGED, FULL, Fault
from perdure.store.schema import Row, WorkerRow
from perdure.store.transaction import Transaction

LEAST_ROOM = 1 << 20


def write(tx: Transaction) -> None:
    """A small write can still fit into SQLite's files when the disk is full."""
    file = Path(tx.connection.engine.url.database or "")
    if not tx.is_postgres and file.exists() and shutil.disk_usage(file).free < LEAST_ROOM:
        raise Fault(str(file), FULL)
    tx.db.add(probe := WorkerRow(id=secrets.token_hex(16), task_queue="", draining=True, seen_at=0))
    tx.run(delete(WorkerRow).where(WorkerRow.id == probe.id))


def read(tx: Transaction, *, whole: bool = False) -> None:
    """The start of each table or, on SQLite, the `whole` file."""
    for table in Row.metadata.tables.values():
        tx.run(select(*table.primary_key).limit(1)).all()
    if whole and not tx.is_postgres and tx.run(text("PRAGMA quick_check(1)")).scalar() != "ok":
        raise Fault(tx.connection.engine.url.database or "", DAMAGED)
