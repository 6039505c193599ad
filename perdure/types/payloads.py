"""What the workflow and its activities say to each other.

Each ignores fields that it does not know, and each new field has a default, so that neighbouring releases can work on
one turn.
"""

import json
from datetime import timedelta
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, JsonValue, model_validator
from pydantic.json_schema import SkipJsonSchema

from perdure.text import clean, cut, headline
from perdure.types.agents import HookSpec
from perdure.types.messages import Omittable, ToolSpec, Usage
from perdure.types.requests import Answer, Limits, Replay, TurnRequest
from perdure.types.steps import INLINE_CHARS, Call, CallResult, Excerpt, Steering, Step
from perdure.types.tenants import TenantName, local
from perdure.types.turns import Check, EndReason, PauseReason, Status
from perdure.types.waits import OpenWait, Resolution

HEARTBEAT_TIMEOUT = timedelta(seconds=30)
"""For an attempt that is lost while its worker lives. Those of a lost worker are failed by the others, far sooner."""
HEARTBEAT_EVERY = timedelta(seconds=20)
TASK_TIMEOUT = timedelta(seconds=2)
"""No client can fail a workflow task, so one that dies with its worker waits this long."""

SEARCH_ATTRIBUTES = ("PerdureConversation", "PerdureStatus")
ACCEPTED = "perdure_accepted"
"""The memo of a workflow that perdure started, for a turn that the store already has."""
CROWDED = 0.8
"""The share of a model's window at which a conversation is compacted."""


def as_label(text: str, limit: int = 80) -> str:
    """One line for the Temporal UI, which renders Markdown and allows 400 bytes. What could make a link is disarmed."""
    return headline(clean(text), limit).replace("](", "] (").replace("<", "\u2039")


class PinnedLimits(Limits, frozen=True):
    """The limits that a turn runs under: the chosen ones, and those that only a worker sets."""

    context_tokens: int
    retry_paused_after: float
    max_children: int = 32
    renews_steps: Omittable[bool] = None
    """Set if nobody chose `max_steps`, which then counts from the last check that found new work."""

    def reached(self, spent: Usage) -> str | None:
        """Say which limit on spending has been reached, if one has."""
        if self.max_tokens and spent.total >= self.max_tokens:
            return at_limit(f"{self.max_tokens:,} tokens", "--max-tokens")
        if self.max_cost and spent.cost is None:
            return "The provider has not said what a reply cost, so max_cost cannot be kept. The turn's work is kept."
        if self.max_cost and (spent.cost or 0) >= self.max_cost:
            return at_limit(f"${self.max_cost:g}", "--max-cost")
        return None


def at_limit(limit: str, flag: str) -> str:
    return f"The turn reached its limit of {limit}. Its work is kept: `perdure turns retry {flag} N` carries on."


class Plan(BaseModel, frozen=True):
    """What a turn pins, so that any worker runs it the same way. It travels by hash, and each worker reads it once."""

    model: str
    system_prompt: str
    tools: list[str]
    workspace: str
    approval: Literal["ask", "auto", "waived", "sandbox"]
    metadata: dict[str, JsonValue]
    limits: PinnedLimits
    tenant: str | None = None
    unpriced: Omittable[str] = None
    """A model of its chain whose price is unknown."""
    for_end_user: bool = False
    agent: str | None = None
    specs: dict[str, ToolSpec] = {}
    """The tools as the model is told of them, whatever code a worker has."""
    mcp_instructions: Omittable[str] = None
    """What the servers of those tools say of them. It follows the system prompt."""
    declared: list[str] = []
    """Those that are known by their spec alone."""
    delegates: list[str] = []
    output_schema: dict[str, JsonValue] | None = None
    output_is_the_agents: bool = False
    """Whether the agent's own type checks the answer, and not the schema alone."""
    describes_project: bool = False
    """Whether the conversation's own description of the project is yet to replace `system_prompt`."""
    reads_notes: Omittable[bool] = None
    """Whether a folder's notes reach the model when it first works there."""
    ephemeral: bool = False
    sandbox: bool = False
    allowed_hosts: list[str] = []
    allow: list[str] = []
    deny: list[str] = []
    hooks: list[HookSpec] = []
    until: Omittable[str] = None
    protect: list[str] = []
    outlets: list[str] = []
    """The sinks that are told of its changes."""
    origin: str | None = None
    snapshots: bool = False
    copy_id: str | None = None
    """The private copy of `workspace` in which an isolated conversation works."""
    setup: Omittable[str] = None
    """The command that prepares that copy."""
    unattended: bool = False
    batch_id: Omittable[str] = None
    replays: Omittable[Replay] = None
    depth: int = 0
    """How many turns are above a delegated one."""
    # The rest is known once the turn has its conversation.
    conversation_id: str = ""
    tree: str = ""
    cache_scope: str = ""
    task: str | None = None
    """The hash of the message that set the task."""

    @property
    def has_check(self) -> bool:
        return bool(self.until or self.protect or self.hooks_on("check"))

    def hooks_on(self, *points: str) -> list[HookSpec]:
        return [hook for hook in self.hooks if hook.on in points]

    def pruned(self) -> "Plan":
        """Return the plan without the specs that a worker can supply."""
        return self.model_copy(update={"specs": {name: self.specs[name] for name in self.declared}})


