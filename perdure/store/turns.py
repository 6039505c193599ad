"""The rows of turns: finding and locking them, their requests and plans, the queue's statements, and lists."""

import functools
import itertools
import threading
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any, Literal, NamedTuple

from cachetools import LRUCache
from pydantic import JsonValue
from sqlalchemy import ColumnElement, Select, and_, bindparam, delete, exists, func, or_, select, update

from perdure.errors import Conflict, NotFound
from perdure.store import conversations, schema, transcript, usage
from perdure.store.schema import Place, TurnRow, turns
from perdure.store.transaction import Transaction, columns
from perdure.types.payloads import Plan
from perdure.types.requests import TurnRequest
from perdure.types.tenants import local

PENDING: tuple[Place, ...] = ("behind", "ready")
CHECK_AFTER = 5
"""Seconds between the sweep's questions about one turn."""
IDLE_CHECKS_A_SECOND, CHECK_IDLE_WITHIN = 20, 600
"""The more turns wait with no slot, the less often each is asked after, so that they do not slow those that run."""

Bound = Literal["slot", "seat", "tenant_slot", "tenant_seat"]

_t = turns.c
_UNENDED = ("queued", "running", "waiting", "paused")
_plans, _plans_lock = LRUCache[str, Plan](1024), threading.Lock()
"""By hash, so none is ever stale."""


class Sealed(Conflict):
    """The turn has ended."""


class Route(NamedTuple):
    """Where a turn's workflow runs. A namespace's id is unique across clusters."""

    namespace_id: str
    task_queue: str


class Queue(NamedTuple):
    """How things stand for a turn that joins or leaves the queue."""

    in_line: int
    """The live turns of its conversation."""
    someone_waits: bool
    next_round: int


def _at(*places: Place) -> ColumnElement[bool]:
    return or_(*(_t.place == place for place in places))


def _locking(query: Select[*tuple[Any, ...]], *, skip: bool = False) -> Select[*tuple[Any, ...]]:
    return query.with_for_update(of=turns, key_share=True, skip_locked=skip)


_rows, _is_live, _here = columns(TurnRow), _t.place.is_not(None), _t.task_queue == bindparam("task_queue")
_GET = _rows.where(_t.id == bindparam("id"))
_LOCK = _locking(_GET)
_WHOSE = select(_t.root_id, _t.conversation_id).where(_t.id == bindparam("id"))
_REQUEST = select(_t.request).where(_t.id == bindparam("id"))
_in_line = (_t.conversation_id == bindparam("conversation"), _is_live, ~_t.ephemeral)
_LINE = select(_t.id).where(*_in_line).order_by(_t.number)
_last_round = select(func.max(_t.round)).where(_here)
_is_tenants = func.coalesce(_t.tenant, "") == bindparam("tenant")
SOMEONE_WAITS = exists().where(_here, _at("returning")) | exists().where(_here, _at("ready"))
_QUEUE = select(
    select(func.count()).where(*_in_line).scalar_subquery(),
    SOMEONE_WAITS,
    _last_round.where(_at("running")).scalar_subquery(),
    _last_round.with_only_columns(func.min(_t.round)).where(_at("ready")).scalar_subquery(),
    *(_last_round.where(_at(place), _is_tenants).scalar_subquery() for place in (*PENDING, "running")),
)
_FRONT = _locking(
    _rows.where(_here, _t.place == bindparam("place"))
    .where(func.coalesce(_t.tenant, "").not_in(bindparam("full", expanding=True)))
    .order_by(_t.round, _t.number)
    .limit(1),
    skip=True,
)


def find(tx: Transaction, id: str, *, alone: bool = False) -> TurnRow | None:
    """Read a turn. A write locks it, and first its conversation, unless the work is on this turn `alone`."""
    if not tx.may_see(id):
        return None
    turn = tx.known(TurnRow, id)
    if tx.locks and not alone and (whose := turn or tx.run(_WHOSE, {"id": id}).first()):
        if whose.root_id:
            find(tx, whose.root_id)
        conversations.lock(tx, whose.conversation_id)
    if turn is None and (row := tx.run(_LOCK if tx.locks else _GET, {"id": id}).first()):
        turn = tx.record(TurnRow, row)
    return turn


