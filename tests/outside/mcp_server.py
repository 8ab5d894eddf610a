"""An MCP server that keeps state. With a port as its argument, it serves HTTP on loopback."""

import io
import os
import sys

import PIL.Image
from mcp import MCPError, types
from mcp.server.mcpserver import Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import BaseModel

server, visited = MCPServer("places"), []


class Point(BaseModel):
    x: int


@server.tool(structured_output=False)
def look(at: Point) -> list:
    """Shows a place."""
    if at.x > 255:
        os._exit(1)
    if at.x < -255:
        raise MCPError(types.INVALID_PARAMS, "far, " * 70 + "far away")
    if at.x < 0:
        raise ToolError("there is no such place")
    visited.append(at.x)
    PIL.Image.new("RGB", (32, 48), (at.x, 0, 0)).save(file := io.BytesIO(), "PNG")
    return [f"Visited {visited} as {os.getpid()}.", Image(data=file.getvalue(), format="png")]


if len(sys.argv) > 1:
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
else:
    server.run()
