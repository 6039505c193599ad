"""The activities as the workflow sees them: their names, types, timeouts and labels.

Model calls and tool calls are regular activities. The rest is bookkeeping in the store, done by local ones.
"""

import json
from contextlib import suppress
from datetime import timedelta
from typing import Any, cast

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError, FailureError

from perdure.types.payloads import (
    HEARTBEAT_TIMEOUT,
    ApproveSignal,
    Beginning,
    Call,
    CallResult,
    Child,
    Compaction,
    Ending,
    ModelCall,
    Outcome,
    Pause,
    Reply,
    Steer,
    Trouble,
    TurnInput,
    as_label,
)

# A call keeps its own time limit, and sets its own delay when it fails. This policy is for a lost or drained worker.
_AT_ONCE = RetryPolicy(initial_interval=timedelta(milliseconds=100), maximum_interval=timedelta(seconds=1))
_UNTIL_MENDED = RetryPolicy(initial_interval=timedelta(milliseconds=250), maximum_interval=timedelta(seconds=5))


async def call_model(call: ModelCall) -> Reply:
    return cast(Reply, await _regular("call_model", call, Reply, f"model: step {call.iteration + 1}"))


async def summarise(compaction: Compaction) -> bool:
    """Summarise one more piece. True once the compaction is done."""
    return cast(
        bool, await _regular("summarise", compaction, bool, f"model: compact before step {compaction.iteration + 1}")
    )


async def run_tool(call: Call) -> CallResult:
    return cast(CallResult, await _regular("run_tool", call, CallResult, label(call)))


async def begin(input: TurnInput) -> Beginning:
    return cast(Beginning, await _local("begin", Beginning, input))


async def claim() -> bool:
    return cast(bool, await _local("claim", bool))


async def pause(why: Pause) -> None:
    await _local("pause", None, why)


async def ask_approval(call: Call, answer: ApproveSignal | None) -> bool:
    return cast(bool, await _local("ask_approval", bool, call.key, answer))


async def nap(call: Call) -> CallResult | float:
    return cast(CallResult | float, await _local("nap", CallResult | float, call.key))


async def delegate(call: Call) -> CallResult | Child:
    return cast(CallResult | Child, await _local("delegate", CallResult | Child, call.key))


async def steer(message: Steer) -> None:
    await _local("steer", None, message)


async def end(ending: Ending) -> Outcome:
    return cast(Outcome, await _local("end", Outcome, ending))


def label(call: Call) -> str:
    """Such as `shell: pytest -q`."""
    subject = call.arguments
    with suppress(ValueError, RecursionError):  # long arguments arrive cut
        subject = " ".join(str(value) for value in json.loads(call.arguments).values())
    return as_label(f"{call.tool}: {subject}".removesuffix(": "))


def trouble(error: ActivityError) -> Trouble | None:
    cause = error.cause
    if isinstance(cause, ApplicationError) and cause.details:
        return Trouble.model_validate(cause.details[0])
    return None


def reason(error: FailureError) -> str:
    """A regular activity's failure comes wrapped, and a local one's does not."""
    return (error.cause if isinstance(error.cause, FailureError) else error).message


async def _regular(name: str, arg: object, result_type: type, summary: str) -> Any:
    return await workflow.execute_activity(
        name,
        arg,
        result_type=result_type,
        start_to_close_timeout=timedelta(days=365),
        heartbeat_timeout=HEARTBEAT_TIMEOUT,
        retry_policy=_AT_ONCE,
        summary=summary,
    )


async def _local(name: str, result_type: Any, *args: object) -> Any:
    return await workflow.execute_local_activity(
        f"perdure.{name}",
        args=args,
        result_type=result_type,
        start_to_close_timeout=timedelta(seconds=30),
        retry_policy=_UNTIL_MENDED,
        summary=name.replace("_", " "),
    )