def get(tx: Transaction, id: str, *, alone: bool = False) -> TurnRow:
    if (turn := find(tx, id, alone=alone)) is None:
        raise missing(tx, id)
    return turn


def missing(tx: Transaction, id: str) -> NotFound:
    return NotFound(f"There is no turn {tx.quoted(id)}.", for_operator="`perdure turns list` shows the turns.")


def live(tx: Transaction, id: str, *, alone: bool = False) -> TurnRow:
    turn = get(tx, id, alone=alone)
    if turn.end_reason:
        raise Sealed(f"Turn {tx.quoted(id)} has already ended as {turn.end_reason}.")
    return turn


def has_ended(tx: Transaction, id: str) -> bool:
    return get(tx, id).end_reason is not None


def root(tx: Transaction, turn: TurnRow) -> TurnRow:
    return get(tx, turn.root_id) if turn.root_id else turn


def family(tx: Transaction, turn: TurnRow) -> list[TurnRow]:
    """Return the turn, and then the live turns that it delegated, directly or not, oldest first."""
    found = [turn.id]
    if turn.children:
        tx.save_all()
        below = select(_t.id, _t.parent_id).where(_t.root_id == (turn.root_id or turn.id), _is_live)
        for id, parent_id in tx.run(below.order_by(_t.number)).all():
            found += [id] if parent_id in found else []
    return [turn, *(get(tx, id) for id in found[1:])]


def children(tx: Transaction, turn: TurnRow) -> list[TurnRow]:
    """Return the turns that this one delegated itself, live or not, to be read."""
    return where(tx, _t.root_id == (turn.root_id or turn.id), _t.parent_id == turn.id) if turn.children else []


def of_conversation(tx: Transaction, conversation_id: str, *, after: int = 0) -> list[TurnRow]:
    """Return a conversation's turns after the one with this number, oldest first, to be read."""
    return where(tx, _t.conversation_id == conversation_id, _t.number > after)


def in_workspace(tx: Transaction, workspace: str, since: float) -> list[TurnRow]:
    """Return the turns of that workspace that had not ended by then, to be read."""
    found = where(tx, _t.workspace == workspace, or_(_t.ended_at.is_(None), _t.ended_at >= since))
    return [turn for turn in found if tx.may_see(turn.id)]


def where(tx: Transaction, *conditions: ColumnElement[bool]) -> list[TurnRow]:
    """Read turns, oldest first. They are not locked, and a change to one is not saved."""
    return [TurnRow(**row) for row in tx.run(_rows.where(*conditions).order_by(_t.number)).mappings()]


def several(tx: Transaction, ids: Sequence[str]) -> list[TurnRow]:
    return where(tx, _t.id.in_(ids)) if ids else []


def insert(tx: Transaction, turn: TurnRow, request: TurnRequest) -> None:
    ids = {"conversation_id": local(turn.conversation_id), "turn_id": request.turn_id and local(turn.id)}
    tx.save(turn, request=request.model_copy(update=ids))
    if request.metadata:
        labels = [{"label": conversations.label(*entry), "number": turn.number} for entry in request.metadata.items()]
        tx.run(tx.insert(schema.labels), labels)


def request(tx: Transaction, turn_id: str) -> TurnRequest:
    found: TurnRequest = tx.run(_REQUEST, {"id": get(tx, turn_id).id}).scalar_one()
    return found


def checkpoint(tx: Transaction, turn_id: str) -> dict[str, JsonValue] | None:
    """Read the state that a migration has left for a turn whose history this release cannot replay."""
    return tx.run(select(_t.checkpoint).where(_t.id == turn_id)).scalar()


def pin(tx: Transaction, turn: TurnRow, plan: Plan) -> None:
    turn.plan, turn.workspace = transcript.put_blob(tx, turn.id, plan.model_dump_json().encode()), plan.workspace
    turn.model = turn.model or plan.model
    with _plans_lock:
        _plans[turn.plan] = plan


def cached_plan(hash: str) -> Plan | None:
    with _plans_lock:
        return _plans.get(hash)


def plan_by_hash(tx: Transaction, hash: str) -> Plan:
    plan = cached_plan(hash) or Plan.model_validate_json(transcript.blob(tx, hash))
    with _plans_lock:
        _plans[hash] = plan
    return plan


