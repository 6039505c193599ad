"""An MCP server for the tests: on stdio, or on the loopback port given as its argument."""

import json
import os
import sys

from mcp.server import MCPServer
from mcp.types import ImageContent, ToolAnnotations

server = MCPServer("sample")


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def whoami() -> str:
    return json.dumps({"pid": os.getpid(), "session": os.getsid(0), "env": dict(os.environ)})


@server.tool(name="math.add")
def add(a: int, b: int) -> int:
    return a + b


@server.tool(annotations=ToolAnnotations(idempotent_hint=True))
def crash() -> str:
    os._exit(1)


@server.tool()
def with_a_picture(png: str) -> list:
    return ["Here.", ImageContent(type="image", data=png, mime_type="image/png")]


if sys.argv[1:]:
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
else:
    server.run()
