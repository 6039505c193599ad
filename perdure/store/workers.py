"""Which workers are alive. Temporal lists a poller for minutes after its death, so workers report here."""

import fcntl
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel
from sqlalchemy import Integer, bindparam, cast, delete, func, select

from perdure.store.engines import backend_of
from perdure.store.schema import WorkerRow
from perdure.store.transaction import Transaction
from perdure.types.agents import Catalogue

BEAT = 1
LATE_AFTER = 1.5
SILENT_AFTER = 6
FORGET_AFTER = 86_400
POLLS_LAST = 90
"""For this long, a frozen worker's open polls may take more work."""

Fate = Literal["alive", "silent", "dead"]

_TAKING = select(WorkerRow.id).where(
    WorkerRow.task_queue == bindparam("task_queue"), ~WorkerRow.draining, WorkerRow.seen_at > bindparam("since")
)
_LATE = select(WorkerRow.id, WorkerRow.seen_at, WorkerRow.rescued_at).where(
    WorkerRow.task_queue == bindparam("task_queue"),
    func.coalesce(WorkerRow.rescued_at, 0) < WorkerRow.seen_at + POLLS_LAST,
)


class Presence(BaseModel, frozen=True):
    """What a worker tells the others that have its home."""

    for_terminal: bool
    """Whether it lasts only as long as a terminal's work."""
    keys: list[str]
    """A digest of each provider's key that it has."""
    task_queue: str
    outlets: list[str]


@contextmanager
def living(home: Path, id: str, presence: Presence) -> Iterator[None]:
    """Hold a lock that only this process's end lets go of, so that others with this home can be sure of its death."""
    (home / "workers").mkdir(exist_ok=True)
    for old in (home / "workers").iterdir():
        with suppress(FileNotFoundError):  # another worker is starting too
            if old.stat().st_mtime < time.time() - FORGET_AFTER and _is_dead(old):
                old.unlink()
    with (home / "workers" / id).open("wb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.write(presence.model_dump_json().encode())
        file.flush()
        yield
        (home / "workers" / id).unlink(missing_ok=True)


def here(home: Path) -> dict[str, Presence]:
    """The home's live workers, by id."""
    found: dict[str, Presence] = {}
    for path in (home / "workers").glob("*"):
        with suppress(OSError, ValueError):  # it is starting, or has left
            found |= {} if _is_dead(path) else {path.name: Presence.model_validate_json(path.read_bytes())}
    return found


def beat(tx: Transaction, id: str, task_queue: str, catalogue: Catalogue, *, draining: bool, is_news: bool) -> None:
    """The catalogue is large, so it is written only when it `is_news`."""
    if (worker := tx.db.get(WorkerRow, id)) is None:
        tx.db.add(worker := WorkerRow(id=id, task_queue=task_queue, catalogue=catalogue))
    elif is_news:
        worker.catalogue = catalogue
    worker.draining, worker.seen_at, worker.rescued_at = draining, time.time(), None
    worker.backend = backend_of(tx.connection)


def leave(tx: Transaction, id: str) -> None:
    tx.run(delete(WorkerRow).where((WorkerRow.id == id) | (WorkerRow.seen_at < time.time() - FORGET_AFTER)))


def fate(tx: Transaction, id: str) -> Fate:
    """A silent worker may be frozen or cut off, and so may yet act. One whose connection is gone counts sooner."""
    worker = tx.db.get(WorkerRow, id)
    if worker is None or _is_dead(tx.settings.home / "workers" / id):
        return "dead"
    quiet = time.time() - worker.seen_at
    is_silent = quiet > SILENT_AFTER or (quiet > LATE_AFTER and _has_hung_up(tx, worker))
    return "silent" if is_silent else "alive"


def to_rescue(tx: Transaction, task_queue: str) -> dict[str, Fate]:
    """The lost workers whose calls should now be looked for."""
    home, late = tx.settings.home / "workers", time.time() - LATE_AFTER
    rows = tx.run(_LATE, {"task_queue": task_queue}).all()
    suspects = [id for id, seen, rescued in rows if _is_due(seen, rescued) and (seen < late or _is_dead(home / id))]
    return {id: found for id in suspects if (found := fate(tx, id)) != "alive"}


def claim_rescue(tx: Transaction, ids: Sequence[str]) -> list[str]:
    """One worker does it, since a second could fail the attempt that the first has just made way for."""
    rows = tx.db.scalars(select(WorkerRow).where(WorkerRow.id.in_(ids)).with_for_update(skip_locked=True)).all()
    due = [row for row in rows if _is_due(row.seen_at, row.rescued_at) and fate(tx, row.id) != "alive"]
    for row in due:
        row.rescued_at = time.time()
    return [row.id for row in due]


def count(tx: Transaction, task_queue: str) -> int:
    """The workers that take work from this queue."""
    counted: dict[str, int] = tx.db.info.setdefault("workers", {})  # a list of turns asks once for each
    if task_queue not in counted:
        counted[task_queue] = len(_ids(tx, task_queue))
    return counted[task_queue]


def any_lasts(tx: Transaction) -> bool:
    """Whether one of them is a service, which will be there after every terminal has closed."""
    passing = {id for id, each in here(tx.settings.home).items() if each.for_terminal}
    return bool(_ids(tx, tx.settings.task_queue) - passing)


def catalogues(tx: Transaction, task_queue: str, but: str = "") -> list[Catalogue]:
    """What each of those workers has."""
    query = _TAKING.with_only_columns(WorkerRow.catalogue).where(WorkerRow.id != but)
    return [catalogue for catalogue in tx.run(query, _now_on(task_queue)).scalars() if catalogue]


def _ids(tx: Transaction, task_queue: str) -> set[str]:
    ids = tx.run(_TAKING, _now_on(task_queue)).scalars()
    return {id for id in ids if not _is_dead(tx.settings.home / "workers" / id)}


def _now_on(task_queue: str) -> dict[str, object]:
    return {"task_queue": task_queue, "since": time.time() - SILENT_AFTER}


def _is_due(seen_at: float, rescued_at: float | None) -> bool:
    """Less often as time goes on."""
    return rescued_at is None or time.time() - rescued_at > max(2, (rescued_at - seen_at) / 4)


def _has_hung_up(tx: Transaction, worker: WorkerRow) -> bool:
    """Behind a pooler a worker has no backend of its own, and then only silence tells."""
    backend = select(func.count()).select_from(func.pg_stat_get_activity(cast(worker.backend, Integer)))
    return worker.backend is not None and not tx.db.scalar(backend)


def _is_dead(lock: Path) -> bool:
    try:
        with lock.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError:  # it is held, or its worker has another home
        return False
    return True
