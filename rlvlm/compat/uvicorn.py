"""uvicorn 0.58: middleware for a server that offers no way to add any, as transformers 5.19's."""

from collections.abc import Callable
from typing import Any

import uvicorn


def wrap_every_app(middleware: Callable[[Any], Any]) -> None:
    """Every server that this process starts from now on serves `middleware(app)`."""
    load = uvicorn.Config.load

    def load_wrapped(config: uvicorn.Config) -> None:
        load(config)
        config.loaded_app = middleware(config.loaded_app)

    uvicorn.Config.load = load_wrapped  # type: ignore[method-assign, assignment]
