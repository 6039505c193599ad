"""The routes under /v1/turns, /v1/changes, /v1/updates and /v1/conversations."""

import json
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Annotated, Any, Literal, TypeVar

from fastapi import APIRouter, Body, Header, Query, Request, Response
from pydantic import BaseModel, Field, JsonValue
from pydantic.json_schema import SkipJsonSchema

from perdure.attachments import Attachment
from perdure.errors import Forbidden, InvalidRequest
from perdure.server.requests import Paging, Perdure, Strict, is_end_user
from perdure.server.responses import STREAMS, EventStream, hold
from perdure.store import versions
from perdure.types.changes import start_of
from perdure.types.conversations import Conversation, ConversationSummary, Decision, Items
from perdure.types.messages import Given
from perdure.types.requests import MAX_ATTACHMENTS, Answer, Id, Limits, Line, TurnRequest, UserText
from perdure.types.snapshots import Diff, FilePlan
from perdure.types.turns import MAX_PAGE, Command, EndReason, Overwrite, Page, PauseReason, Status, Turn

turns = APIRouter(prefix="/v1/turns", tags=["turns"])
files = APIRouter(prefix="/v1/turns", tags=["files"])
callbacks = APIRouter(prefix="/v1/callbacks", tags=["turns"])
changes = APIRouter(prefix="/v1", tags=["changes"])
conversations = APIRouter(prefix="/v1/conversations", tags=["conversations"])

_T = TypeVar("_T")
PATCH = "text/x-diff"
_BYTES: dict[int | str, dict[str, Any]] = {200: {"content": {"application/octet-stream": {}}}}


class TurnFilters(Paging):
    status: list[Status] = Field(default=[])
    """Any of these."""
    reason: EndReason | PauseReason | None = None
    """Only the turns with this end reason or pause reason."""
    conversation_id: str | None = None
    metadata: list[Annotated[str, Field(pattern="=")]] = Field(default=[])
    """All of these, each as `key=value`."""
    retryable: bool = False
    """Only the failed turns that a retry can still carry on."""
    unknown: bool = False
    """Only the turns with an unknown outcome."""
    unapplied: bool = False
    """Only the newest turn of each private copy whose work is neither applied nor discarded."""


class NewTurn(TurnRequest, frozen=True):
    """What starts a turn. Only `message` is required, and a field that is null comes from the worker's settings."""

    attachments: list[Attachment] = Field(default=[], max_length=MAX_ATTACHMENTS)  # type: ignore[assignment]
    """Up to 20 images, PDFs and text files, each with its `data` in base64."""
    origin: SkipJsonSchema[None] = Field(default=None, exclude=True)
    batch_id: SkipJsonSchema[None] = Field(default=None, exclude=True)
    replays: SkipJsonSchema[None] = Field(default=None, exclude=True)


class Stopped(BaseModel):
    stopped: bool


class Retry(Limits, Given, frozen=True):
    """What to change for the new try."""

    from_step: int | None = None
    """Take the files and the conversation back to before this step, and go on in a fork."""
    message: UserText | None = None
    """With `from_step`: what to tell the model there."""
    keep: list[str] = Field(default=[], max_length=1000)
    """With `from_step`: paths to leave as they are."""
    plan: str | None = None
    """With `from_step`: the id of the plan that the caller agrees to."""
    model: Line | None = None
    retry_id: Id | None = None
    """The id of the new turn. It makes the request safe to repeat."""


class ItemsQuery(Strict):
    limit: Annotated[int, Field(ge=1, le=MAX_PAGE)] = 100
    """How many messages to show."""
    before: str | None = None
    """The `earlier` of the page after."""


class Value(Strict):
    value: JsonValue
    """The answer. A string goes to the model as it is, and any other value as JSON."""


class Steer(Strict):
    message: UserText
    message_id: Id | None = None
    """Makes the request safe to repeat."""


def _stream(source: AsyncGenerator[_T], spell: Callable[[_T], str], how: str = " with Last-Event-ID") -> EventStream:
    """Send each item as a frame. A stream that is cut short ends with a comment on `how` to reconnect."""

    async def frames() -> AsyncGenerator[str]:
        async with aclosing(source):
            async for each in source:
                yield f"{spell(each)}\n\n"

    return EventStream(frames(), lambda _: f": reconnect{how}\n\n")


