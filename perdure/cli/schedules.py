"""`perdure schedules`."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import datetime
from typing import Annotated
from zoneinfo import ZoneInfo

from cyclopts import App, Parameter
from rich.text import Text

import perdure
from perdure.cli import hosting, options, screen
from perdure.cli.options import FIRST_PAGE, NO_CHOICES, Choices, Json, MaxCost, Paging
from perdure.text import headline
from perdure.types.schedules import Overlap, Run, Schedule
from perdure.types.tenants import within

app = App(name="schedules")

Name = Annotated[str, Parameter(help="The schedule's name.")]
Tenant = Annotated[str | None, Parameter(help="The tenant whose schedule it is.")]


@app.command(sort_key=1)
async def create(
    name: Name,
    message: str,
    /,
    *,
    cron: str | None = None,
    every: int | None = None,
    timezone: str | None = None,
    overlap: Overlap = "skip",
    tenant: Tenant = None,
    conversation: options.Continued = None,
    choices: Choices = NO_CHOICES,
    max_cost: MaxCost = None,
    json: Json = False,
) -> None:
    """Start a turn at set times, with this terminal's folder and settings.

    Each run has the metadata `schedule`, and a conversation of its own unless you name one. The newest 1,000 runs are
    on record.

    - If the last run is still going or waits for a person, `--overlap` decides.
    - If the machine was off, the latest time that was missed runs once, and the others are recorded as skipped.
    - If the clock goes forward over its time, it runs as the clock changes. If the clock goes back, it runs once. One
      with `*` for its hour or minute just goes by the clock.
    - If the queue is full, or its tenant has used up its share or its budget, that time is recorded as skipped.

    Args:
        message: The task, in which `{due}` and `{date}` are when it was due; `-` reads it from stdin.
        cron: Minute, hour, day of the month, month and day of the week, such as '0 3 * * MON-FRI'.
        every: Seconds between runs, in place of --cron.
        timezone: Such as Europe/Berlin. The default is this machine's.
        overlap: If the last run has not ended: skip this one, allow both, or replace the last.
    """
    from tzlocal import get_localzone_name

    fields = choices.request(options.message(message), conversation_id=conversation, max_cost=max_cost).choices()
    zone = timezone or get_localzone_name() or "UTC"
    async with _connect(tenant, works=True, model=choices.model) as client:
        offers = await client.offers() if choices.agent else None
        if offers and choices.agent not in offers.agents:
            screen.note(f"No worker has the agent {choices.agent!r} now. Its runs will pause until one does.", "yellow")
        await client.schedules.create(name, cron=cron, every=every, timezone=zone, overlap=overlap, **fields)
    await show(name, tenant=tenant, json=json)


@app.command(name="list", sort_key=2)
async def list_(*, tenant: Tenant = None, paging: Paging = FIRST_PAGE, json: Json = False) -> None:
    """List schedules, newest first."""
    async with _connect(tenant) as client:
        page = await client.schedules.page(limit=paging.limit, after=paging.after)
    columns: screen.Columns[Schedule] = {
        "SCHEDULE": lambda each: each.name,
        "NEXT": lambda each: _next(each)[0],
        "LAST": lambda each: _result(each.runs[0]) if each.runs else "",
        "TASK": lambda each: headline(each.message),
    }
    screen.listing(page, json, columns, "There are no schedules.")


@app.command(sort_key=3)
async def show(name: Name, /, *, tenant: Tenant = None, json: Json = False) -> None:
    """Show a schedule's next times, and its latest runs with their results."""
    async with _connect(tenant) as client:
        schedule = await client.schedules.get(name)
    if json:
        screen.as_json(schedule)
        return
    failing = screen.text(f"the last {schedule.failures} runs" * (schedule.failures > 1), "red")
    shown = {"schedule": schedule.name, "task": headline(schedule.message), "when": schedule.in_words}
    screen.fields({**shown, "next": "; ".join(_next(schedule)), "failing": failing})
    zone = ZoneInfo(schedule.timezone)
    rows = [
        (_moment(run.due_at.astimezone(zone)), (run.turn and run.turn.turn_id) or "", _result(run), _said(run))
        for run in schedule.runs
    ]
    if rows:
        screen.table(["DUE", "TURN", "RESULT", ""], rows)


@app.command(sort_key=4)
async def pause(name: Name, /, *, tenant: Tenant = None, json: Json = False) -> None:
    """Start no more of its turns, until it is resumed."""
    async with _connect(tenant) as client:
        schedule = await client.schedules.pause(name)
    screen.report(schedule, json, "Paused.")


@app.command(sort_key=5)
async def resume(name: Name, /, *, tenant: Tenant = None, json: Json = False) -> None:
    """Let it go on with its next time."""
    async with _connect(tenant, works=True) as client:
        schedule = await client.schedules.resume(name)
    screen.report(schedule, json, f"Resumed. It is next due {_next(schedule)[0]}.")


@app.command(sort_key=6)
async def trigger(name: Name, /, *, tenant: Tenant = None, json: Json = False) -> int:
    """Run it now, and print the turn's id."""
    async with _connect(tenant, works=True) as client:
        run = await client.schedules.trigger(name)
    if json:
        screen.as_json(run)
    elif run.turn and run.turn.turn_id:
        screen.result(id := within(tenant, run.turn.turn_id))
        screen.offer({"follow it": screen.command("turns attach", id)})
    else:
        screen.problem(f"It was skipped. {run.skipped}")
    return int(run.turn is None)


@app.command(sort_key=7)
async def delete(name: Name, /, *, tenant: Tenant = None, json: Json = False) -> None:
    """Delete a schedule. Its turns stay."""
    async with _connect(tenant) as client:
        await client.schedules.delete(name)
    screen.report({"deleted": name}, json, "Deleted.")


@asynccontextmanager
async def _connect(
    tenant: str | None, *, works: bool = False, model: str | None = None
) -> AsyncIterator[perdure.Client]:
    async with hosting.leaving_work(model) if works else hosting.connect() as client:
        yield client.tenant(tenant) if tenant else client


def _next(schedule: Schedule) -> list[str]:
    return [_moment(each) + " (no worker)" * schedule.no_worker for each in schedule.next_at] or ["paused"]


def _moment(moment: datetime) -> str:
    return f"{moment:%a} {moment.day} {moment:%b %Y, %H:%M}" + f":{moment:%S}" * bool(moment.second) + f" {moment:%Z}"


def _result(run: Run) -> Text:
    if run.turn:
        return screen.text(run.turn.end_reason or run.turn.status, "red" * (run.turn.status == "failed"))
    return screen.text("skipped" + f" {run.times:,} times" * (run.times > 1) if run.skipped else "deleted", "yellow")


def _said(run: Run) -> str:
    return headline((run.turn.error or run.turn.answer if run.turn else run.skipped) or "", 200)
