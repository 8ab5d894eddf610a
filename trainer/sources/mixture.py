"""Decides which training rows come next: from which entry, and which never again."""

import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from rlvlm.episode import Group
from rlvlm.errors import UserError
from rlvlm.seeds import derive_seed
from rlvlm.settings import Settings
from rlvlm.trainer.inputs.datasets import Dataset
from rlvlm.trainer.run.checkpoint_format import Progress, moved_position
from rlvlm.trainer.sources.prompts import PromptStream, row_order
from rlvlm.trainer.sources.solved import Solved
from rlvlm.workers.roles import Roles


def next_entry(shares: Sequence[float], counts: Sequence[int]) -> int:
    """The one that is furthest behind its share. The shares add up to 1."""
    total = sum(counts) + 1
    return max(range(len(shares)), key=lambda entry: shares[entry] * total - counts[entry])


class Mark(NamedTuple):
    """How far the prompts had come at some moment."""

    position: int
    entries: dict[str, Any]


class Mixture:
    """With `data.weights`, each entry has a stream of its own. Otherwise they share one."""

    def __init__(self, settings: Settings, data: Dataset, roles: Roles, start: Progress) -> None:
        trainer, self.weights = settings.trainer, settings.data.weights
        self.size, weights = trainer.prompts_per_step, self.weights or [1]
        self.spans = data.rows.spans if self.weights else [range(len(data.rows))]
        self.shares = [weight / sum(weights) for weight in weights]
        has_state = start.source_state and (self.weights or settings.data.drop_solved_after)
        kept = json.loads(start.source_state) if has_state else {}
        #: The prompts that each entry has given, since the weights were last changed.
        self.counts = kept["counts"] if kept.get("weights") == weights else [0] * len(weights)
        places, epochs = [start.position], None if trainer.steps else trainer.epochs or 1
        self._end = math.inf
        if self.weights:  # Each entry goes round and round, until all together have done enough.
            pairs = zip(kept.get("places") or [(0, 1)] * len(weights), self.spans, strict=True)
            places = [moved_position(place, rows, len(span)) for (place, rows), span in pairs]
            self._end, epochs = (epochs or math.inf) * len(data.rows), None
        self._offset, self.streams = start.position - sum(places), list[PromptStream]()
        for entry, (span, place) in enumerate(zip(self.spans, places, strict=True)):
            if not span:
                raise UserError(
                    f"data.weights counts on {data.rows.labels[entry]}, which is empty."
                )
            seed = derive_seed(trainer.seed, "entry", entry) if self.weights else trainer.seed
            order = row_order(span, epochs, seed if settings.data.shuffle else None)
            ready = math.ceil(self.shares[entry] * self.size)
            self.streams.append(PromptStream(data, order, roles, ready, trainer.seed, place))
        self.solved = Solved(settings, data, kept.get("solved"), self.spans, self.streams)

    @property
    def position(self) -> int:
        """The rows that are used up, of all entries together."""
        return self._offset + sum(stream.position for stream in self.streams)

    def mark(self) -> Mark:
        if not self.weights:
            return Mark(self.position, {})
        places = [(s.position, len(own)) for s, own in zip(self.streams, self.spans, strict=True)]
        kept = {"weights": self.weights, "counts": [*self.counts], "places": places}
        return Mark(self.position, kept)

    def state_at(self, mark: Mark) -> str:
        """Empty if the mark's position says it all."""
        kept = ({"solved": self.solved.state()} if self.solved.after else {}) | mark.entries
        return json.dumps(kept) if kept else ""

    def take(self, *occasion: int | str) -> list[Group]:
        """A row that is passed over is replaced from its own entry, so the shares hold."""
        groups: list[Group] = []
        while len(groups) < self.size and self.position < self._end:
            entry = next_entry(self.shares, self.counts)
            if not (group := self.streams[entry].next(*occasion)):
                break
            self.counts[entry] += 1
            groups.append(group)
        return groups

    def exhausted(self) -> bool:
        return self.position >= self._end if self.weights else self.streams[0].exhausted()
