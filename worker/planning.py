"""What a turn pins when it starts: its request's choices, over its agent's, over this worker's settings."""

from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from perdure.errors import InvalidRequest, SettingsError
from perdure.provider import Models
from perdure.settings import EMBEDDED, Settings, split_rule
from perdure.settings.loading import may_be_for_another_tool
from perdure.store import workers
from perdure.store.transaction import Transaction
from perdure.tools import Toolbox, permissions
from perdure.tools.base import BUILT_IN
from perdure.tools.builtin import give_up
from perdure.tools.declared import delegate_among
from perdure.tools.mcp import read_servers
from perdure.tools.shell.packages import PRESETS
from perdure.tools.skills import use_skill
from perdure.turns.admission import UnknownAgent
from perdure.types.agents import FINAL_ANSWER, GIVE_UP, USE_SKILL, AgentSpec, Catalogue
from perdure.types.messages import ToolSpec
from perdure.types.payloads import PinnedLimits, Plan
from perdure.types.requests import Limits, TurnRequest
from perdure.types.tenants import TENANTS_MARKER, tenant_of
from perdure.worker import origins


@dataclass(frozen=True)
class Planner:
    settings: Settings
    toolbox: Toolbox
    models: Models

    def __call__(self, tx: Transaction, request: TurnRequest) -> Plan:
        settings, catalogue = self.settings, self._catalogue(tx, request)
        agent = catalogue.agents[request.agent] if request.agent else AgentSpec()

        def chosen(name: str) -> Any:
            return next(value for each in (request, agent, settings) if (value := getattr(each, name)) is not None)

        chain = self.models.chain(chosen("model"))
        unpriced = [model.name[:100] for model in chain if not model.priced]
        if chosen("max_cost") and unpriced:
            fix = "Set its `prices`, or use max_tokens."
            raise InvalidRequest(f"max_cost: the price of {unpriced[0]!r} is unknown. {fix}")
        specs, declared = _tools(catalogue, agent, request)
        tenant = tenant_of(request.conversation_id or "")
        is_sandboxed = "sandbox" in (request.approval, settings.approval)
        commands = {name for name, each in BUILT_IN.items() if each.traits.needs_shell}
        withheld = commands if request.for_end_user and not is_sandboxed else set()
        specs = {name: spec for name, spec in specs.items() if name not in withheld}
        has_prompt = (request.system_prompt, agent.system_prompt) != (None, None)
        has_files = "read_file" in catalogue.tools_for(request.agent) and (
            self.toolbox.get("read_file") is BUILT_IN["read_file"]
        )
        is_set = has_prompt or "system_prompt" in settings.model_fields_set or chosen("model") == EMBEDDED
        if (describes_project := has_files and not is_set) and request.tools is None and not request.agent:
            specs = {USE_SKILL: use_skill.spec} | specs
        own = (hook for hook in agent.hooks if hook.on != "system_prompt" or request.system_prompt is None)
        hooks = [*settings.hooks, *(hook.model_copy(update={"agent": request.agent}) for hook in own)]
        until, protect = request.until or settings.until, [*settings.protect, *(request.protect or ())]
        if until and (tenant or request.for_end_user) and not is_sandboxed:  # it runs what their model has written
            raise InvalidRequest("until: for a tenant or an end user, it runs only in the sandbox. Set `approval` so.")
        if has_check := bool(until or protect or any(hook.on == "check" for hook in hooks)):
            specs, declared = specs | {GIVE_UP: give_up.spec}, [*declared, GIVE_UP]
        wants_snapshots = "snapshots" in settings.model_fields_set or bool(until or protect) or self._has_writers(specs)
        has_max_steps = (request.max_steps, agent.max_steps) != (None, None) or "max_steps" in settings.model_fields_set
        return Plan(
            tenant=tenant,
            unpriced=next(iter(unpriced), None),
            for_end_user=request.for_end_user,
            agent=request.agent,
            model=chosen("model"),
            system_prompt=chosen("system_prompt"),
            describes_project=describes_project,
            reads_notes=describes_project or None,
            ephemeral=request.ephemeral,
            tools=sorted({*specs, *(name for name in agent.tools if request.tools is None)} - withheld),
            specs=specs,
            mcp_instructions=self.toolbox.instructions(specs),
            declared=declared,
            delegates=agent.delegates,
            output_schema=agent.output_schema if request.output_schema is None else request.output_schema,
            output_is_the_agents=request.output_schema is None and self._has_type(request.agent, agent),
            workspace=self._workspace(tenant, request.workspace or "."),
            approval="waived" if request.approval == "auto" else request.approval or settings.approval,
            sandbox=is_sandboxed,
            allowed_hosts=[each for each in settings.allowed_hosts if each in PRESETS or not request.replays],
            allow=settings.allow,
            deny=settings.deny,
            setup=settings.setup,
            unattended=request.unattended,
            batch_id=request.batch_id,
            replays=request.replays,
            hooks=hooks,
            until=until,
            protect=protect,
            outlets=settings.outlets,
            origin=request.origin,
            snapshots=settings.snapshots and wants_snapshots,
            metadata=request.metadata,
            limits=PinnedLimits(
                **{name: chosen(name) for name in Limits.model_fields},
                context_tokens=chain[0].window,
                retry_paused_after=settings.retry_paused_after,
                max_children=settings.max_children,
                renews_steps=(has_check and not has_max_steps) or None,
            ),
        )

    def _catalogue(self, tx: Transaction, request: TurnRequest) -> Catalogue:
        """Ours, or else that of a worker which has what the request names."""
        ours = self.toolbox.catalogue(for_terminal=request.origin is not None)
        if (problem := ours.lacks(request)) is None:
            return ours
        for theirs in workers.catalogues(tx, self.settings.task_queue):
            if theirs.lacks(request) is None:
                return theirs
        # No deploy changes which agents a terminal has, so a name that it lacks is a slip.
        is_slip = request.source != "tool" and origins.is_here(self.settings, request.origin)
        raise (UnknownAgent if problem.startswith("agent:") and not is_slip else InvalidRequest)(problem)

    def _has_writers(self, names: Iterable[str]) -> bool:
        return any(tool.changes_workspace for name in names if (tool := self.toolbox.get(name)))

    def _has_type(self, name: str | None, agent: AgentSpec) -> bool:
        return agent.output_schema is not None and name not in self.settings.agents

    def _workspace(self, tenant: str | None, folder: str) -> str:
        root = self.settings.workspace_of(tenant)
        try:
            if tenant and not root.is_dir():
                root.mkdir(parents=True, exist_ok=True)
                (root.parent / TENANTS_MARKER).touch()
        except OSError as error:
            raise InvalidRequest(f"workspace: cannot make the tenant's folder: {error.strerror}.") from None
        try:
            path = (root / folder).resolve()
            if path.is_relative_to(root) and path.is_dir():
                return str(path)
        except (OSError, RuntimeError):  # a name that is too long, or a loop of links
            pass
        raise InvalidRequest(f"workspace: {folder[:100]!r} is not a folder inside the configured workspace.")


