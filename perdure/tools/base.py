"""What every tool is, and how the end of a call, whatever it was, becomes a result for the model."""

import asyncio
import json
import logging
import re
import socket
import threading
import traceback
import uuid
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, Literal, Protocol, cast

from pydantic import JsonValue
from typing_extensions import TypeVar

from perdure.settings import Settings
from perdure.text import clean, cut, redact
from perdure.types.messages import ToolResult, ToolSpec
from perdure.types.requests import is_id
from perdure.types.tenants import within
from perdure.types.waits import AnsweredAsk, Callback

logger = logging.getLogger(__name__)

Approval = Literal["auto", "ask", "operator"]
ApprovalRule = Callable[[dict[str, Any], "ToolContext[Any]"], Approval | Awaitable[Approval]]
"""Says which approval a call needs, given its validated arguments."""
Deps = TypeVar("Deps", default=Any, covariant=True)

DEFAULT_TIMEOUT = 300.0
CHECK_FIRST = "It may or may not have taken effect. Check before you repeat it."

LIMIT = 30_000
"""Characters in a result."""
PAGE = 28_000
"""What a tool that bounds its own output may fill. The rest of the limit is for its notes."""

_KEPT = "output.txt"
# Each client library has a tree of errors of its own, and they agree only in their names.
_NETWORK = re.compile("Timeout|DeadlineExceeded|Connection(Error|Closed|Lost)|Disconnect|TransportError|Incomplete")
_UNCONNECTED = re.compile("ConnectionRefused|Connect(Error|Timeout)|PoolTimeout|UnsupportedProtocol")
_CONNECTED = re.compile("(Read|Write)(Timeout|Error)|RemoteProtocol|Disconnect|Incomplete|Connection(Reset|Lost)")


class Seen(Protocol):
    """One conversation's record: a short text for each file, by its real path. Only the file tools read the text."""

    async def get(self, path: str) -> str | None: ...

    async def put(self, path: str, digest: str) -> None: ...


class SeenInMemory:
    """A record of seen files for a call that belongs to no conversation, as in a test."""

    def __init__(self) -> None:
        self._digests: dict[str, str] = {}

    async def get(self, path: str) -> str | None:
        return self._digests.get(path)

    async def put(self, path: str, digest: str) -> None:
        self._digests[path] = digest


class ToolError(Exception):
    """Raise this in a tool to give the model a plain error."""


class TransientError(Exception):
    """Raise this in a read-only or idempotent tool to have the call tried again."""


class OutcomeUnknown(Exception):
    """Raise this in a tool that cannot tell whether its side effect happened. The same call then needs a person."""


class Wait(Exception):
    """Raise this in a tool that has started something whose result comes from outside.

    The turn waits with no slot and no process, and the answer to `key` becomes the call's result. The tool does not run
    again. The default key is the context's `idempotency_key`, and a turn takes one answer for each key.

    The first answer stands, and a later call with the same key has an unknown outcome. An answer that comes early is
    kept: under the call's own key it is the result, even if the worker is lost before the tool raises this. After the
    timeout, the model is told that no answer came, and the outcome of a side effect is unknown.
    """

    def __init__(
        self, prompt: str = "", *, key: str | None = None, timeout: float | None = None, from_user: bool = False
    ) -> None:
        """Wait for up to `timeout` seconds. Only with `from_user` may a chat user give the answer.

        Leave that off for a system's callback, which a user could otherwise forge.
        """
        if key is not None and not is_id(key):
            raise ValueError("A Wait's key must be 1 to 200 characters, with no control characters and no '/'.")
        if timeout is not None and not 0 < timeout <= 10**9:
            raise ValueError("A Wait's timeout must be a positive number of seconds.")
        super().__init__(prompt)
        self.prompt, self.key, self.timeout, self.from_user = str(prompt), key, timeout, from_user


class Ask(Wait):
    """perdure's own: a question after which the call goes on. Its tool runs again, with `context.answered`."""

    def __init__(self, prompt: str, state: JsonValue = None, *, from_user: bool = True, is_held: bool = False) -> None:
        """`state` says how far the call has got. With `is_held`, only this worker can carry it on."""
        super().__init__(prompt, from_user=from_user)
        self.state, self.is_held = state, is_held


