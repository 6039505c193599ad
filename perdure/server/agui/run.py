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
from perdure.types.events import Event

_CHANGES_WHO_IS_AWAITED = ("approval_requested", "approval_answered", "paused", "resumed")


async def frames(client: Client, run: ag.RunAgentInput, stretches: Sequence[Stretch]) -> AsyncGenerator[str]:
    thread, run_id = Thread(run.messages), clean(run.run_id)
    yield _frame(ag.RunStartedEvent(thread_id=run.thread_id, run_id=run_id, metadata={"turnId": stretches[-1].turn_id}))
    for stretch in stretches:
        async with aclosing(_follow(client, stretch)) as items:
            async for item in items:
                if not isinstance(item, Event):
                    yield _frame(ag.RunFinishedEvent(thread_id=run.thread_id, run_id=run_id, outcome=item))
                    return
                if item.type == "RUN_STARTED" or (item.is_last and stretch != stretches[-1]):
                    continue
                ours = {"thread_id": run.thread_id, "run_id": run_id}
                for frame in _relay(thread, item.model_copy(update=ours) if item.run_id else item):
                    yield frame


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
            if seen >= turn.last_event_id and (pending or event.kind in _CHANGES_WHO_IS_AWAITED):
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
