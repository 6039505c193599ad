"""Which workers are alive. Temporal lists a poller for minutes after its death, so workers report here."""

import fcntl
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from sqlalchemy import ColumnElement, delete, func, select

from perdure.store.schema import WorkerRow
from perdure.store.transaction import Transaction
from perdure.types.agents import Catalogue

BEAT = 2
SILENT_AFTER = 6
FORGET_AFTER = 86_400


@contextmanager
def living(home: Path, id: str) -> Iterator[None]:
    """Hold a lock that only this process's end lets go of, so that others with this home can be sure of its death."""
    (home / "workers").mkdir(exist_ok=True)
    for old in (home / "workers").iterdir():
        with suppress(FileNotFoundError):  # another worker is starting too
            if old.stat().st_mtime < time.time() - FORGET_AFTER and _is_dead(old):
                old.unlink()
    with (home / "workers" / id).open("wb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield
        (home / "workers" / id).unlink(missing_ok=True)


def beat(tx: Transaction, id: str, task_queue: str, catalogue: Catalogue, *, draining: bool, is_news: bool) -> None:
    """The catalogue is large, so it is written only when it `is_news`."""
    if (worker := tx.db.get(WorkerRow, id)) is None:
        tx.db.add(worker := WorkerRow(id=id, task_queue=task_queue, catalogue=catalogue))
    elif is_news:
        worker.catalogue = catalogue
    worker.draining, worker.seen_at = draining, time.time()


def leave(tx: Transaction, id: str) -> None:
    tx.run(delete(WorkerRow).where((WorkerRow.id == id) | (WorkerRow.seen_at < time.time() - FORGET_AFTER)))


def fate(tx: Transaction, id: str) -> Literal["alive", "silent", "dead"]:
    """A silent worker may be frozen or cut off, and so may yet act."""
    worker = tx.db.get(WorkerRow, id)
    if worker is None or _is_dead(tx.settings.home / "workers" / id):
        return "dead"
    return "alive" if worker.seen_at > time.time() - SILENT_AFTER else "silent"


def count(tx: Transaction, task_queue: str) -> int:
    """The workers that take work from this queue."""
    return tx.db.scalars(select(func.count()).where(*_taking(task_queue))).one()


def catalogues(tx: Transaction, task_queue: str, but: str = "") -> list[Catalogue]:
    """What each of those workers has."""
    query = select(WorkerRow.catalogue).where(*_taking(task_queue), WorkerRow.id != but)
    return [catalogue for catalogue in tx.db.scalars(query) if catalogue]


def _taking(task_queue: str) -> list[ColumnElement[bool]]:
    return [WorkerRow.task_queue == task_queue, ~WorkerRow.draining, WorkerRow.seen_at > time.time() - SILENT_AFTER]


def _is_dead(lock: Path) -> bool:
    try:
        with lock.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError:  # it is held, or its worker has another home
        return False
    return True
