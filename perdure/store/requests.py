"""What a turn was asked, and the plan that it pinned."""

import json

from pydantic import JsonValue
from sqlalchemy import bindparam, select

from perdure.store.rows import Prepared
from perdure.store.schema import ConversationRow, LabelRow, RequestRow, TurnRow
from perdure.store.transaction import Transaction
from perdure.text import digest
from perdure.types.payloads import Plan
from perdure.types.turns import TurnRequest

# These leave out the row's body, which can be a megabyte.
_PLAN = Prepared(select(RequestRow.plan).where(RequestRow.turn_id == bindparam("turn")))
_METADATA = Prepared(select(RequestRow.caller_metadata).where(RequestRow.turn_id == bindparam("turn")))


def add(tx: Transaction, turn: TurnRow, request: TurnRequest, fingerprint: str) -> None:
    metadata = json.dumps(request.metadata)
    tx.db.add(RequestRow(turn_id=turn.id, digest=fingerprint, caller_metadata=metadata, body=request.model_dump_json()))
    for entry in request.metadata.items():
        tx.db.add(LabelRow(label=label(*entry), number=turn.number))


def label(key: str, value: JsonValue) -> str:
    """The same for 42 and "42", since a query string cannot tell them apart."""
    return digest(ascii(key), ascii(value if isinstance(value, str) else json.dumps(value)))


def body(tx: Transaction, turn_id: str) -> TurnRequest:
    return TurnRequest.model_validate_json(tx.db.one(RequestRow, turn_id).body)


def plan(tx: Transaction, turn_id: str) -> Plan:
    return Plan.model_validate_json(tx.db.value(_PLAN, turn=turn_id))


def metadata_of(tx: Transaction, turn_id: str) -> dict[str, JsonValue]:
    return dict(json.loads(tx.db.value(_METADATA, turn=turn_id)))


def is_pinned(tx: Transaction, turn_id: str) -> bool:
    return tx.db.value(_PLAN, turn=turn_id) is not None


def model(tx: Transaction, turn_id: str) -> str | None:
    turn = tx.turn(turn_id)
    return (plan if is_pinned(tx, turn.id) else body)(tx, turn.id).model


def pin(tx: Transaction, turn: TurnRow, plan: Plan) -> None:
    """A conversation keeps the workspace of its first turn."""
    conversation = tx.db.get(ConversationRow, turn.conversation_id)
    if conversation and conversation.workspace:
        plan = plan.model_copy(update={"workspace": conversation.workspace})
    elif conversation and not turn.ephemeral:
        conversation.workspace = plan.workspace
    tx.db.one(RequestRow, turn.id).plan = plan.model_dump_json()


def change_model(tx: Transaction, turn_id: str, model: str) -> None:
    tx.lock_line()
    turn = tx.live_turn(turn_id)
    for member in (turn, *tx.descendants(turn)):
        row = tx.db.one(RequestRow, member.id)
        row.body = body(tx, member.id).model_copy(update={"model": model}).model_dump_json()
        if row.plan:
            pin(tx, member, plan(tx, member.id).model_copy(update={"model": model}))
