"""The rules, called directly on the store with a clock of the test's own. No server runs."""

import asyncio
import time
from contextlib import aclosing

import pytest

from perdure.store import Store, database, journal, outbox, turns, usage
from perdure.store.journal import Batch
from perdure.store.turns import Route
from perdure.turns import admission, ending, receipts, retention, views, waits
from perdure.types.events import Frames
from perdure.types.messages import Usage
from perdure.types.payloads import Ending, ModelResult, Report
from perdure.types.requests import TurnRequest
from perdure.types.steps import Call, CallResult, Step
from perdure.types.waits import OpenWait, Resolution, answer_key
from perdure.workflows.state import TurnState

pytestmark = pytest.mark.no_temporal

UNPLANNED = admission.Admission(Route("namespace", "queue"), lambda *_: None)
APPROVAL = OpenWait(key="k", kind="approval", since=0, call=Call(key="k", id="1", tool="pay", arguments="{}"))


@pytest.fixture
async def store(each_database, project):
    async with aclosing(Store(project.settings(max_pending=200), clock=lambda: store.now)) as store:
        store.now = 1000.0
        await store.open()
        yield store


async def accept(store, **fields):
    return (await store.write(admission.accept, UNPLANNED, TurnRequest(message="Go.", **fields))).id


async def events(store, id, after=0):
    return (await store.read(journal.news, {id: after}))[id].events


async def kinds(store, id):
    return [event.kind for event in await events(store, id)]


async def test_a_wait_is_announced_once_however_often_its_workflow_task_is_done_again(store):
    id = await accept(store)
    for _ in range(7):
        await store.write(waits.report, id, Report())
        await store.write(waits.report, id, Report(waits=[APPROVAL]))
    await store.write(waits.approve, id, Resolution(key="k"))
    heard = await store.write(waits.report, id, Report(waits=[APPROVAL]))

    await store.write(outbox.place)
    assert await kinds(store, id) == ["RUN_STARTED", "approval_requested", "approval_answered"]
    assert [change.type for change in await store.read(outbox.changes_after, 0)] == ["turn.waiting"]
    assert heard.answers == [Resolution(key="k")]


async def test_an_approval_that_comes_while_a_reset_turn_is_on_its_way_back_to_it_is_kept(store):
    id = await accept(store)
    await store.write(waits.report, id, Report(waits=[APPROVAL]))
    await store.write(waits.report, id, Report())

    await store.write(waits.approve, id, Resolution(key="k"))

    assert (await store.write(waits.report, id, Report(waits=[APPROVAL]))).answers == [Resolution(key="k")]
    assert await kinds(store, id) == ["RUN_STARTED", "approval_requested", "approval_answered"]


async def test_a_question_that_a_reset_turn_is_on_its_way_back_to_is_shown_as_answered(store):
    id, question = await accept(store), APPROVAL.model_copy(update={"key": answer_key("k"), "kind": "question"})
    await store.write(waits.report, id, Report(waits=[question]))
    await store.write(waits.report, id, Report())

    await store.write(waits.answer, id, "k", "Blue.")

    assert (await store.write(waits.report, id, Report(waits=[question]))).answers == [
        Resolution.answering("k", "Blue.")
    ]
    assert (await kinds(store, id)).count("question_answered") == 1


async def test_a_workflow_task_that_is_done_again_takes_the_result_that_its_first_run_announced(store):
    id, state = await accept(store), TurnState()
    first, again = (CallResult(content=f"A message woke you after {seconds} s.") for seconds in (0, 3))
    await store.write(waits.report, id, Report(decided=[(APPROVAL.call, first)]))
    state.record(APPROVAL.call, again)

    state.hear(await store.write(waits.report, id, Report(decided=[(APPROVAL.call, again)])), 0)

    assert state.step.results["k"].content == (await events(store, id))[-1].content == first.content


async def test_of_two_attempts_at_a_model_call_only_the_first_to_stream_is_heard(store):
    id = await accept(store)
    one, two = [await store.read(receipts.begin_attempt, id, Step()) for _ in range(2)]
    for name, asking in (("two", two), ("one", one), ("two", two)):  # the last repeats a commit whose answer was lost
        frames = Frames(asking.attempt.message_id).text(name)
        await store.write(journal.append_batch, name, [Batch(id, asking.attempt, frames)])
    result = ModelResult(model="m", usage=Usage(), step=Step(asks=1))

    with pytest.raises(receipts.Superseded):
        await store.write(receipts.record_reply, one, result, [])
    await store.write(receipts.record_reply, two, result, [])
    await store.write(journal.append_batch, "late", [Batch(id, one.attempt, Frames("one").text("late"))])

    assert [event.delta for event in await events(store, id) if event.delta] == ["two"]
    assert await store.read(receipts.recorded_reply, id, Step()) == result


async def test_a_reader_goes_on_from_any_event_even_inside_an_entry(store):
    await store.write(ending.end, id := await accept(store), Ending(reason="stopped"))
    whole = await events(store, id)
    assert [event.id for event in whole] == [1, 2, 3]
    assert [await events(store, id, after) for after in range(3)] == [whole[after:] for after in range(3)]


async def test_a_burst_below_the_bound_is_accepted_whole_however_long_it_takes(store, monkeypatch):
    monkeypatch.setattr(database, "TIMEOUT", 1)
    slow = admission.Admission(UNPLANNED.route, lambda *_: time.sleep(0.01))
    request = TurnRequest(message="Go.")
    accepted = await asyncio.gather(*(store.write(admission.accept, slow, request) for _ in range(200)))
    assert len({turn.id for turn in accepted}) == 200


async def test_a_queued_turn_says_what_it_is_behind(project):
    async with aclosing(Store(project.settings(max_concurrent=1))) as store:
        await store.open()
        ids = [await accept(store, conversation_id=name) for name in "aab"]
        first, behind, ready = [(await store.read(views.turn, id)).held_up for id in ids]
    assert first is None and repr(ids[0]) in behind and "max_concurrent" in ready


async def test_the_tally_is_right_before_and_after_the_sweep_has_counted_and_after_a_deletion(store):
    ids = [await accept(store, conversation_id=name) for name in "abc"]
    for id in ids[:2]:
        await store.write(ending.end, id, Ending(reason="stopped"))
    before = await store.read(usage.tally)
    store.now += turns.CHECK_AFTER + 1
    assert await store.write(turns.claim_checks, "namespace", 10) == ids[2:]
    assert before == await store.read(usage.tally) == {("stopped", "stopped"): 2, ("queued", ""): 1}
    await store.write(retention.delete_conversation, "a")
    assert (await store.read(usage.tally))["stopped", "stopped"] == 1


async def test_a_crowd_of_waiting_turns_is_asked_after_less_often_than_one_that_runs(store, monkeypatch):
    monkeypatch.setattr(turns, "IDLE_CHECKS_A_SECOND", 0.1)
    running, *waiting = [await accept(store) for _ in range(3)]
    for id in (running, *waiting):
        await store.write(waits.report, id, Report(waits=[APPROVAL] if id in waiting else []))

    async def asked_after(seconds):
        store.now += seconds
        return set(await store.write(turns.claim_checks, "namespace", 10))

    assert await asked_after(6) == {running, *waiting}
    assert await asked_after(6) == {running}
    assert await asked_after(15) == {running, *waiting}
    await store.write(waits.report, waiting[0], Report(waits=[]))
    assert await asked_after(6) == {running, waiting[0]}
