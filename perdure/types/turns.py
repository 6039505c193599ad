"""A turn as its caller asks for it and sees it."""

import json
import re
import secrets
from datetime import datetime
from typing import Annotated, Any, ClassVar, Generic, Literal, TypeVar, get_args

from pydantic import AfterValidator, BaseModel, Field, JsonValue
from pydantic.json_schema import SkipJsonSchema

from perdure.errors import TOO_LARGE, checking
from perdure.text import clean, digest
from perdure.types.messages import AttachmentRef, Documented, Given, Message, Omittable, ToolCall, ToolSpec, Usage
from perdure.types.schemas import checked
from perdure.types.snapshots import Isolation
from perdure.types.tenants import TENANT_NAME, Reach, local

MAX_MESSAGE_BYTES = 1024 * 1024
MAX_ANSWER = 100_000
MAX_ATTACHMENTS = 20
MAX_PAGE = 500
OUR_OWN = ("origin", "batch_id", "replays")
"""The fields of a request that no caller chooses."""

Status = Literal["queued", "running", "waiting", "paused", "completed", "stopped", "failed"]
EndReason = Literal["completed", "stopped", "limit", "no_output", "check_failed", "blocked", "refused", "failed"]
PauseReason = Literal[
    "shutdown",
    "provider",
    "auth",
    "quota",
    "budget",
    "model",
    "unknown_outcome",
    "compaction",
    "internal",
    "tool_changed",
    "hook",
]
WaitKind = Literal["approval", "question", "sleep", "child", "pause"]
Phase = Literal["awaiting_model", "awaiting_tools", "final_response"]


def is_id(text: str) -> bool:
    return bool(re.fullmatch("[^/\x00-\x1f\x7f-\x9f\ud800-\udfff]{1,200}", text))


def is_stored_id(text: str) -> bool:
    """Say whether the text is an id, perhaps after its tenant."""
    return is_id(local(text)) and ("/" not in text or bool(re.fullmatch(TENANT_NAME, text.partition("/")[0])))


def sandbox_id(turn_id: str, conversation_id: str, tree: str, ephemeral: bool) -> str:
    """A conversation's turns share a sandbox. The tree tells it from that of a deleted one with the same id."""
    return digest(turn_id if ephemeral else conversation_id, tree)


def new_id(text: str = "") -> str:
    """An id that a person can recognise in a list: the first plain words of `text`, and 48 random bits."""
    words = [word for word in text[:200].lower().split() if re.fullmatch("[a-z]{1,12}", word)]
    return "-".join([*words[:4], secrets.token_hex(6)])


def _id(text: str) -> str:
    if not is_id(text):
        raise ValueError("must be 1 to 200 characters, with no control characters and no '/'")
    return text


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


class Approval(BaseModel, frozen=True):
    """A tool call that waits for an answer."""

    id: str
    tool: str
    arguments: dict[str, JsonValue]
    """As the call will run, with defaults. A built-in tool shows only those that the model gave."""
    operator: bool = False
    """Whether a chat user is barred from answering it."""
    always_covers: str = ""
    """The later calls of this turn for which an answer with `always` holds too, in words."""
    expires_at: datetime | None = None
    why: Omittable[str] = None
    """Why it asks, if that is more than its tool."""


class Overwrite(BaseModel, frozen=True):
    """What a `write_file` or an `edit_file` that waits for its approval would do to the file as it now is."""

    is_new: bool
    lines: list[str]
    """Every line of both versions, each after `-`, `+` or a space, and with its line break."""
    where: str | None = None
    """For an edit: in how many places and at which lines, in words."""


class Question(BaseModel, frozen=True):
    """A tool call whose result has to come from outside."""

    key: str
    prompt: str
    expires_at: datetime | None
    tool: str
    tool_call_id: str
    """As in the events."""
    from_user: bool
    """Whether the answer is the chat user's to give, and not a system's or an operator's."""


