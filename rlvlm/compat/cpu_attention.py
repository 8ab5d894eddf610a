"""torch 2.13's fused attention uses a CPU's bf16 arithmetic only through AMX.

On a CPU that has bf16 and no AMX, it runs at a sixth of the speed of plain matrix products.
"""

from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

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
    return _Products.apply(query, key, value, scale or query.shape[-1] ** -0.5)


class _Products(torch.autograd.Function):
    """It goes a tile at a time, and computes the tile's weights again in the backward pass."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(query, key, value)
        ctx.scale, (batch, heads, tokens, _) = scale, query.shape
        # Token by token, as the next layer reads it.
        output = query.new_empty(batch, tokens, heads, value.shape[3]).transpose(1, 2)
        for own, tile in _tiles(query, key):
            output[tile] = _weights(query[tile], key[own], scale) @ value[own]
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, by_output: Tensor) -> Any:
        query, key, value = ctx.saved_tensors
        by_query = torch.empty_like(query)
        # Summed in fp32, if a head has several tiles.
        dtype = torch.float32 if _rows(key) < query.shape[2] else key.dtype
        by_key, by_value = (torch.zeros_like(part, dtype=dtype) for part in (key, value))
        for own, tile in _tiles(query, key):
            weights = _weights(query[tile], key[own], ctx.scale)
            by_weights = by_output[tile] @ value[own].mT
            by_scores = torch._softmax_backward_data(by_weights, weights, -1, weights.dtype)
            by_query[tile] = _product(by_scores, key[own], ctx.scale)
            by_key[own] += _product(query[tile].mT, by_scores, ctx.scale).mT
            by_value[own] += (by_output[tile].mT @ weights).mT
        return by_query, by_key.to(key.dtype), by_value.to(value.dtype), None


def _rows(key: Tensor) -> int:
    return max(SCORES // key.shape[2], FEWEST_QUERIES)


def _tiles(query: Tensor, key: Tensor) -> Iterator[tuple[Any, Any]]:
    """Some heads of one image, and some queries of those. A small image has several at once."""
    (batch, heads, tokens, _), rows = query.shape, _rows(key)
    together = max(rows // tokens, 1)
    for image, head, row in product(
        range(batch), range(0, heads, together), range(0, tokens, rows)
    ):
        own = image, slice(head, head + together)
        yield own, (*own, slice(row, row + rows))


def _weights(queries: Tensor, keys: Tensor, scale: float) -> Tensor:
    return _product(queries, keys.mT, scale).softmax(-1)


def _product(left: Tensor, right: Tensor, scale: float) -> Tensor:
    return torch.baddbmm(left.new_zeros(()), left, right, beta=0, alpha=scale)


def _chosen(query: Tensor, key: Tensor, value: Tensor, *given: Any, **named: Any) -> Tensor:
    """Only a tower's attention has no mask, no order and no grouped heads."""
    options = (*given, *(option for name, option in named.items() if name != "scale"))
    is_plain = not any(torch.is_tensor(option) or option for option in options)
    fits = query.ndim == 4 and query.shape[:2] == key.shape[:2] and query.shape[2] >= FEWEST_QUERIES
    if is_plain and fits and query.dtype == torch.bfloat16:
        return attend_by_products(query, key, value, named.get("scale"))
    return fused_attention(query, key, value, *given, **named)
