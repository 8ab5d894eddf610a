"""What an environment can use to tell the trainer more than its methods' results do."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable
from typing import Any


class InvalidAction(Exception):
    """Raise it in `step` for a reply that can't be acted on. The episode goes on.

    The model sees `Error: <message>`, and then `observation`, if there is one. It counts in
    `env/errors`. Where steps cost something, give a `reward` as low, or nonsense will pay best.
    """

    def __init__(self, message: str, observation: Any = None, reward: float = 0.0) -> None:
        super().__init__(message)
        self.observation, self.reward = observation, reward


class Checked(ABC):
    """An environment of which one instance is made, checked and closed before the run starts."""

    @abstractmethod
    def check(self) -> Awaitable[None] | None:
        """Raises UserError for a mistake that would otherwise fail every episode."""


class DescribedTool(ABC):
    """A tool that brings its own description, so that none is made from its signature."""

    #: Its `name`, `description` and `parameters`.
    schema: dict[str, Any]

    @abstractmethod
    def __call__(self, /, **arguments: Any) -> Any: ...


class ToolError(Exception):
    """A tool's own account of an error, which the model sees whole."""

    def __init__(self, observation: list[Any]) -> None:
        super().__init__(" ".join(part for part in observation if isinstance(part, str)))
        self.observation = observation


class ToolLost(Exception):
    """What runs the tool has gone, so the episode can't go on."""
