"""Qwen4's attention, over packed trees or after a cache, with the keys that its indexer picks.

Queries near a root see their whole path, and need no mask. The others go a tile at a time. Only
their chosen blocks are kept for the backward pass, so memory grows linearly with the length.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rlvlm.compat.torch import with_strides_for_every_query
from rlvlm.models.forward.sharing.attention import attend_to_visible, shared_prefix_attention
from rlvlm.models.forward.sharing.indexer import (
    Index,
    block_keys,
    block_scores,
    chosen_blocks,
    dense_length,
    index_of,
    rotated,
    visible_keys,
)
from rlvlm.models.forward.sharing.trees import PackedTrees, Run, Visibility, leaf_paths
from rlvlm.models.forward.sharing.varlen import TILE, Pattern, Spans
from rlvlm.to_device import to_device


class Paths(NamedTuple):
    """Each sequence's queries, in those that see all keys before them and those that don't."""

    dense: Visibility | None
    #: The queries past that, and for each sequence that has some, their count and its keys.
    queries: Tensor
    counts: list[int]
    keys: Sequence[Tensor]
    #: Each query's place among the dense ones and then the others.
    order: Tensor

    @classmethod
    def of(
        cls, sequences: Sequence[tuple[int, Tensor]], dense: int, device: torch.device
    ) -> "Paths":
        """From each sequence's count of queries and its keys, of which those are the last."""
        cached = max(int(keys[-1]) + 1 for _, keys in sequences) - sum(n for n, _ in sequences)
        near = [(keys[len(keys) - count : dense], keys[:dense]) for count, keys in sequences]
        far = [(keys[max(len(keys) - count, dense) :], keys) for count, keys in sequences]
        near, far = ([pair for pair in pairs if len(pair[0])] for pairs in (near, far))
        asked = torch.cat([queries for queries, _ in near + far]) - cached
        counts, visibility = [len(queries) for queries, _ in far], None
        first, rest = to_device(asked, device).tensor_split([len(asked) - sum(counts)])
        if near:
            asking, seen = (
                Spans.of([*map(len, spans)], device) for spans in zip(*near, strict=True)
            )
            near_keys = to_device(torch.cat([keys for _, keys in near]), device)
            visibility = Visibility(asking, seen, first, near_keys)
        paths = to_device(torch.cat([torch.arange(0), *(keys for _, keys in far)]), device)
        keys = paths.split([len(keys) for _, keys in far]) if far else ()
        return cls(visibility, rest, counts, keys, to_device(asked.argsort(), device))


def indexed_layers(model: nn.Module) -> list[Any]:
    return [layer for layer in model.modules() if type(layer).__name__ == "Qwen4ExpTextAttention"]


def patch_indexed_layers(model: nn.Module) -> None:
    """They then take no mask, unless the input is padded. That is left to transformers."""
    for layer in indexed_layers(model):
        layer.forward = partial(_forward, layer)


def _paths_in(trees: PackedTrees, indexer: Any, device: torch.device) -> Paths | None:
    """None if the indexer would pick every key."""
    dense = dense_length(indexer)
    return trees.once(_paths, dense, device) if trees.longest > dense else None


def _paths(runs: list[Run], dense: int, device: torch.device) -> Paths:
    return Paths.of(leaf_paths(runs), dense, device)