class Waiting(BaseModel, frozen=True):
    """Something from outside that a turn, or one that it delegated, needs before it can go on."""

    key: str
    kind: WaitKind
    turn_id: str
    task: str | None = None
    """That turn's title, if it is a delegated one."""
    expires_at: datetime | None = None
    """When it ends by itself."""
    reason: PauseReason | None = None
    text: str | None = None
    """A question's prompt, the cause of a pause, or why a call asks."""
    tool: str | None = None
    tool_call_id: str | None = None
    arguments: dict[str, JsonValue] | None = None
    """Those of a call that waits for its approval, or for its answer."""
    always_covers: str | None = None
    """As in an approval."""
    answered_by: Literal["user", "operator"] | None = None
    """Who may answer it. None if it is not waiting for an answer."""

    def as_approval(self) -> Approval:
        return Approval(
            id=self.key,
            tool=self.tool or "",
            arguments=self.arguments or {},
            operator=self.answered_by == "operator",
            always_covers=self.always_covers or "",
            expires_at=self.expires_at,
            why=self.text,
        )

    def as_question(self) -> Question:
        return Question(
            key=self.key,
            prompt=self.text or "",
            expires_at=self.expires_at,
            tool=self.tool or "",
            tool_call_id=self.tool_call_id or "",
            from_user=self.answered_by == "user",
        )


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


class Checkpoint(BaseModel, frozen=True):
    """How far a turn has got. Long texts in it are cut in the middle; the store has them whole."""

    phase: Phase = "awaiting_model"
    iteration: int = 0
    head: str | None = None
    """The hash of the transcript's last message."""
    snapshot: str | None = None
    """The id of the workspace's files after the newest call that could change them."""
    assistant_message: Message | None = None
    completed_tool_results: list[Message] = []
    pending_tool_calls: list[ToolCall] = []


class Command(BaseModel, frozen=True):
    """A command that a turn started in the background."""

    id: str
    command: str
    log: str
    """The path of its newest output, for `tail -F`."""
    running: bool


class LateResult(BaseModel, frozen=True):
    """A call that finished after the model had been given another result for it."""

    key: str
    tool: str
    outcome: str
    content: str


class UnknownOutcome(BaseModel, frozen=True):
    """A call that started, and may or may not have taken effect."""

    key: str
    tool: str
    arguments: dict[str, JsonValue]


class Check(Documented, frozen=True):
    """The newest verdict on a turn's answer."""

    passed: bool
    attempts: int
    """How many answers have been checked."""
    output: str
    """The end of the command's output, or why the answer was sent back."""
    snapshot: str | None = None
    """The id of the files that the verdict is for. None if no snapshot could be taken."""
    touched: list[str] = []
    """Up to 50 test and configuration files that the turn has changed, and that may have swayed the check."""


# What an end user reads in place of a cause, which may quote a provider, name a path or advise an operator.
PAUSED = "Your work is kept. It goes on when the service is ready."
HELD_UP = "The service is busy. It goes on by itself."
_ENDED = {
    "limit": "The turn reached a limit. The work so far is kept. Send a message to go on.",
    "refused": "The request was refused, and is left out of the conversation.",
}


def told_of(end_reason: str | None, error: str) -> str:
    """Say to an end user why a turn has no answer. A model that gave up has said so in its own words."""
    if end_reason == "blocked":
        return error
    return _ENDED.get(end_reason or "", "That did not work. The work so far is kept. Send a message to go on.")


