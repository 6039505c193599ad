"""Loaded as a tool module, this patches the receipts out of a worker, to show that the run notices."""

import perdure
from perdure.store import receipts
from perdure.store.schema import ReceiptRow

_start = receipts.start


def _start_with_no_memory(tx, turn_id, call, *claim):
    tx.check_live(turn_id)
    if receipt := tx.db.get(ReceiptRow, call.key):
        tx.db.delete(receipt)
    return _start(tx, turn_id, call, *claim)


receipts.start = _start_with_no_memory


@perdure.tool
def sabotaged() -> None:
    """A tool module must define a tool."""
