"""The built-in tools that wait, and what a model is told about the built-in tools."""

from collections.abc import Iterable
from typing import Annotated

from pydantic import AfterValidator, Field

from perdure.settings import EMBEDDED
from perdure.tools.base import BUILT_IN, ToolError, Traits, Wait
from perdure.tools.function import built_in, tool
from perdure.types.messages import ToolSpec

YEAR = 365 * 86_400
LONGEST_TASK = 100_000

_ADVANCED = ("background", "context", "glob", "hosts", "replace_all", "unsandboxed")
"""The arguments that the embedded model is not shown."""


def _task(text: str) -> str:
    if not text.strip() or len(text) > LONGEST_TASK:
        raise ValueError(f"must have from 1 to {LONGEST_TASK:,} characters")
    return text


@built_in(Traits(brief="Wait for some seconds, or even days."))
@tool(read_only=True)
def sleep(seconds: Annotated[float, Field(ge=0, le=YEAR)]) -> str:
    """Wait for some seconds, or even days. Use it between checks on something slow."""
    raise ToolError("Only a turn can sleep.")


@built_in(Traits(main="task", brief="Give a task to another agent, which sees only this text, and get its answer."))
@tool(read_only=True)
def delegate(task: Annotated[str, AfterValidator(_task)]) -> str:
    """Give a task to another agent, and get its answer. It shares your files but sees only this text, so say all \
that it needs. Calls in one reply run side by side."""
    raise ToolError("Only a turn can delegate.")


@built_in(Traits())
@tool(read_only=True)
def ask_user(question: Annotated[str, AfterValidator(_task)]) -> str:
    """Ask the user something that you cannot find out or safely assume, and wait for their answer."""
    raise Wait(question, from_user=True)


@tool(read_only=True, approval="auto")
def give_up(reason: Annotated[str, Field(min_length=1, max_length=2000)]) -> str:
    """End the task as not done, and say why. Call it if the check cannot honestly be made to pass, as when a test is \
wrong or something that you need is missing. That is always better than weakening the check."""
    return reason


def specs_for(model: str, specs: Iterable[ToolSpec]) -> list[ToolSpec]:
    """Give the specs as `model` is to see them. The embedded one gets few words, and no advanced arguments.

    Given the full descriptions, it makes paths up. After a change to a `brief`, run the opt-in tests.
    """
    if model != EMBEDDED:
        return list(specs)
    ours = [each.spec for each in BUILT_IN.values() if each is not ask_user]
    shortened = (_brief(spec) if spec in ours else spec for spec in specs)
    return [spec for spec in shortened if spec]


def _brief(spec: ToolSpec) -> ToolSpec | None:
    if not (description := BUILT_IN[spec.name].traits.brief):
        return None
    fields = spec.parameters["properties"]
    assert isinstance(fields, dict)
    basic = {name: field for name, field in fields.items() if name not in _ADVANCED}
    return ToolSpec(name=spec.name, description=description, parameters={**spec.parameters, "properties": basic})
