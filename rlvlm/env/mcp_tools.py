"""The tools of an MCP server. Each episode has its own session, since a server may keep state."""

import asyncio
import json
import os
import shlex
from contextlib import suppress
from tempfile import TemporaryFile
from typing import Any, TextIO

from rlvlm.env.interface import DescribedTool, ToolError, ToolLost
from rlvlm.errors import UserError
from rlvlm.plugins.calling import run_user_code

try:
    from mcp import (
        Client,
        ConnectionClosedError,
        MCPError,
        SessionNotFoundError,
        StdioServerParameters,
        stdio_client,
        types,
    )
except ImportError:
    raise UserError("env.tools=[mcp:...] needs MCP's SDK: pip install 'rlvlm[mcp]'.") from None

_SHOWN_CHARACTERS = 600


class McpTool(DescribedTool):
    def __init__(self, client: Client, tool: types.Tool) -> None:
        self._client = client
        self.schema = {
            "name": tool.name,
            "description": tool.description or "",
            "parameters": {"properties": {}} | tool.input_schema,
        }

    async def __call__(self, /, **arguments: Any) -> list[Any]:
        try:
            result = await self._client.call_tool(self.schema["name"], arguments)
        except (ConnectionClosedError, SessionNotFoundError) as error:
            raise ToolLost(f"its MCP server has gone: {error}") from None
        except MCPError as error:
            raise ToolError([str(error)]) from None
        observation = [*map(_as_observed, result.content)]
        if not observation and result.structured_content is not None:
            observation = [json.dumps(result.structured_content, ensure_ascii=False)]
        if result.is_error:
            raise ToolError(observation or ["the tool failed"])
        return observation or [""]


class McpServer:
    def __init__(self, place: str) -> None:
        """`place` is a URL, or the command that starts the server."""
        self._place, self._is_url = place, place.lower().startswith(("http://", "https://"))
        try:
            self._command = [] if self._is_url else shlex.split(place)
        except ValueError as error:
            raise UserError(f"env.tools: mcp:{place} isn't a command: {error}.") from None
        if not (self._is_url or self._command):
            raise UserError("env.tools: mcp: needs the server's URL or its command after it.")
        self._session: asyncio.Task[None] | None = None
        self._done = asyncio.Event()

    def connect(self) -> list[McpTool]:
        self.disconnect()
        return run_user_code(self._connect)

    def disconnect(self) -> None:
        if session := self._session:
            self._session = None
            self._done.set()
            with suppress(Exception):  # The server may have gone first.
                run_user_code(lambda: session)

    async def _connect(self) -> list[McpTool]:
        tools: asyncio.Future[list[McpTool]] = asyncio.Future()
        self._done = asyncio.Event()
        # The server's log is kept apart, since each episode's would flood the terminal.
        with TemporaryFile("w+", errors="replace") as log:
            self._session = session = asyncio.create_task(self._hold_session(tools, log))
            either: list[asyncio.Future[Any]] = [tools, session]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if tools.done():
                return tools.result()
            log.seek(0)
            printed = log.read()[-_SHOWN_CHARACTERS:]
        cause = session.exception()
        while isinstance(cause, BaseExceptionGroup):
            cause = cause.exceptions[0]
        raise UserError(
            f"env.tools: the MCP server {self._place} can't be reached: "
            f"{type(cause).__name__}: {cause}\n{printed}".strip()
        )

    async def _hold_session(self, tools: asyncio.Future[list[McpTool]], log: TextIO) -> None:
        """The SDK wants one task to open a session and to close it."""
        server: Any = self._place
        if not self._is_url:
            program, *arguments = self._command
            started = StdioServerParameters(command=program, args=arguments, env=dict(os.environ))
            server = stdio_client(started, log)
        async with Client(server) as client:
            page = await client.list_tools()
            listed = [*page.tools]
            while page.next_cursor:
                page = await client.list_tools(cursor=page.next_cursor)
                listed += page.tools
            tools.set_result([McpTool(client, tool) for tool in listed])
            await self._done.wait()


def _as_observed(block: types.ContentBlock) -> Any:
    """In a form that observations have."""
    if isinstance(block, types.ResourceLink):
        return f"{block.name}: {block.uri}"
    content = block.resource if isinstance(block, types.EmbeddedResource) else block
    if isinstance(content, types.TextContent | types.TextResourceContents):
        return content.text
    if not (kind := content.mime_type or "a file").startswith("image/"):
        return f"[{kind}, which can't be shown]"
    data = content.blob if isinstance(content, types.BlobResourceContents) else content.data
    return {"type": "image", "data": data}
