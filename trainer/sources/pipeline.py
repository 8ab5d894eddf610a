"""The rounds that are under way. A group goes on to its rewards and the reference as it ends."""

import time
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from rlvlm.episode import Group
from rlvlm.settings import Sampling
from rlvlm.trainer.sources.round import Round, Sampler, start_round
from rlvlm.trainer.sources.scoring import Scoring
from rlvlm.trainer.sources.tally import Tally
from rlvlm.workers.rewards.scorer import Scorer
from rlvlm.workers.runtime.side_work import EVERY_S
from rlvlm.workers.training.stream import LogProbStream


class _Entry(NamedTuple):
    round: Round
    scoring: Scoring


class Pipeline:
    """Rounds leave in the order in which they came, so a long episode is awaited, never dropped."""

    def __init__(
        self,
        sampling: Sampling,
        sampler: Sampler,
        scorer: Scorer,
        streams: Sequence[LogProbStream] = (),
    ) -> None:
        self.sampling, self.sampler, self.scorer, self.streams = sampling, sampler, scorer, streams
        self.supervisor = sampler.supervisor
        self._entries: deque[_Entry] = deque()
        self.tally = Tally()

    def __len__(self) -> int:
        return len(self._entries)

    def add(self, groups: list[Group], step: int) -> None:
        """`step` is the one that is expected to train on them."""
        started = start_round(groups, self.sampling, self.sampler)
        self._entries.append(_Entry(started, Scoring(groups, self.scorer, step)))

    def take(self) -> list[Group]:
        """Waits for the oldest round, and gives its groups with their rewards."""
        try:
            groups = self._take()
        except BaseException:  # The run will save, for which the actor may need the same GPUs.
            for entry in self._entries:
                entry.round.abandon()
            raise
        self.tally.add(groups)
        return groups

    def _take(self) -> list[Group]:
        error = self.supervisor.side_work.take_error()
        if error and not self.supervisor.can_replace(error):  # Else it is met again, and mended.
            raise error
        oldest, scoring = self._entries[0]
        scoring.step = 0  # It is this step's, whatever was expected.
        self._hand_on()
        while oldest.left:
            oldest.advance(wait=True)
            self._hand_on()
        oldest.check()
        with self.supervisor.timer.phase("reward"):
            while (len(self) > 1 or self.streams) and not scoring.done():
                self.advance()
                self.scorer.check()
                time.sleep(EVERY_S)
            self._entries.popleft()
            return scoring.collect()

    def advance(self) -> None:
        """Moves on whatever can, without waiting."""
        if sampling := [entry.round for entry in self._entries if entry.round.left]:
            sampling[0].advance(wait=False)
        self._hand_on()

    def _hand_on(self) -> None:
        for started, scoring in self._entries:
            for index in started.ended():
                scoring.submit(index)
                for stream in self.streams:
                    stream.add(started.groups[index])
        for stream in self.streams:
            stream.advance()