class Turn(BaseModel, frozen=True):
    """One user message and all the work that answers it."""

    id: str
    tenant: str | None = None
    conversation_id: str
    title: str
    """The start of its message."""
    status: Status
    """`waiting` is for an approval or an answer."""
    end_reason: EndReason | None
    """All but `completed` and `stopped` have the status `failed`."""
    pause_reason: PauseReason | None
    answer: str | None
    """The model's final text, once it has one."""
    output: JsonValue = None
    """A typed answer, which `answer` has as JSON text."""
    check: Check | None = None
    """The newest verdict on its answer."""
    agent: str | None = None
    model: str | None = None
    """None while that is still left to whichever worker takes the turn."""
    error: str | None
    """Why it has paused or failed."""
    held_up: str | None = None
    """Why it is not moving: the provider's last error, or the turn or the limit that it is queued behind."""
    metadata: dict[str, JsonValue]
    workspace: str | None = None
    """The folder that it works in, once a worker has settled that."""
    isolated: Isolation | None = None
    """Its conversation's private copy, if it has one."""
    hosts: list[str] = []
    """The hosts that its sandboxed commands and its children's have reached."""
    ephemeral: bool
    created_at: datetime
    started_at: datetime | None
    """When it first left the queue."""
    ended_at: datetime | None
    next_retry_at: datetime | None
    """When it will try again by itself."""
    usage: Usage
    """Its tokens and cost so far, with its children's."""
    waits: list[Waiting] = []
    """Everything that it or its children wait for."""
    approvals: list[Approval]
    """The calls that wait for an approval."""
    questions: list[Question] = []
    """The calls that wait for an answer."""
    steering: list[str] = []
    """The messages that the model has yet to see, each cut in the middle past 2,000 characters."""
    wakes_at: datetime | None = None
    """When it goes on, if it is asleep."""
    checkpoint: Checkpoint | None
    """How far it has got. It is null once the turn has ended."""
    has_message: bool = True
    """False for a compaction, and for a retry that only carries on."""
    retry_of: str | None
    """The turn whose work this one carries on."""
    retryable: bool = False
    """Whether it has failed, and a retry can still carry it on."""
    parent_id: str | None
    """The turn that delegated this one."""
    batch_id: str | None = None
    replay_of: str | None = None
    """The stored turn that an evaluation tries again with this one."""
    followed_by: str | None
    """The turn made from steering messages that came too late for this one."""
    last_event_id: int
    """The newest event in this turn's log: follow from here to see only what happens next."""
    no_worker: bool = False
    """Whether it is unfinished, and no worker is there to carry it on."""
    unknown_outcomes: list[UnknownOutcome] = []
    """The calls, its children's too, that may or may not have taken effect, until a late result settles one."""
    late_results: list[LateResult] = []
    """The calls that finished after the model had been given another result."""
    commands: list[Command] = []
    """Its background commands, as far as this process's home knows of them."""
    temporal_ui_url: str | None = None

    def seen_by(self, reach: Reach) -> "Turn":
        """Return the turn with its ids as that caller knows them. An end user is told nothing of the deployment."""
        if reach.tenant is None:
            return self
        ids = {"id", "conversation_id", "retry_of", "parent_id", "followed_by", "batch_id", "replay_of"}
        shown: dict[str, object] = {name: id and reach.shown(id) for name, id in self if name in ids}
        shown["waits"] = [wait.model_copy(update={"turn_id": reach.shown(wait.turn_id)}) for wait in self.waits]
        shown["isolated"] = self.isolated and self.isolated.model_copy(update={"path": None})
        turn = self.model_copy(update=shown)
        return turn._for_end_user() if reach.user else turn

    def _for_end_user(self) -> "Turn":
        paused = {"text": PAUSED}
        shown = {
            "error": self.error and (told_of(self.end_reason, self.error) if self.end_reason else PAUSED),
            "held_up": self.held_up and HELD_UP,
            "waits": [each.model_copy(update=paused) if each.kind == "pause" else each for each in self.waits],
            "check": self.check and self.check.model_copy(update={"output": "", "touched": []}),
            "usage": self.usage.model_copy(update={"cost": None}),
            "commands": [each.model_copy(update={"log": ""}) for each in self.commands],
        }
        return self.model_copy(update=shown | {"workspace": None, "temporal_ui_url": None})


class TurnFilter(BaseModel, frozen=True):
    status: list[Status] = []
    reason: EndReason | PauseReason | None = None
    conversation_id: Annotated[str, AfterValidator(lambda id: id if is_stored_id(id) else _id(id))] | None = None
    workspace: Line | None = None
    metadata: Annotated[dict[str, JsonValue], Field(max_length=16)] = {}
    retryable: bool = False
    unknown: bool = False
    unapplied: bool = False

    def statuses(self) -> list[Status]:
        """A pause reason implies its status, which an index can find."""
        return self.status or (["paused"] if self.reason in get_args(PauseReason) else [])


_Item = TypeVar("_Item")


class Page(BaseModel, Generic[_Item], frozen=True):
    """Part of a list, newest first. Pass `next` as `after` for the rest."""

    items: list[_Item]
    next: str | None


class ServiceStatus(BaseModel, frozen=True):
    """What runs, and where."""

    temporal_address: str
    temporal_ui_url: str | None
    workers: int
    running: int
    """Turns that hold a slot."""
    pending: int
    """Turns that wait for a slot or for their conversation."""
    max_concurrent: int
    max_pending: int
    oldest_wait: float
    """Seconds since the oldest pending turn was accepted."""
    undelivered: int = 0
    """Deliveries that `notify` or the webhook has yet to take."""
    delivery_error: str | None = None
    """Why the oldest of those that have failed did. The sinks are the operator's, so a tenant is not told."""
