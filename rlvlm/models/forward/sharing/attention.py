"""Attention over packed trees, in which each token attends to its own path and nothing else."""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from rlvlm.models.forward.sharing.cpu_attention import attend_in_blocks, blocks_of
from rlvlm.models.forward.sharing.trees import PackedTrees, Visibility
from rlvlm.models.forward.sharing.varlen import Pattern, attend_in_spans, tokens_first

SHARED_PREFIX = "rlvlm_shared_prefix"


class NotShareable(Exception):
    """The model asks for attention that this module doesn't implement."""


def shared_prefix_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    trees: PackedTrees,
    scale: float | None,
    window: int | None = None,
    cap: float | None = None,
) -> Tensor:
    """Takes and gives (tokens, heads, head size); key and value may have fewer heads."""
    query, key, value = map(trees.split.own_heads, (query, key, value))
    pattern = Pattern(True, scale, window if window and window < trees.longest else None, cap)
    if has_block_kernel(query, value) and not (pattern.window or cap):
        output = attend_in_blocks(query, key, value, trees.once(blocks_of), scale)
    else:
        output = attend_to_visible(query, key, value, trees.causal, pattern)
    if (images := trees.two_way.get(window)) is not None:
        both_ways = attend_to_visible(query, key, value, images, pattern._replace(causal=False))
        output = output.index_copy(0, images.queries, both_ways)  # type: ignore[arg-type]
    return trees.split.own_tokens(output)


def has_block_kernel(query: Tensor, value: Tensor) -> bool:
    return query.is_cpu and query.shape[-1] == value.shape[-1]


def attend_to_visible(
    query: Tensor, key: Tensor, value: Tensor, visible: Visibility, pattern: Pattern
) -> Tensor:
    """Gives each span a copy of the keys that it sees, such as its prompt's."""
    if visible.queries is not None:
        query = query[visible.queries]
    if visible.keys is not None:
        key, value = key[visible.keys], value[visible.keys]
    return attend_in_spans(query, key, value, visible.asking, visible.seen, pattern)


def _for_transformers(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    packed_trees: PackedTrees | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    extras = [key for key in ("s_aux", "position_bias") if kwargs.get(key) is not None]
    if packed_trees is None or attention_mask is not None or extras:
        raise NotShareable(f"its attention uses {extras[0] if extras else 'a mask of its own'}")
    may_hide_one = packed_trees.is_untested_family and "sliding_window" not in kwargs
    if may_hide_one and _has_window(module, packed_trees.longest):
        raise NotShareable("its sliding window is only in its mask")
    query, key, value = tokens_first(query, key, value)
    limits = kwargs.get("sliding_window"), kwargs.get("softcap")
    return shared_prefix_attention(query, key, value, packed_trees, scaling, *limits)[None], None


def _has_window(module: Any, longest: int) -> bool:
    config = getattr(module, "config", None)
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    return slides and 0 < (getattr(config, "sliding_window", None) or 0) < longest


AttentionInterface.register(SHARED_PREFIX, _for_transformers)
