"""Stops drawing the rows that the model always solves, for `data.drop_solved_after`."""

import zlib
from collections.abc import Sequence
from typing import Any

from rlvlm.console import warn
from rlvlm.episode import Group
from rlvlm.settings import Settings
from rlvlm.trainer.inputs.datasets import Dataset
from rlvlm.trainer.logs.completions import graded_part
from rlvlm.trainer.sources.prompts import PromptStream


class Solved:
    def __init__(
        self,
        settings: Settings,
        data: Dataset,
        kept: dict[str, Any] | None,
        spans: Sequence[range],
        streams: Sequence[PromptStream],
    ) -> None:
        """Each stream draws from one span of rows. `kept` is an earlier `state`."""
        self.after, self.grading, self.data = settings.data.drop_solved_after, settings.eval, data
        self._streams, self._warned = [*zip(spans, streams, strict=True)], False
        self._digest = zlib.crc32(data.digests.tobytes())
        #: For each row that is still drawn, its solved visits in a row.
        self._streaks: dict[int, int] = {}
        if kept and self.after and kept["rows"] != self._digest:
            warn("data.train has changed, so the rows that were dropped as solved come back.")
        elif kept and self.after:
            self._streaks = dict(kept["streaks"])
            for span, stream in self._streams:
                stream.dropped.update(row for row in kept["dropped"] if row in span)

    def state(self) -> dict[str, Any]:
        dropped = sorted(row for _, stream in self._streams for row in stream.dropped)
        return {"rows": self._digest, "streaks": [*self._streaks.items()], "dropped": dropped}

    def note(self, groups: list[Group]) -> dict[str, float]:
        """Takes scored groups, and gives the metrics."""
        if not self.after:
            return {}
        parts = {name for group in groups for e in group.episodes for name in e.reward_parts}
        part = graded_part(parts, self.grading) if parts else None
        for group in groups:
            scores = [e.reward_parts.get(part) if part else e.reward for e in group.episodes]
            streak = self._streaks.pop(group.row, 0) + 1
            solved = all(score is not None and score >= self.grading.threshold for score in scores)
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