@dataclass(frozen=True, kw_only=True)
class ToolContext(Generic[Deps]):
    """What a tool may know about its call. A tool asks for it with a parameter of this type.

    The model does not see that parameter. Every field has a default, so a test can pass `ToolContext()`.
    """

    idempotency_key: str = field(default_factory=lambda: uuid.uuid4().hex)
    """The same for each attempt at this call, and for no other call. Hand it to outside APIs."""
    tenant: str | None = None
    """The turn's tenant, if it has one."""
    turn_id: str = ""
    """The turn's id, as its tenant knows it."""
    conversation_id: str = ""
    """The conversation's id, as its tenant knows it."""
    metadata: dict[str, JsonValue] = field(default_factory=dict)
    """The caller's own data about the turn. The model can neither see nor change it."""
    deps: Deps = cast(Any, None)  # noqa: RUF009
    """What the worker was given as `deps`, such as a database. Annotate `ToolContext[Database]` to have it typed."""
    workspace: Path = field(default_factory=Path.cwd)
    """The folder that the turn works in. For an isolated turn, that is its private copy."""
    settings: Settings = field(default_factory=Settings)
    """The turn's settings."""
    progress: Callable[[str], None] = field(default=lambda text: None)
    """Shows text, less perdure's secrets, to whoever follows the turn. Any thread may call it."""
    stopping: threading.Event = field(default_factory=threading.Event)
    """Set once the turn has ended. A thread cannot be cancelled, so a long sync tool should watch this."""
    is_evaluation: bool = False
    """Whether `perdure eval` is trying a stored turn again. A hook should then leave other systems alone."""
    resumed: bool = False
    """Whether an earlier attempt had started this call."""
    seen: Seen = field(default_factory=SeenInMemory)
    """What the model has seen of each file in this conversation. The file tools keep it."""
    sandbox_id: str = field(default="default", repr=False)
    """perdure's own: the sandboxed commands with the same one share a network and a temporary folder."""
    on_late: Callable[[ToolResult], None] = field(default=lambda result: None, repr=False)
    """perdure's own: takes the result of a sync tool that ran on past a stop or its timeout."""

    callback: Callback | None = field(default=None, repr=False)
    """perdure's own: what `callback_url` is made of."""
    answered: AnsweredAsk | None = field(default=None, repr=False)
    """perdure's own: set if the call goes on from an `Ask`."""

    @property
    def callback_url(self) -> str:
        """Where another system can POST `{"value": …}` as this call's result. It needs no other credential."""
        if self.callback and not self.settings.public_url:
            raise ToolError("This worker has no `public_url`, so nothing can call back. Tell the operator to set it.")
        return (self.callback or Callback("", self.idempotency_key, "")).url(self.settings.public_url or "")

    def stored(self, id: str) -> str:
        """One of this context's ids, as the store, Temporal and the operator know it."""
        return within(self.tenant, id)


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What perdure knows of a built-in tool, so that nothing has to test its name. A text names an argument."""

    path: str | None = None
    """The file or folder, which rules' patterns match. A tool that is not read-only changes this one file alone."""
    command: str | None = None
    """The shell command, which rules' patterns match and the sandbox confines."""
    main: str | None = None
    """What stands for a call on one line. Without it, all the arguments do."""
    old: str | None = None
    new: str | None = None
    """The text that goes and the text that comes, to preview as a diff. With no `old`, `new` is the whole file."""
    needs_shell: bool = False
    """Whether the tool is withheld from whoever may not run commands."""
    brief: str | None = None
    """The description for the embedded model, which is not offered a tool that has none."""


