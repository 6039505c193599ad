"""How many turns there are of each kind, at a cost that does not grow with the store.

Each ending and deletion adds a row of its own, so none waits for another, and the sweep adds the rows up.
"""

import secrets
from collections import Counter
from collections.abc import Mapping

from sqlalchemy import delete, func, insert, select

from perdure.store.schema import QueueRow, TallyRow, TurnRow
from perdure.store.transaction import Transaction
from perdure.types.payloads import Ending
from perdure.types.turns import EndReason, Status

FOLD_AT = 100
_ADD = insert(TallyRow)


def add(tx: Transaction, counts: Mapping[EndReason, int]) -> None:
    for reason, turns in counts.items():
        tx.connection.execute(_ADD, {"id": secrets.token_hex(8), "end_reason": reason, "turns": turns})


def fold(tx: Transaction) -> None:
    if tx.db.scalars(select(func.count()).select_from(TallyRow)).one() >= FOLD_AT and tx.lock("tallies", wait=False):
        counts = Counter[EndReason]()
        for reason, turns in tx.run(delete(TallyRow).returning(TallyRow.end_reason, TallyRow.turns)):
            counts[reason] += turns
        add(tx, counts)


def read(tx: Transaction) -> dict[tuple[Status, str], int]:
    """By status and reason."""
    group = (TurnRow.status, func.coalesce(TurnRow.end_reason, TurnRow.pause_reason))
    which = TurnRow.tenant == tx.tenant if tx.tenant else TurnRow.id.in_(select(QueueRow.turn_id))
    counted = tx.run(select(*group, func.count()).where(which).group_by(*group))
    found = {(status, reason or ""): turns for status, reason, turns in counted}
    ended = select(TallyRow.end_reason, func.sum(TallyRow.turns)).group_by(TallyRow.end_reason)
    for reason, turns in () if tx.tenant else tx.run(ended):
        found |= {(Ending(reason=reason).status, reason): int(turns)} if turns else {}
    return found
