"""A transformers cache under which requests of any lengths decode a token in one forward pass.

Each request keeps its own keys and attends to them by itself. So nothing is padded or masked, no
key is copied for a step, and a request that joins or leaves moves no other's keys.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, Cache, DynamicLayer

from rlvlm.models.forward.sharing.indexer import (
    Index,
    block_keys,
    block_scores,
    chosen_blocks,
    dense_length,
    visible_keys,
)

BATCHED = "rlvlm_batched_decoding"
STATES = ("conv_states", "recurrent_states")


class ForkedLayer:
    """One request's keys and values in a layer: its context's once, and then each sequence's.

    They are in fp32, since scores in bf16 would be less exact than those of a fused kernel.
    """

    def __init__(self, layer: Any, tokens: int) -> None:
        """Takes over a prefilled layer, and makes room for so many more tokens."""
        self._layer, self._length = layer, 0
        #: Keys and values, (2, heads, tokens, head size).
        self.context = torch.cat([layer.keys, layer.values]).float()
        #: The same, (2, heads, sequences, tokens, head size). A step writes into it in place.
        self.sampled = self.context.new_empty(
            2, layer.keys.shape[1], 1, tokens, layer.keys.shape[3]
        )
        layer.keys = layer.values = None

    @property
    def sequences(self) -> int:
        return self.sampled.shape[2]

    def reorder_cache(self, rows: Tensor) -> None:
        written = self.sampled[:, :, rows, : self._length]
        self.sampled = written.new_empty(*written.shape[:3], *self.sampled.shape[3:])
        self.sampled[:, :, :, : self._length] = written

    def append(self, token: Tensor) -> None:
        """`token` is (2, heads, sequences, head size)."""
        self.sampled[:, :, :, self._length] = token
        self._length += 1

    def attend(self, query: Tensor, cap: float | None, visible: Tensor | None = None) -> Tensor:
        """Takes, already scaled, and gives (key heads, sequences, queries for each, head size).

        `visible` (sequences, keys) marks the keys that each sees, if not all.
        """
        context, completions = self.context, self.sampled[:, :, :, : self._length]
        if self._layer.is_sliding:
            completions = completions[:, :, :, -self._layer.sliding_window :]
            hidden = context.shape[2] + completions.shape[3] - self._layer.sliding_window
            context = context[:, :, max(hidden, 0) :]
        # All sequences' queries are rows of one product, so the context is read once.
        shared = torch.bmm(query.flatten(1, 2), context[0].mT).unflatten(1, query.shape[1:3])
        scores = torch.cat([shared, query @ completions[0].mT], -1)
        if cap:
            scores = (scores / cap).tanh() * cap
        if visible is not None:
            scores.masked_fill_(~visible[:, None], -torch.inf)
        of_context, of_completions = scores.softmax(-1).tensor_split([context.shape[2]], -1)
        return (
            torch.bmm(of_context.flatten(1, 2), context[1]).view(query.shape)
            + of_completions @ completions[1]
        )

    def unforked(self) -> Any:
        """The layer that it took over, with the first sequence's tokens added."""
        layer = self._layer
        layer.keys, layer.values = self.context[:, None].to(layer.dtype)
        layer.update(*self.sampled[:, None, :, 0, : self._length].to(layer.dtype))
        return layer


