"""Attention over `[prompt | completion 1 | ... | completion n]`, at a cost linear in n."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from rlvlm.models.cpu_attention import attend_in_blocks

SHARED_PREFIX = "rlvlm_shared_prefix"


class NotShareable(Exception):
    """The model asks for attention that this module doesn't implement."""


@dataclass(frozen=True)
class PackedGroup:
    """The token counts of a group's prompt and completions, and indices for padding the latter."""

    prompt: int
    lengths: list[int]
    #: (n, longest): indices into the completions' tokens. Padding repeats index 0.
    padded: Tensor
    #: (completion tokens,): indices into the flattened `padded`.
    unpadded: Tensor

    @classmethod
    def of(cls, prompt: int, lengths: list[int], device: torch.device) -> "PackedGroup":
        fed = [length for length in lengths if length]
        real = torch.arange(max(lengths)) < torch.tensor(fed, dtype=torch.long)[:, None]
        padded = (real.flatten().cumsum(0) - 1).view(real.shape) * real
        return cls(prompt, fed, padded.to(device), real.flatten().nonzero().flatten().to(device))


def shared_prefix_attention(
    query: Tensor, key: Tensor, value: Tensor, groups: list[PackedGroup], scale: float | None
) -> Tensor:
    """Takes and gives (tokens, heads, head size); key and value may have fewer heads."""
    if query.is_cpu and query.shape[-1] == value.shape[-1]:
        lengths = [[group.prompt, *group.lengths] for group in groups]
        return attend_in_blocks(query, key, value, lengths, scale)
    return attend_in_batches(query, key, value, groups, scale)


def attend_in_batches(
    query: Tensor, key: Tensor, value: Tensor, groups: list[PackedGroup], scale: float | None
) -> Tensor:
    """Makes two SDPA calls per group: one for the prompt, and one for the padded completions."""
    if (repeats := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
    # Split once instead of slicing, since each slice's backward would allocate a full-size tensor.
    sizes = [size for group in groups for size in (group.prompt, len(group.unpadded))]
    pieces = zip(query.split(sizes), key.split(sizes), value.split(sizes), strict=True)
    outputs = []
    for group in groups:
        prompt, own = next(pieces), next(pieces)
        outputs.append(_attend(prompt[0][None], prompt[1][None], prompt[2][None], scale)[0])
        if len(group.unpadded):
            queries, keys, values = (part[group.padded] for part in own)
            count = len(group.padded)
            keys = torch.cat([prompt[1].expand(count, -1, -1, -1), keys], 1)
            values = torch.cat([prompt[2].expand(count, -1, -1, -1), values], 1)
            outputs.append(_attend(queries, keys, values, scale).flatten(0, 1)[group.unpadded])
    return torch.cat(outputs)


def _attend(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    """Causal attention on (batch, tokens, heads, size), with the queries at the end of the keys."""
    queries, keys = query.shape[1], key.shape[1]
    # CUDA's fused kernels apply this shifted diagonal without building a mask.
    mask = causal_lower_right(queries, keys) if queries < keys else None
    query, key, value = (part.transpose(1, 2) for part in (query, key, value))
    output = scaled_dot_product_attention(
        query, key, value, mask, is_causal=mask is None, scale=scale
    )
    return output.transpose(1, 2)


def _for_transformers(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    packed_groups: list[PackedGroup] | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    extras = [key for key in ("softcap", "s_aux", "position_bias") if kwargs.get(key) is not None]
    if packed_groups is None or attention_mask is not None or extras:
        raise NotShareable(f"its attention uses {extras[0] if extras else 'a mask of its own'}")
    query, key, value = (part[0].transpose(0, 1) for part in (query, key, value))
    return shared_prefix_attention(query, key, value, packed_groups, scaling)[None], None


AttentionInterface.register(SHARED_PREFIX, _for_transformers)
