"""Batches of prompts, prepared by the data workers ahead of the step that needs them."""

import itertools
from collections import deque
from collections.abc import Iterable
from typing import Any

import torch
from tensordict import TensorDict

from rlvlm.batch import collate
from rlvlm.errors import BadRow
from rlvlm.seeds import derive_seed
from rlvlm.trainer.inputs.datasets import Dataset
from rlvlm.workers.runtime.group import WorkerGroup


class PromptStream:
    """The driver holds only references to media. A skipped row is replaced by the next."""

    def __init__(
        self,
        data: Dataset,
        order: Iterable[tuple[int, int]],
        preparers: WorkerGroup,
        size: int,
        position: int = 0,
    ) -> None:
        self.data = data
        self.order = itertools.islice(enumerate(order, 1), position, None)
        #: How far into `order` the batches have come, skipped rows included.
        self.position = position
        self.preparers = preparers
        self.size = size
        self._turns = itertools.cycle(range(len(preparers.hosts)))
        self._ahead: deque[tuple[int, int, int, int, list[Any]]] = deque()
        self._fill()

    def take(self, *seed: int | str) -> TensorDict | None:
        """The next batch, or None at the end. A row's seed comes from `seed` and the row."""
        rows: list[dict[str, Any]] = []
        while len(rows) < self.size and not self.exhausted():
            self.position, epoch, index, worker, (prepared, inputs, raw) = self._ahead.popleft()
            prompt = self.preparers.result(prepared, worker)
            rows.append(
                {
                    "row": torch.tensor(index),
                    "seed": torch.tensor(derive_seed(*seed, epoch, index)),
                    "prompt_ids": prompt.ids,
                    "position_ids": prompt.positions,
                    "multi_modal_inputs": inputs,
                    "raw_inputs": raw,
                    "about": prompt.about,
                }
            )
        self._fill()
        return collate(rows) if rows else None

    def exhausted(self) -> bool:
        """Passes over bad rows until it finds a good one."""
        while self._fill():
            _, _, index, worker, (prepared, _, _) = self._ahead[0]
            result = self.preparers.result(prepared, worker)
            if not isinstance(result, BadRow):
                return False
            self._ahead.popleft()
            self.data.reject(index, result)
        return True

    def _fill(self) -> bool:
        while len(self._ahead) < self.size and (following := next(self.order, None)):
            position, (epoch, index) = following
            if index not in self.data.bad:
                worker = next(self._turns)
                call = self.preparers.hosts[worker].call.options(num_returns=3)
                results = call.remote("prepare", self.data.rows[index])
                self._ahead.append((position, epoch, index, worker, results))
        return bool(self._ahead)