class IndexedLayer(ForkedLayer):
    """Also has the keys of Qwen4's indexer."""

    def __init__(self, layer: Any, tokens: int) -> None:
        super().__init__(layer, tokens)
        #: (sequences, tokens, width), of the sampled tokens.
        self.index_keys = layer.indexer_keys[:, :0]
        self._context_blocks: Tensor | None = None

    def reorder_cache(self, rows: Tensor) -> None:
        super().reorder_cache(rows)
        self.index_keys = self.index_keys[rows]

    def pick_keys(self, indexer: Any, index: Index) -> Tensor | None:
        """Takes each sequence's new token, and gives the `visible` for `attend`."""
        self.index_keys = torch.cat([self.index_keys, index.keys], 1)
        context, ratio = self._layer.indexer_keys[0], indexer.compress_ratio
        if (length := len(context) + self.index_keys.shape[1]) <= dense_length(indexer):
            return None
        if self._context_blocks is None:
            self._context_blocks = block_keys(indexer, context)
        rest = context[len(context) // ratio * ratio :].expand(self.sequences, -1, -1)
        blocks = self._context_blocks, block_keys(indexer, torch.cat([rest, self.index_keys], 1))
        scores = torch.cat([block_scores(index.queries[:, 0], part) for part in blocks], 1)
        lengths = torch.full((self.sequences,), length, device=scores.device)
        return visible_keys(chosen_blocks(indexer, scores, lengths), lengths, ratio, length)

    def unforked(self) -> Any:
        self._layer.update_indexer(self.index_keys[:1])
        return super().unforked()


def fork(cache: Any, tokens: int) -> None:
    """Makes a prefilled cache ready for `batched`. Its `reorder_cache` still picks sequences."""
    for number, layer in enumerate(cache.layers):
        if isinstance(layer, DynamicLayer):
            kind = IndexedLayer if hasattr(layer, "indexer_keys") else ForkedLayer
            cache.layers[number] = kind(layer, tokens)


def unfork(cache: Any) -> None:
    """Makes its first sequence a plain cache again, which holds no view of a batch."""
    for number, layer in enumerate(cache.layers):
        if isinstance(layer, ForkedLayer):
            cache.layers[number] = layer.unforked()
        else:
            layer.reorder_cache(torch.tensor([0]))


def batched(caches: Sequence[Any]) -> Cache:
    """Their sequences in order. It serves until one of the caches is reordered."""
    layers: list[Any] = [
        _BatchedLayer(parts) if isinstance(parts[0], ForkedLayer) else _batched_states(parts)
        for parts in zip(*(cache.layers for cache in caches), strict=True)
    ]
    return Cache(layers)


@contextmanager
def attending_by_request(model: Any) -> Iterator[None]:
    """For a forward pass on a `batched` cache."""
    config = model.get_decoder().config
    usual, config._attn_implementation = config._attn_implementation, BATCHED
    try:
        yield
    finally:
        config._attn_implementation = usual


def _batched_states(layers: Sequence[Any]) -> Any:
    """A recurrent layer updates its states in place, so each request keeps a view of its rows."""
    whole = copy(layers[0])
    for name in STATES:
        vars(whole)[name] = dict(getattr(whole, name))
        for number in (n for n, state in getattr(layers[0], name).items() if state is not None):
            parts = [getattr(layer, name)[number] for layer in layers]
            getattr(whole, name)[number] = states = torch.cat(parts)
            for layer, rows in zip(layers, states.split([*map(len, parts)]), strict=True):
                getattr(layer, name)[number] = rows
    return whole


class _BatchedLayer(DynamicLayer):
    """It stands in for its keys and values, and so reaches each layer that attends to them."""

    def __init__(self, parts: Sequence[Any]) -> None:
        super().__init__()
        self.parts, self.sizes = parts, [part.sequences for part in parts]

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        tokens = torch.stack([keys, values])[:, :, :, 0].transpose(1, 2)
        for part, token in zip(self.parts, tokens.split(self.sizes, 2), strict=True):
            part.append(token)
        return self, self

    def decode_indexed(
        self, layer: Any, query: Tensor, key: Tensor, value: Tensor, index: Index
    ) -> Tensor:
        """Takes and gives (sequences, 1, heads, head size)."""
        self.update(key.transpose(1, 2), value.transpose(1, 2))
        each = zip(self.parts, *(values.split(self.sizes) for values in index), strict=True)
        visible = [part.pick_keys(layer.indexer, Index(*new)) for part, *new in each]
        query = query.transpose(1, 2)
        return _attend(layer, query, self, scaling=layer.scaling, visible=visible)[0]

    def to(self, device: torch.device) -> "_BatchedLayer":
        """Gemma 4 calls this on the keys that a layer takes from an earlier one."""
        return self


def _attend(
    module: torch.nn.Module,
    query: Tensor,
    layer: _BatchedLayer,
    *unused: Any,
    scaling: float,
    softcap: float | None = None,
    visible: Sequence[Tensor | None] | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Takes (sequences, heads, 1, head size), and gives (sequences, 1, heads, head size)."""
    key_heads = layer.parts[0].context.shape[1]
    grouped = (query[:, :, 0].float() * scaling).unflatten(1, (key_heads, -1)).transpose(0, 1)
    masks = visible or [None] * len(layer.parts)
    each = zip(layer.parts, grouped.split(layer.sizes, 1), masks, strict=True)
    output = torch.cat([part.attend(q.contiguous(), softcap, mask) for part, q, mask in each], 1)
    return output.transpose(0, 1).flatten(1, 2)[:, None].to(query.dtype).contiguous(), None


AttentionInterface.register(BATCHED, _attend)
