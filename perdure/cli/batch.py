"""`perdure batch`, `perdure eval` and `run --best-of`: starting a batch, following it, and reading its results."""

from __future__ import annotations

import asyncio
import csv
import sys
from collections.abc import Awaitable, Callable
from functools import partial
from json import dumps
from pathlib import Path
from signal import SIGINT
from typing import Annotated, Any

from cyclopts import App, Parameter
from pydantic import JsonValue
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

import perdure
from perdure import templates
from perdure.cli import STDIN, files, hosting, options, rendering, rows, screen, trust
from perdure.cli.hosting import Signalled, Signals
from perdure.cli.options import FIRST_PAGE, NO_CHOICES, Choices, Json, Paging
from perdure.cli.turns import NO_FILTERS, Filters
from perdure.errors import InvalidRequest
from perdure.text import as_cell, digest, headline
from perdure.types.batches import MAX_BYTES, Attempt, Batch, ItemResult

app = App(name="batch")

Start = Callable[["perdure.Client"], Awaitable[Batch]]

BatchId = Annotated[str, Parameter(help="The batch's id.")]
Concurrency = Annotated[int | None, Parameter(help="How many items may be at work at once; 8 by default.")]
Budget = Annotated[float | None, Parameter(help="The limit in dollars for the whole batch; 0 is none.")]
Detach = Annotated[bool, Parameter(help="Leave it to a worker, starting one in the background if need be.")]

_COLUMNS = ("id", "title", "status", "answer", "error", "cost", "unknown_outcomes", "late_results", "turn_id")


@app.command(sort_key=1)
async def run(
    file: str,
    /,
    *,
    message: str = "{message}",
    batch_id: str | None = None,
    id_field: str | None = None,
    concurrency: Concurrency = None,
    max_cost: Budget = None,
    detach: Detach = False,
    choices: Choices = NO_CHOICES,
    json: Json = False,
) -> int:
    """Run a turn for each row of a CSV or JSON lines file. The same command again starts only what is new.

    CSV needs a header, and UTF-8. Commas, semicolons, tabs and bars are all read, and titles above the header and empty
    rows are passed over. If a row is wrong, it is named with its line, and nothing starts.

    In the message, `{column}` is a value, `{field.subfield}` is one inside JSON, `{column?}` may be blank, and
    `{{column}}` is plain text. A row's `metadata` is a JSON object, or columns named `metadata.NAME`. Its `attachments`
    are paths from the file's folder, in a list or with `;` between them. Each turn also has the metadata `batch` and
    `item`.

    The exit code is 0 if every item completed, 1 if not, 3 if it can do no more without you, and 130 after a stop.

    Args:
        file: The rows; `-` reads them from stdin.
        message: Each row's message, with `{column}` in it. The default is the column `message`.
        batch_id: The default comes from the file's path.
        id_field: The column that names a row. The default is to know a row by its content.
    """
    path = Path("stdin" if file == STDIN else file)
    try:
        with sys.stdin.buffer if file == STDIN else path.open("rb") as source:
            data = source.read(MAX_BYTES + 1)
    except OSError as error:
        raise InvalidRequest(f"Cannot read {file}: {error.strerror}.") from None
    items = rows.read_items(data, str(path), path.parent, message, id_field)
    mark = digest(data.hex() if file == STDIN else ascii(path.resolve()))[:8]
    id = batch_id or f"{headline(path.stem, 40)}-{mark}"
    title = message if templates.fields(message) != ["message"] else path.name
    fields = choices.request(title).choices() | {"max_cost": max_cost, "message": None}

    def start(client: perdure.Client) -> Awaitable[Batch]:
        return client.batches.start(items, batch_id=id, title=title, concurrency=concurrency, **fields)

    return await _launch(start, choices.model, detach=detach, json=json)


@app.command(name="list", sort_key=2)
async def list_(*, paging: Paging = FIRST_PAGE, json: Json = False) -> None:
    """List batches, newest first."""
    async with hosting.connect() as client:
        page = await client.batches.page(limit=paging.limit, after=paging.after)
    columns: screen.Columns[Batch] = {
        "BATCH": lambda batch: batch.id,
        "STATUS": _status,
        "AGE": lambda batch: screen.age(batch.created_at),
        "ITEMS": _counts,
        "TASK": lambda batch: batch.title,
    }
    screen.listing(page, json, columns, "There are no batches.")


