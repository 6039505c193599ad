"""What a turn was asked, and the plan that it pinned."""

import json

from pydantic import JsonValue

from perdure.store import blobs, conversations
from perdure.store.schema import ConversationRow, LabelRow, RequestRow, TurnRow
from perdure.store.transaction import Transaction
from perdure.text import digest
from perdure.types.payloads import Plan, Start
from perdure.types.tenants import local
from perdure.types.turns import TurnRequest


def add(tx: Transaction, turn: TurnRow, request: TurnRequest, fingerprint: str) -> RequestRow:
    ids = {"conversation_id": local(turn.conversation_id), "turn_id": request.turn_id and local(turn.id)}
    body = request.model_copy(update=ids)
    row = RequestRow(turn_id=turn.id, digest=fingerprint, caller_metadata=request.metadata, body=body)
    tx.add(row, turn.id)
    tx.db.add_all(LabelRow(label=label(*entry), number=turn.number) for entry in request.metadata.items())
    return row


def label(key: str, value: JsonValue) -> str:
    """The same for 42 and "42", since a query string cannot tell them apart."""
    return digest(ascii(key), ascii(value if isinstance(value, str) else json.dumps(value)))


def row(tx: Transaction, turn_id: str) -> RequestRow:
    return tx.get_one(RequestRow, tx.turn(turn_id).id)


def pin(tx: Transaction, turn: TurnRow, request: RequestRow, plan: Plan) -> None:
    """A conversation keeps the workspace of its first turn."""
    conversation = tx.get(ConversationRow, turn.conversation_id)
    if conversation and conversation.workspace:
        plan = plan.model_copy(update={"workspace": conversation.workspace, "copy_id": conversation.copy_id})
    elif conversation and not turn.ephemeral:
        conversation.workspace, conversation.copy_id = plan.workspace, conversation.copy_id or plan.copy_id
        plan = plan.model_copy(update={"copy_id": conversation.copy_id})
    request.plan = plan


def pin_prompt(tx: Transaction, turn: TurnRow, fresh: str | None) -> bool:
    """A conversation keeps its first description of the project. False if there is none yet, and none is given."""
    request, conversation = row(tx, turn.id), tx.get(ConversationRow, turn.conversation_id)
    if request.plan and request.plan.describes_project:
        if (prompt := (conversation and conversation.project_prompt) or fresh) is None:
            return False
        request.plan = request.plan.model_copy(update={"system_prompt": prompt, "describes_project": False})
        if conversation and not turn.ephemeral:
            conversation.project_prompt = prompt
    return True


def start(tx: Transaction, turn: TurnRow) -> Start | None:
    plan = row(tx, turn.id).plan
    if plan is None or plan.describes_project or turn.first_step is None:
        return None
    conversation = None if turn.ephemeral else tx.get(ConversationRow, turn.conversation_id)
    scope = conversations.cache_scope(conversation) if conversation else conversations.own_scope(turn.conversation_id)
    where = {"conversation_id": turn.conversation_id, "tree": turn.tree, "cache_scope": scope, "task": turn.task}
    hash = blobs.put(tx, turn.id, plan.model_copy(update=where).model_dump_json().encode())
    return Start(
        plan=hash, model=plan.model, limits=plan.limits, only_compacts=turn.only_compacts, step=turn.first_step
    )


def change_model(tx: Transaction, turn_id: str, model: str) -> None:
    """For whoever asks about the turn, and for the turns that follow from it. Its workflow is told by a signal."""
    turn = tx.live_turn(turn_id)
    for member in (turn, *tx.descendants(turn)):
        request = row(tx, member.id)
        request.body = request.body.model_copy(update={"model": model})
        request.plan = request.plan and request.plan.model_copy(update={"model": model})