@dataclass(kw_only=True, eq=False)
class Tool(ABC):
    """Something that the model can call."""

    spec: ToolSpec
    read_only: bool = False
    idempotent: bool = False
    timeout: float = DEFAULT_TIMEOUT
    approval: Approval | ApprovalRule | None = None
    approval_timeout: float | None = None
    """For these two, None leaves it to the settings."""
    detached: bool = False
    """Whether the work outlives its worker, so that a later attempt re-attaches to it."""
    longest: int = LIMIT
    """Characters in a result."""
    traits: Traits = Traits()
    """perdure's own: set for the built-in tools."""

    @property
    def name(self) -> str:
        return self.spec.name

    @property
    def repeatable(self) -> bool:
        return self.read_only or self.idempotent

    @property
    def writes_path(self) -> str | None:
        """The argument that names the one file which this tool changes, if it is that kind of tool."""
        return None if self.read_only else self.traits.path

    @property
    def changes_workspace(self) -> bool:
        """Whether this is a built-in tool whose changes snapshots record and the sandbox confines."""
        return bool(self.writes_path or self.traits.command)

    @abstractmethod
    def check(self, arguments: str) -> str | None:
        """Say why these JSON arguments are wrong, or give None."""

    def completed(self, arguments: str) -> str:
        """Give valid arguments as they will run, with the defaults of those that were left out."""
        fields, given = self.spec.parameters.get("properties"), json.loads(arguments.strip() or "{}")
        known = fields.items() if isinstance(fields, dict) else ()
        defaults = {name: each["default"] for name, each in known if isinstance(each, dict) and "default" in each}
        whole = json.dumps(defaults | given, ensure_ascii=False)
        return whole if defaults.keys() - given.keys() and not self.check(whole) else arguments

    def validated(self, arguments: str) -> dict[str, Any]:
        """Give valid arguments as the tool gets them."""
        return dict(json.loads(arguments))

    @abstractmethod
    async def _call(self, arguments: str, context: ToolContext) -> ToolResult: ...

    async def run(self, arguments: str, context: ToolContext) -> ToolResult:
        """Make the call. Raises only Wait, CancelledError and, if the call can be repeated, TransientError."""
        return self._presentable(await self._attempt(arguments, context), context)

    def _presentable(self, result: ToolResult, context: ToolContext) -> ToolResult:
        content = redact(clean(result.content), context.settings.secrets)
        if len(content) > self.longest:
            content = cut(content, self.longest, self._way_to_the_rest(content, context))
        return ToolResult(content=content, outcome=result.outcome, attachments=result.attachments, hosts=result.hosts)

    async def _attempt(self, arguments: str, context: ToolContext) -> ToolResult:
        deadline = asyncio.timeout(self.timeout)
        try:
            if problem := self.check(arguments):
                raise ToolError(problem)
            async with deadline:
                return await self._call(arguments, context)
        except Wait:
            raise
        except ToolError as error:
            return self.failed_with(error, str(error))
        except BaseException as error:
            # A CancelledError that nobody asked for comes from one of the tool's own tasks.
            if isinstance(error, GeneratorExit) or ((task := asyncio.current_task()) and task.cancelling()):
                raise asyncio.CancelledError from None
            if not deadline.expired():
                return self._failure(error, context.settings.secrets)
        late = f"{self.name} did not finish within {self.timeout:g} s."
        if self.read_only:
            return ToolResult(content=late, outcome="error")
        return ToolResult(content=f"{late} {CHECK_FIRST}", outcome="unknown")

    def _failure(self, error: BaseException, secrets: list[str]) -> ToolResult:
        summary = redact(clean(describe(error)), secrets)
        if self.repeatable and is_transient(error):
            # Without its cause, which would carry unredacted text into the workflow's history.
            raise TransientError(cut(summary, 2000)) from None
        trace = redact("".join(traceback.format_exception(error)), secrets)
        logger.info("The tool %s failed:\n%s", self.name, cut(trace, 8000))
        return self.failed_with(error, summary)

    def failed_with(self, error: BaseException, summary: str) -> ToolResult:
        """Make the result of a call that raised. A side effect may have happened before a connection was lost."""
        if not self.read_only and (isinstance(error, OutcomeUnknown) or _is_unanswered(error)):
            return ToolResult(content=f"{summary.removesuffix('.')}. {CHECK_FIRST}", outcome="unknown")
        return ToolResult(content=summary, outcome="error")

    def _way_to_the_rest(self, content: str, context: ToolContext) -> str:
        settings = context.settings
        readable = settings.adds_built_in_tools or {"read_file", "all"} & set(settings.builtin_tools or ())
        if readable and (path := keep(settings, context.idempotency_key, content)):
            return f"Use read_file on {path} to see them."
        return "Ask for less at a time to see them." if self.repeatable else "Do not repeat the call to see them."


BUILT_IN: dict[str, Tool] = {}
"""The built-in tools by name. Each enters itself with `@built_in`, as `perdure.tools` is imported."""


def traits_of(name: str) -> Traits:
    """Give the traits of the built-in tool of this name, or empty ones."""
    return BUILT_IN[name].traits if name in BUILT_IN else Traits()


def is_transient(error: BaseException) -> bool:
    """Say whether trying again may help: the error is the network's, or says so itself."""
    return any(isinstance(each, TransientError) or _is_named(each, _NETWORK) for each in _chain(error))


def _is_unanswered(error: BaseException) -> bool:
    """Say whether a request may have arrived. One whose connection was never made has not.

    A tool that tries twice can raise both kinds in one chain, and then the request that may have arrived counts.
    """
    chain = _chain(error)
    unconnected = [each for each in chain if isinstance(each, socket.gaierror) or _is_named(each, _UNCONNECTED)]
    if not unconnected:
        return any(_is_named(each, _NETWORK) for each in chain)
    explains_a_timeout = any("Timeout" in type(each).__name__ for each in unconnected)
    return any(
        _is_named(each, _CONNECTED) or (isinstance(each, TimeoutError) and not explains_a_timeout) for each in chain
    )


def _is_named(error: BaseException, pattern: re.Pattern[str]) -> bool:
    return any(pattern.search(kind.__name__) for kind in type(error).__mro__)


def _chain(error: BaseException | None) -> list[BaseException]:
    """Return an error with all that it wraps. Only the tool's own `from None` hides anything, and no library's."""
    found = [error] if error else []
    for each in found:
        inner = [each.__cause__ or (None if each is error and each.__suppress_context__ else each.__context__)]
        found += [other for other in (*inner, *getattr(each, "exceptions", ())) if other and other not in found]
    return found


def describe(error: BaseException) -> str:
    """An error's type and message, or those of the first error in a group."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, TransientError | OutcomeUnknown) and error.args:
        return str(error)
    return "".join(traceback.format_exception_only(error)).strip()


def calls_folder(settings: Settings) -> Path:
    """Give the folder that holds one folder for each command and each long result, named by the call's key."""
    return settings.home / "commands"


def keep(settings: Settings, key: str, text: str) -> Path | None:
    """Save a call's redacted output. A full disk gives None, since it must not cost the call its result."""
    path = calls_folder(settings) / key / _KEPT
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError:
        return None
    return path


def is_kept(settings: Settings, path: Path) -> bool:
    return path.name == _KEPT and path.parent.parent == calls_folder(settings).resolve()
