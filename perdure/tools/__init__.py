"""Tools: typed Python functions, the built-in ones, and those of MCP servers."""

from perdure.tools.agent import Agent
from perdure.tools.background import list_commands, stop_command, stop_commands
from perdure.tools.base import Tool, ToolContext, ToolError, TransientError, Wait
from perdure.tools.commands import forget, prune, salvage
from perdure.tools.function import tool
from perdure.tools.prompt import default_prompt
from perdure.tools.seen import Seen
from perdure.tools.specs import specs_for
from perdure.tools.toolbox import Toolbox

__all__ = [
    "Agent",
    "Seen",
    "Tool",
    "ToolContext",
    "ToolError",
    "Toolbox",
    "TransientError",
    "Wait",
    "default_prompt",
    "forget",
    "list_commands",
    "prune",
    "salvage",
    "specs_for",
    "stop_command",
    "stop_commands",
    "tool",
]
