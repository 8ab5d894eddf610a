"""Qwen4's n-gram embeddings over packed trees: a token's n-grams follow its own path.

They are looked up before the first layer, since a sharded table needs the host to direct it.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn.functional import conv1d, pad, silu

from rlvlm.models.forward.sharing.orders import for_convolution
from rlvlm.models.forward.sharing.recurrent import gathered
from rlvlm.models.forward.sharing.trees import PackedTrees


@dataclass
class LookedUp:
    """It goes to the layers in place of the ids."""

    #: (1, this rank's tokens, width), by the number of the layer.
    embeddings: dict[int, Tensor]
    trees: PackedTrees


def ngram_layers(model: nn.Module) -> list[Any]:
    return [layer for layer in model.modules() if type(layer).__name__ == "Qwen4ExpTextPLELayer"]


def patch_ngram_layers(model: nn.Module) -> None:
    for layer in ngram_layers(model):
        layer.forward = partial(_forward, layer)


def look_up(layers: list[Any], ids: Tensor, trees: PackedTrees) -> LookedUp:
    """`ids` are (1, this rank's tokens)."""
    ids, embeddings = trees.split.all_tokens(ids[0]), {}
    for layer in layers:
        ngrams = layer.ple_embedding
        # Each run stands behind the ids that it follows, and a root behind ends of text.
        fed, kept = trees.once(for_convolution, ngrams.context_len, ids.device)
        in_order = pad(ids, (1, 0), value=ngrams.eos_token_id)[fed]
        found = ngrams(in_order[None], None)
        embeddings[layer.layer_idx] = found.index_select(1, trees.split.of_own_tokens(kept))
    return LookedUp(embeddings, trees)


def _forward(
    layer: Any, hidden: Tensor, ngrams: Tensor | LookedUp, *given: Any, **named: Any
) -> Tensor:
    """Each residual stream takes the n-grams' value, as far as it agrees with their key."""
    if not isinstance(ngrams, LookedUp):
        return type(layer).forward(layer, hidden, ngrams, *given, **named)
    embeddings, streams = ngrams.embeddings[layer.layer_idx], (layer.hc_count, -1)
    products = layer.norm_key(layer.key_proj(embeddings)) * layer.norm_query(hidden)
    agreement = products.unflatten(-1, streams).sum(-1, keepdim=True) / layer.hidden_size**0.5
    gate = (agreement.abs().clamp_min(1e-6).sqrt() * agreement.sign()).sigmoid()
    values = (gate * layer.value_proj(embeddings)[:, :, None]).flatten(2)
    return values + silu(_convolved(layer, layer.norm_conv(values)[0], ngrams.trees))


def _convolved(layer: Any, values: Tensor, trees: PackedTrees) -> Tensor:
    """Causal, depthwise and dilated, of (tokens, channels)."""
    split, reach = trees.split, layer.short_conv_state_len
    fed, kept = trees.once(for_convolution, reach, values.device)
    row = gathered(split.own_heads(values), fed).T[None]
    weight = split.of_own_heads(layer.conv1d.weight)
    output = conv1d(row, weight, dilation=layer.conv1d.dilation, groups=len(weight))
    return split.own_tokens(output[0].T.index_select(0, kept - reach))
