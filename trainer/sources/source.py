"""What the loop asks of a source of groups."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from rlvlm.episode import Group


class Step(NamedTuple):
    #: From 1.
    number: int
    #: The run's length, as far as it is known.
    total: int


class GroupSource(ABC):
    #: How many rows the groups given so far have used up. A checkpoint keeps it, to resume from.
    position: int
    #: The source's own metrics for the last step.
    metrics: dict[str, float] = {}

    @abstractmethod
    def take(self, step: Step) -> list[Group]:
        """The step's groups, sampled and scored, in an order that timing can't change."""

    @abstractmethod
    def exhausted(self) -> bool: ...
