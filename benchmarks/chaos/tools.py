"""Each call leaves a line in a file before it dawdles, so a repeat cannot hide."""

import time

import perdure


def _write(context, name, line):
    with (context.workspace / name).open("a") as file:
        print(line, file=file)
    time.sleep(0.6)


@perdure.tool
def append(entry: str, context: perdure.ToolContext) -> str:
    """Append to the ledger."""
    _write(context, "ledger", entry)
    return f"appended {entry}"


@perdure.tool(approval="ask")
def append_if_approved(entry: str, context: perdure.ToolContext) -> str:
    """Append to the ledger."""
    return append(entry, context)


@perdure.tool(idempotent=True)
def put(entry: str, context: perdure.ToolContext) -> str:
    """Record an entry under its idempotency key."""
    _write(context, "keys", f"{entry} {context.idempotency_key}")
    return "put"


@perdure.tool(read_only=True)
def look(entry: str) -> str:
    """Read enough to fill the window soon."""
    return f"{entry} " * 350