class TurnInput(TurnRequest, frozen=True):
    """The workflow's input: the fields of a request."""

    model_config = ConfigDict(extra="allow")

    tenant: Omittable[TenantName] = None
    begun: SkipJsonSchema[Omittable["BeginReply"]] = None
    """perdure's own: what `begin` would say, if the turn had all that it needs when it was accepted."""

    @model_validator(mode="before")
    @classmethod
    def _name_a_misspelt_message(cls, fields: Any) -> Any:
        if isinstance(fields, dict) and "message" not in fields:
            raise ValueError(f"The input needs a `message`. It has: {headline(', '.join(fields)) or 'nothing'}")
        return fields

    @property
    def summary(self) -> str:
        return as_label(self.message)

    @classmethod
    def preview(cls, request: TurnRequest, begun: "BeginReply | None" = None) -> "TurnInput":
        """Make the short input for a turn that the store has accepted, and so holds whole."""
        return cls(
            message=cut(request.message, INLINE_CHARS),
            conversation_id=request.conversation_id and local(request.conversation_id),
            agent=request.agent,
            origin=request.origin,
            begun=begun,
        )


class BeginRequest(BaseModel, frozen=True):
    """What a workflow tells the store as it starts."""

    input: TurnInput
    accepted: bool
    execution: str
    """The same after a reset, and different when a workflow's id is used again."""


class StartingPoint(BaseModel, frozen=True):
    """Where a turn starts from, once it has its conversation."""

    plan: str
    model: str
    limits: PinnedLimits
    only_compacts: bool
    step: Step
    has_check: Omittable[bool] = None
    has_hooks: Omittable[bool] = None


class Report(BaseModel, frozen=True):
    """What the workflow tells the store when it must wait, and when it wants to go on."""

    waits: list[OpenWait] = []
    answers: list[Resolution] = []
    decided: list[tuple[Call, CallResult]] = []
    """Results that no activity has made, and so none has recorded."""
    needs_start: bool = True


class ReportReply(BaseModel, frozen=True):
    """The store's reply to a report."""

    has_slot: bool
    answers: list[Resolution] = []
    """The first answer that each wait was given, by whatever way."""
    notices: list[Steering] = []
    """What the model is to be told about those answers."""
    results: Omittable[dict[str, CallResult]] = None
    """By key, those on record that are not the ones reported, as when a workflow task is done again a little later."""
    start: Omittable[StartingPoint] = None


class BeginReply(BaseModel, frozen=True):
    """The store's reply to a workflow that has started."""

    conversation_id: str
    searchable: bool = False
    steering: list[Steering]
    """What was sent before there was a workflow to signal."""
    standing: ReportReply
    taken_over: Omittable[dict[str, JsonValue]] = None
    """The fields of the state that a migration has rebuilt for a turn whose history cannot be replayed."""
    counts_pauses: bool = False
    """False in the histories that name each pause by its time."""


class Draft(BaseModel, frozen=True):
    """A compaction under way: a summary of the first `covered` characters of the older messages."""

    window: int
    covered: int = 0
    summary: str = ""
    whole: Omittable[str] = None


