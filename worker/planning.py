"""What a turn pins when it starts: its request's choices, over this worker's settings."""

from perdure.errors import InvalidRequest
from perdure.provider import Models
from perdure.settings import EMBEDDED, Settings
from perdure.tools import Toolbox
from perdure.tools.toolbox import BUILT_IN
from perdure.types.payloads import Limits, Plan
from perdure.types.turns import TurnRequest


def plan(settings: Settings, toolbox: Toolbox, models: Models, request: TurnRequest) -> Plan:
    offered = toolbox.names()
    if unknown := [name for name in request.tools or [] if name not in offered]:
        raise InvalidRequest(f"tools: there is no tool {unknown[0][:100]!r}. The tools are: {', '.join(offered)}.")
    budgets = {
        name: getattr(settings, name) if getattr(request, name) is None else getattr(request, name)
        for name in ("max_steps", "max_tokens", "max_seconds", "max_cost")
    }
    chain = models.chain(request.model or settings.model)
    if budgets["max_cost"] and (unpriced := [model.name[:100] for model in chain if not model.priced]):
        raise InvalidRequest(f"max_cost: the price of {unpriced[0]!r} is unknown. Set its `prices`, or use max_tokens.")
    has_default_prompt = request.system_prompt is None and "system_prompt" not in settings.model_fields_set
    has_files = toolbox.get("read_file") is BUILT_IN["read_file"]
    return Plan(
        model=request.model or settings.model,
        describes_project=has_default_prompt and has_files and (request.model or settings.model) != EMBEDDED,
        ephemeral=request.ephemeral,
        system_prompt=settings.system_prompt if request.system_prompt is None else request.system_prompt,
        tools=[name for name in offered if request.tools is None or name in request.tools],
        workspace=_workspace(settings, request.workspace or "."),
        approval="waived" if request.approval == "auto" else request.approval or settings.approval,
        metadata=request.metadata,
        limits=Limits(
            **budgets,
            context_tokens=chain[0].window,
            retry_paused_after=settings.retry_paused_after,
            max_children=settings.max_children,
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
