"""The files are part of the checkpoint: snapshots around each call, and what can be done with them.

This module says where a turn's files and snapshots are, and deletes those that nothing needs. `recording` takes
snapshots, and `copies` keeps isolated conversations' files. `history` answers diff, undo, redo, apply and retry:
`plans` and `merging` work out what to write, `last_copies` what to leave, and `writing` writes all of it or none.
Below those, `objects`, `scanning`, `skipping`, `inventory`, `diffs`, `disk`, `repository` and `branches` know nothing
of turns. It all blocks, so it runs in a thread.
"""

import asyncio
import fcntl
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

from perdure.settings import Settings
from perdure.snapshots.objects import NoSnapshot, Objects, Owner, git, locked, make_bare
from perdure.store import Store
from perdure.store.transaction import Transaction
from perdure.text import digest
from perdure.threads import in_thread
from perdure.tools import paths
from perdure.tools.paths import remove_folder
from perdure.turns import files
from perdure.types.payloads import Plan
from perdure.types.tenants import TENANTS_FOLDER, TENANTS_MARKER

_P = ParamSpec("_P")
_T = TypeVar("_T")


def root_of(settings: Settings, plan: Plan) -> Path:
    """The folder in which a turn's tools work."""
    return files.copy_root(settings, plan.copy_id) if plan.copy_id else Path(plan.workspace)


@dataclass(frozen=True)
class TurnFiles:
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
    def owner(self) -> Owner:
        return "turn", self.turn_id

    @property
    def private(self) -> list[str]:
        """The paths that snapshots leave out: perdure's own, tenants' and credentials. So no apply writes to them."""
        settings, tenants = self.settings, self.workspace / TENANTS_FOLDER
        found = [settings.home, settings.mcp_config, tenants if (tenants / TENANTS_MARKER).exists() else None]
        found += [*paths.credentials(), *paths.database_files(settings)]
        if settings.home == self.workspace:
            raise NoSnapshot("The workspace is perdure's home. Set `home` to another folder.")
        return [str(path.relative_to(self.workspace)) for path in found if path and self.workspace in path.parents]

    @cached_property
    def repository(self) -> Path:
        return self.settings.home / "snapshots" / f"{digest(ascii(self.plan.workspace))}.git"

    @property
    def gate(self) -> Path:
        """The lock that a plan holds alone, and that calls share from their first snapshot until their receipt."""
        return self.repository.with_suffix(".gate")

    @contextmanager
    def open(self, root: Path | None = None, *, alone: bool = False) -> Iterator[Objects]:
        """The workspace's snapshots, which its copies share. While one holds `root` alone, none takes a snapshot."""
        lock = files.copy_root(self.settings, self.plan.copy_id or "").with_name("lock")
        if (root or self.root) == self.workspace:
            lock = self.repository.with_suffix(".files")
        with locked(lock, fcntl.LOCK_EX if alone else fcntl.LOCK_SH), Objects.open(self.repository) as objects:
            yield objects

    def read(self, fn: Callable[Concatenate[Transaction, _P], _T], *args: _P.args, **kwargs: _P.kwargs) -> _T:
        run = self.store.persist if self.is_worker else self.store.read
        return asyncio.run_coroutine_threadsafe(run(fn, *args, **kwargs), self.loop).result()

    def write(self, fn: Callable[Concatenate[Transaction, _P], _T], *args: _P.args, **kwargs: _P.kwargs) -> _T:
        run = self.store.persist if self.is_worker else self.store.write
        return asyncio.run_coroutine_threadsafe(run(fn, *args, **kwargs), self.loop).result()


async def collect(settings: Settings, store: Store) -> None:
    pins = await in_thread(lambda: _pins(settings))
    if pins and (gone := await store.read(files.gone, set(pins.values()))):
        await in_thread(lambda: _delete(settings, {pin: owner for pin, owner in pins.items() if owner in gone}))


def _pins(settings: Settings) -> dict[Path, Owner]:
    found = {}
    for path in settings.home.glob("snapshots/*.git/pins/[!.]*"):
        with suppress(FileNotFoundError), path.open() as file:  # another worker is collecting too
            kind, id = json.loads(file.readline())
            found[path] = (kind, id)
    return found


def _delete(settings: Settings, pins: dict[Path, Owner]) -> None:
    """Delete what these pins keep. The pins go last, so that the next collection finishes what a crash has left."""
    for kind, id in pins.values():
        if kind == "copy":
            with suppress(FileNotFoundError):
                remove_folder(files.copy_root(settings, id).parent)
    for folder in {pin.parents[1] for pin in pins}:
        with locked(folder.with_suffix(".lock")):
            ours = [pin for pin in pins if pin.parents[1] == folder and pin.exists()]
            for path in (each for pin in ours for each in folder.glob(f"*/{pin.name}?*")):  # stamps and saved plans
                path.unlink()
            if ours:
                _keep_only(folder, [pin for pin in folder.glob("pins/[!.]*") if pin not in ours])
            for pin in ours:
                pin.unlink()


def _keep_only(folder: Path, pins: list[Path]) -> None:
    make_bare(folder)  # a new epoch, so that no process trusts what it remembers
    ids = {line for pin in pins for line in pin.read_text().splitlines()[1:] if len(line) == 40}
    wanted = "".join(f"{id}\n" for id in ids).encode()
    pack = folder / "objects/pack/pack"
    name = git("--git-dir", folder, "pack-objects", "-q", "--revs", "--non-empty", pack, input=wanted).decode().strip()
    for path in sorted(folder.glob("objects/*/*"), key=lambda path: path.suffix != ".idx"):  # a pack after its index
        if path.stem != f"pack-{name}":
            path.unlink()
