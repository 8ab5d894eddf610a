"""Counts an operator's FLOP. torch's own count of attention ignores masks and fake lengths."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from rlvlm.trainer.planning.values import Values

aten = torch.ops.aten
#: For each attention kernel, its matrix products.
PRODUCTS = {
    aten._flash_attention_forward: 2,
    aten._flash_attention_backward: 5,
    aten._scaled_dot_product_efficient_attention: 2,
    aten._scaled_dot_product_efficient_attention_backward: 5,
}


def count(func: Any, args: Any, kwargs: Any, result: Any, values: Values) -> tuple[str, int] | None:
    """`attention` or `matmul`, and the FLOP. None for any other operator."""
    if (packet := func.overloadpacket) in PRODUCTS:
        given = dict(zip((a.name for a in func._schema.arguments), args, strict=False)) | kwargs
        query, causal = given["query"], given.get("is_causal", False)
        if "cum_seq_q" in given:
            spans = values.real([given["cum_seq_q"], given["cum_seq_k"]])
            sizes = zip(*(offsets.diff().tolist() for offsets in spans), strict=True)
            pairs = _pairs(sizes, causal, given.get("window_size_left"))
        else:
            pairs = len(query) * _pairs([(query.shape[2], given["key"].shape[2])], causal)
        return "attention", 2 * PRODUCTS[packet] * pairs * query.shape[1] * query.shape[-1]
    if packet is aten._grouped_mm:
        return "matmul", 2 * args[0].numel() * args[1].shape[-1]
    if packet in flop_registry:
        return "matmul", flop_registry[packet](*args, **kwargs, out_val=result)
    return None


def _pairs(sizes: Iterable[tuple[int, int]], causal: bool, behind: int | None = None) -> int:
    """A query sees at most `behind` keys before its own."""
    pairs = 0
    for queries, keys in sizes:
        pairs += queries * keys - causal * _triangle(queries - 1)
        if behind is not None:
            pairs -= _triangle(keys - 1 - behind) - _triangle(keys - queries - 1 - behind)
    return pairs


def _triangle(side: int) -> int:
    return max(side, 0) * (side + 1) // 2
