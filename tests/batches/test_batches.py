"""Many turns with one budget, none of which is paid for twice."""

import asyncio
import json
import threading

import pytest
from temporalio.client import WorkflowExecutionStatus

import perdure
from perdure.turns import batches
from perdure.types.batches import Bounds, Item, workflow_id
from perdure.types.requests import new_id
from tests.project import eventually, files_with, finish
from tests.scripted_model import answer, call, fail, say
from tests.server.service import served

PRICES = {"input": 0, "output": 1_000_000}
"""A dollar for each word."""


def task_of(request):
    return request.messages[0]["content"]


def echo(request):
    return say(task_of(request))


def asked(model):
    return sorted(map(task_of, model.requests))


async def run(client, items, **fields):
    return await client.batches.wait((await client.batches.start(items, **fields)).id)


async def results(client, batch, *names):
    return [tuple(getattr(each, name) for name in names) async for each in client.batches.results(batch.id)]


def held(reply, gate):
    reply.hold = gate
    return reply


async def test_the_same_batch_again_starts_only_what_is_new_and_keeps_the_inputs_order(each_database, client, model):
    model.respond, id = echo, new_id()
    first = await run(client, ["a", "b", "b", "c"], batch_id=id)
    assert (first.status, first.counts, asked(model)) == ("completed", {"completed": 4}, ["a", "b", "b", "c"])

    again = await client.batches.start(["d", "b", "a", "b", "b"], batch_id=id)
    await client.batches.wait(id)

    assert again.added == 2 and asked(model) == ["a", "b", "b", "b", "c", "d"]
    assert await results(client, again, "answer") == [(each,) for each in "dbabbc"]
    assert (await client.batches.start(["a"], batch_id=id)).status == "completed"
    with pytest.raises(perdure.Conflict, match="none of these is among them"):
        await client.batches.start(["A!", "B!"], batch_id=id)


def test_the_order_of_keys_in_its_metadata_does_not_make_an_item_new():
    alike = [Item(message="a", metadata={"to": dict.fromkeys(keys, 1)}) for keys in ("xy", "yx")]
    assert len({batches.rows("b", [each])[0].id for each in alike}) == 1


async def test_rows_that_have_run_are_not_paid_for_again_under_other_ids(client, model):
    model.respond, id = echo, new_id()
    await run(client, ["a", "b"], batch_id=id)
    with pytest.raises(perdure.Conflict, match="under other ids"):
        await client.batches.start([{"id": each, "message": each} for each in "abc"], batch_id=id)
    await run(client, [{"id": "c", "message": "c"}], batch_id=id)
    assert asked(model) == ["a", "b", "c"]


async def test_an_item_with_an_id_has_its_own_metadata_and_files_and_is_never_started_twice(project, client, model):
    model.respond, id = lambda request: answer({"n": 1}), new_id()
    (note := project.root / "note.txt").write_text("THE NOTE")
    items = [{"id": n, "message": "Read.", "metadata": {"customer": n}, "attachments": [note]} for n in "xy"]
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}}
    batch = await run(client, items, batch_id=id, output_schema=schema, concurrency=1)
    assert await results(client, batch, "id", "output") == [("x", {"n": 1}), ("y", {"n": 1})]
    assert all(b"THE NOTE" in each.raw for each in model.requests)
    [turn] = (await client.turns(metadata={"batch": id, "customer": "y"})).items
    assert turn.batch_id == id

    changed = await client.batches.start([{"id": "x", "message": "Reworded."}], batch_id=id)
    assert (changed.added, changed.changed, len(model.requests)) == (0, 1, 2)
    for wrong, why in (([*items, items[0]], "Items 1 and 3 have the same id"), (["ok", " "], "Item 2: message")):
        with pytest.raises(perdure.InvalidRequest, match=why):
            await client.batches.start(wrong)
    with pytest.raises(perdure.InvalidRequest, match="agent"):
        await client.batches.start(["ok"], agent="nobody")
    assert len((await client.batches.page()).items) == 1


async def test_a_batch_keeps_to_its_concurrency_leaves_a_slot_and_never_meets_a_full_queue(project, model):
    gate = threading.Event()
    model.respond = lambda request: say("Mine.") if task_of(request) == "mine" else held(say("Done."), gate)
    async with project.client(max_concurrent=3, max_pending=1) as client:
        batch = await client.batches.start([f"item {n}" for n in range(8)], concurrency=5)
        await eventually(lambda: len(model.requests) == 2)
        assert (await finish(client, "mine")).answer == "Mine."
        assert (await client.batches.get(batch.id)).counts == {"running": 2, "queued": 6}
        gate.set()
        assert (await client.batches.wait(batch.id)).counts == {"completed": 8}


