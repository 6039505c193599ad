"""The one door to perdure. The command line and the HTTP service are thin calls on it."""

import asyncio
import logging
import math
import secrets
import time
from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, aclosing, closing, contextmanager, suppress
from datetime import date
from pathlib import Path
from typing import Any, Literal, Self, cast

from pydantic import JsonValue, TypeAdapter, ValidationError

from perdure import tools as toolkit
from perdure.attachments import Attachment, prepare
from perdure.cluster import Cluster
from perdure.errors import Conflict, InvalidRequest, NotCompleted, NotFound, TooLarge, explain
from perdure.settings import Settings
from perdure.snapshots.history import History
from perdure.store import (
    Store,
    admission,
    answers,
    conversations,
    deletion,
    deliveries,
    ending,
    history,
    requests,
    steering,
    sweep,
    tallies,
    turns,
    usage,
    watching,
    workers,
)
from perdure.store.admission import Planner, Route
from perdure.store.transaction import Transaction
from perdure.text import digest
from perdure.tools import Tool
from perdure.tools.agent import Agent, Output
from perdure.types.agents import Offers
from perdure.types.changes import Change, start_of
from perdure.types.conversations import Conversation, ConversationFilter, ConversationSummary
from perdure.types.events import NEEDS_SOMEONE, Event
from perdure.types.messages import AttachmentRef, Message, ToolSpec, unpaired
from perdure.types.payloads import ApproveSignal, Ending, Resume
from perdure.types.snapshots import Diff, LastingCall
from perdure.types.tenants import DailyUsage, TenantName
from perdure.types.turns import (
    MAX_ATTACHMENTS,
    TOO_LARGE,
    Answered,
    Command,
    EndReason,
    Id,
    Overwrite,
    Page,
    PauseReason,
    ServiceStatus,
    Status,
    Turn,
    TurnFilter,
    TurnRequest,
    new_id,
)
from perdure.worker import background, origins
from perdure.worker.embedded import Parts
from perdure.worker.leftovers import Janitor

logger = logging.getLogger(__name__)

_ID = TypeAdapter[str](Id)
_TENANT = TypeAdapter[str](TenantName)

Attachable = Attachment | AttachmentRef | Path | str


