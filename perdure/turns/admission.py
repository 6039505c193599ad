"""Accepting a turn, and pinning its plan. The bounds are checked in the transaction that adds it, so they hold across
processes."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from perdure.errors import Conflict, InvalidRequest
from perdure.store import batches, conversations, copies, journal, lists, transcript, turns, workers
from perdure.store.schema import ConversationRow, TurnRow
from perdure.store.transaction import Transaction, WorkflowStart
from perdure.store.turns import Route
from perdure.text import digest, headline
from perdure.turns import budget, queue, reach
from perdure.types.agents import GIVE_UP, SKILLS, USE_SKILL
from perdure.types.journal import Accepted
from perdure.types.messages import Message, Usage, attachments_of
from perdure.types.payloads import BeginReply, BeginRequest, Plan, ReportReply, StartingPoint, ToolRequest, TurnInput
from perdure.types.requests import Limits, TurnRequest, new_id
from perdure.types.steps import Step
from perdure.types.tenants import beside, local, tenant_of
from perdure.types.waits import child_id

Planner = Callable[[Transaction, TurnRequest], Plan | None]
"""Makes a request's plan, or returns None to leave that to a worker."""

_INHERITED = {"origin", "ephemeral", "metadata", "workspace", "approval", "for_end_user", "unattended", "replays"}


class UnknownAgent(InvalidRequest):
    """No worker has the agent."""


class IdInUse(Conflict):
    """A workflow was started with the id of another workflow's turn."""


@dataclass
class NeedsPrompt(Exception):
    """The plan needs a prompt that describes the project, which is too slow to make in a transaction."""

    plan: Plan


@dataclass(frozen=True)
class Admission:
    """Where new turns are to run, and who plans them."""

    route: Route
    planner: Planner


def leave_to_a_worker(tx: Transaction, request: TurnRequest) -> None:
    """Plan nothing, as a process with no worker must. But refuse at once an agent that no live worker has."""
    if request.origin and workers.here(tx.settings.home):
        return  # they will load the terminal's own agents
    found = workers.catalogues(tx, tx.settings.task_queue) if request.agent else []
    if found and not any(request.agent in each.agents for each in found) and (problem := found[0].lacks(request)):
        raise InvalidRequest(problem)


def accept(tx: Transaction, to: Admission, request: TurnRequest, history: Sequence[Message] = ()) -> TurnRow:
    """Add a caller's turn, or find it again by its id. `history` opens a new conversation with those messages."""
    request = reach.fixed(tx, request)
    asked = [
        request.model_dump(exclude_defaults=True, exclude={"origin", "unattended"}),
        [each.model_dump() for each in history],
    ]
    fingerprint = digest(json.dumps(asked, sort_keys=True))
    turn_id = request.turn_id and tx.reach.stored(request.turn_id)
    if turn_id and tx.lock("turn", turn_id) and (earlier := turns.find(tx, turn_id)):
        if earlier.fingerprint != fingerprint:
            raise Conflict(f"Turn {tx.quoted(turn_id)} exists with a different request. Choose another turn id.")
        return earlier
    id = tx.reach.stored(request.conversation_id or new_id())
    if history:
        conversations.check_free(tx, id)
    if (history or not request.conversation_id) and not request.ephemeral:
        conversations.create(tx, id, headline(history[0].content if history else request.message), request)
    request = request.model_copy(update={"conversation_id": id})
    turn = draft(tx, to.route, request)
    turn.fingerprint = fingerprint
    if history:
        head, tokens = transcript.append(tx, turn.tree, None, history), sum(each.tokens for each in history)
        turn.first_step = Step(head=head, context_tokens=tokens)
        transcript.keep_attachments(tx, turn.tree, attachments_of(history))
        if conversation := conversations.find(tx, id):
            conversation.head, conversation.context_tokens, conversation.revision = head, tokens, 1
    return admit(tx, turn, request, to.planner)


