"""What training leaves alone is sent once. The rollout keeps whatever of that it must load again.

That is a weight under LoRA, to which it adds each new adapter; one that vLLM fuses with a trained
one; and, in a vLLM that drops its weights to make room for training, all the rest.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from rlvlm.weights import Weight, with_update
from rlvlm.workers.runtime.offload import in_host_blocks

#: Ends the name of a weight's adapter: (rank, in + out), which is A and the scaled B's transpose.
ADAPTER = ":lora"


@dataclass(frozen=True)
class SyncPlan:
    """By default a sync brings every weight, with any adapter merged in."""

    #: The weights that only the first sync brings.
    frozen: frozenset[str] = frozenset()
    #: Those of them whose adapters each sync brings.
    adapted: frozenset[str] = frozenset()
    is_first: bool = True

    @property
    def skipped(self) -> frozenset[str]:
        return frozenset() if self.is_first else self.frozen


EVERYTHING = SyncPlan()


class Sharing(NamedTuple):
    """How a replica's GPUs keep one copy between them, each an equal slice of every weight."""

    rank: int = 0
    ranks: int = 1
    #: Puts all their slices end to end.
    gather: Callable[[Tensor], Tensor] = lambda part: part


class KeptWeights:
    """In host memory, which a GPU has pinned."""

    def __init__(
        self, names: Collection[str], device: torch.device, sharing: Sharing | None = None
    ) -> None:
        self._names, self._device, self._sharing = names, device, sharing or Sharing()
        self._blocks: list[Tensor] = []
        #: Each weight on the meta device, and where its slice starts in the blocks.
        self._kept: list[tuple[Weight, int]] = []
        self._used = 0
        self._adapters: dict[str, Tensor] = {}

    def take(self, weights: Iterable[Weight]) -> Iterator[Weight]:
        """Keeps its own and the adapters, and gives the others."""
        for weight in weights:
            if (name := weight.names[0]).endswith(ADAPTER):
                adapter = weight.tensor.to(self._device, copy=True)
                self._adapters[name.removesuffix(ADAPTER)] = adapter
            elif name in self._names:
                self._keep(weight)
            else:
                yield weight

    def restored(self) -> Iterator[Weight]:
        """For the end of a sync: each kept weight in turn, with the adapter that it brought."""
        for weight, start in self._kept:
            like, name = weight.tensor, weight.names[0]
            size = -(-like.numel() // self._sharing.ranks)
            part = torch.empty(size, dtype=like.dtype, device=self._device)
            for on_device, on_host in in_host_blocks(part, self._blocks, start, self._device):
                on_device.copy_(on_host, non_blocking=True)
            tensor = self._sharing.gather(part)[: like.numel()].view(like.shape)
            if (adapter := self._adapters.pop(name, None)) is not None:
                a, b = adapter.tensor_split([like.shape[1]], 1)
                tensor = with_update(name, tensor, b.T.contiguous() @ a.contiguous())
            yield Weight(weight.names, tensor)

    def _keep(self, weight: Weight) -> None:
        values, (rank, ranks, _) = weight.tensor.flatten(), self._sharing
        if spare := -len(values) % ranks:
            values = pad(values, (0, spare))
        part = values.chunk(ranks)[rank]
        for given, on_host in in_host_blocks(part, self._blocks, self._used, self._device):
            on_host.copy_(given)
        self._kept.append((Weight(weight.names, weight.tensor.to("meta")), self._used))
        self._used += part.nbytes