@app.command(sort_key=3)
async def show(batch: BatchId, /, *, json: Json = False) -> None:
    """Show how a batch stands."""
    async with hosting.connect() as client:
        _show(await client.batches.get(batch), json)


@app.command(sort_key=4)
async def attach(batch: BatchId, /, *, json: Json = False) -> int:
    """Follow a batch, as `batch run` does. Ctrl-C stops it."""
    return await _launch(lambda client: client.batches.get(batch), None, detach=False, json=json)


@app.command(sort_key=5)
async def results(
    batch: BatchId,
    /,
    *,
    as_csv: Annotated[
        bool, Parameter(name="--csv", help="Print a table, with a column for each field of the output.")
    ] = False,
    json: Annotated[bool, Parameter(help="Print JSON lines, as by default.")] = False,
) -> None:
    """Print a result for each item, in the input's order.

    Each has the status, answer and output of its latest attempt, and the cost, unknown outcomes and late results of all
    its attempts. In CSV, a text that a spreadsheet would take for a formula has a `'` before it.
    """
    async with hosting.connect() as client:
        if not as_csv:
            async for each in client.batches.results(batch):
                print(dumps(each.model_dump(mode="json")), file=screen.stdout)
            return
        columns = dict.fromkeys(_COLUMNS) | {
            name: None async for each in client.batches.results(batch) for name in _row(each)
        }
        table = csv.writer(screen.stdout, lineterminator="\n")
        table.writerow(map(as_cell, columns))
        async for each in client.batches.results(batch):
            cells = map(as_cell, map(_row(each).get, columns))
            table.writerow(map(screen.visible, cells) if screen.stdout.isatty() else cells)


@app.command(sort_key=6)
async def resume(
    batch: BatchId,
    /,
    *,
    concurrency: Concurrency = None,
    max_cost: Budget = None,
    detach: Detach = False,
    json: Json = False,
) -> int:
    """Let a paused or stopped batch go on."""

    def start(client: perdure.Client) -> Awaitable[Batch]:
        return client.batches.resume(batch, concurrency=concurrency, max_cost=max_cost)

    return await _launch(start, None, detach=detach, json=json)


@app.command(sort_key=7)
async def retry(
    batch: BatchId,
    /,
    *,
    model: Annotated[str | None, Parameter(help="Go on with this model.")] = None,
    max_steps: options.MaxSteps = None,
    concurrency: Concurrency = None,
    max_cost: Budget = None,
    detach: Detach = False,
    json: Json = False,
) -> int:
    """Carry a batch's failed and stopped items on, from where they stood. No finished step runs again."""

    def start(client: perdure.Client) -> Awaitable[Batch]:
        return client.batches.retry(batch, concurrency=concurrency, max_cost=max_cost, model=model, max_steps=max_steps)

    return await _launch(start, model, detach=detach, json=json)


@app.command(sort_key=8)
async def stop(batch: BatchId, /, *, json: Json = False) -> None:
    """Stop a batch, and keep all its work."""
    async with hosting.connect() as client:
        _show(await client.batches.stop(batch), json)


@app.command(sort_key=9)
async def delete(batch: BatchId, /, *, json: Json = False) -> None:
    """Forget a batch that has ended. Its turns stay."""
    async with hosting.connect() as client:
        await client.batches.delete(batch)
    screen.report({"deleted": batch}, json, "Deleted.")


