"""The local activities. Each is one transaction of the store, and safe to run again."""

import asyncio
import json
import logging
from contextlib import suppress

from pydantic import TypeAdapter, ValidationError
from temporalio import activity

from perdure import logs
from perdure.activities.services import Services, attempting
from perdure.errors import Conflict, InvalidRequest, QueueFull, explain
from perdure.snapshots import TurnFiles, copies
from perdure.snapshots.objects import NoSnapshot
from perdure.store import transcript, turns
from perdure.store.transaction import Transaction
from perdure.text import clean
from perdure.threads import in_thread
from perdure.tools import default_prompt, stop_commands
from perdure.turns import admission, ending, receipts, schedules, steering, waits
from perdure.turns.admission import Admission
from perdure.types.events import SignalIgnored
from perdure.types.journal import Started
from perdure.types.payloads import (
    AnswerSignal,
    BeginReply,
    BeginRequest,
    Ending,
    Outcome,
    Plan,
    Report,
    ReportReply,
    Steer,
    ToolRequest,
)
from perdure.types.requests import Answered, UserText, is_id
from perdure.types.schedules import Due
from perdure.types.steps import CallResult, Steering
from perdure.types.tenants import Reach, tenant_of
from perdure.types.waits import OpenWait, child_id

logger = logging.getLogger(__name__)


class Bookkeeping:
    services: Services

    @activity.defn(name="perdure.begin")
    async def begin(self, order: BeginRequest) -> BeginReply:
        async with attempting(self.services) as turn_id:
            if not (order.accepted or is_id(Reach(order.input.tenant).shown(turn_id))):
                raise InvalidRequest("A turn's workflow id must be at most 200 characters, with no '/'.")
            if order.input.tenant not in (None, tenant_of(turn_id)):
                raise InvalidRequest("tenant: the workflow's id begins with another tenant's name.")
            services = await self.services.for_origin(order.input.origin)
            await services.toolbox.refresh()
            store = services.store.within(Reach(tenant_of(turn_id)))
            try:
                beginning = await store.write(_begin, services, turn_id, order, None)
            except admission.NeedsPrompt as needs:
                turn = TurnFiles(services.settings, services.store, turn_id, needs.plan, is_worker=True)
                prompt = await in_thread(lambda: _describe_project(turn))
                beginning = await store.write(_begin, services, turn_id, order, prompt)
            logs.bind(conversation_id=beginning.conversation_id)
            logger.info("The turn has begun.")
            return beginning

    @activity.defn(name="perdure.report")
    async def report(self, report: Report) -> ReportReply:
        async with attempting(self.services) as turn_id:
            standing = await self.services.store.write(waits.report, turn_id, report)
            for wait in report.waits if not standing.answers else ():
                if wait.kind == "pause":
                    logger.info("The turn is paused: %s. %s", wait.reason, wait.text or "")
            return standing

    @activity.defn(name="perdure.open_wait")
    async def open_wait(self, order: ToolRequest) -> CallResult | OpenWait:
        """Start a call of `sleep` or `delegate`."""
        async with attempting(self.services) as turn_id:
            plan = await self.services.plan(order.plan)
            services = await self.services.for_origin(plan.origin)
            return await services.store.write(_open_wait, services, turn_id, plan, order)

    @activity.defn(name="perdure.receive")
    async def receive(self, steer: Steer) -> Steering | None:
        """Record the text of a `steer` signal. None if the turn has seen it, or cannot take it."""
        async with attempting(self.services) as turn_id:
            try:
                text = TypeAdapter(UserText).validate_python(steer.message)
            except ValidationError as error:
                raise InvalidRequest(f"The message {explain(error)}.") from None
            return await self.services.store.write(steering.receive, turn_id, steer.id or "", text)

    @activity.defn(name="perdure.answer")
    async def answer(self, given: AnswerSignal) -> None:
        """Record an `answer` signal that no open wait takes, so that it can be found as early or as late."""
        async with attempting(self.services) as turn_id:
            try:
                checked = Answered(key=given.key or "", value=given.value)
            except ValidationError as error:
                raise InvalidRequest(f"{explain(error)}.") from None
            await self.services.store.write(waits.answer, turn_id, checked.key, checked.value)

    @activity.defn(name="perdure.notify")
    async def notify(self, ignored: SignalIgnored) -> None:
        async with attempting(self.services) as turn_id:
            logger.warning("The signal %s was ignored: %s", ignored.signal, ignored.reason)
            await self.services.store.write(receipts.notify, turn_id, ignored)

    @activity.defn(name="perdure.occur")
    async def occur(self, due: Due) -> None:
        async with attempting(self.services):
            try:
                await self.services.store.write(schedules.occur, due.schedule_id, due.at)
            except (Conflict, InvalidRequest, QueueFull) as refusal:
                await self.services.store.write(schedules.occur, due.schedule_id, due.at, str(refusal))

    @activity.defn(name="perdure.end")
    async def end(self, how: Ending) -> Outcome:
        async with attempting(self.services) as turn_id:
            outcome = await self.services.store.write(ending.end, turn_id, how)
            if outcome.end_reason == "stopped":
                await asyncio.to_thread(stop_commands, self.services.settings, turn_id)
            logs.bind(conversation_id=outcome.conversation_id)
            logger.info("The turn has ended: %s. %s", outcome.end_reason, outcome.error or "")
            return outcome


def _describe_project(turn: TurnFiles) -> str:
    """An isolated turn is told of its copy, since the user's own folder may have moved on already."""
    folder = turn.workspace
    with suppress(NoSnapshot):  # its first model call says why
        if turn.plan.copy_id:
            copies.bring_up(turn)
            folder = turn.root
    return default_prompt(turn.settings, folder, turn.plan)


def _begin(tx: Transaction, services: Services, turn_id: str, order: BeginRequest, prompt: str | None) -> BeginReply:
    turn = admission.begin(tx, Admission(services.route, services.planner), turn_id, order, prompt)
    taken_over = turns.checkpoint(tx, turn_id)
    return BeginReply(
        conversation_id=turn.conversation_id,
        searchable=services.searchable,
        steering=steering.unseen(tx, turn_id),
        standing=ReportReply(has_slot=False) if taken_over else waits.report(tx, turn_id, Report()),
        taken_over=taken_over,
        counts_pauses=True,
    )


def _open_wait(
    tx: Transaction, services: Services, turn_id: str, plan: Plan, order: ToolRequest
) -> CallResult | OpenWait:
    turn, call = turns.live(tx, turn_id), order.call
    ours = Started(key=call.key, child_id=child_id(turn_id, call.key) if call.kind == "delegate" else None)
    claim = receipts.start_waiting(tx, turn_id, ours)
    if claim.known:
        return claim.known
    start = claim.started or ours
    arguments = json.loads(transcript.restore(tx, call.arguments, call.whole))
    if call.kind == "sleep":
        deadline = start.at + (0 if plan.replays else float(arguments["seconds"]))
        return OpenWait(key=call.key, kind="sleep", since=start.at, deadline=deadline, call=call)
    if not claim.resumed:
        agent = arguments.get("agent", plan.delegates[0]) if plan.delegates else None
        admission.delegate(tx, turn, plan, order, services.planner, clean(arguments["task"]), agent)
    return OpenWait(key=call.key, kind="child", since=start.at, call=call)
