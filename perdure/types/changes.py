"""A moment at which somebody may want to hear of a turn."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel

from perdure.types.turns import Turn

ChangeType = Literal["turn.waiting", "turn.paused", "turn.ended"]


class Change(BaseModel, frozen=True):
    """A turn has come to need a person, or has ended."""

    id: str
    """The same at each delivery. Pass it as `after` to read on from here."""
    type: ChangeType
    created_at: datetime
    turn: Turn
    """As it was at that moment."""