async def evaluate(
    *turns: Annotated[str, Parameter(help="The turns' ids. Leave them out to choose by filter.")],
    filters: Filters = NO_FILTERS,
    limit: Annotated[int, Parameter(help="How many of the newest matching turns.", show_default=True)] = 50,
    model: Annotated[str | None, Parameter(help="Try them with this model.")] = None,
    agent: Annotated[str | None, Parameter(help="Try them with this agent.")] = None,
    system_prompt: Annotated[str | None, Parameter(help="Try them with this prompt.")] = None,
    from_step: Annotated[int, Parameter(help="Keep the steps before this one as they were.")] = 1,
    concurrency: Concurrency = None,
    max_cost: Budget = None,
    json: Json = False,
) -> int:
    """Try stored turns again with no side effect, and compare. It exits with 1 on a regression.

    Each is tried in a fork, with your agents and tools as they are now, and with the files as they were at that step.
    If its conversation has taken no snapshot since, the files are as they are now. Checks and hooks run. A turn can be
    tried for as long as `event_retention` keeps its record. The verdicts are:

    - `same` or `changed`: it ended as before, and `changed` has other words in its answer.
    - `improved`: it completes, and did not before.
    - `regressed`: it no longer completes, its typed output differs, or it leaves out a call of your tools that had a
      side effect.
    - `diverged`: it made a call that could be neither run safely nor answered from the record. That exits with 1 too.
    """

    async def start(client: perdure.Client) -> Batch:
        ids = list(turns)
        if not ids:
            async for turn in options.every(partial(filters.page, client, filters.status or ("completed", "failed"))):
                if len(ids) >= limit:
                    break
                if not turn.replay_of:
                    ids.append(turn.id)
        how = {"model": model, "agent": agent, "system_prompt": system_prompt}
        batch = await client.batches.evaluate(
            ids, from_step=from_step, concurrency=concurrency, max_cost=max_cost, **how
        )
        if left_out := len(set(ids)) - batch.total:
            screen.note(f"Left out: {screen.count(left_out, 'turn')} with no step {from_step} on record.", "yellow")
        return batch

    return await _launch(start, model, detach=False, json=json)


async def best_of(attempts: int, fields: dict[str, Any], *, detach: bool, json: bool) -> int:
    fields["batch_id"] = fields.pop("turn_id")
    return await _launch(
        lambda client: client.batches.best_of(attempts, **fields), fields["model"], detach=detach, json=json
    )


async def _launch(start: Start, model: str | None, *, detach: bool, json: bool) -> int:
    trust.require()
    if detach:
        async with hosting.leaving_work(model) as client:
            _announce(batch := await start(client))
        screen.report(batch, json, batch.id)
        screen.offer({"follow it": screen.command("batch attach", batch.id)})
        return 0
    signals = Signals(detaches=True)
    async with signals.opening(hosting.working(model=model)) as client:
        _announce(batch := await start(client))
        try:
            with signals.interruptible():
                batch = await _follow(client, batch)
        except Signalled as signalled:
            if signalled.number != SIGINT:
                screen.note("Leaving. The batch is not stopped: it goes on at the next worker.", "yellow")
                screen.offer({"follow it": screen.command("batch attach", batch.id)})
                raise
            batch = await client.batches.stop(batch.id)
        report = {"evaluation": _compare, "best_of": _show_attempts}.get(batch.kind) if batch.ended_at else None
        if report and batch.status != "stopped":
            return await report(client, batch, json)
        _show(batch, json)
    return 3 if batch.needs_a_person else rendering.EXIT_CODES[batch.status]


def _announce(batch: Batch) -> None:
    before = f", {batch.added:,} of them new" if batch.added not in (None, batch.total) else ""
    screen.note(f"batch {batch.id} · {screen.count(batch.total, 'item')}{before}")
    if batch.changed:
        screen.note(f"{screen.count(batch.changed, 'row')} changed after starting, and will not run again.", "yellow")


async def _follow(client: perdure.Client, batch: Batch) -> Batch:
    if batch.no_worker and not await hosting.has_worker(client):
        await client.ensure_worker()
    if not screen.err.is_interactive:
        return await client.batches.wait(batch.id)
    screen.note("Ctrl-C stops it. Ctrl-\\, or closing the terminal, lets it go on without you.")
    columns = BarColumn(20), MofNCompleteColumn(), TimeRemainingColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=screen.err, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("", total=batch.total, completed=_ended(batch))
        while not (batch.ended_at or batch.needs_a_person):
            state = f"{_counts(batch)} · {headline(batch.held_up or rendering.tokens(batch.usage), 80)}"
            bar.update(task, total=batch.total, completed=_ended(batch), description=state)
            await asyncio.sleep(0.25 + batch.total / 100_000)
            batch = await client.batches.get(batch.id)
    return batch