def plan(tx: Transaction, turn: TurnRow) -> Plan | None:
    """Return the turn's plan, with any model that an operator has put in the place of its own."""
    return plan_by_hash(tx, turn.plan).model_copy(update={"model": turn.model}) if turn.plan else None


def plan_before(tx: Transaction, turn: TurnRow) -> Plan | None:
    """Return the plan of the newest other turn of this one's conversation that has one."""
    others = select(_t.plan).where(_t.conversation_id == turn.conversation_id, _t.id != turn.id, _t.plan.is_not(None))
    hash = tx.run(others.order_by(_t.number.desc()).limit(1)).scalar()
    return plan_by_hash(tx, hash) if hash else None


# The queue.


def line(tx: Transaction, conversation_id: str) -> Sequence[str]:
    """Return the turn that holds the conversation, and those behind it, in order."""
    return tx.run(_LINE, {"conversation": conversation_id}).scalars().all()


def queue(tx: Transaction, turn: TurnRow, conversation_id: str) -> Queue:
    """The next round is the one that is being served, or the one after its tenant's last if that is later."""
    whose = {"conversation": conversation_id, "task_queue": turn.task_queue, "tenant": turn.tenant or ""}
    in_line, someone_waits, serving, front, *own = tx.run(_QUEUE, whose).one()
    next_round = max(serving or 0, (front or 0) - 1, *(last + 1 for last in own if last is not None))
    return Queue(0 if turn.ephemeral else in_line, bool(someone_waits), next_round)


def front(tx: Transaction, task_queue: str, place: Place, full: Collection[str]) -> TurnRow | None:
    """Lock the first turn in that place whose tenant is not `full`. One that is locked is left to its transaction."""
    row = tx.run(_FRONT, {"task_queue": task_queue, "place": place, "full": list(full)}).first()
    return tx.record(TurnRow, row) if row else None


def free_number(tx: Transaction, turn: TurnRow, name: Bound, bound: int) -> int | None:
    """Find a slot or a seat that no turn has, and that no other transaction is about to take."""
    tenant = turn.tenant if name.startswith("tenant") else None
    held, whose = _held(name), {"task_queue": turn.task_queue, "tenant": tenant}
    taken = set(tx.run(held, whose).scalars())
    free = (number for number in range(bound) if number not in taken)
    for number in itertools.islice(free, max(bound - len(taken), 0)):
        # Another transaction may have taken it and committed since the first look.
        if tx.lock(turn.task_queue, tenant, name, number, wait=False) and not (
            tx.locks and number in tx.run(held, whose).scalars().all()
        ):
            return number
    return None


@functools.cache
def _held(name: Bound) -> Select[int]:
    held = select(_t[name]).where(_here, _at("running") if name.endswith("slot") else _at(*PENDING))
    held = held.where(_t[name].is_not(None))
    return held.where(_t.tenant == bindparam("tenant")) if name.startswith("tenant") else held


def load(tx: Transaction, *places: Place) -> tuple[int, float | None]:
    """Count this task queue's turns in those places, and say when the oldest was accepted."""
    counted = select(func.count(), func.min(_t.created_at)).where(_here, _at(*places), *tx.ours(turns))
    count, oldest = tx.run(counted, {"task_queue": tx.settings.task_queue}).one()
    return count, oldest


def load_by_tenant(tx: Transaction) -> dict[str, tuple[int, int]]:
    """Count each tenant's running and pending turns on this task queue."""
    counts = (func.count().filter(_at("running")), func.count().filter(_at(*PENDING)))
    query = select(_t.tenant, *counts).where(_here, _at("running", *PENDING), _t.tenant.is_not(None), *tx.ours(turns))
    return {
        row[0]: (row[1], row[2]) for row in tx.run(query.group_by(_t.tenant), {"task_queue": tx.settings.task_queue})
    }


# The sweep.


def live_ids(tx: Transaction, route: Route, *conditions: ColumnElement[bool], limit: int | None = None) -> list[str]:
    ours = (_t.namespace_id == route.namespace_id, _t.task_queue == route.task_queue, _is_live)
    return list(tx.run(select(_t.id).where(*ours, *conditions).order_by(_t.number).limit(limit)).scalars())


def all_live(tx: Transaction, tree: str | None = None) -> list[str]:
    """Return the caller's live turns, or those of one tree, oldest first."""
    query = select(_t.id).where(_t.status.in_(_UNENDED), *tx.ours(turns), *[_t.tree == tree] * bool(tree))
    return list(tx.run(query.order_by(_t.number)).scalars())


