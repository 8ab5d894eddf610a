"""Weights on their way from a training engine, under the names of the transformers model."""

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from rlvlm.seeds import derive_seed


@dataclass
class Weight:
    #: Tied weights are one tensor with several names.
    names: tuple[str, ...]
    tensor: torch.Tensor

    def __reduce__(self) -> tuple[Any, ...]:
        # Receivers read a NumPy array straight from shared memory; a tensor would be copied twice.
        data = self.tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy()
        return _rebuild, (self.names, data, self.tensor.dtype, tuple(self.tensor.shape))


def in_buckets(weights: Iterable[Weight], limit: int) -> Iterator[list[Weight]]:
    """Lists of at most `limit` bytes. A larger tensor is a list of its own."""
    bucket: list[Weight] = []
    size = 0
    for weight in weights:
        if bucket and size + weight.tensor.nbytes > limit:
            yield bucket
            bucket, size = [], 0
        bucket.append(weight)
        size += weight.tensor.nbytes
    if bucket:
        yield bucket


def _rebuild(names: tuple[str, ...], data: Any, dtype: torch.dtype, shape: Any) -> Weight:
    with warnings.catch_warnings(action="ignore"):  # The array is read-only, and is only read.
        return Weight(names, torch.from_numpy(data).view(dtype).view(shape))


def with_update(name: str, weight: torch.Tensor, update: torch.Tensor) -> torch.Tensor:
    """`weight` + `update`, in the weight's dtype.

    The nearest bf16 would mostly be the weight itself. So a sum rounds up or down with the odds
    that keep its mean. The draws depend on `name` alone, so equal sums give equal results.
    """
    exact = weight.float() + update
    if weight.dtype != torch.bfloat16:
        return exact.to(weight.dtype)
    generator = torch.Generator(exact.device).manual_seed(derive_seed(name))
    noise = torch.empty(exact.shape, dtype=torch.int32, device=exact.device)
    # A bf16 is the upper half of a float32's bits, and the noise may carry into that half.
    bits = noise.random_(2**16, generator=generator).add_(exact.view(torch.int32))
    return bits.bitwise_and_(-(2**16)).view(torch.float32).to(torch.bfloat16)


def whole(tensor: Any) -> torch.Tensor:
    """Gathers a tensor that FSDP has sharded, which takes all ranks."""
    return tensor.detach().full_tensor() if hasattr(tensor, "full_tensor") else tensor.detach()
