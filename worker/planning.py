"""What a turn pins when it starts: its request's choices, over this worker's settings."""

from pathlib import Path

from perdure.errors import InvalidRequest
from perdure.provider import Models
from perdure.settings import EMBEDDED, Settings
from perdure.tools import Toolbox, default_prompt
from perdure.tools.toolbox import BUILT_IN
from perdure.types.payloads import Limits, Plan
from perdure.types.turns import TurnRequest


def plan(settings: Settings, toolbox: Toolbox, models: Models, request: TurnRequest) -> Plan:
    offered = toolbox.names()
    if unknown := [name for name in request.tools or [] if name not in offered]:
        raise InvalidRequest(f"tools: there is no tool {unknown[0][:100]!r}. The tools are: {', '.join(offered)}.")
    budgets = {
        name: getattr(settings, name) if getattr(request, name) is None else getattr(request, name)
        for name in ("max_steps", "max_tokens", "max_seconds")
    }
    workspace, prompt = _workspace(settings, request.workspace or "."), settings.system_prompt
    if (
        toolbox.get("read_file") is BUILT_IN["read_file"]
        and (request.model or settings.model) != EMBEDDED
        and "system_prompt" not in settings.model_fields_set
    ):
        prompt = default_prompt(settings, Path(workspace))
    return Plan(
        model=request.model or settings.model,
        system_prompt=prompt if request.system_prompt is None else request.system_prompt,
        tools=[name for name in offered if request.tools is None or name in request.tools],
        workspace=workspace,
        approval="waived" if request.approval == "auto" else request.approval or settings.approval,
        metadata=request.metadata,
        limits=Limits(
            **budgets,
            context_tokens=models.chain(request.model or settings.model)[0].window,
            retry_paused_after=settings.retry_paused_after,
        ),
    )


def _workspace(settings: Settings, folder: str) -> str:
    try:
        path = (settings.workspace / folder).resolve()
        if path.is_relative_to(settings.workspace) and path.is_dir():
            return str(path)
    except (OSError, RuntimeError):  # a name that is too long, or a loop of links
        pass
    raise InvalidRequest(f"workspace: {folder[:100]!r} is not a folder inside the configured workspace.")
