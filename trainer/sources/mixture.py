"""Decides which training rows come next: from which entry, and which never again."""

import json
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from rlvlm.episode import Group
from rlvlm.errors import UserError
from rlvlm.seeds import derive_seed
from rlvlm.settings import Settings
from rlvlm.trainer.inputs.preflight import Inputs
from rlvlm.trainer.sources.prompts import PreparedPrompt, PromptStream, row_order
from rlvlm.trainer.sources.solved import Solved
from rlvlm.trainer.storage.checkpoint_format import Progress, WeightChanges, moved_position
from rlvlm.workers.data.client import DataClient


def next_entry(shares: Sequence[float], counts: Sequence[int]) -> int:
    """The one that is furthest behind its share. The shares add up to 1."""
    total = sum(counts) + 1
    entries = (entry for entry, share in enumerate(shares) if share)
    return max(entries, key=lambda entry: shares[entry] * total - counts[entry])


def entries_of_groups(groups: Sequence[Group]) -> list[int]:
    entries = []
    for number, group in enumerate(groups):
        if group.entry is None:
            raise UserError(
                f"groups[{number}] is in no entry of data.weights, since its row was a plain dict. "
                "To edit a drawn row and keep its entry, write `row | {...}`."
            )
        entries.append(group.entry)
    return entries


class DataPosition(NamedTuple):
    """How far the run has come through `data.train`."""

    #: The rows that are used up, of all entries together.
    position: int
    #: With `data.weights`: the weights, and each entry's count of prompts and (position, size).
    mixture_state: dict[str, Any]


class Mixture:
    """With `data.weights`, each entry has a stream of its own. Otherwise they share one."""

    def __init__(
        self,
        settings: Settings,
        inputs: Inputs,
        workers: DataClient,
        start: Progress,
        weight_changes: WeightChanges = (),
    ) -> None:
        data = inputs.data["data.train"]
        trainer = settings.trainer
        self.size = trainer.prompts_per_step
        self.weight_changes = weight_changes
        # Those of the last batch before the start, which `counts` below are of.
        self.weights = self._weights_at(start.position - 1) or settings.data.weights
        weights = self.weights or [1]
        self.spans = data.rows.spans if self.weights else [range(len(data.rows))]
        self.shares = [weight / sum(weights) for weight in weights]
        has_state = start.source_state and (self.weights or settings.data.drop_solved_after)
        kept = json.loads(start.source_state) if has_state else {}
        #: The prompts that each entry has given, since the weights were last changed.
        self.counts = kept["counts"] if kept.get("weights") == weights else [0] * len(weights)
        #: Those of them that were drawn only to replace others, and so take up no share.
        self._spare = [0] * len(weights)
        positions = [start.position]
        epochs = None if trainer.steps else trainer.epochs or 1
        self._end = math.inf
        if self.weights:  # Each entry goes round and round, until all together have done enough.
            pairs = zip(kept.get("places") or [(0, 1)] * len(weights), self.spans, strict=True)
            positions = [
                moved_position(position, rows, len(span)) for (position, rows), span in pairs
            ]
            self._end = (epochs or math.inf) * len(data.rows)
            epochs = None
        self._offset = start.position - sum(positions)
        self.streams: list[PromptStream] = []
        for entry, (span, position) in enumerate(zip(self.spans, positions, strict=True)):
            if not span:
                raise UserError(
                    f"data.weights counts on {data.rows.labels[entry]}, which is empty."
                )
            seed = derive_seed(trainer.seed, "entry", entry) if self.weights else trainer.seed
            order = row_order(span, epochs, seed if settings.data.shuffle else None)
            self.streams.append(PromptStream(data, order, workers, self._ready(entry), position))
        self.solved = Solved(
            settings, data, inputs.scorer, kept.get("solved"), self.spans, self.streams
        )

    @property
    def position(self) -> int:
        """The rows that are used up, of all entries together."""
        return self._offset + sum(stream.position for stream in self.streams)

    def data_position(self) -> DataPosition:
        if not self.weights:
            return DataPosition(self.position, {})
        positions = [
            (s.position, len(span)) for s, span in zip(self.streams, self.spans, strict=True)
        ]
        kept = {"weights": self.weights, "counts": [*self.counts], "places": positions}
        return DataPosition(self.position, kept)

    def state_at(self, data_position: DataPosition) -> str:
        """What a checkpoint needs beside the position, as JSON. Usually that is nothing."""
        kept = (
            {"solved": self.solved.state()} if self.solved.after else {}
        ) | data_position.mixture_state
        if self.weights:
            kept["counts"] = self._without_spares(data_position.mixture_state["counts"])
        return json.dumps(kept) if kept else ""

    async def take(self) -> list[PreparedPrompt]:
        """A row that is passed over is replaced from its own entry, so the shares hold."""
        if (weights := self._weights_at(self.position)) and weights != self.weights:
            self._change_weights(weights)
        return await self._draw(self.shares, self._without_spares(self.counts))

    async def take_from(self, wanted: Counter[int]) -> list[PreparedPrompt]:
        """As many rows as `take` gives, but from these entries, in proportion to their counts."""
        shares = [wanted[entry] / wanted.total() for entry in range(len(self.streams))]
        return await self._draw(shares, [0] * len(shares))

    def set_weights(self, weights: list[float]) -> None:
        """From the next draw on. What was drawn ahead keeps the old ones, after a resume too."""
        earlier = tuple(change for change in self.weight_changes if change[0] < self.position)
        is_new = not earlier or earlier[-1][1] != weights
        self.weight_changes = (*earlier, (self.position, weights)) if is_new else earlier

    def count_as_spare(self, groups: Sequence[Group]) -> None:
        """These only replace groups of their own entries, so later draws make up for them."""
        for entry in entries_of_groups(groups) if self.weights else ():
            self._spare[entry] += 1

    def _weights_at(self, position: int) -> list[float] | None:
        changes = reversed(self.weight_changes)
        return next((weights for start, weights in changes if start <= position), None)

    def _change_weights(self, weights: list[float]) -> None:
        """The counts start again, or an entry would have to make up for the steps before."""
        self.weights, self.shares = weights, [weight / sum(weights) for weight in weights]
        self.counts, self._spare = [0] * len(weights), [0] * len(weights)
        for entry, stream in enumerate(self.streams):
            stream.size = self._ready(entry)

    def _ready(self, entry: int) -> int:
        """How many of its rows are prepared ahead."""
        return max(math.ceil(self.shares[entry] * self.size), 1)

    def _without_spares(self, counts: Sequence[int]) -> list[int]:
        return [count - spare for count, spare in zip(counts, self._spare, strict=True)]

    async def _draw(self, shares: Sequence[float], counts: list[int]) -> list[PreparedPrompt]:
        """`counts` are what the shares have had so far."""
        rows: list[PreparedPrompt] = []
        while len(rows) < self.size and self.position < self._end:
            entry = next_entry(shares, counts)
            if not (drawn := await self.streams[entry].next()):
                break
            counts[entry] += 1
            self.counts[entry] += 1
            drawn.group.entry = entry
            rows.append(drawn)
        return rows

    async def exhausted(self) -> bool:
        return self.position >= self._end if self.weights else await self.streams[0].exhausted()
