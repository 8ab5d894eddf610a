"""The sources that sample from the policy."""

import math
from collections import deque
from dataclasses import dataclass
from statistics import fmean

from rlvlm.algorithm.updates import is_informative
from rlvlm.episode import Group
from rlvlm.trainer.sources.mixture import Mark, Mixture
from rlvlm.trainer.sources.pipeline import Pipeline
from rlvlm.trainer.sources.source import GroupSource, Step


@dataclass
class OnPolicy(GroupSource):
    """Samples the next prompts with the current weights."""

    prompts: Mixture
    pipeline: Pipeline

    def __post_init__(self) -> None:
        self.position = self.prompts.position
        #: How far the prompts had come with each round in the pipeline.
        self._marks: deque[Mark] = deque()

    def take(self, step: Step) -> list[Group]:
        return self._round(step, 0)

    def _round(self, step: Step, attempt: int) -> list[Group]:
        if not self.pipeline:
            self.begin(step.number, attempt)
        groups, mark = self.pipeline.take(), self._marks.popleft()
        self.metrics = self.prompts.solved.note(groups)
        # A checkpoint counts no later round, so a resumed run samples those again.
        self.position, self.state = mark.position, self.prompts.state_at(mark)
        return groups

    def begin(self, number: int, attempt: int = 0) -> None:
        """Starts a round for that step."""
        with self.pipeline.supervisor.timer.phase("data"):
            groups = self.prompts.take(number, attempt)
        self._marks.append(self.prompts.mark())
        self.pipeline.add(groups, number)

    def exhausted(self) -> bool:
        return not self.pipeline and self.prompts.exhausted()


@dataclass
class DynamicSampling(OnPolicy):
    """Replaces groups whose rewards are all equal, for up to so many rounds (DAPO)."""

    rounds: int

    def take(self, step: Step) -> list[Group]:
        kept: list[Group] = []
        rewards: list[float] = []
        for extra in range(self.rounds + 1):
            size, kept = len(kept), kept + self._round(step, extra)
            rewards += [e.reward for g in kept[size:] for e in g.episodes if e.reward is not None]
            kept = sorted(kept, key=is_informative, reverse=True)[:size] if extra else kept
            if extra == self.rounds or all(map(is_informative, kept)) or self.exhausted():
                break
        # The kept groups' reward stays near the middle whatever is learnt, so report all of them.
        mean = fmean(rewards) if rewards else math.nan
        self.metrics |= {"sampling/extra_rounds": extra, "sampling/reward_mean": mean}
        return kept


class RunningAhead(GroupSource):
    """Keeps the prompts of the next `steps` steps under way, during the updates too."""

    def __init__(self, inner: OnPolicy, steps: int) -> None:
        self.inner, self.position, self.steps = inner, inner.position, steps
        self.max_staleness = inner.max_staleness + steps
        inner.pipeline.supervisor.side_work.work = inner.pipeline.advance

    def take(self, step: Step) -> list[Group]:
        inner = self.inner
        self._fill(step.number, step)
        groups = inner.take(step)
        self.position, self.state, self.metrics = inner.position, inner.state, inner.metrics
        self._fill(step.number + 1, step)  # Dynamic sampling may have used up the later rounds.
        return groups

    def _fill(self, first: int, step: Step) -> None:
        """Each step takes a round at least, so none of these waits for over `steps` updates."""
        last = min(step.number + self.steps, step.total)
        for number in range(first + len(self.inner.pipeline), last + 1):
            if not self.inner.prompts.exhausted():
                self.inner.begin(number)

    def exhausted(self) -> bool:
        return self.inner.exhausted()
