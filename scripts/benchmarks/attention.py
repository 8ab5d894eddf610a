"""Times both forms of a tower's attention on a CPU, at SmolVLM's size."""

import timeit
from typing import Any

import torch

from rlvlm.compat.cpu_attention import attend_by_products, fused_attention

IMAGES, HEADS, TOKENS, SIZE = 2, 12, 1024, 64


def time_attention(dtype: torch.dtype, peak: float) -> None:
    shape = IMAGES, TOKENS, HEADS, SIZE
    parts = [torch.randn(shape, dtype=dtype).transpose(1, 2).requires_grad_() for _ in range(3)]
    flops = 3 * 4 * IMAGES * HEADS * TOKENS**2 * SIZE
    print("\nattention: one layer of the tower, forward and backward")
    for name, attend in (("fused", fused_attention), ("products", attend_by_products)):

        def both_ways(attend: Any = attend) -> None:
            attend(parts[0], parts[1], parts[2], scale=None).sum().backward()

        seconds = min(timeit.repeat(both_ways, number=1, repeat=10))
        print(f"{name:<10}{1e3 * seconds:>8.0f} ms{flops / seconds / peak:>6.0%} of the peak")