def unpruned(tx: Transaction, ids: Sequence[str]) -> Sequence[str]:
    return tx.run(select(_t.id).where(_t.id.in_(ids), _is_live | _t.prunable_since.is_not(None))).scalars().all()


def under_way(tx: Transaction, route: Route) -> list[str]:
    """Return the turns that any worker takes on."""
    return live_ids(tx, route, _t.status.in_(("queued", "running")), _t.parent_id.is_(None))


def at_work(tx: Transaction, route: Route) -> list[str]:
    """Return the turns that may have a call under way."""
    return live_ids(tx, route, _at("running", "child"))


def to_take_over(tx: Transaction, route: Route) -> list[str]:
    """Return the turns whose migrated checkpoint no workflow has taken, with children before their parents."""
    return live_ids(tx, route, _t.checkpoint.is_not(None), _t.execution.is_(None))[::-1]


def is_check_due(namespace_id: Any, now: Any) -> ColumnElement[bool]:
    return and_(_t.check_at < now, (_t.namespace_id == namespace_id) | _t.end_reason.is_not(None))


def claim_checks(tx: Transaction, namespace_id: str, limit: int) -> list[str]:
    """Count the endings among the turns that are longest due a look, and return those that are live."""
    is_idle = _at("aside") | (_at(*PENDING) & _t.execution.is_not(None))  # with no execution, it may need a start
    due = select(_t.id, _t.end_reason, is_idle.label("is_idle")).where(is_check_due(namespace_id, tx.now))
    rows = tx.run(_locking(due.order_by(_t.check_at).limit(limit), skip=True)).all()
    all_idle = select(func.count()).where(_t.status.in_(_UNENDED), _t.namespace_id == namespace_id, is_idle)
    crowd = tx.run(all_idle).scalar_one() if any(row.is_idle for row in rows) else 0
    idle_after = min(max(CHECK_AFTER, crowd / IDLE_CHECKS_A_SECOND), CHECK_IDLE_WITHIN)
    ids = defaultdict[float | None, list[str]](list)
    for row in rows:
        ids[None if row.end_reason else tx.now + (idle_after if row.is_idle else CHECK_AFTER)].append(row.id)
    for check_at, some in ids.items():
        tx.run(update(turns).where(_t.id.in_(some)).values(check_at=check_at))
    usage.count_endings(tx, [row.end_reason for row in rows if row.end_reason], +1)
    return [row.id for row in rows if not row.end_reason]


def paused_for_budget(tx: Transaction) -> list[TurnRow]:
    return where(tx, _t.status == "paused", _t.pause_reason == "budget", _t.task_queue == tx.settings.task_queue)


def move_budgets(tx: Transaction) -> None:
    """Give this process's budget to the live turns that took one from a process like it."""
    pinned = (_t.status.in_(_UNENDED), _t.task_queue == tx.settings.task_queue, _t.budget.is_not(None))
    tx.run(update(turns).where(*pinned).values(budget=tx.settings.max_daily_cost_per_tenant))


def origins_in_use(tx: Transaction) -> set[str]:
    used = select(_t.origin).where(_t.status.in_(_UNENDED)).union(select(schema.outbox.c.origin))
    batches = select(schema.batches.c.request).where(schema.batches.c.ended_at.is_(None))
    shared = tx.run(batches.union_all(select(schema.schedules.c.request))).scalars()
    return set(filter(None, [*tx.run(used).scalars(), *(each.origin for each in shared)]))


def to_prune(tx: Transaction, limit: int) -> list[TurnRow]:
    old = _rows.where(_t.prunable_since < tx.now - tx.settings.event_retention).limit(limit)
    return [tx.record(TurnRow, row) for row in tx.run(_locking(old, skip=True))]


def remove(tx: Transaction, some: Sequence[TurnRow]) -> None:
    """Delete turns. Their journals, labels, changes and outbox go by cascade."""
    gone = tx.run(delete(turns).where(_t.id.in_([turn.id for turn in some])).returning(_t.end_reason, _t.check_at))
    usage.count_endings(tx, [reason for reason, check_at in gone if check_at is None], -1)
    for turn in some:
        tx.forget(turn)
