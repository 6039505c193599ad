"""What a caller sends to a turn: its request and its answers, and the checks on their fields."""

import json
import re
import secrets
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BaseModel, Field, JsonValue
from pydantic.json_schema import SkipJsonSchema

from perdure.errors import TOO_LARGE, checking
from perdure.text import clean
from perdure.types.messages import AttachmentRef, Documented, Given, Omittable, ToolSpec
from perdure.types.schemas import checked
from perdure.types.tenants import TENANT_NAME, local

MAX_MESSAGE_BYTES = 1024 * 1024
MAX_ANSWER = 100_000
MAX_ATTACHMENTS = 20
OUR_OWN = ("origin", "batch_id", "replays")
"""The fields of a request that no caller chooses."""


def is_id(text: str) -> bool:
    return bool(re.fullmatch("[^/\x00-\x1f\x7f-\x9f\ud800-\udfff]{1,200}", text))


def is_stored_id(text: str) -> bool:
    """Say whether the text is an id, perhaps after its tenant."""
    return is_id(local(text)) and ("/" not in text or bool(re.fullmatch(TENANT_NAME, text.partition("/")[0])))


def new_id(text: str = "") -> str:
    """An id that a person can recognise in a list: the first plain words of `text`, and 48 random bits."""
    words = [word for word in text[:200].lower().split() if re.fullmatch("[a-z]{1,12}", word)]
    return "-".join([*words[:4], secrets.token_hex(6)])


def _id(text: str) -> str:
    if not is_id(text):
        raise ValueError("must be 1 to 200 characters, with no control characters and no '/'")
    return text


def _stored_id(text: str) -> str:
    return text if is_stored_id(text) else _id(text)


def _prose(text: str) -> str:
    if len(text) > MAX_MESSAGE_BYTES or len((text := clean(text)).encode()) > MAX_MESSAGE_BYTES:
        raise ValueError(f"{TOO_LARGE} 1 MiB; put the text in a file in the workspace, and name the file")
    return text


def _not_blank(text: str) -> str:
    if not text.strip():
        raise ValueError("is empty; say what the agent should do")
    return text


def json_within(kib: int, advice: str = "") -> AfterValidator:
    """Make a validator that refuses a value whose JSON is larger than this."""
    limit = f"{kib // 1024} MiB" if kib >= 1024 else f"{kib} KiB"

    def check(value: object) -> object:
        if len(json.dumps(value, ensure_ascii=False, allow_nan=False, default=dict).encode()) > kib * 1024:
            raise ValueError(f"{TOO_LARGE} {limit}{advice}")
        return value

    return AfterValidator(check)


def _value(value: JsonValue) -> JsonValue:
    if len(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, allow_nan=False)) > MAX_ANSWER:
        raise ValueError(f"{TOO_LARGE} {MAX_ANSWER:,} characters")
    return value


def _declared(tools: list[ToolSpec]) -> list[ToolSpec]:
    if wrong := [tool.name[:100] for tool in tools if not re.fullmatch("[A-Za-z0-9_-]{1,64}", tool.name)]:
        raise ValueError(f"{wrong[0]!r} cannot name a tool; use up to 64 ASCII letters, digits, _ or -")
    return tools


def _inside(path: str) -> str:
    if path.startswith(("/", "~")) or ".." in path.split("/"):
        raise ValueError("must be a path inside the workspace, such as tests/")
    return path


Id = Annotated[str, AfterValidator(_id), Field(json_schema_extra={"minLength": 1, "maxLength": 200})]
StoredId = Annotated[str, AfterValidator(_stored_id)]
"""An id as the operator knows it, perhaps after its tenant."""
Line = Annotated[str, Field(min_length=1, max_length=4096), AfterValidator(clean)]
Prose = Annotated[str, AfterValidator(_prose)]
UserText = Annotated[Prose, AfterValidator(_not_blank)]
Metadata = Annotated[dict[str, JsonValue], json_within(16, "; pass an id instead of the data")]
Count = Annotated[int, Field(ge=0, le=10**12)]
Seconds = Annotated[float, Field(ge=0, le=10**9)]
Dollars = Annotated[float, Field(ge=0, le=10**9)]
Protected = Annotated[list[Annotated[Line, AfterValidator(_inside)]], Field(max_length=100)]


class Limits(Documented, frozen=True):
    """How much a turn may use. 0 is no limit, and None leaves it to the agent or the worker's settings."""

    SHARED: ClassVar = ("max_tokens", "max_cost")
    """The limits that a turn shares with those that it delegates."""

    max_steps: Count | None = None
    """How many model calls it may make. It is checked between steps."""
    max_tokens: Count | None = None
    """Prompt and completion tokens, with those of the turn's children. It is checked between steps."""
    max_seconds: Seconds | None = None
    """The time since it began to run, pauses and sleep included. It interrupts a call."""
    max_cost: Dollars | None = None
    """In dollars, with the turn's children. It is refused for a model with no price."""
    max_checks: Count | None = None
    """How often its check may fail."""


