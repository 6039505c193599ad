"""Tools that leave a mark in the workspace's ledger, and then wait, block or kill their worker."""

import os
import signal
import time

import perdure


def mark(context):
    ledger = context.workspace / "ledger"
    with ledger.open("a") as file:
        print(context.idempotency_key, file=file)
    return len(ledger.read_text().split())


def hold(context):
    mark(context)
    while not (context.workspace / "go").exists():
        time.sleep(0.02)
    return "held"


def die():
    os.kill(os.getpid(), signal.SIGKILL)


@perdure.tool
def fatal(context: perdure.ToolContext, n: int) -> str:
    """Kill the worker."""
    mark(context)
    die()


@perdure.tool(idempotent=True)
def fatal_once(context: perdure.ToolContext) -> str:
    """Kill the worker the first time."""
    return die() if mark(context) == 1 else "survived"


@perdure.tool
def slow_write(context: perdure.ToolContext) -> str:
    """Block until the file `go` exists."""
    return hold(context)


@perdure.tool(read_only=True)
def slow_read(context: perdure.ToolContext) -> str:
    """Block until the file `go` exists."""
    return hold(context)


@perdure.tool
def start_and_wait(context: perdure.ToolContext) -> str:
    """Wait for the answer `done`."""
    mark(context)
    raise perdure.Wait(key="done")


def freeze() -> str:
    """Stop this worker after it has found that the step has no reply, and before it asks for one."""
    if "FREEZE" in os.environ:
        os.kill(os.getpid(), signal.SIGSTOP)
    return "Be brief."


freezer = perdure.Agent("freezer", system_prompt=freeze, tools=["sleep"])
