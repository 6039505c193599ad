"""The one door to perdure. The command line and the HTTP service are thin calls on it."""

import asyncio
import copy
import logging
import math
import secrets
import time
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import AsyncExitStack, aclosing, closing, suppress
from datetime import date
from typing import Any, Literal, Self, cast

from pydantic import JsonValue, TypeAdapter

from perdure import store
from perdure import tools as toolkit
from perdure.agent import Agent, Output
from perdure.attachments import Attachable, prepare_all
from perdure.batches import Batches
from perdure.cluster import Cluster
from perdure.embedded import Parts
from perdure.errors import Conflict, Forbidden, InvalidRequest, NotCompleted, NotFound, checking
from perdure.schedules import Schedules
from perdure.settings import Settings
from perdure.snapshots.history import Consent, History
from perdure.snapshots.plans import Request
from perdure.store import Store, outbox, usage, versions, workers
from perdure.store.transaction import Transaction
from perdure.store.turns import Route
from perdure.text import digest
from perdure.tools import Tool, Toolbox
from perdure.tools.base import traits_of
from perdure.turns import admission, ending, items, reach, retention, steering, views, waits
from perdure.turns.admission import Admission, Planner
from perdure.types.agents import Offers
from perdure.types.changes import Change, start_of
from perdure.types.conversations import Conversation, ConversationFilter, ConversationSummary, Decision, Items
from perdure.types.events import NEEDS_SOMEONE, Event
from perdure.types.messages import Message, ToolSpec, unpaired
from perdure.types.payloads import ApproveSignal, Ending, Resume
from perdure.types.requests import OUR_OWN, Answered, Id, Limits, TurnRequest, new_id
from perdure.types.snapshots import Action, Diff, FilePlan, LastingCall
from perdure.types.tenants import DailyUsage, EndUser, Reach, TenantName
from perdure.types.turns import (
    Command,
    EndReason,
    Overwrite,
    Page,
    PauseReason,
    ServiceStatus,
    Status,
    Turn,
    TurnFilter,
)
from perdure.types.waits import Callback
from perdure.worker import background, origins
from perdure.worker.relay import Relay

