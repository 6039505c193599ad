"""What a turn was asked, and the plan that it pinned."""

import json

from pydantic import JsonValue

from perdure.store.schema import ConversationRow, LabelRow, RequestRow, TurnRow
from perdure.store.transaction import Transaction
from perdure.text import digest
from perdure.types.payloads import Plan
from perdure.types.turns import TurnRequest


def add(tx: Transaction, turn: TurnRow, request: TurnRequest, fingerprint: str) -> None:
    metadata = json.dumps(request.metadata)
    tx.db.add(RequestRow(turn_id=turn.id, digest=fingerprint, caller_metadata=metadata, body=request.model_dump_json()))
    tx.db.add_all(LabelRow(label=label(*entry), number=turn.number) for entry in request.metadata.items())


def label(key: str, value: JsonValue) -> str:
    """The same for 42 and "42", since a query string cannot tell them apart."""
    return digest(ascii(key), ascii(value if isinstance(value, str) else json.dumps(value)))


def body(tx: Transaction, turn_id: str) -> TurnRequest:
    return TurnRequest.model_validate_json(tx.db.get_one(RequestRow, turn_id).body)


def plan(tx: Transaction, turn_id: str) -> Plan:
    return Plan.model_validate_json(tx.db.get_one(RequestRow, turn_id).plan or "")


def is_pinned(tx: Transaction, turn_id: str) -> bool:
    return tx.db.get_one(RequestRow, turn_id).plan is not None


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
    tx.db.get_one(RequestRow, turn.id).plan = plan.model_dump_json()


def change_model(tx: Transaction, turn_id: str, model: str) -> None:
    tx.lock_line()
    turn = tx.live_turn(turn_id)
    for member in (turn, *tx.descendants(turn)):
        row = tx.db.get_one(RequestRow, member.id)
        row.body = body(tx, member.id).model_copy(update={"model": model}).model_dump_json()
        if row.plan:
            pin(tx, member, plan(tx, member.id).model_copy(update={"model": model}))
