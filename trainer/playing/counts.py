"""How far a batch has been played, for the line that shows what a run is doing."""

import time

from rlvlm.episode import Segment
from rlvlm.progress import Activity


class PlayCounts:
    def __init__(self) -> None:
        self.episodes = self.turns = self.tokens = 0
        self._began = time.monotonic()

    def add_turn(self, context: list[Segment], turn: Segment) -> None:
        self.turns += 1
        self.tokens += len(turn.ids)

    def activity(self, title: str, episodes: int) -> Activity:
        """`episodes` is how many there will be."""
        return Activity(
            title, episodes, "episodes", lambda: self.episodes, self._facts, self._began
        )

    def _facts(self) -> list[str]:
        """An engine reports only finished turns, so the rate leaves out those under way."""
        rate = self.tokens / max(time.monotonic() - self._began, 1e-3)
        return [f"{self.turns} turns", f"{rate:,.{0 if rate >= 10 else 1}f} tokens/s"]
