"""The sources that sample from the policy."""

import math
from collections import Counter, defaultdict, deque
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
        if not self.pipeline:
            self.begin(step.number)
        return self._next_round()

    def _next_round(self, spare: bool = False) -> list[Group]:
        groups, mark = self.pipeline.take(), self._marks.popleft()
        if spare:
            self.prompts.count_as_spare(groups)
        self.metrics = self.prompts.solved.note(groups)
        # A checkpoint counts no later round, so a resumed run samples those again.
        self.position, self.state = mark.position, self.prompts.state_at(mark)
        return groups

    def begin(self, number: int, attempt: int = 0, wanted: Counter[int] | None = None) -> None:
        """Starts a round for that step. `wanted` names a mixture's entries to draw it from."""
        with self.pipeline.supervisor.timer.phase("data"):
            if wanted and self.prompts.weights:
                groups = self.prompts.take_from(wanted, number, attempt)
            else:
                groups = self.prompts.take(number, attempt)
        self._marks.append(self.prompts.mark())
        self.pipeline.add(groups, number)

    def exhausted(self) -> bool:
        return not self.pipeline and self.prompts.exhausted()


@dataclass
class DynamicSampling(OnPolicy):
    """Replaces groups whose rewards are all equal, for up to so many rounds (DAPO).

    In a mixture, a group is replaced only by one of its own entry, so the weights hold.
    """

    rounds: int

    def take(self, step: Step) -> list[Group]:
        kept = super().take(step)
        places = Counter(map(self.prompts.entry_of, kept))
        rewards: defaultdict[int, list[float]] = defaultdict(list)
        self._note_rewards(kept, rewards)
        extra = 0
        while extra < self.rounds and (wanted := self._constant(kept)) and not self.exhausted():
            extra += 1
            if not self.pipeline:
                self.begin(step.number, extra, wanted)
            spares = self._next_round(spare=True)
            self._note_rewards(spares, rewards)
            kept = self._fill(places, kept + spares)
            del spares  # Frees the media of those that weren't kept, before the next round.
        # The kept groups' reward stays near the middle whatever is learnt, so report all of them.
        # An entry counts by its share, not by how often it was sampled again.
        means = [fmean(rewards[entry]) for entry in places.elements() if rewards[entry]]
        mean = fmean(means) if means else math.nan
        self.metrics |= {"sampling/extra_rounds": extra, "sampling/reward_mean": mean}
        return kept

    def _constant(self, groups: list[Group]) -> Counter[int]:
        """How many groups of each entry need replacing."""
        return Counter(self.prompts.entry_of(g) for g in groups if not is_informative(g))

    def _fill(self, places: Counter[int], groups: list[Group]) -> list[Group]:
        """Gives each entry's places to its informative groups first."""
        free, kept = places.copy(), []
        for group in sorted(groups, key=is_informative, reverse=True):
            entry = self.prompts.entry_of(group)
            if free[entry]:
                free[entry] -= 1
                kept.append(group)
        return kept

    def _note_rewards(self, groups: list[Group], by_entry: defaultdict[int, list[float]]) -> None:
        for group in groups:
            scored = [episode.reward for episode in group.episodes if episode.reward is not None]
            by_entry[self.prompts.entry_of(group)] += scored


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
