"""`delegate`: a child turn with a conversation of its own, which runs in its parent's slot."""

from perdure.store import admission, conversations, queue, receipts, requests, waits
from perdure.store.schema import TurnRow
from perdure.store.transaction import Transaction
from perdure.text import cut
from perdure.types.payloads import Plan, ToolOrder
from perdure.types.steps import CallResult
from perdure.types.turns import new_id
from perdure.types.waits import Resolution, child_id


def accept(tx: Transaction, parent: TurnRow, plan: Plan, order: ToolOrder, task: str) -> None:
    depth = plan.depth + 1
    tools = [name for name in plan.tools if name != "delegate" or depth < tx.settings.max_depth]
    plan = plan.model_copy(update={"tools": tools, "depth": depth, "model": order.model, "limits": order.limits})
    own = {"message": task, "turn_id": child_id(order.call.key), "conversation_id": new_id(), "source": "tool"}
    request = requests.row(tx, parent.id).body.model_copy(update=own | {"conversation_key": None, "attachments": []})
    route, root_id = admission.Route(parent.namespace_id, parent.task_queue), parent.root_id or parent.id
    parent.children += 1
    child = admission.add(tx, route, request, plan, parent_id=parent.id, root_id=root_id)
    if conversation := conversations.find(tx, child.conversation_id):
        conversation.parent_id = parent.conversation_id
    queue.want_slot(tx, child, True, awake=True)


def report(tx: Transaction, child: TurnRow, parent: TurnRow) -> None:
    """Give the parent an ended child's answer and usage."""
    if child.end_reason == "completed":
        answer = cut(child.answer or "", 30_000, f"Conversation {child.conversation_id} has it all.")
        result = CallResult(content=answer, usage=child.usage)
    else:
        told = f"The delegated task was interrupted: it ended as {child.end_reason}. {child.error or ''}".strip()
        result = CallResult(
            content=told, outcome="interrupted" if child.end_reason == "stopped" else "error", usage=child.usage
        )
    call = next(call for call in receipts.catch_up(tx, parent).calls if child_id(call.key) == child.id)
    parent.usage += child.usage
    waits.answer(tx, parent, Resolution(key=call.key, result=receipts.record(tx, parent.id, call, result)))
