"""Tools: typed Python functions, the built-in ones, and those of MCP servers."""

from perdure.tools.base import Tool, ToolContext, ToolError, TransientError
from perdure.tools.commands import forget, prune, salvage
from perdure.tools.function import tool
from perdure.tools.toolbox import Toolbox

__all__ = ["Tool", "ToolContext", "ToolError", "Toolbox", "TransientError", "forget", "prune", "salvage", "tool"]
