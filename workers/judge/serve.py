"""Runs a module that serves with uvicorn, so that every path needs the key in VLLM_API_KEY."""

import os
import runpy
import secrets
import sys
from typing import Any

from rlvlm.compat.uvicorn import wrap_every_app
from rlvlm.redaction import RedactedStream

KEY_VARIABLE = "VLLM_API_KEY"


class RequireKey:
    """ASGI middleware. vLLM's own guards only some paths, and transformers' server has none."""

    def __init__(self, app: Any) -> None:
        self._app, self._expected = app, f"Bearer {os.environ[KEY_VARIABLE]}".encode()

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        given = dict(scope.get("headers", ())).get(b"authorization", b"")
        if scope["type"] == "lifespan" or secrets.compare_digest(given, self._expected):
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            await send({"type": "http.response.start", "status": 401, "headers": []})
            await send({"type": "http.response.body", "body": b"Unauthorized"})


if __name__ == "__main__":
    sys.stdout, sys.stderr = RedactedStream(sys.stdout), RedactedStream(sys.stderr)
    wrap_every_app(RequireKey)
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
