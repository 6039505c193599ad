"""Lists run newest first, and a page starts from a row's number, so it costs the same however long the list is."""

import re
from typing import TypeVar

from sqlalchemy import Select
from sqlalchemy.orm import InstrumentedAttribute

from perdure.errors import InvalidRequest
from perdure.store.schema import ConversationRow, TurnRow
from perdure.store.transaction import Transaction

_Row = TypeVar("_Row", ConversationRow, TurnRow)

MAX_LIMIT = 500


def check(limit: int) -> None:
    if not 1 <= limit <= MAX_LIMIT:
        raise InvalidRequest(f"limit: must be from 1 to {MAX_LIMIT}.")


def fetch(
    tx: Transaction, query: Select[_Row], number: InstrumentedAttribute[int], limit: int, after: str | None
) -> tuple[list[_Row], str | None]:
    check(limit)
    if after is not None:
        if not re.fullmatch("[0-9]{1,18}", after):
            raise InvalidRequest("after: must be the `next` of an earlier page.")
        query = query.where(number < int(after))
    rows = list(tx.db.scalars(query.order_by(number.desc()).limit(limit + 1)))
    return rows[:limit], str(rows[limit - 1].number) if len(rows) > limit else None
