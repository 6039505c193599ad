"""An MCP server. The `perdure.toml` beside it offers its tools to the agent.

$ cd examples/stock && perdure run "How many kettles are in stock?"
"""

from mcp.server import MCPServer
from mcp.types import ToolAnnotations

server = MCPServer("stock")
shelves = {"kettle": 12, "toaster": 0}


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def count() -> dict[str, int]:
    """Count each item in stock."""
    return shelves


@server.tool()
def restock(item: str, number: int) -> str:
    """Order more of an item."""
    shelves[item] = shelves.get(item, 0) + number
    return f"There are now {shelves[item]}."


if __name__ == "__main__":
    server.run()