@turns.post("", status_code=202)
async def start_turn(client: Perdure, body: Annotated[NewTurn, Body(examples=[{"message": "Say hello."}])]) -> Turn:
    """Accept a turn. The same `turn_id` again gives the same turn. A full queue gives 429."""
    offers = await client.offers() if (body.tools or body.until) and not is_end_user(client) else None
    given = client.settings.builtin_tools or ["shell"] * (not client.settings.tools)
    known = offers.tools if offers else given
    has_shell = {"shell", "all"} & {*known}
    if body.until and not (has_shell or is_end_user(client)):  # whose token cannot choose it at all
        raise Forbidden("until: this service has no `shell` tool, so a request may not set a command.")
    if unknown := [name for name in body.tools or () if offers and name not in (*known, "delegate")]:
        raise InvalidRequest(f"tools: there is no tool {unknown[0][:100]!r}. The tools are: {', '.join(known)}.")
    return await client.start(**body.choices())


@turns.get("")
async def list_turns(client: Perdure, filters: Annotated[TurnFilters, Query()]) -> Page[Turn]:
    """Turns that match every filter, newest first."""
    metadata = dict(entry.split("=", 1) for entry in filters.metadata)
    return await client.turns(**filters.model_dump(exclude={"metadata"}), metadata=metadata)


@turns.get("/{turn_id}")
async def get_turn(
    client: Perdure, request: Request, turn_id: str, wait: Annotated[float, Query(ge=0, le=86400)] = 0
) -> Turn:
    """Get a turn. With `wait`, hold the reply for up to that many seconds while it is queued or running."""
    return await (hold(request, client.turn(turn_id, wait=wait)) if wait else client.turn(turn_id))


@turns.get("/{turn_id}/request")
async def get_request(client: Perdure, turn_id: str) -> TurnRequest:
    """What started the turn, with its whole message."""
    return await client.request_of(turn_id)


@turns.get("/{turn_id}/items")
async def get_turn_items(client: Perdure, turn_id: str, query: Annotated[ItemsQuery, Query()]) -> Items:
    """The turn as it is shown, even if it is ephemeral."""
    return await client.turn_items(turn_id, limit=query.limit, before=query.before or None)


@turns.get("/{turn_id}/events", response_class=EventStream, responses=STREAMS)
async def follow_turn(
    client: Perdure, turn_id: str, last_event_id: Annotated[int, Header(ge=0, le=10**18)] = 0
) -> EventStream:
    """AG-UI events from the start, or after `Last-Event-ID`, up to `RUN_FINISHED` or `RUN_ERROR`."""
    # An unknown turn is a 404, which cannot be said once the stream has begun. The turn itself may be megabytes.
    await client.request_of(turn_id)
    return _stream(client.events(turn_id, after=last_event_id), lambda each: f"id: {each.id}\ndata: {each.to_json()}")


@turns.post("/{turn_id}/stop")
async def stop_turn(client: Perdure, turn_id: str) -> Stopped:
    """End the turn and keep its work. `stopped` is false if it had already ended."""
    return Stopped(stopped=await client.stop(turn_id))


@turns.post("/{turn_id}/commands/{command_id}/stop")
async def stop_command(client: Perdure, turn_id: str, command_id: str) -> Command:
    """End a command that the turn started in the background."""
    return await client.stop_command(turn_id, command_id)


@turns.post("/{turn_id}/shutdown")
async def shut_down_turn(client: Perdure, turn_id: str) -> Turn:
    """Pause the turn once its running calls have finished."""
    return await client.shutdown(turn_id)


@turns.post("/{turn_id}/resume")
async def resume_turn(client: Perdure, turn_id: str) -> Turn:
    """Go on from a pause. A turn that is not paused gives 409."""
    return await client.resume(turn_id)


@turns.post("/{turn_id}/retry")
async def retry_turn(client: Perdure, turn_id: str, body: Retry | None = None) -> Turn:
    """The turn that carries the work on: this one if it is paused, and a new one after a failure or a limit."""
    return await client.retry(turn_id, **dict(body or Retry()))


@turns.post("/{turn_id}/approvals/{approval_id}")
async def answer_approval(client: Perdure, turn_id: str, approval_id: str, body: Answer) -> Turn:
    """Approve or deny a call. The first answer stands: the same again does nothing, and another gives 409."""
    if body.approved:
        return await client.approve(turn_id, approval_id, always=body.always, arguments=body.arguments, by=body.by)
    return await client.deny(turn_id, approval_id, body.reason, always=body.always, by=body.by)


@turns.get("/{turn_id}/approvals/{approval_id}")
async def get_decision(client: Perdure, turn_id: str, approval_id: str) -> Decision:
    """The answer that stands, and who gave it. 404 until there is one."""
    return await client.decision(turn_id, approval_id)


@turns.get("/{turn_id}/approvals/{approval_id}/diff")
async def preview_write(client: Perdure, turn_id: str, approval_id: str) -> Overwrite:
    """What a `write_file` or an `edit_file` that waits would change. 409 if this server cannot read the file."""
    return await client.overwrite(turn_id, approval_id)