def carrying_on(tx: Transaction, old: TurnRow, conversation_id: str, **changes: object) -> TurnRequest:
    """Build the request of a turn that carries `old` on: a retry, a late message or a delegated task."""
    own = {"turn_id": None, "conversation_id": conversation_id, "batch_id": None}
    return turns.request(tx, old.id).model_copy(update=own | changes)


def same_retry(tx: Transaction, turn_id: str, changes: Mapping[str, object]) -> TurnRow | None:
    """Find the retry that an earlier request has made under the id that these changes ask for."""
    id = beside(turn_id, str(changes["turn_id"])) if "turn_id" in changes else None
    earlier = turns.find(tx, id) if id and tx.lock("turn", id) else None
    if earlier and earlier.retry_of != turn_id:
        raise Conflict(f"Turn {tx.quoted(earlier.id)} exists, and is no retry of this one. Choose another id.")
    return earlier


def retry(tx: Transaction, to: Admission, turn_id: str, changes: Mapping[str, object]) -> TurnRow:
    """Add a turn that goes on from where a failed one ended."""
    old, name = turns.get(tx, turn_id), tx.quoted(turn_id)
    if earlier := same_retry(tx, turn_id, changes):
        return earlier
    if old.status != "failed":
        raise Conflict(f"Turn {name} is {old.status}. Only a paused or failed turn can be retried.")
    if old.end_reason == "refused":
        raise Conflict(f"Turn {name} was refused, and that is final. Send its conversation a new message.")
    if old.ephemeral or old.parent_id or old.only_compacts:
        raise Conflict(f"Turn {name} is ephemeral, delegated or a compaction, so it has nothing to carry on.")
    if not lists.one(tx, turn_id).is_retryable:
        conversation = tx.quoted(old.conversation_id)
        raise Conflict(f"Conversation {conversation} has moved on since turn {name}. Send it a new message.")
    return carry_on(tx, to, old, changes)


def carry_on(
    tx: Transaction, to: Admission, old: TurnRow, changes: Mapping[str, object], *, bounded: bool = True
) -> TurnRow:
    """Add the next attempt at an ended turn's task. For a batch's item, it is now the one that counts."""
    request = carrying_on(tx, old, old.conversation_id, **changes, batch_id=old.batch_id)
    turn = draft(tx, to.route, request)
    turn.retry_of, turn.task = old.id, old.task
    turn.has_message = "message" in changes or (old.has_message and old.saved_revision is None)
    if old.batch_id and (batch := batches.find(tx, old.batch_id)) and (item := batches.of_turn(tx, old.id)):
        uncounted = old.usage if item.state == "open" else Usage()
        batches.change(tx, item, state="open", turn_id=turn.id, usage=item.usage + uncounted)
        if batch.status in ("completed", "failed"):
            batch.status, batch.ended_at = "running", None
        batch.usage += uncounted
        batches.save(tx, batch)
    return admit(tx, turn, request, to.planner, bounded=bounded)


def compact(tx: Transaction, to: Admission, conversation_id: str, into: str | None, origin: str | None) -> TurnRow:
    """Add a compaction as a turn of its own, so that it waits for its conversation and is durable."""
    conversation = conversations.get(tx, conversation_id)
    if into := into and beside(conversation_id, into):
        conversations.check_free(tx, into)
    request = TurnRequest(message="Compact the conversation", origin=origin)
    request, updated_at = request.model_copy(update={"conversation_id": conversation_id}), conversation.updated_at
    turn = draft(tx, to.route, request)
    turn.has_message, turn.only_compacts, turn.compact_into, conversation.updated_at = False, True, into, updated_at
    return admit(tx, turn, request, to.planner)


