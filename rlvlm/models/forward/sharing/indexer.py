"""Qwen4's indexer, which picks the keys that each query attends to.

A sequence is cut into blocks of `compress_ratio` tokens. A query sees the `block_topk` whole blocks
before it that score highest, and the tokens after the last whole block. It has no gradient.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from rlvlm.compat.torch import top_of_leading


class Index(NamedTuple):
    """What the indexer knows of each token."""

    #: (..., tokens, heads, size).
    queries: Tensor
    #: (..., tokens, width): a key, and the cosines and sines of its position. A block's keys are
    #: averaged first, and then turned by its first token's position.
    keys: Tensor


@torch.no_grad()
def index_of(indexer: Any, hidden: Tensor, cos: Tensor, sin: Tensor) -> Index:
    """Takes (..., tokens, width)."""
    heads = indexer.index_qk_proj(hidden).unflatten(-1, (-1, indexer.index_head_dim))
    queries = rotated(indexer.q_layernorm(heads[..., :-1, :]), cos[..., None, :], sin[..., None, :])
    return Index(queries, torch.cat([heads[..., -1, :], cos, sin], -1))


def rotated(values: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The rotary embedding, of as many leading channels as `cos` has."""
    turned, rest = values.tensor_split([cos.shape[-1]], -1)
    first, second = turned.chunk(2, -1)
    return torch.cat([turned * cos + torch.cat([-second, first], -1) * sin, rest], -1)


def dense_length(indexer: Any) -> int:
    """The most tokens in a sequence whose every query sees all that is before it."""
    return (indexer.block_topk + 1) * indexer.compress_ratio - 1


@torch.no_grad()
def block_keys(indexer: Any, keys: Tensor) -> Tensor:
    """(..., whole blocks, size) in fp32, from the `Index.keys` of a sequence."""
    ratio, size = indexer.compress_ratio, indexer.index_head_dim
    count = keys.shape[-2] // ratio
    blocks = keys[..., : count * ratio, :].unflatten(-2, (count, ratio))
    means = blocks[..., :size].float().mean(-2).to(keys.dtype)
    return rotated(indexer.k_layernorm(means), *blocks[..., 0, size:].chunk(2, -1)).float()


@torch.no_grad()
def block_scores(queries: Tensor, blocks: Tensor) -> Tensor:
    """(queries, blocks). `blocks` may also have a leading axis, with each query's own."""
    return (queries.float() @ blocks.mT).relu_().sum(-2) / queries.shape[-1] ** 0.5


def chosen_blocks(indexer: Any, scores: Tensor, lengths: Tensor) -> Tensor:
    """(queries, `block_topk`). `lengths` has the tokens up to each query, over `dense_length`."""
    return top_of_leading(scores, lengths // indexer.compress_ratio, indexer.block_topk).int()


def visible_keys(chosen: Tensor, lengths: Tensor, ratio: int, keys: int) -> Tensor:
    """(queries, keys): whether each query sees each of the sequence's first so many keys."""
    in_chosen = torch.zeros(len(chosen), keys // ratio, dtype=torch.bool, device=chosen.device)
    in_chosen = in_chosen.scatter_(1, chosen.long(), True).repeat_interleave(ratio, 1)
    places, ends = torch.arange(keys, device=chosen.device), lengths[:, None]
    in_tail = (places >= ends - ends % ratio) & (places < ends)
    return pad(in_chosen, (0, keys % ratio)) | in_tail
