"""Bounds how often a run recovers from lost workers."""

from rlvlm.console import warn
from rlvlm.errors import TrainingError
from rlvlm.workers.runtime.group import WorkerLost


class Restarts:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.total = self._in_a_row = self._furthest = 0

    def reached(self, step: int) -> None:
        """Only a new step counts, or a fault that returns at one step would repeat for ever."""
        if step > self._furthest:
            self._furthest, self._in_a_row = step, 0

    def spend(self, lost: WorkerLost, remedy: str) -> None:
        if self._in_a_row >= self.limit:
            raise TrainingError(
                f"{lost}\nGiving up after {self.limit} restarts with no new step "
                "(cluster.max_restarts). The same command resumes from the last checkpoint."
            ) from lost
        self.total += 1
        self._in_a_row += 1
        warn(f"{lost}\n{remedy}")
