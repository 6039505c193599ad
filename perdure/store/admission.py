"""Accepting a turn. The bounds are checked in the transaction that adds it, so they hold across processes."""

import json
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from sqlalchemy import func, select

from perdure.errors import Conflict, QueueFull
from perdure.store import conversations, line, log, requests, transcript
from perdure.store.rows import Prepared
from perdure.store.schema import ConversationRow, RequestRow, TurnRow
from perdure.store.transaction import Transaction
from perdure.text import digest, headline
from perdure.types.events import Event
from perdure.types.messages import Message
from perdure.types.payloads import Beginning, Plan, Progress, TurnInput
from perdure.types.turns import TurnRequest, new_id

CHECK_AFTER = 5
"""Seconds between the sweeper's questions about one turn."""
_LAST_NUMBER = Prepared(select(func.max(TurnRow.number)))

Planner = Callable[[TurnRequest], Plan]


@dataclass(frozen=True)
class Route:
    """Where a turn's workflow runs. A namespace's id is unique across clusters."""

    namespace_id: str
    task_queue: str


def accept(
    tx: Transaction,
    route: Route,
    request: TurnRequest,
    planner: Planner | None = None,
    history: Sequence[Message] = (),
) -> TurnRow:
    """Add a caller's turn, or find it again by its id. `history` opens a new conversation with those messages."""
    tx.lock_line()
    asked = json.dumps(
        [request.model_dump(exclude_defaults=True), [each.model_dump() for each in history]], sort_keys=True
    )
    if request.turn_id and (earlier := tx.db.get(RequestRow, request.turn_id)):
        if earlier.digest != digest(asked):
            raise Conflict(f"Turn {request.turn_id!r} exists with a different request. Choose another turn id.")
        return tx.turn(request.turn_id)
    if history:
        conversation_id = request.conversation_id or new_id()
        request = request.model_copy(update={"conversation_id": conversation_id})
        title = headline(history[0].content)
        conversation = conversations.create(tx, conversation_id, title=title, source=request.source, revision=1)
        conversation.head = transcript.append(tx, conversation.family, None, history)
        conversation.context_tokens = sum(len(each.content) for each in history) // 4
    return add(tx, route, request, planner(request) if planner else None, fingerprint=digest(asked))


def begin(tx: Transaction, route: Route, turn_id: str, request: TurnRequest, planner: Planner) -> Beginning:
    """A workflow has started. Accept its turn if it was started from outside, pin its plan, and claim a slot."""
    tx.lock_line()
    if tx.db.get(TurnRow, turn_id) is None:
        accept(tx, route, request.model_copy(update={"turn_id": turn_id}), planner)
        tx.to_start.clear()
    turn = tx.live_turn(turn_id)
    if not requests.is_pinned(tx, turn_id):
        requests.pin(tx, turn, planner(requests.body(tx, turn_id)))
    limits = requests.plan(tx, turn_id).limits
    has_slot = line.claim(tx, turn_id)
    progress = Progress(
        conversation_id=turn.conversation_id,
        limits=limits,
        only_compacts=turn.only_compacts,
        window=limits.context_tokens,
        context_tokens=turn.context_tokens,
    )
    return Beginning(progress=progress, has_slot=has_slot)


def retry(
    tx: Transaction, route: Route, turn_id: str, changes: Mapping[str, object], planner: Planner | None
) -> TurnRow:
    """A new turn that carries on from where a failed one ended."""
    tx.lock_line()
    old = tx.turn(turn_id)
    if old.status != "failed":
        raise Conflict(f"Turn {turn_id!r} is {old.status}. Only a paused or failed turn can be retried.")
    if old.ephemeral or old.parent_id or old.only_compacts:
        raise Conflict(f"Turn {turn_id!r} is ephemeral, delegated or a compaction, so it has nothing to carry on.")
    conversation = conversations.row(tx, old.conversation_id)
    saved = old.saved_revision is not None
    later = select(TurnRow.id).where(TurnRow.conversation_id == conversation.id, TurnRow.retry_of == turn_id)
    if tx.db.value(later) or (
        saved and (conversation.revision != old.saved_revision or line.live_turns(tx, conversation.id))
    ):
        raise Conflict(f"Conversation {conversation.id!r} has moved on since turn {turn_id!r}. Send it a new message.")
    here = {"turn_id": None, "conversation_id": conversation.id}  # a compaction or a lost swap may have moved it
    request = requests.body(tx, turn_id).model_copy(update={**changes, **here})
    plan = planner(request) if planner else None
    turn = add(tx, route, request, plan, retry_of=turn_id, has_message=old.has_message and not saved)
    turn.task = turn.task or old.task
    return turn


