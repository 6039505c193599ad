"""What every attempt at an activity does: name its turn in the log, heartbeat, and fail in Temporal's terms."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import timedelta
from typing import cast

from temporalio import activity
from temporalio.api.failure import v1 as proto
from temporalio.converter import FailureConverter
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from perdure import logs
from perdure.activities.services import Services
from perdure.errors import PerdureError, Unavailable
from perdure.store.admission import UnknownAgent
from perdure.store.asks import Superseded
from perdure.text import clean, headline, redact
from perdure.types.payloads import HEARTBEAT_EVERY, Failure

MAX_FAULTS = 3
"""The attempts that an unexpected exception gets before its turn pauses."""

logger = logging.getLogger(__name__)


@asynccontextmanager
async def attempting(services: Services) -> AsyncIterator[str]:
    """Gives the turn's id."""
    info = activity.info()
    turn_id = info.workflow_id or ""
    logs.bind(turn_id=turn_id)
    beating = None if info.is_local else asyncio.create_task(_beat())
    try:
        yield turn_id
    except (Unavailable, Superseded) as error:
        raise again(str(error), 1) from None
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
        # The SDK would report these two routine causes as a crash, with a traceback.
        why = activity.cancellation_details()
        if why and (why.worker_shutdown or why.timed_out):
            raise again("The worker is draining." if why.worker_shutdown else "The worker lost Temporal.", 0) from None
        raise
    finally:
        if beating:
            beating.cancel()


def again(reason: str, delay: float) -> ApplicationError:
    """Have Temporal retry after `delay`. The UI shows `reason` beside the pending activity."""
    return _failure(reason, "Retrying", retry_in=timedelta(seconds=max(delay, 0.001)))


def give_up(failure: Failure) -> ApplicationError:
    """Hand the workflow something that retrying will not mend."""
    return _failure(failure.message, failure.kind, failure)


def _failure(message: str, type: str, *details: object, retry_in: timedelta | None = None) -> ApplicationError:
    """Converted before it is raised, so that the UI shows the reason alone, with no stack trace and no cause."""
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


async def _beat() -> None:
    while True:
        await asyncio.sleep(HEARTBEAT_EVERY.total_seconds())
        activity.heartbeat()
