"""What a turn needs from outside, and what settles it."""

from collections.abc import Iterable
from typing import Literal

from pydantic import BaseModel

from perdure.types.messages import Omittable
from perdure.types.steps import Call, CallResult
from perdure.types.turns import PauseReason, Status


class OpenWait(BaseModel, frozen=True):
    """A key, a reason to show, and perhaps a deadline. While one is open, its turn holds no slot."""

    key: str
    kind: Literal["approval", "sleep", "child", "pause"]
    since: float
    deadline: Omittable[float] = None
    call: Omittable[Call] = None
    reason: Omittable[PauseReason] = None
    text: Omittable[str] = None
    """The cause of a pause."""


class Resolution(BaseModel, frozen=True):
    """What settles the wait with this key. The first one stands, and an early one is kept."""

    key: str
    expired: bool = False
    approved: bool = True
    reason: Omittable[str] = None
    always: bool = False
    model: Omittable[str] = None
    """After a pause: the model to go on with."""
    result: Omittable[CallResult] = None


def status_while(waits: Iterable[OpenWait]) -> Status | None:
    """The status of a turn with these waits open, if they need a person."""
    kinds = {wait.kind for wait in waits}
    return "paused" if "pause" in kinds else "waiting" if "approval" in kinds else None


def child_id(key: str) -> str:
    """The turn that a `delegate` call starts."""
    return f"delegate-{key}"
