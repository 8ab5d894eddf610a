"""The sources that sample from the policy."""

import math
from dataclasses import dataclass
from statistics import fmean

from rlvlm.algorithm.updates import is_informative
from rlvlm.episode import Group
from rlvlm.settings import Sampling
from rlvlm.trainer.sources.mixture import Mixture
from rlvlm.trainer.sources.round import Round, Sampler, start_round
from rlvlm.trainer.sources.source import GroupSource, Step
from rlvlm.workers.rewards.scorer import Scorer


@dataclass
class OnPolicy(GroupSource):
    """Samples the next prompts with the current weights."""

    prompts: Mixture
    sampling: Sampling
    sampler: Sampler
    scorer: Scorer

    def __post_init__(self) -> None:
        self.position = self.prompts.position
        self._begun: Round | None = None

    def take(self, step: Step) -> list[Group]:
        return self._round(step, 0)

    def _round(self, step: Step, attempt: int) -> list[Group]:
        current, self._begun = self._begun or self._start(step.number, attempt), None
        groups = current.scored(self.scorer)
        self.metrics = self.prompts.solved.note(groups)
        self.position, self.state = self.prompts.position, self.prompts.state
        return groups

    def begin(self, number: int) -> None:
        """Starts that step's first round now, for `take` to finish."""
        self._begun = self._start(number, 0, ahead=True)

    def exhausted(self) -> bool:
        return self._begun is None and self.prompts.exhausted()

    def _start(self, number: int, attempt: int, ahead: bool = False) -> Round:
        with self.sampler.supervisor.timer.phase("data"):
            groups = self.prompts.take(number, attempt)
        return start_round(groups, self.sampling, self.sampler, ahead)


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
    """Has the next step's prompts sampled during this step's update."""

    def __init__(self, inner: OnPolicy) -> None:
        self.inner, self.position = inner, inner.position
        self.max_staleness = inner.max_staleness + 1

    def take(self, step: Step) -> list[Group]:
        groups = (inner := self.inner).take(step)
        self.position, self.state, self.metrics = inner.position, inner.state, inner.metrics
        if step.number < step.total and not self.exhausted():
            inner.begin(step.number + 1)
        return groups

    def exhausted(self) -> bool:
        return self.inner.exhausted()
