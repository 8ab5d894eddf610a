"""One set of prompts, from their requests to their rewards."""

from array import array
from collections.abc import Iterator

from rlvlm.console import warn
from rlvlm.episode import Group
from rlvlm.rewards.conventions import RewardRequest
from rlvlm.settings import Sampling
from rlvlm.workers.rewards.scorer import Job, Scorer
from rlvlm.workers.rollout.engine import Request
from rlvlm.workers.rollout.group import RolloutGroup


class Round:
    def __init__(
        self, groups: list[Group], sampling: Sampling, rollout: RolloutGroup, ahead: bool = False
    ) -> None:
        """Starts sampling. A round that runs `ahead` goes on while the driver does other work."""
        self.groups, self.rollout = groups, rollout
        self.requests = [Request(g.prompt, sampling, g.seed, g.row) for g in groups]
        rollout.submit(self.requests, unattended=ahead)

    def sampled(self) -> Iterator[int]:
        """Each group's index, as soon as it has its episodes."""
        for index, episodes in self.rollout.as_finished(self.requests):
            self.groups[index].episodes = episodes
            yield index

    def scored(self, scorer: Scorer) -> list[Group]:
        """Scores each group while the others are still being sampled."""
        scoring = Scoring(self.groups, scorer)
        for index in self.sampled():
            scoring.submit(index)
        with self.rollout.supervisor.timer.phase("reward"):
            return scoring.collect()


class Scoring:
    """Groups that are scored one by one as they end, and share their columns and reward parts."""

    def __init__(self, groups: list[Group], scorer: Scorer) -> None:
        self.groups, self.scorer = groups, scorer
        self._columns = dict.fromkeys(key for group in groups for key in group.columns)
        self._jobs: dict[int, Job] = {}

    def submit(self, index: int) -> None:
        self._jobs[index] = self.scorer.submit(_for_rewards(self.groups[index]), self._columns)
        self.scorer.check()  # No use in sampling the rest for a function that stopped answering.

    def done(self) -> bool:
        futures = (future for _, own in self._jobs.values() for future in own)
        return len(self._jobs) == len(self.groups) and all(future.done() for future in futures)

    def collect(self, forgiving: bool = False) -> list[Group]:
        """Waits for the scores, and gives the groups with their rewards."""
        scores = self.scorer.collect([self._jobs[index] for index in sorted(self._jobs)], forgiving)
        for problem in scores.problems:
            warn(problem)
        for g, group in enumerate(self.groups):
            for e, episode in enumerate(group.episodes):
                episode.reward = scores.total[g][e]
                episode.reward_parts = {name: part[g][e] for name, part in scores.parts.items()}
        return self.groups


def _for_rewards(group: Group) -> RewardRequest:
    # An array pickles as bytes, so the driver never makes a Python int of each id.
    ids = [array("i", episode.ids.astype("i", copy=False).tobytes()) for episode in group.episodes]
    texts = [episode.text for episode in group.episodes]
    return RewardRequest(
        group.row, group.data_prompt, texts, [*ids], group.columns, group.image_paths
    )
