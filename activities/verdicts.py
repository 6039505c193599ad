"""What the worker that got a reply makes of its calls: how each runs, and whether it may."""

from typing import Literal

from perdure import provider
from perdure.settings import Settings
from perdure.text import cut
from perdure.tools import Tool
from perdure.types.payloads import Plan
from perdure.types.steps import INLINE_CHARS, INLINE_CHARS_A_STEP, MAX_CALLS_A_STEP, Call


def review(
    reply: provider.Reply, message_id: str, tools: dict[str, Tool], plan: Plan, settings: Settings
) -> list[Call]:
    """A call that cannot run is never put to a person for approval."""
    asked, calls = reply.message.tool_calls or [], []
    inline = min(INLINE_CHARS, INLINE_CHARS_A_STEP // min(max(len(asked), 1), MAX_CALLS_A_STEP))
    for at, each in enumerate(asked[:MAX_CALLS_A_STEP]):
        name, arguments = each.function.name, each.function.arguments
        call = Call(key=f"{message_id}-{at}", id=each.id, tool=name, arguments=arguments, kind="read", inline=inline)
        if at == MAX_CALLS_A_STEP - 1 and len(asked) > MAX_CALLS_A_STEP:
            verdict = _refused(f"Too many calls at once: this and {len(asked) - at - 1} more did not run.")
        elif (tool := tools.get(name)) is None:
            verdict = _refused(cut(f"There is no tool {name!r}. The tools are: {', '.join(tools) or 'none'}.", inline))
        elif problem := reply.malformed.get(at) or tool.check(arguments):
            verdict = _refused(cut(problem, inline))
        else:
            kind = name if name in ("sleep", "delegate") else "read" if tool.read_only else "write"
            verdict = {"kind": kind, "approval": _approval(tool, plan, settings)}
        calls.append(call.model_copy(update=verdict))
    return calls


def _refused(why: str) -> dict[str, str | None]:
    return {"refusal": why}


def _approval(tool: Tool, plan: Plan, settings: Settings) -> Literal["ask", "operator"] | None:
    by_mode: Literal["auto", "ask"] = "ask" if plan.approval == "ask" and not tool.read_only else "auto"
    approval = settings.approvals.get(tool.name) or tool.approval or by_mode
    return None if approval == "auto" or (approval == "ask" and plan.approval == "waived") else approval