def delegate(
    tx: Transaction, parent: TurnRow, plan: Plan, order: ToolRequest, planner: Planner, task: str, agent: str | None
) -> None:
    """Add a child turn, which has a conversation of its own and runs in its parent's slot.

    It is the agent that the call names, or else a copy of its parent that gives a plain answer.
    """
    unshared = set(TurnRequest.model_fields) - _INHERITED
    if not agent:
        unshared = {"conversation_key", "attachments", "output_schema", "client_tools", "isolated", "until", "protect"}
    own = {name: TurnRequest.model_fields[name].get_default() for name in unshared - {"conversation_id"}}
    own |= {"message": task, "source": "tool", "agent": agent or plan.agent, "batch_id": parent.batch_id}
    request = carrying_on(tx, parent, beside(parent.id, new_id()), **own | {"turn_id": child_id("", order.call.key)})
    childs = _childs_plan(tx, plan, order, planner(tx, request) if agent else None)
    child = draft(tx, Route(parent.namespace_id, parent.task_queue), request)
    child.doubts, child.budget = parent.doubts, parent.budget
    child.parent_id, child.root_id, parent.children = parent.id, parent.root_id or parent.id, parent.children + 1
    if conversation := conversations.find(tx, child.conversation_id):
        conversation.parent_id = parent.conversation_id
    admit(tx, child, request, lambda *_: childs)
    queue.want_slot(tx, child, True, awake=True)


def draft(tx: Transaction, route: Route, request: TurnRequest) -> TurnRow:
    """Make the row for a request that names its conversation as the store does. `admit` adds it."""
    id = request.conversation_id or ""
    conversation = _conversation(tx, id, request)
    return TurnRow(
        id=beside(id, request.turn_id or new_id(request.message)),
        tenant=tenant_of(id),
        conversation_id=id,
        tree=conversation.tree if conversation else conversations.new_tree(id),
        title=headline(request.message),
        namespace_id=route.namespace_id,
        task_queue=route.task_queue,
        metadata=request.metadata,
        origin=request.origin,
        batch_id=request.batch_id,
        replay_of=request.replays.turn_id if request.replays else None,
        agent=request.agent or (conversation.agent if conversation else None),
        workspace=conversation.workspace if conversation else None,
        ephemeral=request.ephemeral,
        created_at=tx.now,
    )


def admit(tx: Transaction, turn: TurnRow, request: TurnRequest, planner: Planner, *, bounded: bool = True) -> TurnRow:
    """Queue a drafted turn, and have its workflow started. One that can run at once is spared its `begin`."""
    if bounded and not turn.parent_id:
        budget.check_new(tx, turn)
    request, begun = request.model_copy(update={"agent": turn.agent}), None
    with reach.hiding_the_deployment(tx):
        plan = planner(tx, request)
        if plan and bounded and not turn.parent_id:
            budget.check_priced(tx, turn, plan.unpriced)
    ahead = queue.join(tx, turn, request)
    if turn.place == "behind":
        transcript.keep_attachments(tx, turn.tree, request.attachments)
    if plan:
        _pin(tx, turn, plan)
    else:
        turn.budget = tx.settings.max_daily_cost_per_tenant or None
    if turn.place == "running" and not turn.follows and (start := starting_point(tx, turn)):
        turn.status, standing = "running", ReportReply(has_slot=True, start=start)
        begun = BeginReply(conversation_id=turn.conversation_id, steering=[], standing=standing, counts_pauses=True)
    turns.insert(tx, tx.add(turn), request)
    journal.append(tx, turn.id, Accepted(conversation_id=turn.conversation_id))
    if turn.place == "ready":
        queue.grant(tx, turn.task_queue, awake=turn.id)
    if bounded and turn.place in turns.PENDING:
        queue.take_seat(tx, turn, ahead)
    if turn.parent_id is None:  # or else its parent starts it
        tx.starts.append(WorkflowStart(turn.id, turn.task_queue, TurnInput.preview(request, begun)))
    return turn


def start_again(tx: Transaction, turn_id: str) -> None:
    """Have a workflow started for an accepted turn that never got one."""
    if (turn := turns.get(tx, turn_id)).end_reason is None:
        tx.starts.append(WorkflowStart(turn.id, turn.task_queue, TurnInput.preview(turns.request(tx, turn.id))))


