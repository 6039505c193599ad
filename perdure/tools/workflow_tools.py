"""The built-in tools that wait: for a timer, a child or a person. The workflow runs the first two itself."""

from typing import Annotated

from pydantic import AfterValidator, Field

from perdure.tools.base import ToolError, Wait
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


@tool(read_only=True)
def ask_user(question: Annotated[str, AfterValidator(_task)]) -> str:
    """Ask the user something that you cannot find out or safely assume, and wait for their answer."""
    raise Wait(question, from_user=True)