def _show(batch: Batch, json: bool) -> None:
    if json:
        screen.as_json(batch)
        return
    budget = f", of a budget of ${batch.max_cost:g}" if batch.max_cost else ""
    shown = {"batch": batch.id, "task": batch.title, "status": _status(batch), "error": batch.error, "best": batch.best}
    shown["held up"] = batch.held_up
    screen.fields({**shown, "items": _counts(batch), "usage": rendering.tokens(batch.usage) + budget})
    next = {"the results": screen.command("batch results", batch.id)}
    if batch.counts.keys() & {"waiting", "paused"} and batch.pause_reason != "budget":
        next["what needs you"] = screen.command(
            "turns list --status waiting --status paused --metadata", f"batch={batch.id}"
        )
    if batch.pause_reason == "budget":
        next["go on"] = screen.command("batch resume --max-cost DOLLARS", batch.id)
    elif batch.counts.keys() & {"failed", "stopped"}:
        next["carry those on"] = screen.command("batch retry", batch.id)
    elif batch.status in ("paused", "stopped") or "paused" in batch.counts:
        next["go on"] = screen.command("batch resume", batch.id)
    screen.offer(next)


async def _show_attempts(client: perdure.Client, batch: Batch, json: bool) -> int:
    if json:
        screen.as_json(batch)
        return int(batch.best is None)
    async for each in client.batches.results(batch.id):
        screen.note(f"{'→' if each.turn_id == batch.best else ' '} {each.turn_id}  {_in_brief(each)}")
    if batch.best is None:
        screen.problem(f"None of the {batch.total} attempts passed. All are kept: perdure turns list --unapplied")
        return 1
    rendering.show_answer(best := await client.turn(batch.best))
    await files.summarise(client, best)
    screen.note(f"All attempts: {rendering.tokens(batch.usage)}")
    return 0


async def _compare(client: perdure.Client, batch: Batch, json: bool) -> int:
    found = [each async for each in client.batches.results(batch.id)]
    worse = [each for each in found if each.verdict not in ("same", "changed", "improved")]
    if json:
        screen.as_json(
            {"batch": batch.model_dump(mode="json"), "items": [each.model_dump(mode="json") for each in found]}
        )
        return int(bool(worse))
    cells = (
        (each.id, each.verdict or "lost", _in_brief(each.original or Attempt()), _in_brief(each)) for each in found
    )
    screen.table(["TURN", "VERDICT", "BEFORE", "NOW"], cells)
    for each in worse:
        screen.note(f"{each.id}: {each.error or headline(str(each.answer), 500)}", "yellow")
    screen.note(f"{len(worse):,} of {len(found):,} regressed or diverged · {rendering.tokens(batch.usage)}")
    return int(bool(worse))


def _in_brief(attempt: Attempt) -> str:
    check = f"check {'passed' if attempt.check.passed else 'failed'}" if attempt.check else None
    cost = None if attempt.cost is None else f"${attempt.cost:.4f}"
    said = headline(attempt.answer, 40) if attempt.answer else attempt.end_reason or attempt.status
    return " · ".join(filter(None, [said, check, screen.count(attempt.steps, "step"), cost]))


def _row(result: ItemResult) -> dict[str, JsonValue]:
    data = result.model_dump(mode="json")
    row = {name: None if data[name] == [] else data[name] for name in (*_COLUMNS, "verdict") if name in data}
    typed = result.output if isinstance(result.output, dict) else {}
    return row | {f"output.{name}": value for name, value in typed.items()}


def _status(batch: Batch) -> str:
    return batch.status + f" ({batch.pause_reason})" * bool(batch.pause_reason) + ", no worker" * batch.no_worker


def _counts(batch: Batch) -> str:
    unknown = f" ({batch.unknown:,} with an unknown outcome)" * bool(batch.unknown)
    return ", ".join(f"{number:,} {status}" for status, number in sorted(batch.counts.items())) + unknown


def _ended(batch: Batch) -> int:
    return sum(number for status, number in batch.counts.items() if status in ("completed", "failed", "stopped"))
