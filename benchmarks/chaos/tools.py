"""Each call leaves a line in a ledger, outside any workspace, before it dawdles, so a repeat cannot hide."""

import os
import time
from pathlib import Path

import perdure


def _write(name, line):
    with Path(os.environ["LEDGERS"], name).open("a") as file:
        print(line, file=file)
    time.sleep(0.6)


@perdure.tool
def append(entry: str, context: perdure.ToolContext) -> str:
    """Append to the ledger, and leave a file in the workspace."""
    try:
        (context.workspace / entry).write_text(entry + "\n")
    except OSError as error:  # a private copy is on the disk that gets full
        raise perdure.ToolError(error.strerror) from None
    _write("ledger", entry)
    return f"appended {entry}"


@perdure.tool
def append_and_wait(entry: str, context: perdure.ToolContext) -> str:
    """Append to the ledger, and wait until a system says so."""
    raise perdure.Wait(append(entry, context))


@perdure.tool(approval="ask")
def append_if_approved(entry: str, context: perdure.ToolContext) -> str:
    """Append to the ledger."""
    return append(entry, context)


@perdure.tool(idempotent=True)
def put(entry: str, context: perdure.ToolContext) -> str:
    """Record an entry under its idempotency key."""
    _write("keys", f"{entry} {context.idempotency_key}")
    return "put"


@perdure.tool(read_only=True)
def look(entry: str) -> str:
    """Read enough to fill the window soon."""
    return f"{entry} " * 350
