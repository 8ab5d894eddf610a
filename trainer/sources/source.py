"""What the loop asks of a source of groups."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from rlvlm.episode import Group
from rlvlm.trainer.sources.tally import Tally


class Step(NamedTuple):
    number: int  # From 1.
    total: int  # The run's length, as far as it is known.


class GroupSource(ABC):
    #: How many rows the groups given so far have used up. A checkpoint keeps it, to resume from.
    position: int
    #: Anything else that a checkpoint must keep, as text. `open_source` gets it back.
    state = ""
    #: Groups from 1 to this many steps old are spared the check that the engines agree.
    max_staleness = 0
    #: The source's own metrics for the last step.
    metrics: dict[str, float] = {}
    #: Counts all that it has scored, also groups that it didn't give. None if it gives them all.
    tally: Tally | None = None

    @abstractmethod
    def take(self, step: Step) -> list[Group]:
        """The step's groups, sampled and scored, in an order that timing can't change."""

    @abstractmethod
    def exhausted(self) -> bool: ...  # Not asked when `trainer.steps` is set: start over instead.
