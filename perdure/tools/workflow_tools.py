"""The two built-in tools that the workflow runs itself, as a timer and as a child. Here they get their schemas."""

from typing import Annotated

from pydantic import AfterValidator, Field

from perdure.tools.base import ToolError
from perdure.tools.function import tool

YEAR = 365 * 86_400
LONGEST_TASK = 100_000


def _task(text: str) -> str:
    if not text.strip() or len(text) > LONGEST_TASK:
        raise ValueError(f"must have from 1 to {LONGEST_TASK:,} characters")
    return text


@tool(read_only=True)
def sleep(seconds: Annotated[float, Field(ge=0, le=YEAR)]) -> str:
    """Wait for some seconds, or even days. Use it between checks on something slow."""
    raise ToolError("Only a turn can sleep.")


@tool(read_only=True)
def delegate(task: Annotated[str, AfterValidator(_task)]) -> str:
    """Give a task to another agent, and get its answer. It shares your files but sees only this text, so say all \
that it needs. Calls in one reply run side by side."""
    raise ToolError("Only a turn can delegate.")


# The workflow reads these arguments as the model wrote them.
sleep.mends_arguments = delegate.mends_arguments = False
