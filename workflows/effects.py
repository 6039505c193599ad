"""The activities and children as the workflow sees them, and what the Temporal UI shows of a turn.

Model calls, tool calls and checks are regular activities. The rest is bookkeeping in the store, done by local ones.
"""

import asyncio
import json
from contextlib import suppress
from datetime import timedelta
from typing import Any, cast

from temporalio import workflow
from temporalio.common import RetryPolicy, SearchAttributeKey
from temporalio.exceptions import ApplicationError, FailureError, WorkflowAlreadyStartedError, is_cancelled_exception

from perdure.types.events import SignalIgnored
from perdure.types.payloads import (
    ACCEPTED,
    HEARTBEAT_TIMEOUT,
    SEARCH_ATTRIBUTES,
    TASK_TIMEOUT,
    AnswerSignal,
    BeginReply,
    BeginRequest,
    CheckRequest,
    CheckResult,
    Ending,
    Failure,
    ModelCall,
    ModelResult,
    Outcome,
    Report,
    ReportReply,
    Steer,
    ToolRequest,
    TurnInput,
    as_label,
)
from perdure.types.schedules import Due
from perdure.types.steps import Call, CallResult, Steering
from perdure.types.tenants import within
from perdure.types.turns import Status
from perdure.types.waits import OpenWait, child_id, status_while
from perdure.workflows.state import TurnState

# A call keeps its own time limit, and sets its own delay when it fails. This policy is for a lost or drained worker.
_AT_ONCE = RetryPolicy(initial_interval=timedelta(milliseconds=100), maximum_interval=timedelta(seconds=1))
_UNTIL_MENDED = RetryPolicy(initial_interval=timedelta(milliseconds=250), maximum_interval=timedelta(seconds=5))
_ON_A_TIMER_AFTER = timedelta(seconds=1)
"""A local activity that waits in the worker keeps its workflow task open, which adds events at every renewal."""
_CONVERSATION, _STATUS = map(SearchAttributeKey.for_keyword, SEARCH_ATTRIBUTES)


async def call_model(call: ModelCall) -> ModelResult:
    name, doing = ("summarise", "compact before step") if call.draft else ("call_model", "step")
    summary = f"model: {doing} {call.step.iteration + 1}, on {call.asked}"
    return cast(ModelResult, await _regular(name, call, ModelResult, as_label(summary)))


async def run_tool(order: ToolRequest) -> CallResult | OpenWait | Call:
    if order.call.kind in ("sleep", "delegate"):
        return cast(CallResult | OpenWait, await _local("open_wait", order, CallResult | OpenWait))
    kinds = CallResult | OpenWait | Call
    return cast(CallResult | OpenWait | Call, await _regular("run_tool", order, kinds, label(order.call)))


async def prepare_check(plan: str) -> None:
    await _regular("prepare_check", plan, None, "check: prepare")


async def check(order: CheckRequest) -> CheckResult:
    return cast(CheckResult, await _regular("check", order, CheckResult, f"check: step {order.step}"))


async def begin(input: TurnInput) -> BeginReply:
    info = workflow.info()
    execution = f"{info.first_execution_run_id}:{info.continued_run_id or ''}"
    order = BeginRequest(input=input, accepted=ACCEPTED in info.raw_memo, execution=execution)
    return cast(BeginReply, await _local("begin", order, BeginReply))


async def report(report: Report) -> ReportReply:
    return cast(ReportReply, await _local("report", report, ReportReply))


async def receive(message: Steer) -> Steering | None:
    return cast(Steering | None, await _local("receive", message, Steering | None))


async def answer(given: AnswerSignal) -> None:
    await _local("answer", given, None)


async def notify(ignored: SignalIgnored) -> None:
    await _local("notify", ignored, None)


async def end(ending: Ending) -> Outcome:
    return cast(Outcome, await _local("end", ending, Outcome))


async def run_batch(batch_id: str) -> None:
    await _regular("run_batch", batch_id, None, "start the items, as there is room")


async def stop_batch(batch_id: str) -> None:
    await _local("stop_batch", batch_id, None)


async def occur(schedule_id: str, due_at: float) -> None:
    await _local("occur", Due(schedule_id=schedule_id, at=due_at), None)


