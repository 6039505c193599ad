"""A run's events: those of the log, between a start and an end that carry the client's own `runId`."""

import json
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing

from ag_ui import core as ag

from perdure.client import Client
from perdure.errors import PerdureError
from perdure.server.agui import interrupts
from perdure.server.agui.interrupts import Stretch
from perdure.server.agui.thread import Thread
from perdure.text import clean
from perdure.types.events import GOES_ON, NEEDS_SOMEONE, Event


async def frames(client: Client, run: ag.RunAgentInput, stretches: Sequence[Stretch]) -> AsyncGenerator[str]:
    thread, run_id = Thread(run.messages), clean(run.run_id)
    started = {"metadata": {"turnId": stretches[-1].turn_id}, "protocol_version": ag.PROTOCOL_VERSION}
    yield _frame(ag.RunStartedEvent.model_validate({"thread_id": run.thread_id, "run_id": run_id, **started}))
    results = [message for message in run.messages if isinstance(message, ag.ToolMessage)]
    given = {each.tool_call_id for each in results if each.id != f"{each.tool_call_id}-result"}
    for stretch in stretches:
        async with aclosing(_follow(client, stretch)) as items:
            async for item in items:
                if not isinstance(item, Event):
                    yield _frame(
                        ag.RunFinishedEvent(thread_id=run.thread_id, run_id=run_id, outcome=_outcome(run, item))
                    )
                    return
                if item.type == "TOOL_CALL_RESULT" and item.tool_call_id in given:  # by the front end itself
                    continue
                if item.type == "RUN_STARTED" or (item.is_last and stretch != stretches[-1]):
                    continue
                ours = {"thread_id": run.thread_id, "run_id": run_id}
                for frame in _relay(thread, item.model_copy(update=ours) if item.run_id else item):
                    yield frame


def _outcome(
    run: ag.RunAgentInput, interrupted: ag.RunFinishedInterruptOutcome
) -> ag.RunFinishedInterruptOutcome | ag.RunFinishedSuccessOutcome:
    """A run that stops on the front end's own tools has completed: their results come with the next one."""
    declared = {tool.name for tool in run.tools or ()}
    theirs = [
        each
        for each in interrupted.interrupts
        if each.reason == "input_required" and (each.metadata or {})["tool"] in declared
    ]
    if others := [each for each in interrupted.interrupts if each not in theirs]:
        return ag.RunFinishedInterruptOutcome(interrupts=others)
    return ag.RunFinishedSuccessOutcome(pending_tool_call_ids=[each.tool_call_id or "" for each in theirs])


def excuse(error: PerdureError) -> str:
    return _frame(ag.RunErrorEvent(message=str(error), code="cut_short"))


async def _follow(client: Client, stretch: Stretch) -> AsyncGenerator[Event | ag.RunFinishedInterruptOutcome]:
    """The events, and then the interrupts if the turn needs a person.

    An old question in the log may have its answer by now. So the turn as it stands decides, and only once every event
    up to that moment has been given.
    """
    turn = await client.turn(stretch.turn_id)
    pending, seen = interrupts.pending(turn), stretch.after
    async with aclosing(client.events(turn.id, after=seen)) as events:
        while not (pending and seen >= turn.last_event_id):
            if (event := await anext(events, None)) is None:
                return
            yield event
            seen = event.id
            if seen >= turn.last_event_id and (pending or event.kind in (*NEEDS_SOMEONE, *GOES_ON)):
                turn = await client.turn(turn.id)
                pending = interrupts.pending(turn)
    yield ag.RunFinishedInterruptOutcome(interrupts=pending)


def _relay(thread: Thread, event: Event) -> Iterator[str]:
    if snapshot := thread.make_room(event):
        yield _frame(snapshot)
    thread.note(event)
    yield f"id: {event.id}\ndata: {event.to_json()}\n\n"
    if event.kind == "message_discarded" and event.value:
        yield _frame(thread.discard(str(event.value["messageId"])))


def _frame(event: ag.BaseEvent) -> str:
    # A snapshot repeats the client's own text, whose lone surrogates only `json` can write.
    return f"data: {json.dumps(event.model_dump(by_alias=True, exclude_none=True), separators=(',', ':'))}\n\n"