def begin(tx: Transaction, to: Admission, turn_id: str, order: BeginRequest, prompt: str | None) -> TurnRow:
    """Mark the turn as begun, and pin its plan. A workflow that was started from outside has its turn accepted."""
    is_new = not order.accepted and turns.find(tx, turn_id) is None
    if is_new:
        fields = order.input.model_dump(include=set(TurnRequest.model_fields)) | {"turn_id": local(turn_id)}
        if unknown := order.input.model_extra:
            raise InvalidRequest(f"The input has a field that perdure does not know: {headline(', '.join(unknown))}.")
        accept(tx, to, TurnRequest.model_validate(fields))
        tx.starts.clear()
    turn = turns.get(tx, turn_id)
    is_taken_over = turn.execution is None and not (is_new or order.accepted) and turns.checkpoint(tx, turn_id)
    if not (is_new or order.accepted or is_taken_over or turn.execution == order.execution):
        raise IdInUse(f"There is already a turn {turn_id!r}. Start the workflow with an id that has not been used.")
    turns.live(tx, turn_id).execution = order.execution
    plan = turns.plan(tx, turn) or to.planner(tx, carrying_on(tx, turn, turn.conversation_id))
    if plan and not (turn.plan or turn.parent_id):
        budget.check_priced(tx, turn, plan.unpriced)
    if plan and (plan.describes_project or not turn.plan):
        plan = _pin(tx, turn, plan, prompt)
    if plan and plan.describes_project:
        raise NeedsPrompt(plan)
    return turn


def starting_point(tx: Transaction, turn: TurnRow) -> StartingPoint | None:
    """Mark a turn that has its slot as started, and say where from. None if its plan is not yet whole."""
    plan = turns.plan(tx, turn)
    if plan is None or plan.describes_project or turn.first_step is None:
        return None
    if plan != (placed := _placed(tx, turn, plan)):
        turns.pin(tx, turn, placed)
    turn.started_at = turn.started_at or tx.now
    return StartingPoint(
        plan=turn.plan or "",
        model=plan.model,
        limits=plan.limits,
        only_compacts=turn.only_compacts,
        step=turn.first_step,
        has_check=(plan.has_check and not turn.only_compacts) or None,
        has_hooks=bool(plan.hooks) or None,
    )


def change_model(tx: Transaction, turn_id: str, model: str) -> None:
    """Record another model for whoever asks about the turn, and for those that follow. A signal tells its workflow."""
    for member in turns.family(tx, turns.live(tx, turn_id)):
        member.model = model
        tx.save(member, request=turns.request(tx, member.id).model_copy(update={"model": model}))


def cache_scope(conversation: ConversationRow) -> str:
    """Return the routing key that lets a provider keep this conversation on one warm cache."""
    if conversation.source == "tool" or conversation.is_fork:
        return _own_scope(conversation.id)
    if conversation.key_hash:
        return f"gwk_{conversation.key_hash}"
    return _own_scope(conversation.lineage or conversation.id)


def _own_scope(id: str) -> str:
    """A provider is not told a tenant's name."""
    return digest(id) if tenant_of(id) else id


def _pin(tx: Transaction, turn: TurnRow, plan: Plan, prompt: str | None = None) -> Plan:
    """A conversation keeps the workspace of its first turn, and its first description of the project."""
    if conversation := conversations.find(tx, turn.conversation_id):
        prompt = conversation.project_prompt or prompt
        if not (conversation.workspace or turn.ephemeral):
            conversation.workspace, conversation.copy_id = plan.workspace, conversation.copy_id or plan.copy_id
        if conversation.workspace:
            plan = plan.model_copy(update={"workspace": conversation.workspace, "copy_id": conversation.copy_id})
        if plan.describes_project and not turn.ephemeral:
            conversation.project_prompt = prompt
    if plan.describes_project and prompt is not None:
        tools = [name for name in plan.tools if name != USE_SKILL or SKILLS in prompt]
        specs = {name: spec for name, spec in plan.specs.items() if name in tools}
        described = {"system_prompt": prompt, "describes_project": False, "tools": tools, "specs": specs}
        plan = plan.model_copy(update=described)
    if plan.mcp_instructions and (before := turns.plan_before(tx, turn)) and before.tools == plan.tools:
        # A server may word them anew for each connection, which would cost the provider's cache.
        plan = plan.model_copy(update={"mcp_instructions": before.mcp_instructions or plan.mcp_instructions})
    turns.pin(tx, turn, plan := _placed(tx, turn, plan))
    return plan