class Replay(BaseModel, frozen=True):
    """The part of a stored turn whose results an evaluation gets."""

    turn_id: str
    from_step: int


class TurnRequest(Limits, Given, frozen=True):
    """What starts a turn. A field that is None comes from the worker's settings."""

    message: UserText
    """The task: at most 1 MiB."""
    attachments: Annotated[list[AttachmentRef], Field(max_length=MAX_ATTACHMENTS)] = []
    conversation_id: Id | None = None
    """The conversation to continue or create. It keeps the `source` and `workspace` of its first turn."""
    turn_id: Id | None = None
    """Makes the request safe to repeat: the same id gives the same turn, or a conflict if the request differs."""
    conversation_key: Line | None = None
    """Declares which conversations belong together, so that they share a provider's cache."""
    source: Id = "api"
    """Where the conversation comes from, for filters and for its cache scope. The default is `api`."""
    ephemeral: bool = False
    """Read the conversation, save nothing, and do not wait for its other turns. The turn is deleted after
    `event_retention`.
    """
    metadata: Metadata = {}
    """For tools, children and filters. The model never sees it."""
    agent: Line | None = None
    """The agent to use. The default is the conversation's, if it has one."""
    output_schema: Annotated[dict[str, JsonValue], AfterValidator(checked)] | None = None
    """A JSON Schema that the turn's `output` must meet."""
    client_tools: Annotated[list[ToolSpec], Field(max_length=64), AfterValidator(_declared), json_within(256)] = []
    """Tools that the caller runs itself. A call of one becomes a question, whose answer is its result."""
    model: Line | None = None
    """A name from the setting `models`, or a model of the default endpoint."""
    system_prompt: Prose | None = None
    """The prompt to use in place of the agent's or the worker's."""
    tools: Annotated[list[Line], Field(max_length=1000)] | None = None
    """Narrows the worker's tools to these."""
    workspace: Line | None = None
    """A folder under the configured workspace."""
    isolated: bool = False
    """Work in a private copy of the workspace, until `apply`. A conversation remembers it."""
    approval: Literal["ask", "auto", "sandbox"] | None = None
    """`auto` waives this turn's `ask` approvals, but none that needs an operator. `sandbox` confines it instead."""
    unattended: bool = False
    """Nobody is watching. A new conversation's default prompt says so."""
    until: Annotated[str, Field(pattern=r"\S", max_length=4096), AfterValidator(clean)] | None = None
    """A shell command that must exit with 0, on the files as the turn leaves them, for the turn to complete. It is
    refused if the service has no `shell` tool, and for a tenant outside the sandbox. An end user's token cannot set it.
    """
    protect: Protected | None = None
    """Files, folders or patterns with `*`. The turn does not complete while any is changed."""
    for_end_user: bool = False
    """Its user approves their own calls, so it gets `shell` only in the sandbox. An end user's token sets this."""
    origin: SkipJsonSchema[Omittable[Id]] = None
    """perdure's own: names the folder, settings and environment of the turn's terminal, which are in the home."""
    batch_id: SkipJsonSchema[Omittable[str]] = None
    replays: SkipJsonSchema[Omittable[Replay]] = None

    @classmethod
    def changes(cls, **given: object) -> dict[str, Any]:
        """Check some of the fields by themselves, as for a retry. Those that are None are left out."""
        given = {name: value for name, value in given.items() if value is not None}
        with checking():
            return cls.model_validate({"message": "-", **given}).model_dump(include=set(given))

    def choices(self) -> dict[str, Any]:
        """Return the fields as arguments for `Client.start`."""
        return {name: value for name, value in self if name not in OUR_OWN}


class Answer(Given, frozen=True):
    """The answer to an approval."""

    approved: bool
    reason: Annotated[str, Field(max_length=4096), AfterValidator(clean)] | None = None
    """Why not, for the model."""
    always: bool = False
    """Give the same answer to calls like this for the rest of the turn. It never waives an operator's approval."""
    arguments: Annotated[dict[str, JsonValue], json_within(1024)] | None = None
    """Run the call with these instead. They are checked against the schema at once, and by the tool's own validators
    before it runs. The model is told.
    """
    by: Annotated[str, Field(min_length=1, max_length=200), AfterValidator(clean)] | None = None
    """Who answers, for the record and for the model."""


class Answered(BaseModel, frozen=True):
    """The answer to a question."""

    key: Id
    value: Annotated[JsonValue, AfterValidator(_value)]
