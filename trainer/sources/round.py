"""One set of prompts, from their requests to their rewards."""

from collections.abc import Iterator

from rlvlm.console import warn
from rlvlm.episode import Group
from rlvlm.settings import Sampling
from rlvlm.trainer.sources.scoring import Scoring, require_an_episode
from rlvlm.workers.env.groups import GroupPlay
from rlvlm.workers.env.player import Player
from rlvlm.workers.rewards.scorer import Scorer
from rlvlm.workers.rollout.engine import Request
from rlvlm.workers.rollout.group import RolloutGroup


class Round:
    def __init__(
        self, groups: list[Group], sampling: Sampling, rollout: RolloutGroup, ahead: bool = False
    ) -> None:
        """Starts sampling. A round that runs `ahead` goes on while the driver does other work."""
        self.groups, self.rollout = groups, rollout
        self.requests = [Request(g.prompt, sampling, g.seed, g.row, routes_from=0) for g in groups]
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


class PlayedRound(Round):
    """Its episodes have tools or an environment."""

    def __init__(
        self, groups: list[Group], sampling: Sampling, player: Player, ahead: bool = False
    ) -> None:
        """Only the first turns run `ahead`, since the driver carries each turn to its tools."""
        self.groups, self.rollout, self.player = groups, player.rollout, player
        self._plays = dict(enumerate(GroupPlay(player, g, sampling, trained=True) for g in groups))
        if ahead:
            with player.supervisor.timer.phase(self.rollout.name):
                player.begin()

    def sampled(self) -> Iterator[int]:
        while self._plays:
            with self.player.supervisor.timer.phase(self.rollout.name):
                self.player.advance()
            for index in [index for index, play in self._plays.items() if play.done]:
                del self._plays[index]
                yield index
        require_an_episode(self.groups)
        if self.player.env.is_first_step and len(self.groups) > 1:
            self.player.env.is_first_step = False
            self._warn_of_one_problem()

    def _warn_of_one_problem(self) -> None:
        records = [e.record for group in self.groups for e in group.episodes if e.record]
        starts = {ascii((record.opening, record.thumbnails[:1])) for record in records}
        if len(starts) == 1 and not any(
            g.data_prompt or g.columns.get("image_sizes") for g in self.groups
        ):
            warn(
                "`reset` gave every episode the same prompt. Each has a new instance, so a counter "
                "or a seeded generator from `__init__` starts afresh. Draw from `random` instead."
            )


#: What gives a group its episodes.
Sampler = RolloutGroup | Player


def start_round(
    groups: list[Group], sampling: Sampling, sampler: Sampler, ahead: bool = False
) -> Round:
    if isinstance(sampler, Player):
        return PlayedRound(groups, sampling, sampler, ahead)
    return Round(groups, sampling, sampler, ahead)
