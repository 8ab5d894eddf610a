"""The sources that sample from the policy."""

import math
from statistics import fmean

from rlvlm.algorithm.updates import is_informative
from rlvlm.episode import Group
from rlvlm.settings import Sampling
from rlvlm.trainer.sources.prompts import PromptStream
from rlvlm.trainer.sources.round import Round
from rlvlm.trainer.sources.source import GroupSource, Step
from rlvlm.workers.rewards.scorer import Scorer
from rlvlm.workers.rollout.group import RolloutGroup


class OnPolicy(GroupSource):
    """Samples the next prompts with the current weights."""

    def __init__(
        self, prompts: PromptStream, sampling: Sampling, rollout: RolloutGroup, scorer: Scorer
    ) -> None:
        self.prompts, self.sampling, self.rollout, self.scorer = prompts, sampling, rollout, scorer
        self.position = prompts.position
        self._begun: Round | None = None

    def take(self, step: Step, attempt: int = 0) -> list[Group]:
        current, self._begun = self._begun or self._start(step.number, attempt), None
        self.position = self.prompts.position
        return current.scored(self.scorer)

    def begin(self, number: int) -> None:
        """Starts that step's first round now, for `take` to finish."""
        self._begun = self._start(number, 0, ahead=True)

    def exhausted(self) -> bool:
        return self._begun is None and self.prompts.exhausted()

    def _start(self, number: int, attempt: int, ahead: bool = False) -> Round:
        with self.rollout.supervisor.timer.phase("data"):
            groups = self.prompts.take(number, attempt)
        return Round(groups, self.sampling, self.rollout, ahead)


class DynamicSampling(GroupSource):
    """Replaces groups whose rewards are all equal, for up to so many rounds (DAPO)."""

    def __init__(self, inner: OnPolicy, rounds: int) -> None:
        self.inner, self.rounds, self.position = inner, rounds, inner.position

    def take(self, step: Step) -> list[Group]:
        groups = self.inner.take(step)
        seen, rounds = list(groups), 0
        while (
            rounds < self.rounds and not all(map(is_informative, groups)) and not self.exhausted()
        ):
            rounds += 1
            seen += (fresh := self.inner.take(step, rounds))
            groups = sorted(groups + fresh, key=is_informative, reverse=True)[: len(groups)]
        # The kept groups' reward stays near the middle whatever is learnt, so report all of them.
        rewards = [e.reward for group in seen for e in group.episodes if e.reward is not None]
        mean = fmean(rewards) if rewards else math.nan
        self.metrics = {"sampling/extra_rounds": rounds, "sampling/reward_mean": mean}
        self.position = self.inner.position
        return groups

    def exhausted(self) -> bool:
        return self.inner.exhausted()


class RunningAhead(GroupSource):
    """Has `sampler` sample the next step's prompts during this step's update."""

    def __init__(self, inner: GroupSource, sampler: OnPolicy) -> None:
        self.inner, self.sampler, self.position = inner, sampler, inner.position

    def take(self, step: Step) -> list[Group]:
        groups = self.inner.take(step)
        self.position, self.metrics = self.inner.position, self.inner.metrics
        if step.number < step.total and not self.exhausted():
            self.sampler.begin(step.number + 1)
        return groups

    def exhausted(self) -> bool:
        return self.inner.exhausted()
