"""Attention over packed trees on a CPU, with no mask.

A run attends to itself and to its ancestors in separate kernel calls, whose outputs are then
weighted by their softmax denominators. Only torch's private kernels return the denominators.
"""

from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from rlvlm.models.forward.sharing.trees import Run, path_tokens
from rlvlm.tree import NO_PARENT

_forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward

#: Up to so many scores for each head, fp32 is faster than bf16, whose kernel is slow to start.
FEW_SCORES = 2**14


class Block(NamedTuple):
    """One kernel call. A run's call on itself is causal, and one on its ancestors is not."""

    queries: slice
    keys: slice | Tensor
    is_causal: bool


def blocks_of(runs: list[Run]) -> list[Block]:
    """Each token is a query of one causal block, and of at most one other."""
    blocks = [Block(slice(run.start, run.end), slice(run.start, run.end), True) for run in runs]
    for parent, neighbours in groupby(runs, attrgetter("parent")):
        if parent != NO_PARENT:
            siblings, path = list(neighbours), path_tokens(runs, parent)
            first, end = int(path[0]), runs[parent].end
            keys = slice(first, end) if len(path) == end - first else path  # A slice needs no copy.
            blocks.append(Block(slice(siblings[0].start, siblings[-1].end), keys, False))
    return blocks


def attend_in_blocks(
    query: Tensor, key: Tensor, value: Tensor, blocks: list[Block], scale: float | None
) -> Tensor:
    """Takes and gives (tokens, heads, head size)."""
    parts = (part if part.stride(-1) == 1 else part.contiguous() for part in (query, key, value))
    return _Blocks.apply(*parts, blocks, scale)


class _Blocks(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        blocks: list[Block],
        scale: float | None,
    ) -> Tensor:
        outputs = query.new_zeros(2, *query.shape)
        log_sums = torch.full(outputs.shape[:-1], -torch.inf, dtype=torch.float32)
        for queries, keys, is_causal in blocks:
            inputs = _by_head(queries, query) + _by_head(keys, key, value)
            found = _forward(
                *_in_fastest_dtype(inputs, inputs[1]), is_causal=is_causal, scale=scale
            )
            place = int(is_causal), queries
            outputs[place], log_sums[place] = (part[0].transpose(0, 1) for part in found)
        log_sum = log_sums[0].logaddexp(log_sums[1])
        own_share = (log_sums[1] - log_sum).exp()[..., None]
        output = outputs[0].float().lerp(outputs[1].float(), own_share).to(query.dtype)
        ctx.save_for_backward(query, key, value, output, log_sum)
        ctx.blocks, ctx.scale = blocks, scale
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, by_output: Tensor) -> Any:
        """Given the merged output and denominator, the kernel gives each block's exact gradient."""
        query, key, value, output, log_sum = ctx.saved_tensors
        by_output, by_query = by_output.contiguous(), torch.zeros_like(query)
        # A key near the root has a share from many blocks, too many to add up in bf16.
        by_key, by_value = (torch.zeros_like(part, dtype=torch.float32) for part in (key, value))
        for queries, keys, is_causal in ctx.blocks:
            inputs = _by_head(queries, by_output, query) + _by_head(keys, key, value)
            inputs += _by_head(queries, output, log_sum)
            found = _backward(
                *_in_fastest_dtype(inputs, inputs[2]), 0.0, is_causal=is_causal, scale=ctx.scale
            )
            query_share, key_share, value_share = (part[0].transpose(0, 1) for part in found)
            by_query[queries] += query_share
            by_key[keys] += key_share
            by_value[keys] += value_share
        return by_query, by_key.to(key.dtype), by_value.to(value.dtype), None, None


def _in_fastest_dtype(inputs: list[Tensor], key: Tensor) -> list[Tensor]:
    """The first input has a row for each query."""
    is_small = inputs[0].shape[2] * key.shape[2] <= FEW_SCORES
    return [part.float() for part in inputs] if is_small else inputs


def _by_head(tokens: slice | Tensor, *tensors: Tensor) -> list[Tensor]:
    """Those tokens of each tensor, in the kernels' layout: (1, heads, tokens, ...)."""
    return [tensor[tokens].transpose(0, 1)[None] for tensor in tensors]
