"""Accepting a turn. The bounds are checked in the transaction that adds it, so they hold across processes."""

import json
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import and_, exists, select
from sqlalchemy.orm import aliased

from perdure.errors import Conflict, InvalidRequest
from perdure.store import attachments, conversations, copies, log, queue, requests, transcript, usage
from perdure.store.schema import ConversationRow, QueueRow, RequestRow, TurnRow
from perdure.store.transaction import Transaction
from perdure.text import digest, headline
from perdure.types.events import Event
from perdure.types.messages import Message
from perdure.types.payloads import Begin, Plan, TurnInput
from perdure.types.steps import Step
from perdure.types.tenants import beside, tenant_of, within
from perdure.types.turns import TurnRequest, new_id

Planner = Callable[[Transaction, TurnRequest], Plan | None]
"""It gives None where planning is left to a worker."""

_later = aliased(TurnRow)
RETRYABLE = and_(
    TurnRow.status == "failed",
    ~TurnRow.ephemeral,
    ~TurnRow.only_compacts,
    TurnRow.parent_id.is_(None),
    ~exists().where(_later.conversation_id == TurnRow.conversation_id, _later.retry_of == TurnRow.id),
    TurnRow.saved_revision.is_(None)
    | and_(
        exists().where(
            ConversationRow.id == TurnRow.conversation_id, ConversationRow.revision == TurnRow.saved_revision
        ),
        ~exists().where(QueueRow.conversation_id == TurnRow.conversation_id),
    ),
)
"""A failed turn that has had no retry, and whose conversation has not moved on from what it saved."""


class UnknownAgent(InvalidRequest):
    """No worker has the agent."""


class IdInUse(Conflict):
    """A workflow was started with the id of another workflow's turn."""


@dataclass(frozen=True)
class Route:
    """Where a turn's workflow runs. A namespace's id is unique across clusters."""

    namespace_id: str
    task_queue: str


def accept(
    tx: Transaction,
    route: Route,
    request: TurnRequest,
    planner: Planner,
    history: Sequence[Message] = (),
) -> TurnRow:
    """Add a caller's turn, or find it again by its id. `history` opens a new conversation with those messages."""
    asked = [request.model_dump(exclude_defaults=True, exclude={"origin"}), [each.model_dump() for each in history]]
    fingerprint = digest(json.dumps(asked, sort_keys=True))
    turn_id = request.turn_id and within(tx.tenant, request.turn_id)
    if turn_id and tx.lock("turn", turn_id) and (earlier := tx.get(RequestRow, turn_id)):
        if earlier.digest != fingerprint:
            raise Conflict(f"Turn {turn_id!r} exists with a different request. Choose another turn id.")
        return tx.turn(turn_id)
    conversation_id = within(tx.tenant, request.conversation_id or new_id())
    request = request.model_copy(update={"conversation_id": conversation_id})
    if not history:
        return add(tx, route, request, planner, fingerprint=fingerprint)
    if conversations.find(tx, conversation_id):
        raise Conflict(f"There is already a conversation {conversation_id!r}. Choose another id.")
    tree = conversations.new_tree(conversation_id)
    earlier_step = Step(
        head=transcript.append(tx, tree, None, history), context_tokens=sum(each.tokens for each in history)
    )
    attachments.keep(tx, tree, attachments.of(history))
    if not request.ephemeral:
        opened = {"title": headline(history[0].content), "source": request.source, "revision": 1, "tree": tree}
        conversations.create(
            tx, conversation_id, **opened, **earlier_step.model_dump(include={"head", "context_tokens"})
        )
    return add(tx, route, request, planner, fingerprint=fingerprint, tree=tree, first_step=earlier_step)


def begin(tx: Transaction, route: Route, turn_id: str, order: Begin, planner: Planner) -> TurnRow:
    """A workflow has started. Accept its turn if it was started from outside, and pin its plan."""
    is_new = not order.accepted and tx.db.get(TurnRow, turn_id) is None
    if is_new:
        fields = order.input.model_dump(include=set(TurnRequest.model_fields)) | {"turn_id": turn_id}
        accept(tx, route, TurnRequest.model_validate(fields), planner)
        tx.to_start.clear()
    turn, request = tx.turn(turn_id), requests.row(tx, turn_id)
    is_taken_over = request.taken_over is not None and turn.execution is None
    if not (is_new or order.accepted or is_taken_over or turn.execution == order.execution):
        raise IdInUse(f"There is already a turn {turn_id!r}. Start the workflow with an id that has not been used.")
    tx.live_turn(turn_id).execution = order.execution
    if request.plan is None and (
        plan := planner(tx, request.body.model_copy(update={"conversation_id": turn.conversation_id}))
    ):
        requests.pin(tx, turn, request, plan)
    return turn


