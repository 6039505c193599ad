"""The snapshots before and after one call. Failing to take one never costs a call its result.

The tool's own activity takes them, so they add no activity, and in a shared workspace no commit.
"""

import asyncio
import fcntl
import json
import os
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path

from cachetools import LRUCache

from perdure.snapshots import TurnFiles, copies, inventory, scanning, writing
from perdure.snapshots.copies import Copy
from perdure.snapshots.objects import Change, NoSnapshot, Objects, compare_trees, is_folder, locked
from perdure.snapshots.scanning import Scan
from perdure.snapshots.skipping import checkout_of
from perdure.store import transcript
from perdure.text import clean
from perdure.threads import in_thread
from perdure.tools import Tool
from perdure.tools.paths import View
from perdure.tools.shell import commands
from perdure.turns import receipts
from perdure.types.events import SnapshotsLimited
from perdure.types.snapshots import Span
from perdure.types.steps import Call

_SLACK = 1
"""Seconds by which the clocks of two file systems may differ."""
_off = LRUCache[tuple[Path, str], str](4096)
"""Why, for each turn whose workspace has turned out to be past the limits. It is not counted at every call."""


class Recording:
    def __init__(self, turn: TurnFiles, tool: Tool, call: Call) -> None:
        self._turn, self._tool, self._call = turn, tool, call
        self._scan: Scan | None = None
        self._head: str | None = None
        self._refs: str | None = None

    @asynccontextmanager
    async def starting(self) -> AsyncIterator[Span | None]:
        """Take the first snapshot. Record the call's start inside this, so that no undo can come between the two."""
        turn = self._turn
        with ExitStack() as stack:
            while True:
                await writing.recover_soon(turn)
                with suppress(OSError):  # the snapshot then fails too, and says why
                    while self._takes_snapshots and not _enter(stack, turn.gate):
                        await asyncio.sleep(0.02)
                if not writing.is_cut_short(turn):
                    break
                stack.close()
            yield await self._first_snapshot()

    @property
    def _takes_snapshots(self) -> bool:
        return not self._tool.read_only and bool(self._turn.plan.snapshots or self._turn.plan.copy_id)

    async def _first_snapshot(self) -> Span | None:
        """Make an isolated conversation's files ready, and take a snapshot if the call can change any."""
        turn, key = self._turn, (self._turn.settings.home, self._turn.turn_id)
        if turn.plan.copy_id:
            state = await in_thread(lambda: copies.bring_up(turn))
            self._head, self._refs = state.snapshot, state.refs
        if not self._takes_snapshots:
            return None
        if key not in _off:
            try:
                return await in_thread(self._before)
            except (NoSnapshot, OSError) as error:
                why = clean(f"Snapshots were off: {error}")
                await turn.store.persist(receipts.notify, turn.turn_id, SnapshotsLimited(reason=why))
                if turn.plan.copy_id or not isinstance(error, scanning.PastTheLimit):
                    return Span(gap=why)
                _off[key] = why
        return Span(gap=_off[key])

    async def after(self, span: Span | None) -> Span | None:
        """Take the snapshot after the call. `span` is as its first attempt began it, perhaps in another home."""
        if span is None or not span.is_open:
            return span
        try:
            return await in_thread(lambda: self._after(span))
        except (NoSnapshot, OSError) as error:
            why = clean(f"No snapshot could be taken after a call: {error}")
            await self._turn.store.persist(receipts.notify, self._turn.turn_id, SnapshotsLimited(reason=why))
            return span.model_copy(update={"gap": why})

    def _before(self) -> Span:
        turn, path, at = self._turn, self._path(), time.time()
        with turn.open() as objects:
            known = scanning.latest(objects, turn.root)
            self._scan = self._look(objects, known if known and self._head in (None, known.id) else None, path)
            if turn.plan.copy_id:
                copy = Copy(turn, objects)
                objects.pin(copy.owner, self._scan.id)
                copy.share(self._scan.id, self._head)
                return Span(before=self._scan.id, path=path, at=at, refs_before=self._refs)
            listed = self._inventory(objects, self._scan, path)
        return Span(
            before=self._scan.id,
            path=path,
            at=at,
            inventory_before=listed,
            checkout_before=None if path else checkout_of(turn.root),
            outside=self._outside(),
        )

    def _after(self, span: Span) -> Span:
        turn = self._turn
        with turn.open(alone=bool(self._head)) as objects:
            known = self._scan if self._scan and self._scan.epoch == objects.epoch else None
            after = self._look(objects, known, span.path)
            found: dict[str, object] = {"after": after.id}
            if self._head:
                (copy := Copy(turn, objects)).record(self._head, after.id)
                if not span.path:
                    copy.record_commits()
            elif span.before and objects.has(span.before):
                changes = [] if span.path else list(compare_trees(objects, span.before, after.id))
                found["others"] = tuple(self._written_late(changes))
                if span.at:
                    before = known if known and known.id == span.before else None
                    found["inventory_after"] = listed = self._inventory(objects, after, span.path)
                    left_out = [each for each in compare_trees(objects, span.inventory_before, listed) if each.omission]
                    found["moved_in"] = tuple(inventory.moved_in(turn.root, [*changes, *left_out], span.at, before))
                    found["checkout_after"] = None if span.path else checkout_of(turn.root)
        return span.model_copy(update=found)

    def _inventory(self, objects: Objects, scan: Scan, path: str | None) -> str | None:
        if id := inventory.take(objects, self._turn.root, scan, self._turn.private, path):
            objects.pin(self._turn.owner, id)
        return id

    def _written_late(self, changes: list[Change]) -> Iterator[str]:
        """Find the files written after the command ended. After a crash, the user may have worked on for hours."""
        ended = commands.ended_at(self._turn.settings, self._call.key)
        if ended and time.time() > ended + _SLACK:
            for change in changes:
                with suppress(OSError):
                    is_file = change.new and not (change.omission or is_folder(change.new))
                    if is_file and (self._turn.root / change.path).lstat().st_ctime > ended + _SLACK:
                        yield clean(change.path)

    def _look(self, objects: Objects, known: Scan | None, path: str | None) -> Scan:
        turn = self._turn
        if known and path:
            return scanning.retake(objects, turn.root, turn.private, known._replace(owner=turn.owner), path)
        return scanning.take(objects, turn.root, turn.private, turn.owner)

    def _arguments(self) -> str:
        call = self._call
        return self._turn.read(transcript.restore, call.arguments, call.whole) if call.whole else call.arguments

    def _outside(self) -> dict[str, str]:
        """Note what a command names beyond the workspace, unless the sandbox keeps it from changing that."""
        if argument := self._tool.traits.command:
            with suppress(ValueError, KeyError, TypeError):  # the tool refuses it
                given = json.loads(self._arguments())
                command = given[argument]
                if self._turn.plan.approval != "sandbox" or given.get("unsandboxed"):
                    return inventory.named_outside(self._turn.root, command)
        return {}

    def _path(self) -> str | None:
        """The one file that a file tool can change."""
        turn = self._turn
        if not (argument := self._tool.writes_path):
            return None
        arguments = self._arguments()
        with suppress(ValueError, KeyError, TypeError):  # the tool refuses it, or it is outside the workspace
            given = os.path.expanduser(json.loads(arguments)[argument])  # noqa: PTH111
            path = str(Path(View(turn.settings, turn.root).resolve(turn.root / given)).relative_to(turn.root))
            return path if path == clean(path) and path != "." else None
        return None


def _enter(stack: ExitStack, gate: Path) -> bool:
    try:
        stack.enter_context(locked(gate, fcntl.LOCK_SH | fcntl.LOCK_NB))
    except BlockingIOError:
        return False
    return True
