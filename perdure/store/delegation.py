"""`delegate`: a child turn with a conversation of its own, which runs in its parent's slot."""

from perdure.store import admission, conversations, queue, receipts, requests, waits
from perdure.store.admission import Planner
from perdure.store.schema import TurnRow
from perdure.store.transaction import Transaction
from perdure.text import cut
from perdure.types.payloads import Plan, ToolOrder
from perdure.types.steps import CallResult
from perdure.types.tenants import beside, local
from perdure.types.turns import TurnRequest, new_id
from perdure.types.waits import Resolution, child_id

_INHERITED = {"origin", "ephemeral", "metadata", "workspace", "approval", "for_end_user"}


def accept(
    tx: Transaction, parent: TurnRow, plan: Plan, order: ToolOrder, planner: Planner, task: str, agent: str | None
) -> None:
    """The child is the agent that the call names, or else a copy of its parent that gives a plain answer."""
    asked = requests.row(tx, parent.id).body
    ids = {"turn_id": child_id(parent.id, order.call.key), "conversation_id": beside(parent.id, new_id())}
    own = {**ids, "source": "tool", "agent": agent, "isolated": False}  # its plan has its parent's copy
    if agent:
        request = TurnRequest(message=task, **asked.model_dump(include=_INHERITED)).model_copy(update=own)
    else:
        unshared: dict[str, object] = {
            "conversation_key": None,
            "attachments": [],
            "output_schema": None,
            "client_tools": [],
        }
        request = asked.model_copy(update=own | unshared | {"message": task, "agent": plan.agent})
    childs = _plan(tx, plan, order, planner(tx, request) if agent else None)
    route, root_id = admission.Route(parent.namespace_id, parent.task_queue), parent.root_id or parent.id
    parent.children += 1
    child = admission.add(tx, route, request, lambda *_: childs, parent_id=parent.id, root_id=root_id)
    if conversation := conversations.find(tx, child.conversation_id):
        conversation.parent_id = parent.conversation_id
    queue.want_slot(tx, child, True, awake=True)


def _plan(tx: Transaction, parents: Plan, order: ToolOrder, agents: Plan | None) -> Plan:
    assert order.limits
    limits, depth = order.limits, parents.depth + 1
    if agents:
        shares = {name: (getattr(limits, name), getattr(agents.limits, name)) for name in ("max_tokens", "max_cost")}
        limits = agents.limits.model_copy(
            update={name: min(filter(None, two), default=0) for name, two in shares.items()}
        )
        inherited = parents.model_dump(include={"workspace", "approval", "allow", "deny", "copy_id"})
        plan = agents.model_copy(update=inherited | {"sandbox": parents.sandbox or agents.sandbox})
    else:
        own = [name for name in parents.tools if name not in parents.declared]
        plan = parents.model_copy(update={"model": order.model, "tools": own, "output_schema": None})
    tools = [name for name in plan.tools if name != "delegate" or depth < tx.settings.max_depth]
    return plan.model_copy(update={"tools": tools, "depth": depth, "limits": limits})


def report(tx: Transaction, child: TurnRow, parent: TurnRow) -> None:
    """Give the parent an ended child's answer and usage."""
    if child.end_reason == "completed":
        answer = cut(child.answer or "", 30_000, f"Conversation {local(child.conversation_id)} has it all.")
        result = CallResult(content=answer, usage=child.usage)
    else:
        told = f"The delegated task was interrupted: it ended as {child.end_reason}. {child.error or ''}".strip()
        result = CallResult(
            content=told, outcome="interrupted" if child.end_reason == "stopped" else "error", usage=child.usage
        )
    call = next(call for call in receipts.catch_up(tx, parent).calls if child_id(parent.id, call.key) == child.id)
    parent.usage += child.usage
    waits.answer(tx, parent, Resolution(key=call.key, result=receipts.record(tx, parent.id, call, result)))
