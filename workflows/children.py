"""`delegate`: a sub-agent is a child workflow, which hears the signals that its parent hears."""

from contextlib import suppress

from temporalio import workflow
from temporalio.exceptions import FailureError, WorkflowAlreadyStartedError

from perdure.types.payloads import TASK_TIMEOUT, Call, CallResult, Child
from perdure.workflows import effects
from perdure.workflows.controls import Controls

RECHECK = 5


async def delegate(call: Call, controls: Controls) -> CallResult:
    heard = len(controls.for_children)
    # While its children need a person, a parent's slot may go to another turn.
    controls.has_slot = False
    state = await effects.delegate(call)
    if isinstance(state, Child):
        with suppress(WorkflowAlreadyStartedError):
            await _supervise(state, controls, heard)
        # The child's ending writes the result. It is late only if the child was terminated, or predates a reset.
        while isinstance(state := await effects.delegate(call), Child):
            await workflow.sleep(RECHECK, summary="wait for the delegated task")
    return state


async def _supervise(child: Child, controls: Controls, heard: int) -> None:
    handle = await workflow.start_child_workflow(
        "Turn",
        child.input,
        id=child.id,
        task_timeout=TASK_TIMEOUT,
        static_summary=child.input.summary,
        # Cancelling is a stop, which keeps the child's work. The default would terminate it.
        parent_close_policy=workflow.ParentClosePolicy.REQUEST_CANCEL,
    )
    handle.add_done_callback(lambda task: task.cancelled() or task.exception())
    while not handle.done():
        for name, args in controls.for_children[heard:]:
            heard += 1
            with suppress(FailureError):  # it has just ended
                await handle.signal(name, args=args)
        await workflow.wait_condition(lambda: handle.done() or len(controls.for_children) > heard)  # noqa: B023