def _placed(tx: Transaction, turn: TurnRow, plan: Plan) -> Plan:
    """Add what follows from the turn's conversation. It can change until the turn has taken that."""
    conversation = None if turn.ephemeral else conversations.find(tx, turn.conversation_id)
    scope = cache_scope(conversation) if conversation else _own_scope(turn.conversation_id)
    where = {"conversation_id": turn.conversation_id, "tree": turn.tree, "cache_scope": scope, "task": turn.task}
    return plan.model_copy(update=where)


def _conversation(tx: Transaction, id: str, request: TurnRequest) -> ConversationRow | None:
    conversation, name = conversations.find(tx, id), tx.quoted(id)
    is_to_isolate = request.isolated and not (conversation and conversation.copy_id)
    if is_to_isolate and request.ephemeral:
        raise InvalidRequest("isolated: an ephemeral turn saves nothing, so it cannot have a private copy.")
    if is_to_isolate and conversation and conversation.workspace:
        raise Conflict(f"Conversation {name} already works in the workspace itself. Isolate a new one.")
    if conversation and conversation.copy_id:
        copies.usable(tx, conversation.copy_id)
    if request.ephemeral:
        return conversation
    conversation = conversation or conversations.create(tx, id, headline(request.message), request)
    if conversation.continued_in:
        raise Conflict(f"Conversation {name} was compacted into {tx.quoted(conversation.continued_in)}. Go on there.")
    if is_to_isolate:
        conversation.copy_id = copies.create(tx)
    conversation.agent, conversation.updated_at = request.agent or conversation.agent, tx.now
    if request.conversation_key and not conversation.key_hash and not conversation.is_fork:
        tenant = filter(None, [conversation.tenant])
        conversation.key_hash = digest(conversation.source, request.conversation_key, *tenant)
    return conversation


def _childs_plan(tx: Transaction, parents: Plan, order: ToolRequest, agents: Plan | None) -> Plan:
    assert order.limits
    limits, depth = order.limits, parents.depth + 1
    if agents:
        shares = {name: (getattr(limits, name), getattr(agents.limits, name)) for name in Limits.SHARED}
        least = {name: min(filter(None, two), default=0) for name, two in shares.items()}
        limits = agents.limits.model_copy(update=least)
        inherited = parents.model_dump(include={"workspace", "approval", "allow", "deny", "copy_id", "setup"})
        plan = agents.model_copy(update=inherited | {"sandbox": parents.sandbox or agents.sandbox})
    else:
        own = [name for name in parents.tools if name not in parents.declared]
        plan = parents.model_copy(update={"model": order.model, "tools": own, "output_schema": None})
    tools = [name for name in plan.tools if name != "delegate" or depth < tx.settings.max_depth]
    # Its parent's hooks bind it, and its parent's check judges its work.
    hooks = parents.hooks_on("message", "before_tool", "after_tool", *["system_prompt"] * (not agents))
    hooks += [hook for hook in (agents.hooks if agents else ()) if hook.agent and hook not in hooks]
    plan = plan.model_copy(update={"hooks": hooks, "until": None, "protect": []})
    tools = [name for name in tools if name != GIVE_UP or name not in plan.declared or plan.has_check]
    return plan.model_copy(update={"tools": tools, "depth": depth, "limits": limits})