@turns.post("/{turn_id}/answers/{key}")
async def answer_question(client: Perdure, turn_id: str, key: str, body: Value) -> Turn:
    """Answer a question or a tool's `Wait`. An early answer is kept. The first one stands, and another gives 409."""
    return await client.answer(turn_id, key, body.value)


@callbacks.post("/{callback}", status_code=204)
async def call_back(client: Perdure, callback: str, body: Value) -> None:
    """Give a call its result, at its `callback_url`. The first one stands, and another gives 409."""
    await client.call_back(callback, body.value)


@turns.post("/{turn_id}/messages")
async def steer_turn(client: Perdure, turn_id: str, body: Steer) -> Turn:
    """Send a message to a turn. The reply is the turn that has it: a new one, if it came too late for this one."""
    return await client.send(turn_id, body.message, message_id=body.message_id)


class Form(Strict):
    step: int | None = None
    """Just this step, counted from 1."""
    format: Literal["patch", "json", "stat"] = "patch"
    """`stat` is `json` without the patches."""


class Keeping(Strict):
    keep: list[str] = Field(default=[], max_length=1000)
    """Paths to leave as they are."""


class Agreeing(Keeping):
    plan: str | None = None
    """The id of the plan that the caller agrees to."""


class UndoQuery(Keeping):
    step: int | None = None
    """The first step to take back."""


class Undo(UndoQuery, Agreeing):
    """Which steps to take back, and the caller's consent."""


class ApplyQuery(Keeping):
    branch: str | None = Field(default=None, max_length=200)
    """Make this branch of the job's commits, and touch no file."""


class Apply(ApplyQuery, Agreeing):
    """Where the job's work is to go, and the caller's consent."""


class Discard(Strict):
    yes: bool = False
    """Discard it even if its work is not applied."""


class FromStep(Keeping):
    from_step: int = 1


@files.get("/{turn_id}/diff", response_model=Diff, responses={200: {"content": {PATCH: {}}}})
async def diff_turn(client: Perdure, turn_id: str, form: Annotated[Form, Query()]) -> Diff | Response:
    """What the turn's finished calls changed: as a patch that `git apply` takes, or as JSON."""
    if form.format != "patch":
        return await client.diff(turn_id, step=form.step, patches=form.format == "json")
    patch = await client.patch(turn_id, step=form.step)
    return Response(patch, media_type=PATCH, headers={"X-Content-Type-Options": "nosniff"})


@files.get("/{turn_id}/undo")
async def plan_undo(client: Perdure, turn_id: str, query: Annotated[UndoQuery, Query()]) -> FilePlan:
    """What an undo would do."""
    return await client.plan(turn_id, "undo", step=query.step, keep=query.keep)


@files.post("/{turn_id}/undo")
async def undo_turn(client: Perdure, turn_id: str, body: Undo | None = None) -> FilePlan:
    """Take back the turn's changes. A 409 has changed nothing, and has the `plan` to agree to or the `paths`."""
    return await client.undo(turn_id, **dict(body or Undo()))


@files.get("/{turn_id}/redo")
async def plan_redo(client: Perdure, turn_id: str, query: Annotated[Keeping, Query()]) -> FilePlan:
    """What a redo would do."""
    return await client.plan(turn_id, "redo", keep=query.keep)


@files.post("/{turn_id}/redo")
async def redo_turn(client: Perdure, turn_id: str, body: Agreeing | None = None) -> FilePlan:
    """Take back the turn's latest undo."""
    return await client.redo(turn_id, **dict(body or Agreeing()))


@files.get("/{turn_id}/apply")
async def plan_apply(client: Perdure, turn_id: str, query: Annotated[ApplyQuery, Query()]) -> FilePlan:
    """What an apply would do."""
    return await client.plan(turn_id, "apply", **dict(query))


@files.post("/{turn_id}/apply")
async def apply_turn(client: Perdure, turn_id: str, body: Apply | None = None) -> FilePlan:
    """Merge an isolated conversation's changes into the workspace, or make a branch of them."""
    return await client.apply(turn_id, **dict(body or Apply()))


@files.post("/{turn_id}/discard")
async def discard_turn(client: Perdure, turn_id: str, body: Discard | None = None) -> Turn:
    """Delete an isolated conversation's private copy."""
    return await client.discard(turn_id, **dict(body or Discard()))


