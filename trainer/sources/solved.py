"""Stops drawing the rows that the model always solves, for `data.drop_solved_after`."""

import zlib
from collections.abc import Sequence
from typing import Any

from rlvlm.console import warn
from rlvlm.episode import Group
from rlvlm.rewards.loading import ENV_PART
from rlvlm.settings import EvalSettings, Settings
from rlvlm.trainer.inputs.datasets import Dataset
from rlvlm.trainer.sources.best_scores import BestScores
from rlvlm.trainer.sources.prompts import PromptStream
from rlvlm.workers.user_code.scorer import Scorer


class Solved:
    def __init__(
        self,
        settings: Settings,
        data: Dataset,
        scorer: Scorer,
        kept: dict[str, Any] | None,
        spans: Sequence[range],
        streams: Sequence[PromptStream],
    ) -> None:
        """Each stream draws from one span of rows. `kept` is an earlier `state`."""
        self.after, self.data = settings.data.drop_solved_after, data
        self._streams, self._warned = [*zip(spans, streams, strict=True)], False
        self._digest = zlib.crc32(data.digests.tobytes())
        weights = {reward.name: reward.weight for reward in scorer.rewards}
        self._scores = BestScores(settings.eval, weights)
        grading = (settings.eval, weights, scorer.digests(), settings.reward.kwargs)
        self._grading = zlib.crc32(ascii(grading).encode())
        #: For each row that is still drawn, its solved visits in a row.
        self._streaks: dict[int, int] = {}
        if not (kept and self.after):
            return
        if kept["rows"] != self._digest:
            warn("data.train has changed, so the rows that were dropped as solved come back.")
        elif self._is_graded_alike(kept, settings):
            self._scores.best, self._scores.lowest = kept.get("best", {}), kept.get("lowest")
            self._streaks = dict(kept["streaks"])
            for span, stream in self._streams:
                stream.dropped.update(row for row in kept["dropped"] if row in span)
        elif kept["dropped"]:
            warn("What counts as solved has changed, so the rows that were dropped come back.")

    def _is_graded_alike(self, kept: dict[str, Any], settings: Settings) -> bool:
        if "grading" in kept:
            return kept["grading"] == self._grading
        # The checkpoint's release asked only that one part reach the threshold. That holds for a
        # single reward from 0 to 1, and a higher score will bring the rows back.
        rewards = set(self._scores.weights)
        if not settings.env.factory:
            rewards.discard(ENV_PART)
        return len(rewards) == 1 and settings.eval == EvalSettings()

    def state(self) -> dict[str, Any]:
        dropped = sorted(row for _, stream in self._streams for row in stream.dropped)
        return {
            "rows": self._digest,
            "grading": self._grading,
            "best": self._scores.best,
            "lowest": self._scores.lowest,
            "streaks": [*self._streaks.items()],
            "dropped": dropped,
        }

    def note(self, groups: list[Group]) -> dict[str, float]:
        """Takes scored groups, and gives the metrics."""
        if not self.after:
            return {}
        if self._scores.observe(groups):  # The rows that were dropped had more to learn.
            self._streaks.clear()
            for _, stream in self._streams:
                stream.bring_back()
        for group in groups:
            streak = self._streaks.pop(group.row, 0) + 1
            solved = self._scores.is_solved(group)
            if solved and not (streak >= self.after and self._drop(group.row)):
                self._streaks[group.row] = streak
        return {"data/dropped_rows": sum(len(stream.dropped) for _, stream in self._streams)}

    def _drop(self, row: int) -> bool:
        """An entry keeps enough rows to fill its share of a step."""
        span, stream = next(pair for pair in self._streams if row in pair[0])
        bad = sum(index in span for index in self.data.bad)
        if row in stream.dropped or len(span) - bad - len(stream.dropped) > stream.size:
            stream.dropped.add(row)
        elif not self._warned:
            self._warned = True
            warn("Nearly all rows are solved. The last are still drawn, to fill the steps.")
        return row in stream.dropped
