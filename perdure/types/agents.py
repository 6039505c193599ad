"""Agents and tools as data, so that a process can plan and check a turn whose code only another has."""

from collections.abc import Sequence
from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, JsonValue, model_validator

from perdure.text import headline
from perdure.types.messages import Omittable, ToolSpec
from perdure.types.requests import Limits, Line, Prose, TurnRequest
from perdure.types.tenants import AGENT_NAME

FINAL_ANSWER = "final_answer"
"""The tool through which the model gives a typed answer."""
GIVE_UP = "give_up"
"""The tool through which the model ends a turn whose check it cannot pass."""
USE_SKILL = "use_skill"
SKILLS = "<available_skills>"
"""The tool that loads a skill, and the start of the list that a prompt needs for it to be offered."""
HOOK_TIMEOUT = 60.0

AgentName = Annotated[str, Field(pattern=AGENT_NAME)]
HookPoint = Literal["message", "before_tool", "after_tool", "check"]


class HookSpec(BaseModel, frozen=True):
    """A hook as data: a command, or the name of one of an agent's functions."""

    on: HookPoint | Literal["system_prompt"]
    command: Omittable[Line] = None
    name: Omittable[str] = None
    agent: Omittable[str] = None
    match: Omittable[Line] = None
    timeout: Annotated[float, Field(gt=0, le=86_400)] = HOOK_TIMEOUT

    @model_validator(mode="after")
    def _matches_only_calls(self) -> Self:
        if self.match and self.on not in ("before_tool", "after_tool"):
            raise ValueError("`match` is only for before_tool and after_tool")
        return self

    @property
    def label(self) -> str:
        return f"`{headline(self.command or self.name or '')}`"


class AgentSpec(Limits, frozen=True):
    """An agent as data. What is None comes from the worker's settings."""

    description: Prose = ""
    """For the agents that may delegate to it."""
    system_prompt: Prose | None = None
    model: Line | None = None
    tools: list[str] = Field(default=[])
    delegates: list[str] = Field(default=[])
    output_schema: dict[str, JsonValue] | None = None
    hooks: Sequence[HookSpec] = ()


class Catalogue(BaseModel, frozen=True):
    """What a worker has."""

    tools: dict[str, ToolSpec] = {}
    defaults: list[str] = []
    """The tools of a turn that names neither an agent nor tools."""
    agents: dict[str, AgentSpec] = {}

    def tools_for(self, agent: str | None) -> list[str]:
        return self.agents[agent].tools if agent else self.defaults

    def lacks(self, request: TurnRequest) -> str | None:
        """Why this worker could not plan the request."""
        if request.agent and request.agent not in self.agents:
            return f"agent: there is no agent {request.agent!r}. The agents are: {', '.join(self.agents) or 'none'}."
        offered = self.tools_for(request.agent)
        allowed = {*offered, *["ask_user"] * (request.agent is None), *["delegate"] * self._delegates(request.agent)}
        if unknown := [name for name in request.tools or [] if name not in allowed]:
            return f"tools: there is no tool {unknown[0][:100]!r}. The tools are: {', '.join(offered) or 'none'}."
        return None

    def _delegates(self, agent: str | None) -> bool:
        return bool(agent and self.agents[agent].delegates)


class Offers(BaseModel, frozen=True):
    """What the live workers of a task queue have between them."""

    agents: dict[str, str]
    """Each one's description, by name."""
    tools: list[str]
    models: list[str]
    """The names in this process's `models`."""
