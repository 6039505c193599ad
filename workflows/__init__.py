"""The deterministic part. To run a turn as a child of your own workflow, pass a `TurnInput` to `Turn.run`."""

from perdure.types.payloads import Outcome, TurnInput
from perdure.workflows.turn import TurnWorkflow

Turn = TurnWorkflow

__all__ = ["Outcome", "Turn", "TurnInput"]
