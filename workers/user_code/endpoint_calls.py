"""What a host calls in its endpoint's process, which runs none of the user's code.

The endpoint is apart from the host, which may be the driver, since requests are full of pixels.
"""

import asyncio
from typing import Any

from rlvlm.agents.calls import EndpointSetup

_endpoint: Any


async def start(setup: EndpointSetup) -> str:
    """Gives its base URL."""
    from rlvlm.agents.endpoint import Endpoint  # Here, so that the host doesn't import a server.

    global _endpoint
    _endpoint = Endpoint(setup)
    return await _endpoint.start()


async def serve() -> None:
    """Never returns. A process's event loop runs only while it has an `async` call."""
    await asyncio.Event().wait()


def call(method: str, *args: Any) -> Any:
    return getattr(_endpoint, method)(*args)
