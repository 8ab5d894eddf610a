"""Shared-prefix attention on a CPU, with no mask and no copy of the prompt's keys.

A completion attends to its prompt and to itself in separate kernel calls, whose outputs are then
weighted by their softmax denominators. Only torch's private kernels return the denominators.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

_forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward

#: The query tokens and the key tokens of one causal kernel call. Both start at the same token.
Block = tuple[slice, slice]


def attend_in_blocks(
    query: Tensor, key: Tensor, value: Tensor, groups: list[list[int]], scale: float | None
) -> Tensor:
    """Takes and gives (tokens, heads, head size). A group is [prompt, *completions] lengths."""
    to_prompt: list[Block] = []
    to_itself: list[Block] = []
    end = 0
    for prompt, *lengths in groups:
        start, end = end, end + prompt
        for length in lengths:
            to_itself.append((slice(end, end + length),) * 2)
            end += length
        to_prompt.append((slice(start, end), slice(start, start + prompt)))
    parts = (part if part.stride(-1) == 1 else part.contiguous() for part in (query, key, value))
    return _Blocks.apply(*parts, to_prompt, to_itself, scale)


class _Blocks(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        to_prompt: list[Block],
        to_itself: list[Block],
        scale: float | None,
    ) -> Tensor:
        outputs = query.new_zeros(2, *query.shape)
        log_sums = torch.full(outputs.shape[:-1], -torch.inf, dtype=torch.float32)
        for output, log_sum, blocks in zip(outputs, log_sums, (to_prompt, to_itself), strict=True):
            for asking, seen in blocks:
                inputs = _by_head(asking, query) + _by_head(seen, key, value)
                found = _forward(*inputs, is_causal=True, scale=scale)
                output[asking], log_sum[asking] = (part[0].transpose(0, 1) for part in found)
        log_sum = log_sums[0].logaddexp(log_sums[1])
        own_share = (log_sums[1] - log_sum).exp()[..., None]
        output = outputs[0].float().lerp(outputs[1].float(), own_share).to(query.dtype)
        ctx.save_for_backward(query, key, value, output, log_sum)
        ctx.blocks, ctx.scale = to_prompt + to_itself, scale
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, by_output: Tensor) -> Any:
        """Given the merged output and denominator, the kernel gives each block's exact gradient."""
        query, key, value, output, log_sum = ctx.saved_tensors
        by_output, by_query = by_output.contiguous(), torch.zeros_like(query)
        by_key, by_value = torch.empty_like(key), torch.empty_like(value)
        for asking, seen in ctx.blocks:
            inputs = _by_head(asking, by_output, query) + _by_head(seen, key, value)
            inputs += _by_head(asking, output, log_sum)
            found = _backward(*inputs, 0.0, is_causal=True, scale=ctx.scale)
            share, by_key[seen], by_value[seen] = (part[0].transpose(0, 1) for part in found)
            by_query[asking] += share
        return by_query, by_key, by_value, None, None, None


def _by_head(tokens: slice, *tensors: Tensor) -> list[Tensor]:
    """Slices each tensor to `tokens`, in the kernels' layout: (1, heads, tokens, ...)."""
    return [tensor[tokens].transpose(0, 1)[None] for tensor in tensors]
