"""torch 2.13's fused attention uses a CPU's bf16 arithmetic only through AMX.

On a CPU that has bf16 and no AMX, it runs at a sixth of the speed of plain matrix products.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

#: The scores that exist at once, which then stay in the CPU's cache.
SCORES = 2**20
#: With fewer queries, the calls would cost more than their products save.
FEWEST_QUERIES = 256
fused_attention = functional.scaled_dot_product_attention


def speed_up_tower_attention() -> None:
    if torch.cuda.is_available() or torch.cpu._is_amx_tile_supported():
        return
    if torch.cpu._is_avx512_bf16_supported():
        functional.scaled_dot_product_attention = _chosen


def attend_by_products(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    """Takes and gives (batch, heads, tokens, head size). Every query sees every key."""
    scale, rows = scale or query.shape[-1] ** -0.5, max(SCORES // key.shape[2], FEWEST_QUERIES)
    heads = zip(*(part.flatten(0, 1).unbind() for part in (query, key, value)), strict=True)
    tiles = [
        checkpoint(_tile, tile, keys, values, scale, use_reentrant=False, preserve_rng_state=False)
        for queries, keys, values in heads
        for tile in queries.split(rows)
    ]
    return torch.cat(tiles).view(*query.shape[:3], -1)


def _tile(queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    scores = torch.addmm(queries.new_zeros(()), queries, keys.T, beta=0, alpha=scale)
    return scores.softmax(-1) @ values


def _chosen(query: Tensor, key: Tensor, value: Tensor, *given: Any, **named: Any) -> Tensor:
    """Only a tower's attention has no mask, no order and no grouped heads."""
    options = (*given, *(option for name, option in named.items() if name != "scale"))
    is_plain = not any(torch.is_tensor(option) or option for option in options)
    fits = query.ndim == 4 and query.shape[:2] == key.shape[:2] and query.shape[2] >= FEWEST_QUERIES
    if is_plain and fits and query.dtype == torch.bfloat16:
        return attend_by_products(query, key, value, named.get("scale"))
    return fused_attention(query, key, value, *given, **named)