class Client:
    """Starts, follows and operates turns. Use it as `async with Client() as client`.

    With `worker=True`, `tools` or `agents`, this process also runs turns, and leaving the block drains it. Otherwise
    they run wherever a `perdure serve` or `perdure worker` with the same settings does. With `terminal=True`, as for
    the command line, its turns keep this process's folder, settings and environment at any worker with its home.
    """

    def __init__(
        self,
        settings: Settings | None = None,
        *,
        worker: bool = False,
        tools: Sequence[Tool] = (),
        agents: Sequence[Agent[Any]] = (),
        deps: object = None,
        terminal: bool = False,
    ) -> None:
        self.settings = settings or Settings.load()
        self.picked_up: list[str] = []
        """The turns that this process's worker found under way when it started."""
        self._hosts_worker = worker or bool(tools or agents)
        self._is_terminal = terminal
        self._origin: str | None = None
        self._code = (tools, agents, deps)
        self._planner: Planner = _leave_to_a_worker
        self._stack = AsyncExitStack()

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            await self._open(stack)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    def tenant(self, name: str) -> "Client":
        """This client, confined to one tenant: another's ids are not found, and two may choose the same id."""
        from perdure.tenancy import Confined

        with _checking("tenant: "):
            return Confined(self, _TENANT.validate_python(name))

    async def run(self, agent: Agent[Output] | str, message: str, **fields: Any) -> Output:
        """Start a turn, and give its answer as the agent's output type. `fields` are those of `start`.

        It waits through approvals, questions and pauses. A turn that ends with no answer raises `NotCompleted`.
        For an agent that is only named, the answer is text.
        """
        turn = await self.start(message, agent=agent, **fields)
        async for event in self.events(turn.id, after=turn.last_event_id):
            if event.kind == "paused" and event.value:
                logger.warning("Turn %s is paused (%s). %s", turn.id, event.value["reason"], event.value["error"] or "")
        turn = await self.turn(turn.id)
        if turn.answer is None:
            raise NotCompleted(turn)
        if isinstance(agent, Agent) and agent.output is not str:
            return agent.adapter.validate_json(turn.answer)
        return cast(Output, turn.answer)

    async def start(
        self,
        message: str,
        *,
        attachments: Sequence[Attachable] = (),
        conversation_id: str | None = None,
        turn_id: str | None = None,
        conversation_key: str | None = None,
        source: str = "api",
        ephemeral: bool = False,
        metadata: Mapping[str, JsonValue] | None = None,
        agent: Agent[Any] | str | None = None,
        output_schema: Mapping[str, JsonValue] | None = None,
        client_tools: Sequence[ToolSpec | Mapping[str, JsonValue]] = (),
        model: str | None = None,
        system_prompt: str | None = None,
        tools: Sequence[str] | None = None,
        workspace: str | None = None,
        isolated: bool = False,
        approval: Literal["ask", "auto", "sandbox"] | None = None,
        for_end_user: bool = False,
        max_steps: int | None = None,
        max_tokens: int | None = None,
        max_seconds: float | None = None,
        max_cost: float | None = None,
        history: Sequence[Message] = (),
    ) -> Turn:
        """Accept a turn; `TurnRequest` describes the fields. `history` opens a new conversation with those messages."""
        given = {
            name: value for name, value in locals().items() if name in TurnRequest.model_fields and value is not None
        }
        given["agent"] = agent.name if isinstance(agent, Agent) else agent
        given["attachments"] = await asyncio.to_thread(_prepared, attachments) if attachments else []
        given["origin"] = self._save_origin()
        with _checking():
            request = TurnRequest.model_validate(given)
        if problem := unpaired(history):
            raise InvalidRequest(f"history: {problem}.")
        route = await self._route()
        turn = await self._store.write(
            lambda tx: turns.view(tx, admission.accept(tx, route, request, self._planner, history))
        )
        return self._linked(turn)[0]

    async def turn(self, turn_id: str, *, wait: float = 0) -> Turn:
        """The turn. With `wait`, hold on for up to that many seconds while it is queued or running."""
        [turn] = self._linked(await self._store.read(turns.get, turn_id))
        if not wait or turn.status not in ("queued", "running"):
            return turn
        with suppress(TimeoutError):
            async with (
                asyncio.timeout(None if wait == math.inf else wait),
                aclosing(self._store.feed.follow(turn_id, turn.last_event_id)) as events,
            ):
                async for event in events:
                    if event.kind in NEEDS_SOMEONE:
                        turn = await self.turn(turn_id)
                        if turn.status not in ("queued", "running"):
                            return turn
        return await self.turn(turn_id)

    async def request_of(self, turn_id: str) -> TurnRequest:
        """What started the turn, with its whole message. The conversation has that only once the turn has ended."""
        return (await self._store.read(requests.row, turn_id)).body

    async def model_of(self, turn_id: str) -> str | None:
        """The model that the turn asks. None while it is still left to whichever worker takes the turn."""
        request = await self._store.read(requests.row, turn_id)
        return (request.plan or request.body).model

    async def result(self, turn_id: str) -> Turn:
        """The turn once it has ended, however long it waits for a person on the way."""
        if not await self._store.read(turns.has_ended, turn_id):
            await self._store.feed.sealed(turn_id)
        return await self.turn(turn_id)

    async def events(self, turn_id: str, *, after: int = 0) -> AsyncGenerator[Event]:
        """The turn's events from the start, or after the one with this id, as they come and up to its last."""
        await self._store.read(turns.has_ended, turn_id)
        async with aclosing(self._store.feed.follow(turn_id, after)) as events:
            async for event in events:
                yield event

    async def changes(self, *, after: str | None = None) -> AsyncGenerator[Change]:
        """Each time that any turn waits, pauses or ends: from the oldest that is kept, after an id, or after "now".

        It never ends.
        """
        async with aclosing(watching.follow(self._store, start_of(after))) as changes:
            async for change in changes:
                yield change

    async def turns(
        self,
        *,
        status: Status | Sequence[Status] = (),
        reason: EndReason | PauseReason | None = None,
        conversation_id: str | None = None,
        workspace: str | None = None,
        metadata: Mapping[str, JsonValue] | None = None,
        retryable: bool = False,
        limit: int = 50,
        after: str | None = None,
    ) -> Page[Turn]:
        """Turns, newest first, that match every filter. `reason` is an end reason or a pause reason.

        `workspace` is the absolute path at which their conversations work. `retryable` leaves only the failed turns
        that a retry can still carry on.
        """
        statuses = [status] if isinstance(status, str) else list(status)
        with _checking():
            wanted = TurnFilter(
                status=statuses,
                reason=reason,
                conversation_id=conversation_id,
                workspace=workspace,
                metadata=dict(metadata or {}),
                retryable=retryable,
            )
        page = await self._store.read(turns.page, wanted, limit, after)
        return Page(items=self._linked(*page.items), next=page.next)

    async def stop(self, turn_id: str) -> bool:
        """End the turn and keep its work, with or without a worker. False if it had already ended."""
        if await self._store.read(turns.has_ended, turn_id):
            return False
        # The seal ends the running calls, so the workflow may hear of it late.
        outcome = await self._store.write(ending.end, turn_id, Ending(reason="stopped"), tell_workflow=True)
        if stopped := outcome.end_reason == "stopped":
            await asyncio.to_thread(toolkit.stop_commands, self.settings, turn_id)
        return stopped

    async def stop_command(self, turn_id: str, command_id: str) -> Command:
        """End one of `turn.commands`, and wait a few seconds for it to go."""
        await self._store.read(turns.has_ended, turn_id)
        return await asyncio.to_thread(toolkit.stop_command, self.settings, turn_id, command_id)

    async def shutdown(self, turn_id: str) -> Turn:
        """Ask the turn to pause once its running calls have finished."""
        await self._store.read(answers.pauses, turn_id)
        await self._signal(turn_id, "shutdown")
        return await self.turn(turn_id)

    async def resume(self, turn_id: str) -> Turn:
        """Go on from a pause, or call off a shutdown that has not yet taken hold."""
        return await self._resume(turn_id, None)

    async def retry(
        self,
        turn_id: str,
        *,
        from_step: int | None = None,
        message: str | None = None,
        model: str | None = None,
        max_steps: int | None = None,
        max_tokens: int | None = None,
        max_seconds: float | None = None,
        max_cost: float | None = None,
    ) -> Turn:
        """The turn that carries the work on: this one if it is paused, and a new one after a failure or a limit.

        With `from_step`, a new turn in a fork, with the files and messages as before that step, and then any `message`.
        """
        changes = {
            name: value
            for name, value in locals().items()
            if name.startswith(("model", "message", "max_")) and value is not None
        }
        with _checking():
            checked = TurnRequest.model_validate({"message": "-", **changes}).model_dump(include=set(changes))
        if from_step is not None:
            route = await self._route()
            await self._lend_keys(turn_id)
            return await self.turn(await self._files(turn_id).retry(from_step, route, checked, self._planner))
        if message is not None:
            raise InvalidRequest("message: goes with from_step. To steer a turn, send it the message.")
        if (await self.turn(turn_id)).status != "paused":
            route = await self._route()
            await self._lend_keys(turn_id)
            return await self.turn(
                (await self._store.write(admission.retry, route, turn_id, checked, self._planner)).id
            )
        if checked.keys() - {"model"}:
            raise Conflict(f"Turn {turn_id!r} is paused, and keeps its limits. Retry it without new ones.")
        if checked:
            await self._store.write(requests.change_model, turn_id, checked["model"])
        return await self._resume(turn_id, checked.get("model"))

    async def lasting_calls(self, turn_id: str, from_step: int) -> list[LastingCall]:
        """The calls whose effects outside the files a retry from that step cannot take back."""
        return await self._files(turn_id).lasting_calls(from_step)

    async def diff(self, turn_id: str, *, step: int | None = None, patches: bool = True) -> Diff:
        """What the turn's finished calls, or those of one step, changed. Steps count from 1."""
        return await self._files(turn_id).diff(step, patches)

    async def patch(self, turn_id: str, *, step: int | None = None) -> bytes:
        """The same as a patch that `git apply` takes."""
        return await self._files(turn_id).patch(step)

    async def undo(self, turn_id: str, *, step: int | None = None) -> Diff:
        """Take back the turn's changes from `step` on, and keep everyone else's. Or raise `FileConflict`."""
        return await self._files(turn_id).undo(step)

    async def redo(self, turn_id: str) -> Diff:
        """Take back the turn's latest undo."""
        return await self._files(turn_id).redo()

    async def apply(self, turn_id: str) -> Diff:
        """Merge an isolated conversation's changes into the workspace. Or raise `FileConflict`."""
        return await self._files(turn_id).apply()

    async def approve(
        self,
        turn_id: str,
        approval_id: str,
        *,
        always: bool = False,
        arguments: Mapping[str, JsonValue] | None = None,
        by: str | None = None,
    ) -> Turn:
        """Let a call run, perhaps with other `arguments`. With `always`, so may the tool's later calls in this turn."""
        return await self._decide(turn_id, approval_id, approved=True, always=always, arguments=arguments, by=by)

    async def deny(
        self, turn_id: str, approval_id: str, reason: str | None = None, *, always: bool = False, by: str | None = None
    ) -> Turn:
        """Refuse a call. The model is told, with the reason."""
        return await self._decide(turn_id, approval_id, approved=False, reason=reason, always=always, by=by)

    async def answer(self, turn_id: str, key: str, value: JsonValue) -> Turn:
        """Give a question, or a tool's `Wait`, its result. An early answer is kept, and the first one stands."""
        with _checking():
            given = Answered(key=key, value=value)
        await self._store.write(answers.answer, turn_id, given.key, given.value)
        return await self.turn(turn_id)

    async def overwrite(self, turn_id: str, approval_id: str) -> Overwrite:
        """What a `write_file` that waits for this approval would change, by the file as this machine has it."""
        from perdure.tools.overwriting import overwrite

        path, content = await self._store.read(answers.asked_write, turn_id, approval_id)
        return await asyncio.to_thread(overwrite, self.settings, await self._files(turn_id).folder(), path, content)

    async def send(self, turn_id: str, message: str, *, message_id: str | None = None) -> Turn:
        """Steer a turn. Gives the turn that has the message: a new one, if it came too late for this one.

        A message with the `message_id` of an earlier one to this turn is not delivered again.
        """
        with _checking():
            text = TurnRequest(message=message).message
        key = digest(_id("message_id", message_id) or secrets.token_hex(8))[:16]
        await self._cluster.check()
        sent = await self._store.write(steering.send, turn_id, key, text)
        return await self.turn(sent if isinstance(sent, str) else turn_id)

    async def conversation(
        self, conversation_id: str, *, context: bool = False, limit: int | None = None, before: str | None = None
    ) -> Conversation:
        """With everything that was said or, with `context`, what the model now sees of it.

        `limit` gives only the newest messages, and that page's `earlier` is the `before` of the next.
        """
        if limit is None:
            return await self._store.read(conversations.get, conversation_id, context=context, before=before)
        page = await self._store.read(history.page, conversation_id, limit, context=context, before=before)
        linked = zip(page.ended, self._linked(*(each.turn for each in page.ended)), strict=True)
        return page.model_copy(update={"ended": [each.model_copy(update={"turn": turn}) for each, turn in linked]})

    async def conversations(
        self,
        *,
        source: str | None = None,
        search: str | None = None,
        delegated: bool = True,
        order: Literal["created", "activity"] = "created",
        limit: int = 50,
        after: str | None = None,
    ) -> Page[ConversationSummary]:
        """Newest first. `search` looks in titles, and in what the user and the model said."""
        with _checking():
            wanted = ConversationFilter(source=source, search=search, delegated=delegated, order=order)
        return await self._store.read(conversations.page, wanted, limit, after)

    async def fork(self, conversation_id: str, *, into: str | None = None) -> Conversation:
        """A new conversation with the same messages so far."""
        return await self._store.write(conversations.fork, conversation_id, _id("into", into) or new_id())

    async def compact(self, conversation_id: str, *, into: str | None = None) -> Turn:
        """Start a turn that summarises the older messages. With `into`, the conversation ends and goes on there."""
        order = (await self._route(), conversation_id, _id("into", into), self._planner, self._save_origin())
        return await self.turn((await self._store.write(admission.compact, *order)).id)

    async def attachment(self, conversation_id: str, hash: str) -> bytes:
        """The bytes of a file that one of the conversation's messages names."""
        return await self._store.read(conversations.attachment, conversation_id, hash)

    async def delete_conversation(self, conversation_id: str) -> None:
        """Delete its text, less what a fork shares, with its turns. Their workflows' histories go soon after."""
        await self._store.write(deletion.delete_conversation, conversation_id)
        await self._janitor.clear_home()
        self._janitor.begin_on_histories()

    async def erase(self) -> None:
        """Stop this tenant's turns, and remove everything of theirs. If it is cut short, call it again."""
        if (tenant := self._store.tenant) is None:
            raise InvalidRequest("Only a tenant can be erased: client.tenant(name).erase().")
        while any(found := await self._store.read(deletion.next_to_erase, 100)):
            for turn_id in found[0]:
                with suppress(NotFound):  # another erasure is under way
                    await self.stop(turn_id)
            for conversation_id in found[1]:
                with suppress(NotFound, Conflict):  # it went with its parent, or a turn has just come
                    await self._store.write(deletion.delete_conversation, conversation_id)
        await self._janitor.clear_home()
        await self._janitor.clear_folder(tenant)
        await self._janitor.clear_histories(self._store)

    async def usage(self, *, since: date | None = None, until: date | None = None) -> list[DailyUsage]:
        """Tokens and cost by day, tenant and model. Days are by UTC, and both ends are included."""
        return await self._store.read(usage.report, since, until)

    async def status(self) -> ServiceStatus:
        return await self._store.read(turns.service_status, self._cluster.address, self._cluster.ui_url)

    async def offers(self) -> Offers | None:
        """The agents and tools that the live workers have. None if there is no worker to say."""
        found = await self._store.read(workers.catalogues, self.settings.task_queue)
        agents = {name: spec.description for each in found for name, spec in each.agents.items()}
        tools = sorted({name for each in found for name in each.tools})
        return Offers(agents=agents, tools=tools, models=list(self.settings.models)) if found else None

    async def tally(self) -> dict[tuple[Status, str], int]:
        """How many turns the store has of each status and reason."""
        return await self._store.read(tallies.read)

    async def check(self) -> None:
        """Raise `Unavailable` unless Temporal answers, and the store can be written and read."""
        await asyncio.gather(self._cluster.check(), self._store.check())

    async def ensure_worker(self, *, model: str | None = None) -> bool:
        """Start the home's background worker, unless a service takes the turns. Gives whether it is that worker."""
        if is_needed := not await self._store.read(workers.any_lasts):
            await background.start(self.settings, model)
        return is_needed

    async def has_work(self) -> bool:
        """Whether a turn of this task queue is unfinished, or a change of the last hour is undelivered."""
        is_idle = await self._store.read(sweep.is_idle, await self._route())
        return not is_idle or await self._store.read(deliveries.youngest) > time.time() - 3600

    def _save_origin(self) -> str | None:
        self._origin = origins.save(self.settings) if self._is_terminal else None
        return self._origin

    async def _lend_keys(self, turn_id: str) -> None:
        if self._is_terminal and (origin := (await self.request_of(turn_id)).origin):
            origins.lend_keys(self.settings, origin)

    async def _open(self, stack: AsyncExitStack) -> None:
        settings = self.settings
        if self._hosts_worker:
            from perdure.worker.host import host
            from perdure.worker.runtime import Runtime, require_model

            runtime = Runtime(settings, *self._code, for_terminal=self._is_terminal)
            await require_model(settings)
        self._store = await stack.enter_async_context(aclosing(Store(settings, toolkit.salvage)))
        await self._store.open()
        parts = stack.enter_context(closing(Parts(settings)))
        address, ui_url = settings.temporal_address, settings.temporal_ui_url
        if not settings.has_cluster:
            embedded = await parts.temporal()
            address, ui_url = embedded.address, embedded.ui_url
        self._store.courier = self._cluster = await Cluster.connect(
            settings, address, ui_url, lazy=not self._hosts_worker
        )
        self._janitor = await stack.enter_async_context(aclosing(Janitor(settings, self._store, self._cluster)))
        if self._hosts_worker:
            services, self.picked_up = await stack.enter_async_context(host(runtime, self._store, self._cluster, parts))
            # Pinning at once gives a wrong tool or workspace an error here, instead of a failed turn.
            self._planner = lambda tx, asked: services.planner(tx, asked) if asked.origin == self._origin else None

    def _files(self, turn_id: str) -> History:
        return History(self.settings, self._store, turn_id)

    async def _route(self) -> Route:
        """Asked before a turn is accepted, so that a caller who is refused has left nothing behind."""
        return Route(await self._cluster.check(), self.settings.task_queue)

    async def _decide(self, turn_id: str, key: str, **answer: Any) -> Turn:
        with _checking():
            given = ApproveSignal(**answer).resolving(key)
        await self._store.write(answers.approve, turn_id, given)
        return await self.turn(turn_id)

    async def _resume(self, turn_id: str, model: str | None) -> Turn:
        pauses = await self._store.read(answers.pauses, turn_id)
        await self._lend_keys(turn_id)
        await self._signal(turn_id, "resume", *([Resume(model=model)] if model else []))
        await self._store.write(answers.resume, pauses, model)
        return await self.turn(turn_id)

    async def _signal(self, turn_id: str, name: str, *args: object) -> None:
        if not await self._cluster.signal(turn_id, name, *args):
            raise Conflict(f"Turn {turn_id!r} has no running workflow: it has just ended, or has yet to start.")

    def _linked(self, *found: Turn) -> list[Turn]:
        """With what the store does not know."""
        commands = toolkit.list_commands(self.settings, *(turn.id for turn in found))
        return [
            turn.model_copy(update={"temporal_ui_url": self._cluster.link(turn.id), "commands": commands[turn.id]})
            for turn in found
        ]