def compact(tx: Transaction, route: Route, conversation_id: str, into: str | None, planner: Planner | None) -> TurnRow:
    """A compaction on request is a turn of its own, so that it waits in the conversation's line and is durable."""
    tx.lock_line()
    conversations.row(tx, conversation_id)
    if into and tx.db.get(ConversationRow, into):
        raise Conflict(f"There is already a conversation {into!r}. Choose another id to continue in.")
    request = TurnRequest(message="Compact the conversation", conversation_id=conversation_id)
    turn = add(tx, route, request, planner(request) if planner else None, has_message=False)
    turn.only_compacts, turn.compact_into = True, into
    return turn


def add(
    tx: Transaction,
    route: Route,
    request: TurnRequest,
    plan: Plan | None,
    *,
    fingerprint: str = "",
    has_message: bool = True,
    retry_of: str | None = None,
    parent: TurnRow | None = None,
    bounded: bool = True,
) -> TurnRow:
    """Put a turn in line. If the line is full, the transaction is undone and leaves no trace."""
    conversation_id = request.conversation_id or new_id()
    request = request.model_copy(update={"conversation_id": conversation_id})
    conversation = _conversation(tx, conversation_id, request, parent)
    ahead = line.live_turns(tx, conversation_id) if conversation and not request.ephemeral else []
    turn = TurnRow(
        id=request.turn_id or new_id(request.message),
        number=(tx.db.value(_LAST_NUMBER) or 0) + 1,
        conversation_id=conversation_id,
        family=conversation.family if conversation else secrets.token_hex(16),
        title=headline(request.message),
        namespace_id=route.namespace_id,
        task_queue=route.task_queue,
        ephemeral=request.ephemeral,
        has_message=has_message,
        retry_of=retry_of,
        parent_id=parent.id if parent else None,
        root_id=(parent.root_id or parent.id) if parent else None,
        place="behind",
        check_at=time.time() + CHECK_AFTER,
    )
    log.append(tx, turn, Event(type="RUN_STARTED", thread_id=conversation_id, run_id=turn.id))
    if not ahead:
        line.take_conversation(tx, turn, conversation, request.message)
    tx.db.add(turn)
    requests.add(tx, turn, request, fingerprint)
    if plan:
        requests.pin(tx, turn, plan)
    if parent is None:
        line.grant(tx)
        tx.to_start.append((turn, TurnInput.preview(request)))
    if bounded and turn.place in line.PENDING:
        _check_bounds(tx, conversation_id, behind=len(ahead))
    return turn


def _conversation(tx: Transaction, id: str, request: TurnRequest, parent: TurnRow | None) -> ConversationRow | None:
    conversation = tx.db.get(ConversationRow, id)
    if request.ephemeral:
        return conversation
    if conversation is None:
        conversation = conversations.create(tx, id, title=headline(request.message), source=request.source)
        conversation.parent_id = parent.conversation_id if parent else None
    if conversation.continued_in:
        raise Conflict(f"Conversation {id!r} was compacted into {conversation.continued_in!r}. Go on there.")
    conversations.declare_key(conversation, request.conversation_key)
    return conversation


def _check_bounds(tx: Transaction, conversation_id: str, behind: int) -> None:
    bound = tx.settings.max_pending
    if line.count(tx, *line.PENDING) > bound:
        raise QueueFull(f"{bound} turns are already waiting. Try again shortly, or raise PERDURE_MAX_PENDING.")
    if behind > bound // 2:
        raise QueueFull(
            f"{behind - 1} turns are already waiting for conversation {conversation_id!r}, which is its share of the "
            "queue. Try again when its current turn has ended."
        )
