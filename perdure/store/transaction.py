"""What each function of the store works with: its rows, the two locks, and what to do after the commit."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from sqlalchemy import func, select

from perdure.errors import Conflict, NotFound
from perdure.settings import Settings
from perdure.store.rows import Prepared, Rows
from perdure.store.schema import TurnRow
from perdure.types.events import Event
from perdure.types.messages import ToolResult
from perdure.types.payloads import TurnInput
from perdure.types.turns import is_id

LINE_LOCK = 0x70657264  # "perd": the key of our PostgreSQL advisory lock
_LOCK_LINE = Prepared(select(func.pg_advisory_xact_lock(LINE_LOCK)))
_SHARE_LINE = Prepared(select(func.pg_advisory_xact_lock_shared(LINE_LOCK)))

Salvage = Callable[[Settings, str], ToolResult | None]
"""Finds what a detached command has left on this machine, by its call's key."""


class Sealed(Conflict):
    """The turn has ended."""


@dataclass
class Transaction:
    """SQLite has one writer at a time, so the locks do something only on PostgreSQL.

    There, work on single turns shares the line's lock and locks their rows, and work that may touch other turns holds
    the line's lock alone. Take one or the other first, and no two transactions can deadlock.
    """

    db: Rows
    settings: Settings
    salvage: Salvage
    locks: bool
    appended: defaultdict[str, list[Event]] = field(default_factory=lambda: defaultdict(list))
    to_start: list[tuple[TurnRow, TurnInput]] = field(default_factory=list)
    to_wake: set[str] = field(default_factory=set)

    def lock_line(self) -> None:
        if self.locks:
            self.db.query(_LOCK_LINE)
            self.locks = False

    def share_line(self) -> None:
        if self.locks:
            self.db.query(_SHARE_LINE)

    def turn(self, turn_id: str) -> TurnRow:
        self.share_line()
        turn = self.db.get(TurnRow, turn_id, lock=self.locks) if is_id(turn_id) else None
        if turn is None:
            raise NotFound(f"There is no turn {turn_id[:200]!r}. `perdure turns list` shows the turns.")
        return turn

    def live_turn(self, turn_id: str) -> TurnRow:
        turn = self.turn(turn_id)
        if turn.end_reason:
            raise Sealed(f"Turn {turn_id!r} has already ended as {turn.end_reason}.")
        return turn

    def root(self, turn: TurnRow) -> TurnRow:
        return self.turn(turn.root_id) if turn.root_id else turn

    def descendants(self, turn: TurnRow) -> list[TurnRow]:
        """The live turns that `turn` delegated, directly or not, oldest first."""
        if not turn.children:
            return []
        family = select(TurnRow).where(TurnRow.root_id == (turn.root_id or turn.id), TurnRow.end_reason.is_(None))
        found = {turn.id: turn}
        for member in self.db.all(TurnRow, family.order_by(TurnRow.number)):
            if member.parent_id in found:
                found[member.id] = member
        return list(found.values())[1:]
