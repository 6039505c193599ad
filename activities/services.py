"""What a worker brings to every activity, and what each attempt at one does: log, heartbeat, and fail in Temporal's
terms."""

import asyncio
import logging
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from datetime import timedelta
from typing import Any, TypeVar, cast

from temporalio import activity
from temporalio.api.failure import v1 as proto
from temporalio.converter import FailureConverter
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from perdure import logs
from perdure.activities.pacing import Pacer
from perdure.errors import PerdureError, Unavailable
from perdure.provider import Models
from perdure.settings import Settings
from perdure.snapshots import root_of
from perdure.store import Store, turns
from perdure.store.turns import Route, Sealed
from perdure.text import clean, headline, redact
from perdure.tools import Toolbox, ToolContext
from perdure.tools.shell.sandbox import find_bubblewrap
from perdure.turns.admission import Planner, UnknownAgent
from perdure.turns.receipts import Superseded
from perdure.types.payloads import HEARTBEAT_EVERY, Failure, Plan
from perdure.types.tenants import local
from perdure.types.turns import sandbox_id

_T = TypeVar("_T")

MAX_FAULTS = 3
"""The attempts that an unexpected exception gets before its turn pauses."""
LONGEST_OUTAGE_DELAY = 900

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Services:
    settings: Settings
    store: Store
    toolbox: Toolbox
    models: Models
    planner: Planner
    of_terminal: "Callable[[Services, str | None], Awaitable[Services]]"
    """Opens the settings, tools and models of a turn's terminal, or a service's for a turn that has none."""
    route: Route
    searchable: bool
    deps: object
    worker_id: str
    pacer: Pacer = field(default_factory=Pacer)

    async def plan(self, hash: str) -> Plan:
        plan = turns.cached_plan(hash) or await self.store.read(turns.plan_by_hash, hash)
        logs.bind(conversation_id=plan.conversation_id)
        return plan

    async def for_origin(self, origin: str | None) -> "Services":
        return await self.of_terminal(self, origin) if origin or self.settings.is_terminal else self

    async def for_turn(self, plan: Plan) -> "Services":
        """Return these with the settings of the turn's terminal, and the sandbox and rules that it pinned."""
        services = await self.for_origin(plan.origin)
        settings = services.settings
        pinned: dict[str, object] = {"deny": [*dict.fromkeys([*plan.deny, *settings.deny])]} if plan.deny else {}
        if plan.sandbox:
            bubblewrap = await asyncio.to_thread(find_bubblewrap, settings.bwrap_binary)
            pinned |= {"approval": "sandbox", "bwrap_binary": bubblewrap, "allowed_hosts": plan.allowed_hosts}
        elif settings.approval == "sandbox":
            pinned["approval"] = "ask"
        if plan.replays:  # nothing that an evaluation does may last
            pinned["writable_paths"] = []
        return replace(services, settings=settings.model_copy(update=pinned)) if pinned else services


@asynccontextmanager
async def attempting(services: Services) -> AsyncIterator[str]:
    """Run one attempt at an activity, and yield its turn's id."""
    info = activity.info()
    turn_id = info.workflow_id or ""
    logs.bind(turn_id=turn_id)
    heartbeat = None if info.is_local else _Heartbeat()
    try:
        yield turn_id
    except (Unavailable, Superseded) as error:
        raise again(str(error), outage_delay(info.attempt) if info.is_local else 1) from None
    except UnknownAgent as error:
        raise give_up(Failure(kind="tool_changed", message=f"{error} Deploy a worker that has it.")) from None
    except PerdureError as error:
        raise _failure(str(error), type(error).__name__, Failure(kind="rejected", message=str(error))) from None
    except ApplicationError:
        raise
    except Exception as error:
        logger.exception("%s failed unexpectedly.", info.activity_type)
        cause = headline(redact(clean(f"{type(error).__name__}: {error}"), services.settings.secrets), 500)
        if info.attempt < MAX_FAULTS:
            raise again(cause, 0.5) from None
        fix = "The worker's log has the traceback. Once it is mended, run `perdure turns retry`."
        raise give_up(Failure(kind="internal", message=f"{info.activity_type} failed with {cause}. {fix}")) from None
    except asyncio.CancelledError:
        # The SDK would report these routine causes as a crash, with a traceback.
        why = activity.cancellation_details()
        if why and (why.worker_shutdown or why.timed_out or why.not_found):
            raise again("The worker is draining." if why.worker_shutdown else "The worker lost Temporal.", 0) from None
        raise
    finally:
        if heartbeat:
            heartbeat.timer.cancel()


async def until_sealed(services: Services, turn_id: str, work: Coroutine[object, object, _T]) -> _T:
    """Return the result of `work`. If the turn ends first, cancel it and raise `Sealed`."""
    limit, is_over = asyncio.timeout(None), False

    def cut_short(_: object) -> None:
        if not is_over:
            limit.reschedule(0)

    with services.store.follower.sealing(turn_id) as sealed:
        sealed.add_done_callback(cut_short)
        try:
            async with limit:
                return await work
        except TimeoutError:
            if not limit.expired():
                raise
            raise Sealed("The turn has ended.") from None
        finally:
            is_over = True
            sealed.remove_done_callback(cut_short)


def tool_context(services: Services, plan: Plan, turn_id: str, key: str, **more: Any) -> ToolContext[Any]:
    return ToolContext(
        idempotency_key=key,
        tenant=plan.tenant,
        turn_id=local(turn_id),
        conversation_id=local(plan.conversation_id),
        sandbox_id=sandbox_id(turn_id, plan.conversation_id, plan.tree, plan.ephemeral),
        metadata=plan.metadata,
        workspace=root_of(services.settings, plan),
        settings=services.settings,
        stopping=threading.Event(),
        deps=services.deps,
        is_evaluation=plan.replays is not None,
        **more,
    )


def outage_delay(attempt: int) -> float:
    """Return how long bookkeeping waits for the store: about a fifth of the outage so far.

    Each round of it adds to the workflow's history, which Temporal limits. Those of other activities add nothing.
    """
    return min(0.25 * 1.2 ** min(attempt, 100), LONGEST_OUTAGE_DELAY)


def again(reason: str, delay: float) -> ApplicationError:
    """Have Temporal retry after `delay`. The UI shows `reason` beside the pending activity."""
    return _failure(reason, "Retrying", retry_in=timedelta(seconds=max(delay, 0.001)))


def give_up(failure: Failure) -> ApplicationError:
    """Hand the workflow something that retrying will not mend."""
    return _failure(failure.message, failure.kind, failure)


def _failure(message: str, type: str, *details: object, retry_in: timedelta | None = None) -> ApplicationError:
    """Convert an error before it is raised, so that the UI shows the reason alone, with no stack trace or cause."""
    error = ApplicationError(
        message,
        *details,
        type=type,
        non_retryable=retry_in is None,
        next_retry_delay=retry_in,
        category=ApplicationErrorCategory.BENIGN,
    )
    failure, payloads = proto.Failure(), activity.payload_converter()
    FailureConverter.default.to_failure(error, payloads, failure)
    return cast(ApplicationError, FailureConverter.default.from_failure(failure, payloads))


class _Heartbeat:
    """Beats on a timer, since most attempts are over before the first beat and a task would cost more."""

    def __init__(self) -> None:
        self._set_timer()

    def _set_timer(self) -> None:
        self.timer = asyncio.get_running_loop().call_later(HEARTBEAT_EVERY.total_seconds(), self._beat)

    def _beat(self) -> None:
        self._set_timer()
        activity.heartbeat()
