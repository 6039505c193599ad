"""What the Temporal UI shows of a turn: its current details, and search attributes where the cluster has them."""

import json
from contextlib import suppress

from temporalio import workflow
from temporalio.common import SearchAttributeKey

from perdure.types.payloads import SEARCH_ATTRIBUTES, as_label
from perdure.types.steps import Call
from perdure.types.turns import Status
from perdure.types.waits import status_while
from perdure.workflows.state import TurnState

_CONVERSATION, _STATUS = map(SearchAttributeKey.for_keyword, SEARCH_ATTRIBUTES)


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
    """Such as `shell: pytest -q`."""
    subject = call.arguments
    with suppress(ValueError, RecursionError):  # long arguments arrive cut
        subject = " ".join(str(value) for value in json.loads(call.arguments).values())
    return as_label(f"{call.tool}: {subject}".removesuffix(": "))
