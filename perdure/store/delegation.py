"""`delegate`: a child turn with a conversation of its own, which runs in its parent's slot."""

import json

from perdure.store import admission, line, receipts, requests
from perdure.store.schema import ReceiptRow, TurnRow
from perdure.store.transaction import Transaction
from perdure.text import cut
from perdure.types.messages import ToolResult
from perdure.types.payloads import CallResult, Child, TurnInput
from perdure.types.turns import new_id


def delegate(tx: Transaction, turn_id: str, key: str) -> CallResult | Child:
    """The call's result if it has one. Otherwise the child that will give it one, accepted on the first asking."""
    tx.lock_line()
    parent, receipt = tx.live_turn(turn_id), tx.db.one(ReceiptRow, key)
    if result := receipts.decided(tx, parent, receipt):
        return result
    task = json.loads(receipt.arguments)["task"]
    child_id = child_of(key)
    if receipt.started_at is None:
        if parent.children >= tx.settings.max_children:
            refusal = f"A turn may delegate at most {tx.settings.max_children} tasks. Do the rest yourself."
            return receipts.record(tx, parent, receipt, ToolResult(content=refusal, outcome="error"))
        _accept(tx, parent, child_id, task)
        receipts.mark_started(tx, parent, receipt, turnId=child_id)
    return Child(id=child_id, input=TurnInput.preview(requests.body(tx, child_id)))


def report(tx: Transaction, child: TurnRow) -> None:
    """Give the parent an ended child's answer and usage."""
    parent, receipt = tx.turn(child.parent_id or ""), tx.db.one(ReceiptRow, child.id.removeprefix(child_of("")))
    parent.spend(child.usage)
    if child.end_reason == "completed":
        result = ToolResult(
            content=cut(child.answer or "", 30_000, f"Conversation {child.conversation_id} has it all.")
        )
    else:
        told = f"The delegated task was interrupted: it ended as {child.end_reason}. {child.error or ''}".strip()
        result = ToolResult(content=told, outcome="interrupted" if child.end_reason == "stopped" else "error")
    receipts.record(tx, parent, receipt, result)


def child_of(key: str) -> str:
    return f"delegate-{key}"


def _accept(tx: Transaction, parent: TurnRow, child_id: str, task: str) -> None:
    plan = requests.plan(tx, parent.id)
    depth, ancestor = 1, parent
    while ancestor.parent_id:
        depth, ancestor = depth + 1, tx.turn(ancestor.parent_id)
    tools = [name for name in plan.tools if name != "delegate" or depth < tx.settings.max_depth]
    tokens_left = max(plan.limits.max_tokens - parent.usage.total, 1) if plan.limits.max_tokens else 0
    plan = plan.model_copy(
        update={"tools": tools, "limits": plan.limits.model_copy(update={"max_tokens": tokens_left})}
    )
    own = {
        "message": task,
        "turn_id": child_id,
        "conversation_id": new_id(),
        "conversation_key": None,
        "source": "tool",
    }
    request = requests.body(tx, parent.id).model_copy(update=own)
    parent.children += 1
    admission.add(tx, admission.Route(parent.namespace_id, parent.task_queue), request, plan, parent=parent)
    line.review(tx, tx.root(parent))