def is_retryable(tx: Transaction, turn: TurnRow) -> bool:
    return turn.status == "failed" and bool(tx.db.scalar(select(TurnRow.id).where(TurnRow.id == turn.id, RETRYABLE)))


def retry(tx: Transaction, route: Route, turn_id: str, changes: Mapping[str, object], planner: Planner) -> TurnRow:
    """A new turn that carries on from where a failed one ended."""
    old = tx.turn(turn_id)
    if old.status != "failed":
        raise Conflict(f"Turn {turn_id!r} is {old.status}. Only a paused or failed turn can be retried.")
    if old.ephemeral or old.parent_id or old.only_compacts:
        raise Conflict(f"Turn {turn_id!r} is ephemeral, delegated or a compaction, so it has nothing to carry on.")
    conversation = conversations.row(tx, old.conversation_id)
    saved = old.saved_revision is not None
    if not is_retryable(tx, old):
        raise Conflict(f"Conversation {conversation.id!r} has moved on since turn {turn_id!r}. Send it a new message.")
    here = {"turn_id": None, "conversation_id": conversation.id}  # a compaction or a lost swap may have moved it
    request = requests.row(tx, turn_id).body.model_copy(update={**changes, **here})
    return add(tx, route, request, planner, retry_of=turn_id, has_message=old.has_message and not saved, task=old.task)


def compact(
    tx: Transaction, route: Route, conversation_id: str, into: str | None, planner: Planner, origin: str | None
) -> TurnRow:
    """A compaction on request is a turn of its own, so that it waits for its conversation and is durable."""
    conversations.row(tx, conversation_id)
    into = into and beside(conversation_id, into)
    if into and tx.get(ConversationRow, into):
        raise Conflict(f"There is already a conversation {into!r}. Choose another id to continue in.")
    request = TurnRequest(message="Compact the conversation", origin=origin)
    request = request.model_copy(update={"conversation_id": conversation_id})
    return add(tx, route, request, planner, has_message=False, only_compacts=True, compact_into=into)


def add(
    tx: Transaction,
    route: Route,
    request: TurnRequest,
    planner: Planner,
    *,
    fingerprint: str = "",
    bounded: bool = True,
    **columns: Any,
) -> TurnRow:
    """The request names its conversation as the store does, and so its tenant."""
    conversation_id = request.conversation_id or ""
    if bounded and (tenant := tenant_of(conversation_id)) and "parent_id" not in columns:
        usage.check_budget(tx, tenant)
    conversation = _conversation(tx, conversation_id, request)
    if conversation and not (request.ephemeral or columns.get("only_compacts")):
        conversation.updated_at = time.time()
    request = request.model_copy(update={"agent": request.agent or (conversation.agent if conversation else None)})
    tree = conversation.tree if conversation else conversations.new_tree(conversation_id)
    turn = TurnRow(
        id=beside(conversation_id, request.turn_id or new_id(request.message)),
        number=tx.next_number(TurnRow),
        tenant=tenant_of(conversation_id),
        conversation_id=conversation_id,
        title=headline(request.message),
        namespace_id=route.namespace_id,
        task_queue=route.task_queue,
        agent=request.agent,
        ephemeral=request.ephemeral,
        **{"has_message": True, "tree": tree, **columns},
    )
    tx.db.add(turn)
    attachments.keep(tx, turn.tree, request.attachments)
    log.append(tx, turn.id, Event(type="RUN_STARTED", thread_id=conversation_id, run_id=turn.id))
    stored = requests.add(tx, turn, request, fingerprint)
    if plan := planner(tx, request):
        requests.pin(tx, turn, stored, plan)
    queue.join(tx, turn, bounded=bounded)
    if turn.parent_id is None:  # or else its parent starts it
        tx.to_start.append((turn, TurnInput.preview(request)))
    return turn


def _conversation(tx: Transaction, id: str, request: TurnRequest) -> ConversationRow | None:
    conversation = conversations.find(tx, id)
    is_to_isolate = request.isolated and not (conversation and conversation.copy_id)
    if is_to_isolate and request.ephemeral:
        raise InvalidRequest("isolated: an ephemeral turn saves nothing, so it cannot have a private copy.")
    if is_to_isolate and conversation and conversation.workspace:
        raise Conflict(f"Conversation {id!r} already works in the workspace itself. Isolate a new one.")
    if request.ephemeral:
        return conversation
    conversation = conversation or conversations.create(tx, id, title=headline(request.message), source=request.source)
    if conversation.continued_in:
        raise Conflict(f"Conversation {id!r} was compacted into {conversation.continued_in!r}. Go on there.")
    if is_to_isolate:
        conversation.copy_id = copies.create(tx)
    conversation.agent = request.agent or conversation.agent
    if request.conversation_key and not conversation.key_hash and not conversation.is_fork:
        conversation.key_hash = digest(
            conversation.source, request.conversation_key, *filter(None, [conversation.tenant])
        )
    return conversation
