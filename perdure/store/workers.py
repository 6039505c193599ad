"""Which workers are alive. Temporal lists a poller for minutes after its death, so workers report here."""

import time

from sqlalchemy import delete, func, select

from perdure.store.schema import WorkerRow
from perdure.store.transaction import Transaction

BEAT = 2
DEAD_AFTER = 6


def beat(tx: Transaction, id: str, task_queue: str, *, draining: bool) -> None:
    if worker := tx.db.get(WorkerRow, id):
        worker.draining, worker.seen_at = draining, time.time()
    else:
        tx.db.add(WorkerRow(id=id, task_queue=task_queue, draining=draining, seen_at=time.time()))


def leave(tx: Transaction, id: str) -> None:
    tx.db.execute(delete(WorkerRow).where((WorkerRow.id == id) | (WorkerRow.seen_at < time.time() - 86400)))


def is_alive(tx: Transaction, id: str) -> bool:
    worker = tx.db.get(WorkerRow, id)
    return worker is not None and worker.seen_at > time.time() - DEAD_AFTER


def count(tx: Transaction, task_queue: str) -> int:
    """The workers that take work from this queue."""
    taking = (WorkerRow.task_queue == task_queue, ~WorkerRow.draining, WorkerRow.seen_at > time.time() - DEAD_AFTER)
    return tx.db.value(select(func.count()).select_from(WorkerRow).where(*taking)) or 0
