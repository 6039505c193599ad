"""Lists run newest first, and a page starts from a row's keys, so it costs the same however long the list is."""

import re
from typing import Any, TypeVar

from sqlalchemy import Select, literal, tuple_
from sqlalchemy.orm import InstrumentedAttribute

from perdure.errors import InvalidRequest
from perdure.store.schema import ConversationRow, TurnRow
from perdure.store.transaction import Transaction

_Row = TypeVar("_Row", ConversationRow, TurnRow)

MAX_LIMIT = 500
_SPELLING = {int: "([0-9]{1,18})", float: r"([0-9]{1,18}\.[0-9]{1,18})"}


def check(limit: int) -> None:
    if not 1 <= limit <= MAX_LIMIT:
        raise InvalidRequest(f"limit: must be from 1 to {MAX_LIMIT}.")


def fetch(
    tx: Transaction, query: Select[_Row], keys: list[InstrumentedAttribute[Any]], limit: int, after: str | None
) -> tuple[list[_Row], str | None]:
    check(limit)
    if after is not None:
        kinds = [key.type.python_type for key in keys]
        if not (given := re.fullmatch("_".join(_SPELLING[kind] for kind in kinds), after)):
            raise InvalidRequest("after: must be the `next` of an earlier page.")
        start = (literal(kind(text), key.type) for key, kind, text in zip(keys, kinds, given.groups(), strict=True))
        query = query.where(tuple_(*keys) < tuple_(*start))
    rows = list(tx.db.scalars(query.order_by(*(key.desc() for key in keys)).limit(limit + 1)))
    return rows[:limit], "_".join(str(getattr(rows[limit - 1], key.key)) for key in keys) if rows[limit:] else None
