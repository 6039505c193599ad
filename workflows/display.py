"""What the Temporal UI shows of a turn: its current details, and search attributes where the cluster has them."""

from temporalio import workflow
from temporalio.common import SearchAttributeKey

from perdure.types.payloads import SEARCH_ATTRIBUTES, Progress, as_label
from perdure.types.turns import Status

_CONVERSATION, _STATUS = map(SearchAttributeKey.for_keyword, SEARCH_ATTRIBUTES)


class Display:
    def __init__(self) -> None:
        self._progress: Progress | None = None
        self._status: Status | None = None

    def adopt(self, progress: Progress) -> None:
        self._progress = progress

    def show(self, status: Status, detail: str) -> None:
        progress = self._progress
        if progress is None:
            return
        workflow.set_current_details(
            f"**{status}**: {as_label(detail, 300)}\n\n"
            f"Step {progress.iteration + 1}, {progress.tokens:,} tokens, "
            f"conversation {as_label(progress.conversation_id)}"
        )
        if progress.searchable and status != self._status:
            self._status = status
            workflow.upsert_search_attributes(
                [_CONVERSATION.value_set(progress.conversation_id), _STATUS.value_set(status)]
            )
