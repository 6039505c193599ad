"""Where a turn's files and snapshots are in this home, and the way to the store from a thread that works on them."""

import asyncio
import fcntl
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

from perdure.settings import Settings
from perdure.snapshots.objects import NoSnapshot, Objects, locked
from perdure.store import Store
from perdure.store.transaction import Transaction
from perdure.text import digest
from perdure.tools import bounds
from perdure.types.payloads import Plan
from perdure.types.tenants import TENANTS_FOLDER, TENANTS_MARKER

_P = ParamSpec("_P")
_T = TypeVar("_T")


def root_of(settings: Settings, plan: Plan) -> Path:
    """The folder in which a turn's tools work."""
    return copy_folder(settings, plan.copy_id) / "files" if plan.copy_id else Path(plan.workspace)


def copy_folder(settings: Settings, copy_id: str) -> Path:
    return settings.home / bounds.COPIES / digest(copy_id)


@dataclass(frozen=True)
class Site:
    settings: Settings
    store: Store
    turn_id: str
    plan: Plan
    is_worker: bool = False
    """A worker waits out an outage of the store, since it has a call's result to keep."""
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)

    @property
    def workspace(self) -> Path:
        return Path(self.plan.workspace)

    @property
    def root(self) -> Path:
        return root_of(self.settings, self.plan)

    @property
    def private(self) -> list[str]:
        """perdure's own, tenants' and credentials. A copy leaves out the same, so that no apply writes to them."""
        settings, tenants = self.settings, self.workspace / TENANTS_FOLDER
        paths = [settings.home, settings.mcp_config, tenants if (tenants / TENANTS_MARKER).exists() else None]
        paths += bounds.credentials()
        if settings.home == self.workspace:
            raise NoSnapshot("The workspace is perdure's home. Set `home` to another folder.")
        if (database := settings.store_url.removeprefix("sqlite:///")) != settings.store_url:
            paths += [Path(f"{Path(database).resolve()}{ending}") for ending in ("", "-wal", "-shm")]
        return [str(path.relative_to(self.workspace)) for path in paths if path and self.workspace in path.parents]

    @contextmanager
    def open(self, root: Path | None = None, *, alone: bool = False) -> Iterator[Objects]:
        """The workspace's snapshots, which its copies share. While one holds `root` alone, none takes a snapshot."""
        folder = self.settings.home / "snapshots"
        lock = copy_folder(self.settings, self.plan.copy_id or "") / "lock"
        if (root or self.root) == self.workspace:
            lock = folder / f"{digest(ascii(self.plan.workspace))}.files"
        with (
            locked(lock, fcntl.LOCK_EX if alone else fcntl.LOCK_SH),
            Objects.open(folder / f"{digest(ascii(self.plan.workspace))}.git") as objects,
        ):
            yield objects

    def read(self, fn: Callable[Concatenate[Transaction, _P], _T], *args: _P.args, **kwargs: _P.kwargs) -> _T:
        run = self.store.persist if self.is_worker else self.store.read
        return asyncio.run_coroutine_threadsafe(run(fn, *args, **kwargs), self.loop).result()

    def write(self, fn: Callable[Concatenate[Transaction, _P], _T], *args: _P.args, **kwargs: _P.kwargs) -> _T:
        run = self.store.persist if self.is_worker else self.store.write
        return asyncio.run_coroutine_threadsafe(run(fn, *args, **kwargs), self.loop).result()