def check_hooks(settings: Settings, toolbox: Toolbox) -> None:
    """Raise `SettingsError` for a hook whose `match` can match nothing, and which so would guard nothing."""
    catalogue = toolbox.catalogue()
    for hook in (*settings.hooks, *(hook for agent in catalogue.agents.values() for hook in agent.hooks)):
        if hook.match:
            permissions.check_rule(f"The hook {hook.label}", hook.match)
            name = split_rule(hook.match)[0]
            may_be_served = read_servers(settings) and ("__" in name or "*" in name)
            is_known = any(fnmatchcase(each, name) for each in (*catalogue.tools, *BUILT_IN))
            if not (may_be_served or is_known or may_be_for_another_tool(settings, hook.match)):
                raise SettingsError(f"The hook {hook.label} matches {name!r}, and there is no such tool.")


def _tools(catalogue: Catalogue, agent: AgentSpec, request: TurnRequest) -> tuple[dict[str, ToolSpec], list[str]]:
    """What the model is told of each tool, and the names of those that no worker's code stands behind."""
    names = catalogue.tools_for(request.agent) if request.tools is None else request.tools
    specs = {name: catalogue.tools[name] for name in names if name in catalogue.tools}
    # A front end's tool never takes the place of one of ours.
    taken = {*names, *BUILT_IN, FINAL_ANSWER}
    declared = {spec.name: spec for spec in request.client_tools if spec.name not in taken}
    if agent.delegates and (request.tools is None or "delegate" in request.tools):
        declared["delegate"] = delegate_among({name: catalogue.agents[name] for name in agent.delegates})
    return specs | declared, list(declared)