@files.get("/{turn_id}/retry")
async def plan_retry(client: Perdure, turn_id: str, query: Annotated[FromStep, Query()]) -> FilePlan:
    """What a retry from that step would do to the files, and the calls whose effects it cannot take back."""
    return await client.plan(turn_id, "retry", step=query.from_step, keep=query.keep)


@changes.get("/changes", response_class=EventStream, responses=STREAMS)
async def follow_changes(
    client: Perdure,
    last_event_id: Annotated[str | None, Header()] = None,
    after: Annotated[str | None, Query()] = None,
) -> EventStream:
    """Each time that a turn waits, pauses or ends: from the oldest that is kept, after an id, or after `now`."""
    # The client checks both too, but only once the stream has begun, when it is too late for a status.
    start_of(after := last_event_id or after)
    if is_end_user(client):
        raise Forbidden("An end user's token may not follow the changes, since that stream would outlive it.")
    return _stream(client.changes(after=after), lambda each: f"id: {each.id}\ndata: {each.model_dump_json()}")


@changes.get("/updates", response_class=EventStream, responses=STREAMS)
async def follow_updates(client: Perdure, watch: Annotated[list[str], Query()]) -> EventStream:
    """A version of each topic, and then of each that changes, for a page to know what to read again.

    Each message is `{topic: version}`, and comes within a second of the change as a rule. The stream ends with its
    token. The topics are:

    - `turns`, which changes with a turn's start, status or waits, a fork or a deletion;
    - `conversation:ID`, with its turns, their children's steps, their marks and its private copy;
    - `events:ID`, with each event of that conversation's live turn;
    - `workers`, `copies` (the jobs that await review), `batches` (the newest 50) and `schedules`.
    """
    versions.check(watch)
    return _stream(client.updates(watch), lambda each: f"data: {json.dumps(each)}", how="")


class ConversationFilters(Paging):
    source: str | None = None
    search: str | None = None
    """Words that the user or the model said, or their starts, in any order."""
    delegated: bool = True
    """False leaves out the conversations of children and of batches' items."""
    order: Literal["created", "activity"] = "created"


class Into(Strict):
    into: Id | None = None
    """The id of the new conversation."""


@conversations.get("")
async def list_conversations(
    client: Perdure, filters: Annotated[ConversationFilters, Query()]
) -> Page[ConversationSummary]:
    """List conversations, newest first, without their messages.

    `search` finds those in which each of its words begins a word that the user or the model said, there or in a fork.
    It ignores order, case, accents and punctuation, and works in any script. Of one message, the first 5,000 different
    words are indexed. For an end user, only the conversation's own messages count.
    """
    return await client.conversations(**dict(filters))


@conversations.get("/{conversation_id}")
async def get_conversation(
    client: Perdure,
    conversation_id: str,
    context: bool = False,
    limit: Annotated[int | None, Query(ge=1, le=MAX_PAGE)] = None,
    before: str | None = None,
) -> Conversation:
    """Get a conversation, with everything that was said or, with `context`, what the model now sees of it.

    `limit` gives only the newest messages, and that page's `earlier` is the `before` of the next.
    """
    return await client.conversation(conversation_id, context=context, limit=limit, before=before or None)


@conversations.get("/{conversation_id}/items")
async def get_items(client: Perdure, conversation_id: str, query: Annotated[ItemsQuery, Query()]) -> Items:
    """The conversation as it is shown, live or saved, in pages from its end."""
    return await client.items(conversation_id, limit=query.limit, before=query.before or None)


@conversations.get("/{conversation_id}/attachments/{hash}", response_class=Response, responses=_BYTES)
async def get_attachment(client: Perdure, conversation_id: str, hash: str) -> Response:
    """A file that one of its messages names. The message has its type, so no browser takes it for a page."""
    data = await client.attachment(conversation_id, hash)
    return Response(data, media_type="application/octet-stream", headers={"X-Content-Type-Options": "nosniff"})


@conversations.delete("/{conversation_id}", status_code=204)
async def delete_conversation(client: Perdure, conversation_id: str) -> None:
    """Delete its text, less what a fork shares, with its turns. Their workflows' histories go soon after."""
    await client.delete_conversation(conversation_id)


@conversations.post("/{conversation_id}/fork", status_code=201)
async def fork_conversation(client: Perdure, conversation_id: str, body: Into | None = None) -> Conversation:
    """A new conversation with the same messages so far."""
    return await client.fork(conversation_id, into=body.into if body else None)


@conversations.post("/{conversation_id}/compact", status_code=202)
async def compact_conversation(client: Perdure, conversation_id: str, body: Into | None = None) -> Turn:
    """Start a turn that summarises the older messages. With `into`, the conversation ends and goes on there."""
    return await client.compact(conversation_id, into=body.into if body else None)