async def test_at_its_budget_a_batch_pauses_within_the_calls_in_flight_and_goes_on_when_raised(
    each_database, project, model
):
    model.respond = lambda request: say("Done.") if request.messages[5:] else call("list_files")
    async with project.client(prices=PRICES) as client:
        one = (await finish(client)).usage.cost
        batch = await run(client, list("abcdef"), max_cost=one * 1.5, concurrency=2)
        assert (batch.status, batch.pause_reason) == ("paused", "budget") and batch.needs_a_person
        assert one * 1.5 <= batch.usage.cost <= one * 1.5 + 2 * one / 3

        await client.batches.resume(batch.id, max_cost=1000)

        batch = await client.batches.wait(batch.id)
        assert batch.status == "completed" and batch.usage.cost == 6 * one and len(model.requests) == 7 * 4
    async with project.client() as client:
        with pytest.raises(perdure.InvalidRequest, match="price"):
            await client.batches.start(["a"], max_cost=1)


async def test_a_delegated_turn_that_meets_the_budget_pauses_the_batch_and_goes_on_with_it(project, model):
    def respond(request):
        return say("Done.") if request.messages[1:] or task_of(request) != "a" else call("delegate", task="Help.")

    model.respond = respond
    async with project.client(prices=PRICES) as client, asyncio.timeout(20):
        batch = await run(client, ["a"], max_cost=0.01)
        assert (batch.status, batch.pause_reason) == ("paused", "budget")
        assert (await run(client, ["a"], batch_id=batch.id, max_cost=1000)).status == "completed"


@pytest.mark.parametrize("changes", [None, {"model": "other"}])
async def test_a_raised_budget_reaches_paused_turns_though_its_client_is_lost(project, model, changes):
    model.script(call("list_files"), say("Done."))
    async with project.client(prices=PRICES) as client, asyncio.timeout(20):
        batch = await run(client, ["a"], max_cost=0.01)
        await client._store.write(batches.resume, batch.id, Bounds(max_cost=1000), changes)
        assert (await client.batches.wait(batch.id)).usage.total > batch.usage.total
    assert json.loads(model.requests[-1].raw)["model"] == ("other" if changes else "scripted")


async def test_a_batch_that_waits_for_a_rate_limit_shows_it(project, model):
    model.respond = lambda request: say("Done.")
    async with project.client(requests_per_minute=1) as client:
        batch = await client.batches.start(["a", "b"], concurrency=1)

        async def held_up():
            return (await client.batches.get(batch.id)).held_up

        assert "rate limit of scripted" in await eventually(held_up)
        assert (await client.batches.stop(batch.id)).held_up is None


async def test_first_items_that_fail_alike_pause_it_and_a_retry_carries_on_only_the_failed(project, client, model):
    def fails_late(request):
        return fail(400, f"No, {len(model.requests)}.") if request.messages[1:] else pay(request)

    def pay(request):
        return call("shell", command=f"echo {task_of(request)} >> paid")

    model.respond = fails_late
    batch = await run(client, list("abcdefg"), concurrency=1)
    assert (batch.pause_reason, batch.counts) == ("failures", {"failed": 5, "queued": 2})

    model.respond = lambda request: say("Done.") if request.messages[1:] else pay(request)
    await client.batches.retry(batch.id)

    assert (await client.batches.wait(batch.id)).counts == {"completed": 7}
    assert sorted((project.folder / "paid").read_text().split()) == list("abcdefg")


async def test_a_retry_of_an_items_own_turn_is_its_latest_attempt(prompt_sweep, client, model):
    model.script(fail(400, "No."), say("Done."))
    batch = await run(client, ["a"])
    [(turn_id, status)] = await results(client, batch, "turn_id", "status")
    assert (batch.status, status) == ("failed", "failed")
    await client.result((await client.retry(turn_id)).id)
    assert await results(client, batch, "answer", "title") == [("Done.", "a")]

    cost = (await client.batches.wait(batch.id)).usage
    await client.batches.delete(batch.id)
    again = await run(client, ["a"], batch_id=batch.id)
    assert (again.status, again.usage, len(model.requests)) == ("completed", cost, 2)


async def test_a_batch_counts_the_items_with_an_unknown_outcome(each_database, project, model):
    @perdure.tool
    def pay(invoice: str) -> str:
        if invoice == "b":
            raise perdure.OutcomeUnknown("The bank hung up.")
        return "Paid."

    model.respond = lambda request: say("Done.") if request.messages[1:] else call("pay", invoice=task_of(request))
    async with project.client(tools=[pay]) as client:
        batch = await run(client, list("abc"))
        assert (batch.counts, batch.unknown) == ({"completed": 3}, 1)
        assert [len(each) for (each,) in await results(client, batch, "unknown_outcomes")] == [0, 1, 0]


