"""A turn as its caller sees it."""

from datetime import datetime
from typing import Annotated, Generic, Literal, TypeVar, get_args

from pydantic import BaseModel, Field, JsonValue

from perdure.text import digest
from perdure.types.messages import Documented, Message, Omittable, ToolCall, Usage
from perdure.types.requests import Line, StoredId
from perdure.types.snapshots import Isolation
from perdure.types.tenants import Reach

MAX_PAGE = 500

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


def sandbox_id(turn_id: str, conversation_id: str, tree: str, ephemeral: bool) -> str:
    """A conversation's turns share a sandbox. The tree tells it from that of a deleted one with the same id."""
    return digest(turn_id if ephemeral else conversation_id, tree)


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
    conversation_id: StoredId | None = None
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
