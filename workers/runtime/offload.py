"""Moves an engine's tensors to host memory while another role has the GPU."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

import torch
from torch import Tensor, UntypedStorage

from rlvlm.errors import TrainingError

# torch rounds a pinned block up to a power of two, so blocks of one such size waste nothing.
BLOCK_BYTES = 2**26


class Offload:
    """It empties and refills storages, so that every view and wrapper of them stays valid."""

    def __init__(
        self, device: torch.device, parts: Mapping[str, Callable[[], Iterable[Tensor]]]
    ) -> None:
        self.device, self.parts = device, parts
        #: Each part's host memory. It is kept, since pinning takes longer than copying.
        self.blocks: dict[str, list[Tensor]] = defaultdict(list)
        #: The emptied storages of each part that is on the host, with their sizes.
        self.offloaded: dict[str, dict[UntypedStorage, int]] = {}

    def hold(self, wanted: Collection[str]) -> None:
        """Leaves just the `wanted` parts on the device."""
        self._wait()
        for part in self.parts.keys() - wanted - self.offloaded.keys():
            storages = (local(tensor).untyped_storage() for tensor in self.parts[part]())
            sizes = {
                storage: storage.nbytes()
                for storage in storages
                if storage.nbytes() and storage.resizable()
            }
            for on_device, on_host in self._pairs(part, sizes):
                on_host.copy_(on_device, non_blocking=True)
            self._wait()
            for storage in sizes:
                storage.resize_(0)
            self.offloaded[part] = sizes
        for part in self.offloaded.keys() & wanted:
            for storage, size in (sizes := self.offloaded.pop(part)).items():
                storage.resize_(size)
            for on_device, on_host in self._pairs(part, sizes):
                on_device.copy_(on_host, non_blocking=True)
        self._wait()
        torch.cuda.empty_cache()

    def _pairs(self, part: str, storages: Iterable[UntypedStorage]) -> Iterator[tuple[Tensor, ...]]:
        """The storages' bytes in runs, each with its place in the part's blocks."""
        used = 0
        for storage in storages:
            values = torch.empty(0, dtype=torch.uint8, device=self.device).set_(storage)
            yield from in_host_blocks(values, self.blocks[part], used, self.device)
            used += len(values)

    def _wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)


def in_host_blocks(
    values: Tensor, blocks: list[Tensor], start: int, device: torch.device
) -> Iterator[tuple[Tensor, Tensor]]:
    """A flat tensor's bytes in runs, each with its place in the blocks, from the byte `start` on.

    It adds the blocks that are missing, pinned if `device` is a GPU.
    """
    rest = values.view(torch.uint8)
    while len(rest):
        block, first = divmod(start, BLOCK_BYTES)
        if block == len(blocks):
            blocks.append(_new_block(device))
        size = min(len(rest), BLOCK_BYTES - first)
        yield rest[:size], blocks[block][first : first + size]
        rest, start = rest[size:], start + size


def _new_block(device: torch.device) -> Tensor:
    try:
        return torch.empty(BLOCK_BYTES, dtype=torch.uint8, pin_memory=device.type == "cuda")
    except RuntimeError:  # CUDA's own words would blame the GPU's memory.
        raise TrainingError(
            "The host has no more memory to pin for the weights that wait there. `rlvlm plan` says "
            "how much it needs, and cluster.placement=split needs the least."
        ) from None


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor that FSDP may have sharded."""
    return getattr(tensor, "_local_tensor", tensor)
