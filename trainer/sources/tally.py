"""Counts the episodes that got no reward."""

from collections.abc import Iterable
from dataclasses import dataclass

from rlvlm.episode import Group


@dataclass
class Tally:
    episodes: int = 0
    unscored: int = 0

    def add(self, groups: Iterable[Group]) -> None:
        for group in groups:
            self.episodes += len(group.episodes)
            self.unscored += sum(episode.reward is None for episode in group.episodes)

    def take(self) -> "Tally":
        """The counts so far. They then start again."""
        taken = Tally(self.episodes, self.unscored)
        self.episodes = self.unscored = 0
        return taken