class ModelCall(BaseModel, frozen=True):
    plan: str
    model: str
    fallback: Omittable[str] = None
    """The model to ask in its place."""
    step: Step
    steering: list[Steering] = []
    draft: Omittable[Draft] = None
    window: Omittable[int] = None
    """The model's window, once an activity has told the workflow."""

    @property
    def asked(self) -> str:
        return self.fallback or self.model


class ModelResult(BaseModel, frozen=True):
    model: str
    usage: Usage
    """Of this call alone."""
    step: Step
    seen: list[str] = []
    """The steering messages that are now in the transcript."""
    window: Omittable[int] = None
    draft: Omittable[Draft] = None

    def saying(self, text: str) -> "ModelResult":
        """Return the same result with another text in its reply."""
        reply = self.step.reply and self.step.reply.model_copy(update={"text": text})
        return self.model_copy(update={"step": self.step.model_copy(update={"reply": reply})})


class ToolRequest(BaseModel, frozen=True):
    plan: str
    call: Call
    edited: bool = False
    """Whether its approver changed the arguments."""
    model: Omittable[str] = None
    limits: Omittable[PinnedLimits] = None
    """With `model`, what a delegated task gets."""


class CheckRequest(BaseModel, frozen=True):
    plan: str
    ask: int
    """The model call that gave the answer. It names the verdict."""
    step: int
    answer: list[str]
    output: Omittable[Excerpt] = None
    """These two are as in an `Ending`."""


class CheckResult(BaseModel, frozen=True):
    check: Check
    is_idle: bool
    """Whether the round brought nothing that the turn had not begun with, or been judged on."""


class Failure(BaseModel, frozen=True):
    """The details of an activity's failure that retrying will not mend."""

    kind: PauseReason | Literal["overflow", "rejected", "refused", "limit"]
    message: str
    retry_after: float | None = None
    """The seconds after which a pause ends by itself."""
    window: int | None = None
    fallback: str | None = None


class ApproveSignal(Answer, frozen=True):
    model_config = ConfigDict(extra="ignore")

    id: str | None = None
    """The approval; by default, the one that the turn is waiting for."""
    approved: bool = True

    @model_validator(mode="before")
    @classmethod
    def _no_yes_by_mistake(cls, fields: Any) -> Any:
        """A later release's fields are passed over, but `{"approve": false}` must not count as the default."""
        if isinstance(fields, dict) and "approved" not in fields and fields.keys() - cls.model_fields.keys():
            raise ValueError("has an unknown field, and no `approved`")
        return fields

    def resolving(self, key: str) -> Resolution:
        arguments = None if self.arguments is None else json.dumps(self.arguments, ensure_ascii=False, sort_keys=True)
        fields = self.model_dump(include={"approved", "reason", "always", "by"})
        return Resolution(key=key, arguments=arguments if self.approved else None, **fields)


def _bounded(value: JsonValue) -> JsonValue:
    """A signal cannot be refused, and it stays in the state until it is taken."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return value if len(text) <= INLINE_CHARS else cut(text, INLINE_CHARS)


class AnswerSignal(BaseModel, frozen=True):
    key: str | None = None
    """By default, that of the one question that is open."""
    value: Annotated[JsonValue, AfterValidator(_bounded)]


class Resume(BaseModel, frozen=True):
    model: str | None = None


class Steer(BaseModel, frozen=True):
    message: str
    id: str | None = None


class Ending(BaseModel, frozen=True):
    reason: EndReason
    error: str | None = None
    step: Omittable[Step] = None
    """The checkpoint. Whoever ends a turn without its workflow has none, and the receipts stand in."""
    answer: list[str] = []
    """The hashes of the replies that make up the answer: the last, after those that it continues."""
    output: Omittable[Excerpt] = None

    @property
    def status(self) -> Status:
        return self.reason if self.reason in ("completed", "stopped") else "failed"


class Outcome(BaseModel, frozen=True):
    """The workflow's result. An answer of more than 64,000 characters is cut, and has no `output`.

    `Client.turn` has it whole.
    """

    turn_id: str
    conversation_id: str
    end_reason: EndReason
    answer: str | None
    output: JsonValue = None
    error: str | None
    usage: Usage
