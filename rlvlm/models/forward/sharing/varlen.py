"""Attention over sequences that lie end to end, with no padding."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention.bias import causal_lower_right
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from rlvlm.to_device import to_device

#: transformers hands a tower's windows over in one call only if this name has "flash" in it.
WINDOWS = "rlvlm_flash_windows"
#: The queries in one call, where a window or a cap needs a mask.
TILE = 512


class Spans(NamedTuple):
    #: (sequences + 1,), in int32: where each one starts, and where the last one ends.
    offsets: Tensor
    longest: int
    #: None if only the device knows them.
    lengths: Sequence[int] | None = None

    @classmethod
    def of(cls, lengths: Sequence[int], device: torch.device) -> "Spans":
        offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
        return cls(to_device(offsets, device), max(lengths), lengths)


class Pattern(NamedTuple):
    """How a span's queries attend. They stand at the places of its last keys."""

    causal: bool
    scale: float | None
    #: A query sees no key that is this many tokens before it, or more.
    window: int | None = None
    #: Scores become cap × tanh(score / cap).
    cap: float | None = None


def attend_in_spans(
    query: Tensor, key: Tensor, value: Tensor, asking: Spans, seen: Spans, pattern: Pattern
) -> Tensor:
    """Takes and gives (tokens, heads, head size)."""
    if pattern.cap or not has_flash_kernel(query, value):
        return _one_by_one(query, key, value, asking, seen, pattern)
    # The operator behind `varlen_attn`, whose own arguments differ between torch's releases.
    sizes = (asking.offsets, seen.offsets, asking.longest, seen.longest)
    options: dict[str, Any] = {"scale": pattern.scale}
    if pattern.window:
        options["window_size_left"] = pattern.window - 1
        options["window_size_right"] = 0 if pattern.causal else -1
    kernel = torch.ops.aten._flash_attention_forward
    return kernel(query, key, value, *sizes, 0.0, pattern.causal, False, **options)[0]


def has_flash_kernel(query: Tensor, value: Tensor) -> bool:
    size = query.shape[-1]
    fits = query.dtype == torch.bfloat16 and size == value.shape[-1] <= 256 and size % 8 == 0
    return query.is_cuda and fits and _is_ampere_or_later()


@torch.compiler.assume_constant_result
def _is_ampere_or_later() -> bool:
    return torch.cuda.get_device_capability()[0] >= 8


@torch.compiler.disable
def _one_by_one(
    query: Tensor, key: Tensor, value: Tensor, asking: Spans, seen: Spans, pattern: Pattern
) -> Tensor:
    if (repeats := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
    # Split once instead of slicing, since each slice's backward would allocate a full-size tensor.
    queries, keys = (list(s.lengths or s.offsets.diff().tolist()) for s in (asking, seen))
    attend, outputs = _in_tiles if pattern.window or pattern.cap else _at_once, []
    for parts in zip(query.split(queries), key.split(keys), value.split(keys), strict=True):
        q, k, v = (part.transpose(0, 1)[None] for part in parts)
        outputs.append(attend(q, k, v, pattern)[0].transpose(0, 1))
    return torch.cat(outputs)


def _at_once(query: Tensor, key: Tensor, value: Tensor, pattern: Pattern) -> Tensor:
    """Takes and gives (1, heads, tokens, head size), as the next two do."""
    shifted = pattern.causal and query.shape[2] < key.shape[2]
    if shifted and query.is_cpu:
        return _tile(query, key, value, key.shape[2] - query.shape[2], pattern)
    # CUDA's fused kernels apply this shifted diagonal without building a mask.
    mask = causal_lower_right(query.shape[2], key.shape[2]) if shifted else None
    options: dict[str, Any] = {"is_causal": pattern.causal and not shifted, "scale": pattern.scale}
    return nn.functional.scaled_dot_product_attention(query, key, value, mask, **options)


def _in_tiles(query: Tensor, key: Tensor, value: Tensor, pattern: Pattern) -> Tensor:
    """A tile of queries meets only the keys within its reach, so no mask or score is large."""
    outputs, start = [], key.shape[2] - query.shape[2]
    for tile in query.split(TILE, 2):
        first = max(start - pattern.window + 1, 0) if pattern.window else 0
        near = slice(first, start + tile.shape[2] if pattern.causal else None)
        given = (tile, key[:, :, near], value[:, :, near], start - first, pattern)
        # Capped scores have no fused kernel, and are computed again instead of being kept.
        again = pattern.cap and tile.requires_grad
        outputs.append(checkpoint(_tile, *given, use_reentrant=False) if again else _tile(*given))
        start += tile.shape[2]
    return torch.cat(outputs, 2)


def _tile(query: Tensor, key: Tensor, value: Tensor, start: int, pattern: Pattern) -> Tensor:
    """The first query stands at the key `start`."""
    mask = query.new_ones(query.shape[2], key.shape[2], dtype=torch.bool)
    mask = mask.tril(start) if pattern.causal else mask
    mask = mask.triu(start - pattern.window + 1) if pattern.window else mask
    scale = pattern.scale or query.shape[-1] ** -0.5
    if not pattern.cap:
        return nn.functional.scaled_dot_product_attention(query, key, value, mask, scale=scale)
    scores = ((query @ key.mT).float() * (scale / pattern.cap)).tanh() * pattern.cap
    return scores.masked_fill(~mask, -torch.inf).softmax(-1).to(value.dtype) @ value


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
    windows, pattern = Spans(cu_seq_lens_q, int(max_length_q)), Pattern(False, scaling)
    query, key, value = tokens_first(query, key, value)
    return attend_in_spans(query, key, value, windows, windows, pattern)[None], None


AttentionInterface.register(WINDOWS, _in_windows)
