"""One set of prompts, from their requests to their episodes."""

from collections.abc import Iterator
from typing import Any

from rlvlm.console import warn
from rlvlm.episode import Group
from rlvlm.settings import Sampling
from rlvlm.trainer.sources.scoring import require_an_episode
from rlvlm.workers.env.groups import GroupPlay
from rlvlm.workers.env.player import Player
from rlvlm.workers.rollout.client import RolloutClient
from rlvlm.workers.rollout.engine import Request


class Round:
    def __init__(self, groups: list[Group], sampling: Sampling, rollout: RolloutClient) -> None:
        """Starts sampling."""
        self.groups, self.rollout = groups, rollout
        requests = [Request(g.prompt, sampling, g.seed, g.row, routes_from=0) for g in groups]
        #: The index of each group that has yet to end, by what stands for it.
        self.left: dict[Any, int] = {request.id: index for index, request in enumerate(requests)}
        rollout.submit(requests)

    def advance(self, wait: bool) -> None:
        """Takes in news of this round and of any other. With `wait`, it may wait for some."""
        if wait:
            self.rollout.wait()
        else:
            self.rollout.exchange((), (), 0)

    def ended(self) -> list[int]:
        """The groups that have got their episodes since it was last asked."""
        finished = self.rollout.take(self.left)
        for key, episodes in finished.items():
            self.groups[self.left[key]].episodes = episodes
        return [self.left.pop(key) for key in finished]

    def sampled(self) -> Iterator[int]:
        """Each group's index, as soon as it has its episodes."""
        try:
            while self.left:
                if not (ended := self.ended()):
                    self.advance(wait=True)
                yield from ended
        finally:
            self.abandon()
        self.check()

    def abandon(self) -> None:
        """Aborts what is left."""
        self.rollout.abort(set(self.left))

    def check(self) -> None:
        """For a round that has ended."""


class PlayedRound(Round):
    """Its episodes have tools or an environment."""

    def __init__(self, groups: list[Group], sampling: Sampling, player: Player) -> None:
        self.groups, self.rollout, self.player = groups, player.rollout, player
        self.left = {GroupPlay(player, g, sampling, trained=True): i for i, g in enumerate(groups)}

    def advance(self, wait: bool) -> None:
        with self.player.supervisor.timer.phase(self.rollout.name):
            self.player.advance()

    def ended(self) -> list[int]:
        return [self.left.pop(play) for play in [*self.left] if play.done]

    def abandon(self) -> None:
        for play in self.left:
            play.abandon()

    def check(self) -> None:
        # A run's last step may have a single row, on which the policy may well always fail.
        is_short = len(self.groups) < self.player.settings.trainer.prompts_per_step
        if self.player.env.is_first_step or not is_short:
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
Sampler = RolloutClient | Player


def start_round(groups: list[Group], sampling: Sampling, sampler: Sampler) -> Round:
    if isinstance(sampler, Player):
        return PlayedRound(groups, sampling, sampler)
    return Round(groups, sampling, sampler)
