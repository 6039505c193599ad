"""The turn for a worker that uses Worker Versioning. Temporal refuses this one from any other worker."""

from temporalio import workflow
from temporalio.common import VersioningBehavior

from perdure.types.payloads import Outcome, TurnInput
from perdure.workflows.state import TurnState
from perdure.workflows.turn import TurnWorkflow


# Not pinned: a turn can wait for days, and goes on at the newest workers as it does after any deploy.
@workflow.defn(name="Turn", sandboxed=False, versioning_behavior=VersioningBehavior.AUTO_UPGRADE)
class UpgradingTurn(TurnWorkflow):
    @workflow.run
    async def run(self, input: TurnInput, state: TurnState | None = None) -> Outcome:
        return await super().run(input, state)
