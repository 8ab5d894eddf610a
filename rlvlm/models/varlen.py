"""Attention over sequences that lie end to end, with no padding."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention.bias import causal_lower_right
from transformers import AttentionInterface

#: transformers hands a tower's windows over in one call only if this name has "flash" in it.
WINDOWS = "rlvlm_flash_windows"


class Spans(NamedTuple):
    #: (sequences + 1,), in int32: where each one starts, and where the last one ends.
    offsets: Tensor
    longest: int

    @classmethod
    def of(cls, lengths: Sequence[int], device: torch.device) -> "Spans":
        offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
        return cls(offsets.to(device), max(lengths))


def attend_in_spans(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    asking: Spans,
    seen: Spans,
    causal: bool,
    scale: float | None,
) -> Tensor:
    """Takes and gives (tokens, heads, head size). Causal queries are the last of their keys."""
    if not has_flash_kernel(query, value):
        return _one_by_one(query, key, value, asking, seen, causal, scale)
    # The operator behind `varlen_attn`, whose own arguments differ between torch's releases.
    sizes = (asking.offsets, seen.offsets, asking.longest, seen.longest)
    return torch.ops.aten._flash_attention_forward(
        query, key, value, *sizes, 0.0, causal, False, scale=scale
    )[0]


def has_flash_kernel(query: Tensor, value: Tensor) -> bool:
    size = query.shape[-1]
    fits = query.dtype == torch.bfloat16 and size == value.shape[-1] <= 256 and size % 8 == 0
    return query.is_cuda and fits and _is_ampere_or_later()


@torch.compiler.assume_constant_result
def _is_ampere_or_later() -> bool:
    return torch.cuda.get_device_capability()[0] >= 8


@torch.compiler.disable
def _one_by_one(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    asking: Spans,
    seen: Spans,
    causal: bool,
    scale: float | None,
) -> Tensor:
    if (repeats := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
    # Split once instead of slicing, since each slice's backward would allocate a full-size tensor.
    queries, keys = asking.offsets.diff().tolist(), seen.offsets.diff().tolist()
    outputs = []
    for parts in zip(query.split(queries), key.split(keys), value.split(keys), strict=True):
        shifted = causal and len(parts[0]) < len(parts[1])
        # CUDA's fused kernels apply this shifted diagonal without building a mask.
        mask = causal_lower_right(len(parts[0]), len(parts[1])) if shifted else None
        q, k, v = (part.transpose(0, 1)[None] for part in parts)
        options: dict[str, Any] = {"is_causal": causal and not shifted, "scale": scale}
        output = nn.functional.scaled_dot_product_attention(q, k, v, mask, **options)
        outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs)


def tokens_first(*parts: Tensor) -> list[Tensor]:
    """From transformers' (1, heads, tokens, head size)."""
    return [part.squeeze(0).transpose(0, 1) for part in parts]


def _in_windows(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    scaling: float,
    cu_seq_lens_q: Tensor,
    max_length_q: int,
    **unused: Any,
) -> tuple[Tensor, None]:
    windows = Spans(cu_seq_lens_q, int(max_length_q))
    query, key, value = tokens_first(query, key, value)
    return attend_in_spans(query, key, value, windows, windows, False, scaling)[None], None


AttentionInterface.register(WINDOWS, _in_windows)