async def test_a_stop_keeps_all_work_and_a_retry_finishes_it(project, client, model):
    gate = threading.Event()
    model.respond = lambda request: (
        held(say("Done."), gate) if request.messages[1:] else call("shell", command=f"echo {task_of(request)} >> paid")
    )
    batch = await client.batches.start(list("abc"), concurrency=2)
    await eventually(lambda: len(model.requests) == 4)

    stopped = await client.batches.stop(batch.id)

    assert (stopped.status, stopped.counts) == ("stopped", {"stopped": 2, "queued": 1})
    gate.set()
    await client.batches.retry(batch.id)
    assert (await client.batches.wait(batch.id)).status == "completed"
    assert sorted((project.folder / "paid").read_text().split()) == list("abc")


async def test_it_notifies_once_at_its_end_and_when_an_item_needs_a_person(project, model):
    def heard():
        return [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []

    log = project.root / "heard"
    model.respond = lambda request: (
        call("shell", command="true") if request.messages[-1]["content"] == "b" else say("Done.")
    )
    async with project.client(notify=f"cat >> {log}", approval="ask") as client:
        batch = await run(client, list("abcd"), concurrency=1)
        assert batch.needs_a_person and batch.counts == {"completed": 3, "waiting": 1}
        [turn] = (await client.turns(status="waiting")).items
        await client.approve(turn.id, turn.approvals[0].id)
        await eventually(lambda: len(heard()) == 2)
    assert [each["type"] for each in heard()] == ["turn.waiting", "batch.ended"]
    assert heard()[1]["batch"]["counts"] == {"completed": 4}


@pytest.mark.parametrize("how", ["cancel", "terminate"])
async def test_to_close_its_workflow_in_temporal_stops_it(prompt_sweep, project, model, how):
    model.respond = lambda request: call("sleep", seconds=3600)
    async with project.client() as client:
        batch = await client.batches.start(["a", "b"], concurrency=1)
        await eventually(lambda: model.requests)
        await getattr(await project.workflow(workflow_id(batch.id)), how)()
        assert (await client.batches.wait(batch.id)).counts == {"stopped": 1, "queued": 1}


async def test_its_history_is_the_same_at_any_size_and_holds_no_item(project, client, model):
    model.respond, lengths = echo, set()
    for size in (2, 20):
        batch = await run(client, [f"SECRET {n}" for n in range(size)], title="Many")
        handle = await project.workflow(workflow_id(batch.id))
        await handle.result()
        history = await handle.fetch_history()
        assert (await handle.describe()).status == WorkflowExecutionStatus.COMPLETED and "SECRET" not in str(
            history.events
        )
        lengths.add(len(history.events))
    assert len(lengths) == 1


@pytest.mark.long
async def test_a_batch_goes_on_through_kills_with_each_side_effect_once(project, model):
    model.respond = lambda request: (
        say("Done.") if request.messages[1:] else call("shell", command=f"echo {task_of(request)} >> paid")
    )
    project.values["snapshots"], paid = False, project.folder / "paid"
    worker = project.worker()
    async with project.client(worker=False) as client:
        batch = await client.batches.start(items := [str(n) for n in range(40)])
        for done in (5, 20):
            await eventually(lambda done=done: paid.exists() and len(paid.read_text().split()) >= done)
            worker.kill()
            worker = await asyncio.to_thread(project.worker)
        assert (await client.batches.wait(batch.id)).counts == {"completed": 40}
    assert len(lines := paid.read_text().split()) == len(set(lines)) and set(lines) <= set(items)


async def test_a_tenant_reaches_only_its_own_batches_and_erasing_it_leaves_none_of_their_text(project, client, model):
    model.respond, id = lambda request: call("sleep", seconds=3600), new_id()
    ours, theirs = client.tenant("acme"), client.tenant("other")
    batch = await ours.batches.start(["first", "NEVER-STARTED"], batch_id=id, concurrency=1)
    assert (batch.id, batch.tenant) == (id, "acme") and not (await theirs.batches.page()).items
    for foreign in (id, f"acme/{id}"):
        with pytest.raises(perdure.NotFound):
            await theirs.batches.stop(foreign)
    assert (await client.batches.get(f"acme/{id}")).total == 2

    await ours.erase()

    assert not (await client.batches.page()).items and not files_with("NEVER-STARTED", project.home)


async def test_a_batch_over_http(client, model):
    model.respond = echo
    async with served(client) as http:
        started = await http.post("/v1/batches", json={"items": ["a", {"message": "b", "id": "B"}], "concurrency": 1})
        id = started.json()["id"]
        await client.batches.wait(id)
        page = (await http.get(f"/v1/batches/{id}/results", params={"limit": 1})).json()
        rest = (await http.get(f"/v1/batches/{id}/results", params={"after": page["next"]})).json()
        assert [each["answer"] for each in page["items"] + rest["items"]] == ["a", "b"]
        assert (await http.post(f"/v1/batches/{id}/retry")).json()["status"] == "completed"
        assert (await http.post("/v1/batches", json={"items": ["a"], "conversation_id": "c"})).status_code == 422
        assert (await http.delete(f"/v1/batches/{id}")).status_code == 204
        assert (await http.get("/v1/batches")).json()["items"] == []
