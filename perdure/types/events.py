"""A turn's events, as AG-UI 1.0 spells them."""

import time
from collections.abc import Iterable
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue
from pydantic.alias_generators import to_camel

EventType = Literal[
    "RUN_STARTED",
    "RUN_FINISHED",
    "RUN_ERROR",
    "TEXT_MESSAGE_START",
    "TEXT_MESSAGE_CONTENT",
    "TEXT_MESSAGE_END",
    "REASONING_START",
    "REASONING_MESSAGE_START",
    "REASONING_MESSAGE_CONTENT",
    "REASONING_MESSAGE_END",
    "REASONING_END",
    "TOOL_CALL_START",
    "TOOL_CALL_ARGS",
    "TOOL_CALL_END",
    "TOOL_CALL_RESULT",
    "CUSTOM",
]

NEEDS_SOMEONE = ("paused", "approval_requested", "question_asked")
GOES_ON = ("resumed", "approval_answered", "question_answered")
"""The kinds of event at which a turn starts and stops waiting for a person or a system."""


class Event(BaseModel):
    """One event of a turn's log. Which fields are set depends on its `type`."""

    model_config = ConfigDict(alias_generator=to_camel, validate_by_name=True)

    id: int = Field(default=0, exclude=True)
    """Its place in the log, from 1."""
    type: EventType
    timestamp: int = Field(default_factory=lambda: int(time.time() * 1000))
    thread_id: str | None = None
    run_id: str | None = None
    message_id: str | None = None
    role: str | None = None
    delta: str | None = None
    tool_call_id: str | None = None
    tool_call_name: str | None = None
    parent_message_id: str | None = None
    content: str | None = None
    name: str | None = None
    value: dict[str, JsonValue] | None = None
    metadata: dict[str, JsonValue] | None = None
    result: dict[str, JsonValue] | None = None
    outcome: dict[str, JsonValue] | None = None
    message: str | None = None
    code: str | None = None

    @property
    def kind(self) -> str:
        """The name of a `CUSTOM` event, and the type of any other."""
        return self.name or self.type

    @property
    def is_last(self) -> bool:
        return self.type in ("RUN_FINISHED", "RUN_ERROR")

    def to_json(self) -> str:
        return self.model_dump_json(by_alias=True, exclude_none=True)


def custom(name: str, /, **value: JsonValue) -> Event:
    return Event(type="CUSTOM", name=name, value=value)


class Frames:
    """Wraps the deltas of one attempt at a model call in the events that open and close them."""

    def __init__(self, message_id: str) -> None:
        self.message_id = message_id
        self.has_text = False
        self.thoughts = 0
        self._thought: str | None = None

    @classmethod
    def after(cls, message_id: str, events: Iterable[Event]) -> Self:
        """The state of an attempt that got as far as `events`, so that someone else can close it."""
        frames = cls(message_id)
        for event in events:
            if event.type == "TEXT_MESSAGE_START":
                frames.has_text = True
            elif event.type == "REASONING_START":
                frames._thought = event.message_id
                frames.thoughts += 1
            elif event.type == "REASONING_END":
                frames._thought = None
        return frames

    def reasoning(self, delta: str) -> list[Event]:
        events = []
        if self._thought is None:
            self.thoughts += 1
            self._thought = f"{self.message_id}-reasoning-{self.thoughts}"
            events.append(Event(type="REASONING_START", message_id=self._thought))
            events.append(Event(type="REASONING_MESSAGE_START", message_id=self._thought, role="reasoning"))
        return [*events, Event(type="REASONING_MESSAGE_CONTENT", message_id=self._thought, delta=delta)]

    def text(self, delta: str) -> list[Event]:
        events = self._close_thought()
        if not self.has_text:
            self.has_text = True
            events.append(Event(type="TEXT_MESSAGE_START", message_id=self.message_id, role="assistant"))
        return [*events, Event(type="TEXT_MESSAGE_CONTENT", message_id=self.message_id, delta=delta)]

    def close(self) -> list[Event]:
        text_end = [Event(type="TEXT_MESSAGE_END", message_id=self.message_id)] if self.has_text else []
        return [*self._close_thought(), *text_end]

    def _close_thought(self) -> list[Event]:
        thought, self._thought = self._thought, None
        if thought is None:
            return []
        return [
            Event(type="REASONING_MESSAGE_END", message_id=thought),
            Event(type="REASONING_END", message_id=thought),
        ]
