"""The tools of the timed benchmarks."""

import asyncio

import perdure


@perdure.tool
async def fetch(n: int, size: int) -> str:
    """Fetch a record."""
    return f"{n} ".ljust(size, "x")


@perdure.tool(approval="ask")
async def guarded() -> str:
    """Wait for an approval."""
    return "approved"


@perdure.tool
async def slow(name: str, seconds: float, context: perdure.ToolContext) -> str:
    """Write a line in the ledger, and take a while."""
    with (context.workspace / "ledger").open("a") as ledger:
        print(name, file=ledger)
    await asyncio.sleep(seconds)
    return "finished"