def _forward(
    layer: Any,
    hidden: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: Tensor | None = None,
    past_key_values: Any = None,
    packed_trees: PackedTrees | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if attention_mask is not None:
        given = hidden, position_embeddings, attention_mask, past_key_values
        return type(layer).forward(layer, *given, **others)
    cos, sin = position_embeddings
    query, gate = layer.q_proj(hidden).unflatten(-1, (-1, 2, layer.head_dim)).unbind(-2)
    key, value = (
        p(hidden).unflatten(-1, (-1, layer.head_dim)) for p in (layer.k_proj, layer.v_proj)
    )
    query = rotated(layer.q_norm(query), cos[:, :, None], sin[:, :, None])
    key = rotated(layer.k_norm(key), cos[:, :, None], sin[:, :, None])
    if packed_trees is None:
        index = index_of(layer.indexer, hidden, cos, sin)
        output = _after_cache(layer, query, key, value, index, past_key_values)
    elif paths := _paths_in(packed_trees, layer.indexer, hidden.device):
        split = packed_trees.split
        index = Index(*map(split.all_tokens, index_of(layer.indexer, hidden[0], cos[0], sin[0])))
        heads = (split.own_heads(part[0]) for part in (query, key, value))
        output = split.own_tokens(_attend(layer, paths, index, *heads))[None]
    else:
        output = shared_prefix_attention(query[0], key[0], value[0], packed_trees, layer.scaling)
        output = output[None]
    return layer.o_proj((output * gate.sigmoid()).flatten(2)), None


def _after_cache(
    layer: Any, query: Tensor, key: Tensor, value: Tensor, index: Index, cache: Any
) -> Tensor:
    """Takes and gives (sequences, tokens, heads, head size)."""
    kept = cache.layers[layer.layer_idx]
    if hasattr(kept, "decode_indexed"):  # Several requests, each with keys of its own.
        return kept.decode_indexed(layer, query, key, value, index)
    key, value = (
        p.transpose(1, 2) for p in kept.update(key.transpose(1, 2), value.transpose(1, 2))
    )
    indexes = map(Index, index.queries, kept.update_indexer(index.keys))
    sequence = query.shape[1], torch.arange(key.shape[1])
    paths = Paths.of([sequence], dense_length(layer.indexer), query.device)
    return torch.stack([*map(partial(_attend, layer, paths), indexes, query, key, value)])


def _attend(
    layer: Any, paths: Paths, index: Index, query: Tensor, key: Tensor, value: Tensor
) -> Tensor:
    """Takes and gives (tokens, heads, head size)."""
    indexer, outputs = layer.indexer, []
    if paths.dense:
        outputs.append(
            attend_to_visible(query, key, value, paths.dense, Pattern(True, layer.scaling))
        )
    # Split once instead of slicing, since each slice's backward would allocate a full-size tensor.
    asking = (
        part.index_select(0, paths.queries).split(paths.counts) for part in (query, index.queries)
    )
    for path, queries, index_queries in zip(paths.keys, *asking, strict=False):
        blocks, end = block_keys(indexer, index.keys[path]), len(path) - len(queries)
        for tile, index_tile in zip(queries.split(TILE), index_queries.split(TILE), strict=True):
            end += len(tile)
            lengths = torch.arange(end - len(tile) + 1, end + 1, device=tile.device)
            scores = block_scores(index_tile, blocks[: end // indexer.compress_ratio])
            chosen = chosen_blocks(indexer, scores, lengths)
            given = layer, tile, key, value, path[:end], chosen, lengths
            outputs.append(checkpoint(_tile, *given, use_reentrant=False, preserve_rng_state=False))
    return torch.cat(outputs).index_select(0, paths.order)


def _tile(
    layer: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    path: Tensor,
    chosen: Tensor,
    lengths: Tensor,
) -> Tensor:
    """Its mask, and its copy of the path's keys, are made again in the backward pass."""
    mask = visible_keys(chosen, lengths, layer.indexer.compress_ratio, len(path))
    # A GPU's kernel for masks has no grouped heads, so each key head is a sequence of the batch.
    query = query.unflatten(1, (key.shape[1], -1)).permute(1, 2, 0, 3)
    key, value = (
        part.index_select(0, path).transpose(0, 1)[:, None].expand(-1, query.shape[1], -1, -1)
        for part in (key, value)
    )
    key = with_strides_for_every_query(query, key)
    output = nn.functional.scaled_dot_product_attention(
        query, key, value, mask, scale=layer.scaling
    )
    return output.permute(2, 0, 1, 3).flatten(1, 2)
