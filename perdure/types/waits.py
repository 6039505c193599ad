"""What a turn needs from outside, and what settles it."""

import json
from collections.abc import Iterable
from typing import Literal

from pydantic import BaseModel, JsonValue

from perdure.text import clean
from perdure.types.messages import Omittable
from perdure.types.steps import Call, CallResult
from perdure.types.tenants import beside
from perdure.types.turns import PauseReason, Status

MAX_EARLY_ANSWERS = 64


class OpenWait(BaseModel, frozen=True):
    """A key, a reason to show, and perhaps a deadline. While one is open, its turn holds no slot."""

    key: str
    kind: Literal["approval", "question", "sleep", "child", "pause"]
    since: float
    deadline: Omittable[float] = None
    call: Omittable[Call] = None
    reason: Omittable[PauseReason] = None
    text: Omittable[str] = None
    """The cause of a pause, or a question's prompt."""
    from_user: bool = False


class Resolution(BaseModel, frozen=True):
    """What settles the wait with this key. The first one stands, and an early one is kept."""

    key: str
    expired: bool = False
    approved: bool = True
    reason: Omittable[str] = None
    always: bool = False
    by: Omittable[str] = None
    arguments: Omittable[str] = None
    whole: Omittable[str] = None
    """The approver's own arguments, if the call is to run with those."""
    model: Omittable[str] = None
    """After a pause: the model to go on with."""
    result: Omittable[CallResult] = None

    @classmethod
    def answering(cls, key: str, value: JsonValue) -> "Resolution":
        text = clean(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, sort_keys=True))
        return cls(key=answer_key(key), result=CallResult(content=text, length=len(text)))


def answer_key(key: str) -> str:
    """Keys that tools choose are kept apart from ours, so that no answer can pass for an approval."""
    return f"answer/{key}"


def status_while(waits: Iterable[OpenWait]) -> Status | None:
    """The status of a turn with these waits open, if they need a person."""
    kinds = {wait.kind for wait in waits}
    return "paused" if "pause" in kinds else "waiting" if kinds & {"approval", "question"} else None


def child_id(parent_id: str, key: str) -> str:
    """The turn that a `delegate` call starts."""
    return beside(parent_id, f"delegate-{key}")
