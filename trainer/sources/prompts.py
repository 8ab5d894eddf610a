"""Prompts, which the data workers prepare ahead of the step that needs them."""

import itertools
import random
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from rlvlm.episode import Group
from rlvlm.errors import BadRow, UserError
from rlvlm.seeds import derive_seed
from rlvlm.trainer.inputs.datasets import Dataset
from rlvlm.workers.data.client import DataClient, Preparing

#: (epoch, row) pairs.
Order = Iterable[tuple[int, int]]
#: A position in an order, from 1, and the pair there.
_Place = tuple[int, tuple[int, int]]


def row_order(rows: int | range, epochs: int | None, seed: int | None) -> Order:
    """It goes on for ever if `epochs` is None, and is unshuffled if `seed` is None."""
    for epoch in itertools.count() if epochs is None else range(epochs):
        order = list(rows if isinstance(rows, range) else range(rows))
        if seed is not None:
            random.Random(derive_seed(seed, "order", epoch)).shuffle(order)
        yield from ((epoch, row) for row in order)


class PreparedPrompt(NamedTuple):
    """A row's prompt, as a group that has no episodes yet, unless the row is a demonstration."""

    group: Group
    epoch: int = 0

    def seeded(self, run_seed: int, *seed_parts: int | str) -> Group:
        """A group to sample, whose seed comes from the run's, `seed_parts` and the row."""
        seed = derive_seed(run_seed, *seed_parts, self.epoch, self.group.row)
        return replace(self.group, seed=seed, episodes=[])


class _Prefetch(NamedTuple):
    position: int
    epoch: int
    preparing: Preparing


class PromptStream:
    """Gives the rows of an order, prepared. A skipped row is replaced by the next."""

    def __init__(
        self, data: Dataset, order: Order, workers: DataClient, size: int, position: int = 0
    ) -> None:
        """`size` prompts are kept ready."""
        self.data, self.workers, self.size = data, workers, size
        #: Rows to pass over. It may grow at any time, and only `bring_back` empties it.
        self.dropped: set[int] = set()
        self.order: Iterator[_Place] = itertools.islice(enumerate(order, 1), position, None)
        #: How far into `order` the groups taken have come, skipped rows included.
        self.position = position
        self._prefetching: deque[_Prefetch] = deque()
        #: All that was read from `order` beyond `position`, with the rows that were passed over.
        self._read_from_order: deque[_Place] = deque()
        self._fill()

    async def take(self) -> list[PreparedPrompt]:
        """Up to `size` prompts."""
        taken: list[PreparedPrompt] = []
        while len(taken) < self.size and (drawn := await self.next()):
            taken.append(drawn)
        return taken

    async def next(self) -> PreparedPrompt | None:
        if not (group := await self._peek()):
            return None
        self.position, epoch, preparing = self._prefetching.popleft()
        group.full_row = preparing.row
        group.data_source = self.data.rows.source_of(group.row, group.columns)
        while self._read_from_order and self._read_from_order[0][0] <= self.position:
            self._read_from_order.popleft()
        self._fill()
        return PreparedPrompt(group, epoch)

    async def exhausted(self) -> bool:
        return await self._peek() is None

    def bring_back(self) -> None:
        """Draws the dropped rows again from `position` on, as a run that resumed here would."""
        if self.dropped:
            self.dropped.clear()
            self.order = itertools.chain(self._read_from_order, self.order)
            self._read_from_order, self._prefetching = deque(), deque()
            self._fill()

    async def _peek(self) -> Group | None:
        """Passes over bad rows until it finds a good one."""
        while self._fill():
            preparing = self._prefetching[0].preparing
            row = preparing.row
            if row.index not in self.dropped:
                if not isinstance(result := await self.workers.wait_for_row(preparing), BadRow):
                    return result
                self.data.reject(row.index, result)
            self._prefetching.popleft()
        return None

    def _fill(self) -> bool:
        passed = 0
        while len(self._prefetching) < self.size and (following := next(self.order, None)):
            self._read_from_order.append(following)
            position, (epoch, index) = following
            if index in self.data.bad or index in self.dropped:
                if (passed := passed + 1) > 2 * len(self.data.rows):  # An order may never end.
                    where = self.data.rows.labels[self.data.rows.entry_of(index)]
                    raise UserError(f"{self.data.key}: no usable row is left in {where}.")
            else:
                passed = 0
                self._prefetching.append(
                    _Prefetch(position, epoch, self.workers.submit_row(self.data.rows[index]))
                )
        return bool(self._prefetching)
