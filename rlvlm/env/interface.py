"""What an environment can use to tell the trainer more than its methods' results do."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable
from typing import Any


class InvalidAction(Exception):
    """Raise it in `step` for a reply that can't be acted on. The episode goes on.

    The model sees `Error: <message>`, and then `observation`, if there is one. The turn's reward is
    0, and it counts in `env/errors`.
    """

    def __init__(self, message: str, observation: Any = None) -> None:
        super().__init__(message)
        self.observation = observation


class Checked(ABC):
    """An environment of which one instance is made, checked and closed before the run starts."""

    @abstractmethod
    def check(self) -> Awaitable[None] | None:
        """Raises UserError for a mistake that would otherwise fail every episode."""