async def start_child(call: Call) -> None:
    with suppress(WorkflowAlreadyStartedError):  # by the run before a reset
        child = await workflow.start_child_workflow(
            "Turn",
            TurnInput(message=label(call)),
            id=child_id(workflow.info().workflow_id, call.key),
            task_timeout=TASK_TIMEOUT,
            memo={ACCEPTED: True},
            static_summary=label(call),
            # It outlives a continue-as-new. Its ending answers our wait, and our ending stops it.
            parent_close_policy=workflow.ParentClosePolicy.ABANDON,
        )
        child.add_done_callback(lambda task: task.cancelled() or task.exception())


async def start_for_a_tenant(input: TurnInput) -> workflow.ChildWorkflowHandle[Any, Outcome]:
    return await workflow.start_child_workflow(
        "Turn",
        input,
        id=within(input.tenant, workflow.info().workflow_id),
        result_type=Outcome,
        task_timeout=TASK_TIMEOUT,
        static_summary=input.summary,
    )


async def tell_children(waits: list[OpenWait], signal: str, *args: object) -> None:
    handles = [workflow.get_external_workflow_handle(child_id(workflow.info().workflow_id, wait.key)) for wait in waits]
    await asyncio.gather(*(each.signal(signal, args=args) for each in handles), return_exceptions=True)  # one has ended


def failure(error: FailureError) -> Failure:
    """Unwrap an activity's failure. A regular one's comes wrapped, and a local one's does not."""
    cause = error.cause if isinstance(error.cause, FailureError) else error
    if isinstance(cause, ApplicationError) and cause.details:
        return Failure.model_validate(cause.details[0])
    return Failure(kind="internal", message=cause.message)


def show(state: TurnState, status: Status, detail: str) -> None:
    step = state.step
    cost = "" if step.spent.cost is None else f", ${step.spent.cost:.4f}"
    workflow.set_current_details(
        f"**{status}**: {as_label(detail, 300)}\n\n"
        f"Step {step.iteration + 1}, {step.spent.total:,} tokens{cost}, "
        f"conversation {as_label(state.conversation_id)}\n\n"
        f"Head {step.head}, {len(step.results)} of {len(step.calls)} calls finished, "
        f"{len(state.steering)} steering messages unseen"
    )
    if state.searchable and workflow.info().typed_search_attributes.get(_STATUS) != status:
        workflow.upsert_search_attributes([_CONVERSATION.value_set(state.conversation_id), _STATUS.value_set(status)])


def show_waits(state: TurnState) -> None:
    waits = state.waits.open.values()
    reasons = [
        f"{wait.kind}, {label(wait.call)}" if wait.call else f"{wait.reason}. {wait.text or ''}" for wait in waits
    ]
    status = status_while(waits) or ("running" if waits else "queued")
    show(state, status, "; ".join(reasons) or "waiting for its conversation or for a slot")


def label(call: Call) -> str:
    """Name a call in one line, such as `shell: pytest -q`."""
    subject = call.arguments
    with suppress(ValueError, RecursionError):  # long arguments arrive cut
        subject = " ".join(str(value) for value in json.loads(call.arguments).values())
    return as_label(f"{call.tool}: {subject}".removesuffix(": "))


async def _regular(name: str, arg: object, result_type: Any, summary: str) -> Any:
    return await workflow.execute_activity(
        name,
        arg,
        result_type=result_type,
        start_to_close_timeout=timedelta(days=365),
        heartbeat_timeout=HEARTBEAT_TIMEOUT,
        retry_policy=_AT_ONCE,
        summary=summary,
    )


async def _local(name: str, arg: object, result_type: Any) -> Any:
    """Run a local activity, and again if it was cancelled by anyone but its caller.

    The SDK cancels those of a workflow task that has timed out. The rebuilt workflow may get that as its own result,
    which no retry policy covers.
    """
    caller = cast(asyncio.Task[Any], asyncio.current_task())
    cancellations = caller.cancelling()
    while True:
        try:
            return await workflow.execute_local_activity(
                f"perdure.{name}",
                arg,
                result_type=result_type,
                start_to_close_timeout=timedelta(seconds=30),
                retry_policy=_UNTIL_MENDED,
                local_retry_threshold=_ON_A_TIMER_AFTER,
                summary=name.replace("_", " "),
            )
        except FailureError as error:
            is_stray = is_cancelled_exception(error) and caller.cancelling() == cancellations
            if not (is_stray and workflow.patched("stray-cancellations-are-retried")):
                raise
