"""Signals for workflows. Each is recorded in the transaction that decides on it, and sent until Temporal has it."""

import secrets
import time
from collections.abc import Sequence

from pydantic import BaseModel
from sqlalchemy import select, tuple_, update

from perdure.store.schema import InboxRow, TurnRow
from perdure.store.transaction import Signal, Transaction

RESEND_AFTER = 2


def post(
    tx: Transaction,
    turn_id: str,
    signal: str,
    key: str | None = None,
    payload: BaseModel | None = None,
    *,
    send: bool = True,
) -> InboxRow:
    """Leave `send` off for what the workflow has already."""
    text, since = payload.model_dump_json() if payload else None, time.time() if send else None
    row = InboxRow(turn_id=turn_id, signal=signal, key=key or secrets.token_hex(8), payload=text, unsent_since=since)
    tx.db.add(row)
    if send:
        tx.to_signal.append(Signal(turn_id, signal, row.key, text))
    return row


def mark_sent(tx: Transaction, signals: Sequence[Signal]) -> None:
    sent = tuple_(InboxRow.turn_id, InboxRow.signal, InboxRow.key).in_([each[:3] for each in signals])
    tx.run(update(InboxRow).where(InboxRow.unsent_since.is_not(None), sent).values(unsent_since=None))


def resend(tx: Transaction, namespace_id: str, limit: int) -> None:
    due = select(InboxRow).join(TurnRow, TurnRow.id == InboxRow.turn_id).where(TurnRow.namespace_id == namespace_id)
    due = due.where(InboxRow.unsent_since < time.time() - RESEND_AFTER).order_by(InboxRow.unsent_since).limit(limit)
    tx.to_signal += (Signal(row.turn_id, row.signal, row.key, row.payload) for row in tx.db.scalars(due))
