"""The peer's agent. In a module of its own it passes through the sandbox, and is not built anew for each run."""

from pydantic_ai import Agent
from pydantic_ai.durable_exec.temporal import TemporalDurability
from pydantic_ai.models.openai import OpenAIChatModel

agent = Agent(OpenAIChatModel("scripted"), name="peer", capabilities=[TemporalDurability()])


@agent.tool_plain
async def fetch(n: int, size: int) -> str:
    """Fetch a record."""
    return f"{n} ".ljust(size, "x")