def _leave_to_a_worker(tx: Transaction, request: TurnRequest) -> None:
    """An agent that no live worker has is refused now. With no worker up, the request has to wait for one."""
    if request.origin and workers.here(tx.settings.home):
        return  # they will load the terminal's own agents
    found = workers.catalogues(tx, tx.settings.task_queue) if request.agent else []
    if found and not any(request.agent in each.agents for each in found):
        raise InvalidRequest(found[0].lacks(request))


def _prepared(attachments: Sequence[Attachable]) -> list[AttachmentRef]:
    if isinstance(attachments, Attachable):
        raise InvalidRequest("attachments: must be a list.")
    if len(attachments) > MAX_ATTACHMENTS:
        raise TooLarge(f"attachments: {len(attachments)} {TOO_LARGE} {MAX_ATTACHMENTS}. Send them in several messages.")
    given = (Attachment.read(each) if isinstance(each, Path | str) else each for each in attachments)
    return [prepare(each) if isinstance(each, Attachment) else each for each in given]


def _id(name: str, value: str | None) -> str | None:
    with _checking(f"{name}: "):
        return None if value is None else _ID.validate_python(value)


@contextmanager
def _checking(prefix: str = "") -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        problem = f"{prefix}{explain(error)}."
        raise (TooLarge if TOO_LARGE in problem else InvalidRequest)(problem) from None
