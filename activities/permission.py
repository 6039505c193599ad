"""Whether a call runs, asks or is refused: by the rules, the settings, its tool and the turn's mode."""

import json
from typing import Literal

from perdure.settings import Settings
from perdure.snapshots.site import root_of
from perdure.tools import Tool, rules
from perdure.tools.base import Approval
from perdure.tools.toolbox import BUILT_IN
from perdure.types.payloads import Plan
from perdure.types.steps import Concern

_CONFINED = [BUILT_IN[name] for name in ("shell", *rules.WRITERS)]


def by_mode(tool: Tool, plan: Plan) -> Approval:
    """For a tool of which neither the settings nor its decorator speak."""
    is_confined = plan.approval == "sandbox" and tool in _CONFINED
    return "auto" if plan.approval in ("auto", "waived") or tool.read_only or is_confined else "ask"


def ruling(tool: Tool, arguments: str, plan: Plan, settings: Settings) -> rules.Ruling:
    """`arguments` are as the tool will get them. What a person saves in mid-turn counts from the next step."""
    uses_saved = plan.approval in ("ask", "sandbox") and not plan.tenant
    allow = [*plan.allow, *rules.saved(settings)] if uses_saved else plan.allow
    return rules.judge(tool.name, json.loads(arguments or "{}"), root_of(settings, plan), allow, settings.deny)


def concern(ruled: rules.Ruling, tool: Tool, arguments: str, plan: Plan) -> Concern | None:
    if plan.sandbox and tool is BUILT_IN["shell"] and json.loads(arguments).get("unsandboxed"):
        return "unsandboxed"
    return "may_be_denied" if ruled.in_doubt else None


def approval(
    tool: Tool, wanted: Approval, ruled: rules.Ruling, concern: Concern | None, plan: Plan
) -> Literal["ask", "operator"] | None:
    """No rule lets a command out of the sandbox, and no mode waives an operator, or a doubt about a denial."""
    is_waived = plan.approval == "waived"
    is_unconfined_shell = tool.name == "shell" and not (plan.sandbox and tool in _CONFINED)
    if wanted == "operator" or (plan.for_end_user and (concern or is_unconfined_shell)):
        return "operator"
    if ruled.in_doubt or (concern and not is_waived):
        return "ask"
    return None if wanted == "auto" or ruled.allowed or is_waived else "ask"