_ID, _TENANT = TypeAdapter[str | None](Id | None), TypeAdapter[str](TenantName)
logger = logging.getLogger(__name__)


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
        self.reach = Reach()
        self.picked_up: list[str] = []
        """The turns that this process's worker found under way when it started."""
        self._hosts_worker = worker or bool(tools or agents)
        self._is_terminal = terminal
        self._origin: str | None = None
        self._code = (tools, agents, deps)
        self._planner: Planner = admission.leave_to_a_worker
        self._toolbox: Toolbox | None = None
        self._stack = AsyncExitStack()

    async def __aenter__(self) -> Self:
        async with AsyncExitStack() as stack:
            if self.reach.tenant is None:  # a tenant's client shares the connections of the one that it came from
                await self._open(stack)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    def tenant(self, name: str, *, user: EndUser | None = None) -> "Client":
        """Return this client, confined to one tenant: another's ids are not found, and two may choose the same id.

        With `user`, it may do only what an end user's token may.
        """
        with checking("tenant: "):
            if self.reach.tenant not in (None, _TENANT.validate_python(name)):
                raise NotFound(f"There is no tenant {name!r}.")
        confined = copy.copy(self)
        confined.reach, confined.picked_up, confined._stack = Reach(name, self.reach.user or user), [], AsyncExitStack()
        return confined

    @property
    def batches(self) -> Batches:
        """Batches, attempts at one task, and evaluations."""
        return Batches(self)

    @property
    def schedules(self) -> Schedules:
        """Turns at set times."""
        return Schedules(self)

    # Starting turns, and looking at them.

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
        unattended: bool = False,
        until: str | None = None,
        protect: Sequence[str] | None = None,
        for_end_user: bool = False,
        history: Sequence[Message] = (),
        **limits: float | None,
    ) -> Turn:
        """Accept a turn, and return at once. It takes the fields of a `TurnRequest`, and limits such as `max_steps`.

        `history` opens a new conversation with those messages. `attachments` are paths, or each an `Attachment`. A
        client with no worker does not know the workers' tools and folders, so there a wrong `tools` or `workspace`
        fails the turn instead of raising.
        """
        named = {name: value for name, value in locals().items() if name in TurnRequest.model_fields}
        request = await self._request(named | _limits(limits))
        if problem := unpaired(history):
            raise InvalidRequest(f"history: {problem}.")
        to = await self._admission()
        turn = await self._users_store.write(lambda tx: views.turn(tx, admission.accept(tx, to, request, history).id))
        if turn.isolated and not self.reach.user:
            await History(self.settings, self._store, turn.id).begin()
            return await self._turn(turn.id)
        return self._shown(turn)[0]

    async def turn(self, turn_id: str, *, wait: float = 0) -> Turn:
        """Read the turn. With `wait`, hold on for up to that many seconds while it is queued or running."""
        turn = await self._turn(id := await self._turn_id(turn_id))
        if not wait or turn.status not in ("queued", "running"):
            return turn
        events = self._whole_store.follower.follow(id, turn.last_event_id)
        with suppress(TimeoutError):
            async with asyncio.timeout(None if wait == math.inf else wait), aclosing(events):
                async for event in events:
                    if event.kind in NEEDS_SOMEONE and (turn := await self._turn(id)).status in ("waiting", "paused"):
                        break
        if not await self.is_granted():
            raise Forbidden("The token has expired or been revoked meanwhile. Ask your service for a new one.")
        return turn if turn.status in ("waiting", "paused") else await self._turn(id)

    async def request_of(self, turn_id: str) -> TurnRequest:
        """Read what started the turn, with its whole message. The conversation has that only once the turn ends."""
        return await self._users_store.read(reach.request_of, await self._turn_id(turn_id))

    async def model_of(self, turn_id: str) -> str | None:
        """Name the model that the turn asks. None while it is still left to whichever worker takes the turn."""
        turn = await self._store.read(store.turns.get, await self._turn_id(turn_id))
        return turn.model or (await self.request_of(turn_id)).model

    async def result(self, turn_id: str) -> Turn:
        """Return the turn once it has ended, however long it waits for a person on the way."""
        with self._whole_store.follower.sealing(id := await self._turn_id(turn_id), look=False) as sealed:
            if not await self._users_store.read(store.turns.has_ended, id):
                await asyncio.shield(sealed)
        return await self._turn(id)

    async def events(self, turn_id: str, *, after: int = 0) -> AsyncGenerator[Event]:
        """Yield the turn's events from the start, or after the one with this id, as they come and up to its last.

        `event.kind` is its type, or the name of a custom one. Leaving the loop does not stop the turn.
        """
        await self._users_store.read(store.turns.has_ended, id := await self._turn_id(turn_id))
        checked_at = time.monotonic()
        async with aclosing(self._whole_store.follower.follow(id, after)) as events:
            async for event in events:
                if self.reach.user and time.monotonic() > checked_at + 1:  # a stream does not outlive its token
                    if not await self.is_granted():
                        return
                    checked_at = time.monotonic()
                yield event.seen_by(self.reach)

    async def changes(self, *, after: str | None = None) -> AsyncGenerator[Change]:
        """Yield each time that any turn waits, pauses or ends: from the oldest kept, after an id, or after "now".

        It never ends.
        """
        position = start_of(after)
        while True:
            while await self._store.read(outbox.has_unplaced):
                await self._store.write(outbox.place)
                if position is not None:
                    break
            position = await self._store.read(outbox.last_position) if position is None else position
            for change in (page := await self._store.read(outbox.changes_after, position)):
                yield change
                position = start_of(change.id)
            await asyncio.sleep(0 if page else 0.25)

    async def updates(self, topics: Sequence[str]) -> AsyncGenerator[dict[str, str]]:
        """Yield a version of each topic, and then of those that change. It ends with the caller's token."""
        versions.check(topics)
        known: dict[str, str] = {}
        pause = 0.0
        while await self.is_granted():
            began = time.monotonic()
            found = await self._users_store.read(versions.read, topics)
            took = time.monotonic() - began
            if changed := dict(found.items() - known.items()):
                yield changed
            # A quiet store is asked less often, and so is a slow one.
            known, pause = found, 0.2 if changed else min(1.1 * pause, 1)
            await asyncio.sleep(min(max(pause, 10 * took), 2))

    async def turns(
        self,
        *,
        status: Status | Sequence[Status] = (),
        reason: EndReason | PauseReason | None = None,
        conversation_id: str | None = None,
        workspace: str | None = None,
        metadata: Mapping[str, JsonValue] | None = None,
        retryable: bool = False,
        unknown: bool = False,
        unapplied: bool = False,
        limit: int = 50,
        after: str | None = None,
    ) -> Page[Turn]:
        """List the turns, newest first, that match every filter. `reason` is an end reason or a pause reason.

        `workspace` is the absolute path at which their conversations work. `retryable` leaves only the failed turns
        that a retry can still carry on, `unknown` those with an unknown outcome, and `unapplied` the newest turn of
        each private copy whose work awaits review.
        """
        with checking():
            wanted = TurnFilter(
                status=[status] if isinstance(status, str) else list(status),
                reason=reason,
                conversation_id=conversation_id,
                workspace=workspace,
                metadata=dict(metadata or {}),
                retryable=retryable,
                unknown=unknown,
                unapplied=unapplied,
            )
        page = await self._users_store.read(views.page, wanted, limit, after)
        return Page(items=self._shown(*page.items), next=page.next)

    # Acting on a turn.

    async def stop(self, turn_id: str) -> bool:
        """End the turn and keep its work, with or without a worker. Return False if it had already ended."""
        if await self._users_store.read(store.turns.has_ended, id := await self._turn_id(turn_id)):
            return False
        # The seal ends the running calls, so the workflow may hear of it late.
        outcome = await self._users_store.write(ending.end, id, Ending(reason="stopped"), tell_workflow=True)
        if stopped := outcome.end_reason == "stopped":
            await asyncio.to_thread(toolkit.stop_commands, self.settings, id)
        return stopped

    async def stop_command(self, turn_id: str, command_id: str) -> Command:
        """End one of `turn.commands`, and wait a few seconds for it to go."""
        await self._store.read(store.turns.has_ended, id := await self._turn_id(turn_id))
        return await asyncio.to_thread(toolkit.stop_command, self.settings, id, command_id)

    async def shutdown(self, turn_id: str) -> Turn:
        """Ask the turn to pause once its running calls have finished."""
        await self._store.read(waits.check_shutdown, id := await self._turn_id(turn_id))
        await self._signal(turn_id, "shutdown")
        await self._store.write(waits.mark_pausing, id)
        return await self.turn(turn_id)

    async def resume(self, turn_id: str) -> Turn:
        """Go on from a pause, or call off a shutdown that has not yet taken hold."""
        return await self._resume(turn_id, None)

    async def retry(
        self,
        turn_id: str,
        *,
        from_step: int | None = None,
        keep: Sequence[str] = (),
        plan: str | None = None,
        yes: bool = False,
        message: str | None = None,
        model: str | None = None,
        retry_id: str | None = None,
        **limits: float | None,
    ) -> Turn:
        """Return the turn that carries the work on: this one if it is paused, and a new one after a failure or a limit.

        With `from_step`, a new turn in a fork, with the files and messages as before that step, and then any `message`.
        It takes `keep`, `plan` and `yes` as `undo` does. `retry_id` is the id of a new turn, and the same one again
        gives that turn.
        """
        given = {"message": message, "model": model, "turn_id": _checked_id("retry_id", retry_id)} | _limits(limits)
        id, checked = await self._turn_id(turn_id), TurnRequest.changes(**given)
        if retry_id and (earlier := await self._store.read(admission.same_retry, id, checked)):
            return await self._turn(earlier.id)
        if from_step is not None:
            files = self._files(turn_id)
            await self._lend_keys(turn_id)
            request, consent = _file_request("retry", from_step, keep), Consent(plan, yes)
            return await self._turn(await files.retry(request, consent, await self._admission(), checked))
        if keep or plan:
            raise InvalidRequest("keep and plan: go with from_step.")
        if message is not None:
            raise InvalidRequest("message: goes with from_step. To steer a turn, send it the message.")
        if (await self._store.read(views.turn, id)).status != "paused":
            await self._lend_keys(turn_id)
            return await self._turn((await self._store.write(admission.retry, await self._admission(), id, checked)).id)
        if checked.keys() - {"model", "turn_id"}:
            raise Conflict(f"Turn {turn_id!r} is paused, and keeps its limits. Retry it without new ones.")
        return await self._resume(turn_id, checked.get("model"))

    async def approve(
        self,
        turn_id: str,
        approval_id: str,
        *,
        always: bool = False,
        arguments: Mapping[str, JsonValue] | None = None,
        by: str | None = None,
    ) -> Turn:
        """Let a call run, perhaps with other `arguments`. With `always`, so may later calls like it in this turn."""
        return await self._decide(turn_id, approval_id, approved=True, always=always, arguments=arguments, by=by)

    async def deny(
        self, turn_id: str, approval_id: str, reason: str | None = None, *, always: bool = False, by: str | None = None
    ) -> Turn:
        """Refuse a call. The model is told, with the reason."""
        return await self._decide(turn_id, approval_id, approved=False, reason=reason, always=always, by=by)

    async def decision(self, turn_id: str, approval_id: str) -> Decision:
        """Say how an approval was answered, and by whom."""
        return await self._users_store.read(waits.decision, await self._turn_id(turn_id), approval_id)

    async def answer(self, turn_id: str, key: str, value: JsonValue) -> Turn:
        """Give a question, or a tool's `Wait`, its result. An early answer is kept, and the first one stands."""
        with checking():
            given = Answered(key=key, value=value)
        await self._users_store.write(waits.answer, await self._turn_id(turn_id), given.key, given.value)
        return await self.turn(turn_id)

    async def call_back(self, url: str, value: JsonValue) -> None:
        """Answer the call that this `callback_url` is for, as a POST to it does."""
        with checking():
            checked = Answered(key="-", value=value).value
        await self._operators_store.write(waits.call_back, *Callback.read(url), checked)

    async def send(self, turn_id: str, message: str, *, message_id: str | None = None) -> Turn:
        """Steer a turn. Return the turn that has the message: a new one, if it came too late for this one.

        A message with the `message_id` of an earlier one to this turn is not delivered again.
        """
        with checking():
            text = TurnRequest(message=message).message
        key = digest(_checked_id("message_id", message_id) or secrets.token_hex(8))[:16]
        await self._cluster.check()
        return await self._turn(await self._users_store.write(steering.send, await self._turn_id(turn_id), key, text))

    # Conversations.

    async def conversation(
        self, conversation_id: str, *, context: bool = False, limit: int | None = None, before: str | None = None
    ) -> Conversation:
        """Read everything that was said or, with `context`, what the model now sees of it.

        `limit` gives only the newest messages, and that page's `earlier` is the `before` of the next.
        """
        id = await self._conversation_id(conversation_id)
        found = await self._users_store.read(views.conversation, id, context=context, limit=limit, before=before)
        shown = zip(found.ended, self._shown(*(each.turn for each in found.ended)), strict=True)
        return found.model_copy(update={"ended": [each.model_copy(update={"turn": turn}) for each, turn in shown]})

    async def items(self, conversation_id: str, *, limit: int = 100, before: str | None = None) -> Items:
        """Read the conversation as it is shown, with its live turn: the items of its newest `limit` messages."""
        id = await self._conversation_id(conversation_id)
        return self._shown_items(await self._users_store.read(items.of_conversation, id, limit, before))

    async def turn_items(self, turn_id: str, *, limit: int = 100, before: str | None = None) -> Items:
        """Read one turn's items in the same way. An ephemeral turn's are in no conversation."""
        id = await self._turn_id(turn_id)
        return self._shown_items(await self._users_store.read(items.of_turn, id, limit, before))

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
        """List conversations, newest first. `search` has words that the user or the model said, or their starts."""
        with checking():
            wanted = ConversationFilter(source=source, search=search, delegated=delegated, order=order)
        return await self._users_store.read(views.conversation_page, wanted, limit, after)

    async def fork(self, conversation_id: str, *, into: str | None = None) -> Conversation:
        """Make a new conversation with the same messages so far."""

        def fork(tx: Transaction, id: str, into: str) -> Conversation:
            return views.conversation(tx, store.conversations.fork(tx, store.conversations.get(tx, id), into).id)

        id = await self._conversation_id(conversation_id)
        return await self._store.write(fork, id, _checked_id("into", into) or new_id())

    async def compact(self, conversation_id: str, *, into: str | None = None) -> Turn:
        """Start a turn that summarises the older messages. With `into`, the conversation ends and goes on there."""
        order = (await self._conversation_id(conversation_id), _checked_id("into", into), self._save_origin())
        return await self._turn((await self._store.write(admission.compact, await self._admission(), *order)).id)

    async def attachment(self, conversation_id: str, hash: str) -> bytes:
        """Read the bytes of a file that one of the conversation's messages names."""
        return await self._users_store.read(views.attachment, await self._conversation_id(conversation_id), hash)

    async def delete_conversation(self, conversation_id: str) -> None:
        """Delete its text, less what a fork shares, with its turns. Their workflows' histories go soon after."""
        await self._store.write(retention.delete_conversation, await self._conversation_id(conversation_id))
        await self._relay.clear_home()
        self._relay.begin_on_histories()

    # What a turn did, or asks to do, to the files.

    async def diff(self, turn_id: str, *, step: int | None = None, patches: bool = True) -> Diff:
        """Show what the turn's finished calls, or those of one step, changed. Steps count from 1."""
        return await self._files(turn_id).diff(step, patches)

    async def patch(self, turn_id: str, *, step: int | None = None) -> bytes:
        """Show the same as a patch that `git apply` takes."""
        return await self._files(turn_id).patch(step)

    async def plan(
        self,
        turn_id: str,
        action: Action,
        *,
        step: int | None = None,
        keep: Sequence[str] = (),
        branch: str | None = None,
    ) -> FilePlan:
        """Show what an `undo`, a `redo`, an `apply` or a `retry` from `step` would do, and change nothing."""
        return await self._files(turn_id).plan(_file_request(action, step, keep, branch))

    async def undo(
        self,
        turn_id: str,
        *,
        step: int | None = None,
        keep: Sequence[str] = (),
        plan: str | None = None,
        yes: bool = False,
    ) -> FilePlan:
        """Take back the turn's changes from `step` on, but for the paths in `keep`. Return the plan that was followed.

        A plan that needs consent raises `ConsentNeeded`, unless `plan` is its id, or `yes` agrees to it unseen.
        """
        return await self._files(turn_id).carry_out(_file_request("undo", step, keep), Consent(plan, yes))

    async def redo(
        self, turn_id: str, *, keep: Sequence[str] = (), plan: str | None = None, yes: bool = False
    ) -> FilePlan:
        """Take back the turn's latest undo, in the same way."""
        return await self._files(turn_id).carry_out(_file_request("redo", None, keep), Consent(plan, yes))

    async def apply(
        self,
        turn_id: str,
        *,
        branch: str | None = None,
        keep: Sequence[str] = (),
        plan: str | None = None,
        yes: bool = False,
    ) -> FilePlan:
        """Merge an isolated conversation's changes into the workspace, in the same way.

        With `branch`, touch no file, and make a branch of that name with the job's commits.
        """
        return await self._files(turn_id).carry_out(_file_request("apply", None, keep, branch), Consent(plan, yes))

    async def discard(self, turn_id: str, *, yes: bool = False) -> Turn:
        """Delete an isolated conversation's copy, and so end it. Work that is not applied goes only with `yes`."""
        await self._files(turn_id).discard(yes)
        return await self.turn(turn_id)

    async def lasting_calls(self, turn_id: str, from_step: int) -> list[LastingCall]:
        """List the calls whose effects outside the files a retry from that step cannot take back."""
        return await self._files(turn_id).lasting_calls(from_step)

    async def overwrite(self, turn_id: str, approval_id: str) -> Overwrite:
        """Show what a file tool that waits for this approval would change, by the file as this machine has it."""
        from perdure.tools.files import preview

        asked = await self._store.read(waits.open_approval, await self._turn_id(turn_id), approval_id)
        traits = traits_of(asked.tool)
        if not (traits.path and traits.new):
            raise NotFound(f"Turn {turn_id!r} has no change to a file that waits for the approval {approval_id!r}.")
        folder = await self._files(turn_id).folder()
        return await asyncio.to_thread(preview, self.settings, folder, traits, asked.arguments)

    # The deployment as a whole, or all of one tenant.

    async def erase(self) -> bool:
        """Stop this tenant's turns, revoke its tokens, and remove everything of theirs. Return False if it had nothing.

        If it is cut short, call it again.
        """
        if (tenant := self._store.reach.tenant) is None:
            raise InvalidRequest("Only a tenant can be erased: client.tenant(name).erase().")
        had_any = await self._store.write(usage.forget_tenant, tenant) or self.settings.workspace_of(tenant).exists()
        while timed := (await self.schedules.page()).items:
            had_any = True
            for schedule in timed:
                with suppress(NotFound):
                    await self.schedules.delete(schedule.name)
        while some := (await self.batches.page()).items:
            had_any = True
            for batch in some:
                with suppress(NotFound):
                    await self.batches.stop(batch.id)
                    await self.batches.delete(batch.id)
        while any(found := await self._store.read(retention.next_to_erase, 100)):
            had_any = True
            for turn_id in found[0]:
                with suppress(NotFound):  # another erasure is under way
                    await self.stop(self.reach.shown(turn_id))
            for conversation_id in found[1]:
                with suppress(NotFound, Conflict):  # it went with its parent, or a turn has just come
                    await self._store.write(retention.delete_conversation, conversation_id)
        await self._store.write(usage.forget_tenant, tenant)  # a reply may have come before its turn was stopped
        await self._relay.clear_home()
        await self._relay.clear_folder(tenant)
        await self._relay.clear_histories(self._store)
        return had_any

    async def grant_token(self, expires_at: int) -> str:
        """Register a token for one of this tenant's end users, and return its id."""
        await self._store.write(usage.grant_token, id := secrets.token_hex(16), expires_at)
        return id

    async def revoke_token(self, token_id: str) -> None:
        """Revoke an end user's token. A stream that it has open gets nothing more."""
        if not await self._store.write(usage.revoke_token, token_id):
            raise NotFound(f"There is no token {token_id[:100]!r}. It has expired, or has been revoked already.")

    async def is_granted(self) -> bool:
        """Say whether the token that this client stands for, if there is one, is still good."""
        token_id = self.reach.user and self.reach.user.token_id
        return not token_id or await self._users_store.read(usage.is_granted, token_id)

    async def usage(self, *, since: date | None = None, until: date | None = None) -> list[DailyUsage]:
        """Sum tokens and cost by day, tenant and model. Days are by UTC, and both ends are included."""
        return await self._store.read(usage.report, since, until)

    async def status(self) -> ServiceStatus:
        """Say what runs, and where."""
        return await self._store.read(views.service_status, self._cluster.address, self._cluster.ui_url)

    async def offers(self) -> Offers | None:
        """List the agents and tools that the live workers have. None if there is no worker to say."""
        if not (found := await self._users_store.read(workers.catalogues, self.settings.task_queue)):
            return None
        agents = {name: spec.description for each in found for name, spec in each.agents.items()}
        tools = sorted({name for each in found for name in each.tools})
        if user := self.reach.user:
            is_sandboxed = self.settings.approval == "sandbox"
            tools = [name for name in tools if name in user.tools and (is_sandboxed or not traits_of(name).needs_shell)]
            return Offers(agents={name: agents[name] for name in agents if name in user.agents}, tools=tools, models=[])
        return Offers(agents=agents, tools=tools, models=list(self.settings.models))

    async def tally(self) -> dict[tuple[Status, str], int]:
        """Count the store's turns by status and reason."""
        return await self._store.read(usage.tally)

    async def load_by_tenant(self) -> dict[str, tuple[int, int]]:
        """Count each tenant's running and pending turns."""
        return await self._store.read(store.turns.load_by_tenant)

    async def check(self) -> None:
        """Raise `Unavailable` unless Temporal answers, and the store can be written and read."""
        await asyncio.gather(self._cluster.check(anew=True), self._whole_store.check())

    async def ensure_worker(self, *, model: str | None = None) -> bool:
        """Start the home's background worker, unless a service takes the turns. Say whether it is that worker."""
        if is_needed := not await self._operators_store.read(workers.any_lasts):
            await background.start(self.settings, model)
        return is_needed

    async def has_work(self) -> bool:
        """Say whether this task queue has an unfinished turn or batch, an active schedule or a new change to send."""

        def look(tx: Transaction, route: Route) -> bool:
            live = store.turns.live_ids(tx, route, limit=1) or store.batches.unfinished(tx, route, only_running=True)
            return bool(live) or store.schedules.any_active(tx, route) or outbox.has_fresh_deliveries(tx, 3600)

        return await self._operators_store.read(look, Route(await self._cluster.check(), self.settings.task_queue))

    # Each method reaches the store through one of these three, and so says who may call it.

    @property
    def _users_store(self) -> Store:
        return self._whole_store.within(self.reach) if self.reach.tenant else self._whole_store

    @property
    def _store(self) -> Store:
        if self.reach.user:
            raise Forbidden("An end user's token may only start, read, steer, answer and stop turns.")
        return self._users_store

    @property
    def _operators_store(self) -> Store:
        if self.reach.tenant:
            raise Forbidden("That is about the whole task queue. Call it on the client that the tenant came from.")
        return self._whole_store

    async def _open(self, stack: AsyncExitStack) -> None:
        settings = self.settings
        if self._hosts_worker:
            from perdure.worker.runtime import Runtime, require_model

            runtime = Runtime(settings, *self._code, for_terminal=self._is_terminal)
            await require_model(settings)
        self._whole_store = await stack.enter_async_context(aclosing(Store(settings)))
        await self._store.open()
        parts = stack.enter_context(closing(Parts(settings)))
        address, ui_url = settings.temporal_address, settings.temporal_ui_url
        if not settings.has_cluster:
            embedded = await parts.temporal()
            address, ui_url = embedded.address, embedded.ui_url
        self._cluster = await Cluster.connect(settings, address, ui_url, lazy=not self._hosts_worker)
        self._relay = await stack.enter_async_context(aclosing(Relay(settings, self._store, self._cluster)))
        if settings.max_daily_cost_per_tenant and not (self._hosts_worker or self._is_terminal):
            await self._store.write(store.turns.move_budgets)
            await self._relay.resume_within_budget()
        if self._hosts_worker:
            services, self.picked_up = await stack.enter_async_context(runtime.hosted(self._relay, parts))
            self._toolbox = services.toolbox
            # Pinning at once gives a wrong tool or workspace an error here, instead of a failed turn.
            self._planner = lambda tx, asked: services.planner(tx, asked) if asked.origin == self._origin else None

    async def _admission(self) -> Admission:
        """Temporal is asked before a turn is accepted, so that a caller who is refused has left nothing behind."""
        if self._toolbox:
            await self._toolbox.refresh()
        return Admission(Route(await self._cluster.check(), self.settings.task_queue), self._planner)

    async def _turn_id(self, id: str) -> str:
        """Return the store's id for a turn that the caller names. An end user does not find another's."""
        if self.reach.user:
            await self._users_store.read(reach.check_turn, self.reach.stored(id))
        return self.reach.stored(id)

    async def _conversation_id(self, id: str) -> str:
        if self.reach.user:
            await self._users_store.read(reach.check_conversation, self.reach.stored(id))
        return self.reach.stored(id)

    async def _turn(self, stored_id: str) -> Turn:
        return self._shown(await self._users_store.read(views.turn, stored_id))[0]

    def _shown(self, *found: Turn) -> list[Turn]:
        """Add what the store does not know, and spell the ids as the caller does."""
        commands = toolkit.list_commands(self.settings, *(turn.id for turn in found))
        more = ({"temporal_ui_url": self._cluster.link(turn.id), "commands": commands[turn.id]} for turn in found)
        return [turn.model_copy(update=each).seen_by(self.reach) for turn, each in zip(found, more, strict=True)]

    def _shown_items(self, page: Items) -> Items:
        found = {each.id: each.turn for each in page.items if each.type == "turn"}
        found |= {each.id: each.child for each in page.items if each.type == "call" and each.child}
        shown = dict(zip(found, self._shown(*found.values()), strict=True))
        changed = [
            each.model_copy(update={"turn" if each.type == "turn" else "child": shown[each.id]})
            if each.id in shown
            else each
            for each in page.items
        ]
        return page.model_copy(update={"items": changed}).seen_by(self.reach)

    def _files(self, turn_id: str) -> History:
        return History(self.settings, self._store, self.reach.stored(turn_id))

    async def _request(self, choices: Mapping[str, Any]) -> TurnRequest:
        """Check the arguments of `start`, or those that a batch or a schedule has for its turns."""
        given = {name: value for name, value in choices.items() if value is not None}
        if isinstance(agent := given.get("agent"), Agent):
            given["agent"] = agent.name
        if attachments := given.pop("attachments", None):
            given["attachments"] = await asyncio.to_thread(prepare_all, attachments)
        with checking():
            return TurnRequest.model_validate(given | dict.fromkeys(OUR_OWN) | {"origin": self._save_origin()})

    def _save_origin(self) -> str | None:
        self._origin = origins.save(self.settings) if self._is_terminal else None
        return self._origin

    async def _decide(self, turn_id: str, key: str, **answer: Any) -> Turn:
        with checking():
            given = ApproveSignal(**answer).resolving(key)
        await self._users_store.write(waits.approve, await self._turn_id(turn_id), given)
        return await self.turn(turn_id)

    async def _resume(self, turn_id: str, model: str | None) -> Turn:
        pauses = await self._store.read(waits.pauses, id := await self._turn_id(turn_id))
        if model:
            await self._store.write(admission.change_model, id, model)
        await self._lend_keys(turn_id)
        await self._signal(turn_id, "resume", *([Resume(model=model)] if model else []))
        await self._store.write(waits.resume, id, pauses, model)
        return await self.turn(turn_id)

    async def _signal(self, turn_id: str, name: str, *args: object) -> None:
        if not await self._cluster.signal(self.reach.stored(turn_id), name, *args):
            raise Conflict(f"Turn {turn_id!r} has no running workflow: it has just ended, or has yet to start.")

    async def _lend_keys(self, turn_id: str) -> None:
        if self._is_terminal:
            self._lend_keys_to((await self.request_of(turn_id)).origin)

    def _lend_keys_to(self, origin: str | None) -> None:
        if self._is_terminal and origin:
            origins.lend_keys(self.settings, origin)


def _file_request(action: Action, step: int | None, keep: Sequence[str], branch: str | None = None) -> Request:
    with checking():
        given = {"action": action, "keep": keep, "branch": branch}
        return TypeAdapter(Request).validate_python(given)._replace(step=step)


def _limits(given: Mapping[str, float | None]) -> dict[str, Any]:
    if unknown := given.keys() - Limits.model_fields.keys():
        raise TypeError(f"got an unexpected keyword argument {min(unknown)!r}")
    return dict(given)


def _checked_id(name: str, value: str | None) -> str | None:
    with checking(f"{name}: "):
        return _ID.validate_python(value)
