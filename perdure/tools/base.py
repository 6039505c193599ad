"""What every tool is, and how the end of a call, whatever it was, becomes a result for the model."""

import asyncio
import logging
import threading
import traceback
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from pydantic import JsonValue

from perdure.settings import Settings
from perdure.text import clean, cut, redact
from perdure.tools.output import LIMIT, keep
from perdure.tools.seen import Seen, SeenInMemory
from perdure.types.messages import ToolResult, ToolSpec

logger = logging.getLogger(__name__)

Approval = Literal["auto", "ask", "operator"]

DEFAULT_TIMEOUT = 300.0
CHECK_FIRST = "It may or may not have taken effect. Check before you repeat it."


class ToolError(Exception):
    """Raise this in a tool to give the model a plain error."""


class TransientError(Exception):
    """Raise this in a read-only or idempotent tool to have the call tried again."""


@dataclass(frozen=True, kw_only=True)
class ToolContext:
    """What a tool may know about its call. A tool asks for it with a parameter of this type."""

    idempotency_key: str = field(default_factory=lambda: uuid.uuid4().hex)
    """The same for each attempt at this call, and for no other call. Hand it to outside APIs."""
    turn_id: str = ""
    conversation_id: str = ""
    metadata: dict[str, JsonValue] = field(default_factory=dict)
    """The caller's own data about the turn. The model can neither see nor change it."""
    workspace: Path = field(default_factory=Path.cwd)
    settings: Settings = field(default_factory=Settings)
    progress: Callable[[str], None] = field(default=lambda text: None)
    """Shows text, less perdure's secrets, to whoever follows the turn. Any thread may call it."""
    stopping: threading.Event = field(default_factory=threading.Event)
    """Set once the turn has ended. A thread cannot be cancelled, so a long sync tool should watch this."""
    resumed: bool = False
    """Whether an earlier attempt had started this call."""
    seen: Seen = field(default_factory=SeenInMemory)
    """What the model has seen of each file in this conversation. The file tools keep it."""
    on_late: Callable[[ToolResult], None] = field(default=lambda result: None, repr=False)
    """perdure's own: takes the result of a sync tool that ran on past a stop or its timeout."""


@dataclass(kw_only=True, eq=False)
class Tool(ABC):
    """Something that the model can call."""

    spec: ToolSpec
    read_only: bool = False
    idempotent: bool = False
    timeout: float = DEFAULT_TIMEOUT
    approval: Approval | None = None
    """None leaves it to the settings."""
    detached: bool = False
    """Whether the work outlives its worker, so that a later attempt re-attaches to it."""

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def repeatable(self) -> bool:
        return self.read_only or self.idempotent

    @abstractmethod
    def check(self, arguments: str) -> str | None:
        """Why these JSON arguments are wrong, or None."""

    @abstractmethod
    async def _call(self, arguments: str, context: ToolContext) -> ToolResult: ...

    async def run(self, arguments: str, context: ToolContext) -> ToolResult:
        """Make the call. Raises only CancelledError and, if the call can be repeated, TransientError."""
        return self._presentable(await self._attempt(arguments, context), context)

    def _presentable(self, result: ToolResult, context: ToolContext) -> ToolResult:
        content = redact(clean(result.content), context.settings.secrets)
        if len(content) > LIMIT:
            content = cut(content, LIMIT, self._way_to_the_rest(content, context))
        return ToolResult(content=content, outcome=result.outcome, attachments=result.attachments)

    async def _attempt(self, arguments: str, context: ToolContext) -> ToolResult:
        deadline = asyncio.timeout(self.timeout)
        try:
            if problem := self.check(arguments):
                raise ToolError(problem)
            async with deadline:
                return await self._call(arguments, context)
        except ToolError as error:
            return ToolResult(content=str(error), outcome="error")
        except BaseException as error:
            # A CancelledError that nobody asked for comes from one of the tool's own tasks.
            if isinstance(error, GeneratorExit) or ((task := asyncio.current_task()) and task.cancelling()):
                raise asyncio.CancelledError from None
            if not deadline.expired():
                return self._failure(error, context.settings.secrets)
        late = f"{self.name} did not finish within {self.timeout:g} s."
        if self.repeatable:
            return ToolResult(content=late, outcome="error")
        return ToolResult(content=f"{late} {CHECK_FIRST}", outcome="unknown")

    def _failure(self, error: BaseException, secrets: list[str]) -> ToolResult:
        import httpx

        summary = redact(clean(describe(error)), secrets)
        if self.repeatable and isinstance(
            error, TransientError | ConnectionError | TimeoutError | httpx.TransportError
        ):
            # Without its cause, which would carry unredacted text into the workflow's history.
            raise TransientError(cut(summary, 2000)) from None
        trace = redact("".join(traceback.format_exception(error)), secrets)
        logger.info("The tool %s failed:\n%s", self.name, cut(trace, 8000))
        return ToolResult(content=summary, outcome="error")

    def _way_to_the_rest(self, content: str, context: ToolContext) -> str:
        readable = {"read_file", "all"} & set(context.settings.builtin_tools or ())
        if readable and (path := keep(context.settings, context.idempotency_key, content)):
            return f"Use read_file on {path} to see them."
        return "Ask for less at a time to see them." if self.repeatable else "Do not repeat the call to see them."


def describe(error: BaseException) -> str:
    """An error's type and message, or those of the first error in a group."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, TransientError) and error.args:
        return str(error)
    return "".join(traceback.format_exception_only(error)).strip()
