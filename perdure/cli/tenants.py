"""`perdure usage` and `perdure tenants`."""

from datetime import date
from typing import Annotated

from cyclopts import App, Parameter
from pydantic import TypeAdapter
from rich.table import Table

from perdure.cli import asking, hosting, screen
from perdure.cli.options import Json
from perdure.errors import InvalidRequest
from perdure.types.tenants import DailyUsage, as_csv

app = App(name="tenants")


async def usage(
    *,
    tenant: Annotated[str | None, Parameter(help="Only this tenant's.")] = None,
    since: Annotated[date | None, Parameter(help="The first day, by UTC, such as 2026-01-31.")] = None,
    until: Annotated[date | None, Parameter(help="The last day.")] = None,
    json: Json = False,
    csv: Annotated[bool, Parameter(help="Print CSV.")] = False,
) -> None:
    """Show tokens and cost by day, tenant and model."""
    async with hosting.connect() as client:
        rows = await (client.tenant(tenant) if tenant else client).usage(since=since, until=until)
    if json:
        screen.result(TypeAdapter(dict[str, list[DailyUsage]]).dump_json({"items": rows}, ensure_ascii=True).decode())
    elif csv:
        screen.result(as_csv(rows).removesuffix("\n"))
    else:
        table = Table("day", "tenant", "model", "tokens in", "cached", "tokens out", "cost", box=None, pad_edge=False)
        for column in table.columns[3:]:
            column.justify = "right"
        for row in rows:
            counts = (f"{count:,}" for count in (row.prompt_tokens, row.cached_tokens, row.completion_tokens))
            cost = "unknown" if row.cost is None else f"${row.cost:,.4f}"
            table.add_row(*map(screen.text, (str(row.day), row.tenant or "", row.model, *counts, cost)))
        screen.out.print(table)


@app.command
async def erase(name: str, /, *, yes: Annotated[bool, Parameter(alias="-y", help="Do not ask first.")] = False) -> int:
    """Stop a tenant's turns, and remove everything of theirs for good.

    Args:
        name: The tenant.
    """
    async with hosting.connect() as client:
        tenant = client.tenant(name)
        if not yes and not asking.can_ask():
            raise InvalidRequest("An erasure cannot be undone, and there is no terminal to ask at. Add --yes.")
        if (
            not yes
            and screen.err.input(f"Erase everything of {name}, with its folder? Type its name: ").strip() != name
        ):
            screen.note("Nothing was erased.")
            return 1
        await tenant.erase()
    screen.result("Erased. Temporal removes the histories within a minute or so.")
    return 0
