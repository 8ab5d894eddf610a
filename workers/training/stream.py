"""Gives groups to a frozen model that has GPUs of its own, while others are still sampled."""

from collections import deque
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch

from rlvlm.batch import collate
from rlvlm.episode import Group
from rlvlm.workers.runtime.client import WorkerLost, answered, gather
from rlvlm.workers.training.client import LogProbs, TrainingClient

#: A second call waits in line, so that the ranks never wait for the driver.
CALLS = 2
#: The most groups in a call, for each data rank.
GROUPS = 2


class LogProbStream:
    """Each group runs in micro-batches of its own, so timing can't change its values."""

    def __init__(self, model: TrainingClient, field: str) -> None:
        self.model, self.field, self._workers = model, field, model.workers
        self._waiting: deque[Group] = deque()
        self._sent: deque[tuple[list[Group], LogProbs]] = deque()

    def add(self, group: Group) -> None:
        self._waiting.append(group)

    def advance(self) -> None:
        """Takes in what is ready, and sends more. It doesn't wait."""
        with suppress(WorkerLost):  # `values` meets the same fault, and replaces the workers.
            while self._sent and len(answered(calls := self._sent[0][1].calls)) == len(calls):
                self._keep(self._sent[0][1].merge(gather(calls)))
            most = GROUPS * (max(self.model.data_ranks) + 1)
            while self._waiting and len(self._sent) < CALLS:
                self._send([self._waiting.popleft() for _ in range(min(most, len(self._waiting)))])

    def values(self, groups: Sequence[Group]) -> torch.Tensor:
        """Flat, as for those groups collated. It computes what is still missing."""
        self.model.supervisor.run(lambda: self._finish(groups))
        return torch.from_numpy(np.concatenate([group.frozen[self.field] for group in groups]))

    def _finish(self, groups: Sequence[Group]) -> None:
        if self._workers is not self.model.workers:  # They were replaced.
            self._workers = self.model.workers
            self._sent.clear()
        sent = {id(group) for own, _ in self._sent for group in own}
        needed = {id(group) for group in groups}
        self._waiting = deque(group for group in self._waiting if id(group) not in needed)
        self._send([group for group in groups if id(group) not in sent])
        while any(self.field not in group.frozen for group in groups):
            oldest = self._sent[0]
            values = self.model.result(oldest[1])
            if self._sent and self._sent[0] is oldest:  # Or `advance` took it during the wait.
                self._keep(values)

    def _send(self, groups: list[Group]) -> None:
        for group in groups:
            if not _tokens(group):  # All of its episodes failed before their first turn.
                group.frozen[self.field] = np.zeros(0, np.float32)
        if new := [group for group in groups if self.field not in group.frozen]:
            self._sent.append((new, self.model.start_frozen(collate(new), new, apart=True)))

    def _keep(self, values: torch.Tensor) -> None:
        groups, _ = self._sent.popleft()
        for group, own in zip(groups, values.split([*map(_tokens, groups)]), strict=True):
            group.frozen[self.field] = own.numpy()


def _tokens(group: Group) -> int:
    return sum(len(segment.ids) for episode in group.episodes for segment in episode.segments)
