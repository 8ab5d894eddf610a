"""Qwen3.5's gated delta layers over packed groups: each episode starts from its prompt's state.

That state is the convolution's last inputs and the delta rule's matrix. A prompt starts from zeros.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib import import_module
from inspect import unwrap
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, softplus
from torch.nn.utils.rnn import pad_sequence
from transformers.activations import ACT2FN

from rlvlm.models.sharing.groups import PackedGroups, tokens_of
from rlvlm.models.sharing.varlen import Spans

#: The layers that `_in_groups` computes.
DELTA_LAYERS = ("Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet")
#: transformers' delta rule loops over chunks of tokens. A GPU waits for that loop, so in bf16,
#: whose rounding hides that of longer chunks, it takes those.
CHUNK, GPU_CHUNK = 64, 256
#: The chunks in one call, whose backward pass is quadratic in them.
STRETCH = 8

#: One sequence's query, key, value, decay and beta, each (tokens, heads, ...).
Inputs = Sequence[Tensor]


def delta_layers(model: nn.Module) -> list[Any]:
    return [layer for layer in model.modules() if type(layer).__name__ in DELTA_LAYERS]


def take_packed_groups(model: nn.Module) -> None:
    for layer in delta_layers(model):
        layer.forward = partial(_in_groups, layer)


def _in_groups(
    layer: Any, hidden_states: Tensor, packed_groups: PackedGroups | None = None, **others: Any
) -> Tensor:
    if (groups := packed_groups) is None:
        return type(layer).forward(layer, hidden_states, **others)
    hidden, split, sizes = hidden_states[0], groups.split, [layer.key_dim] * 2 + [layer.value_dim]
    mixed = torch.cat([*map(split.own_heads, layer.in_proj_qkv(hidden).split(sizes, 1))], 1)
    weights = [*map(split.of_own_heads, layer.conv1d.weight[:, 0].split(sizes))]
    mixed = ACT2FN[layer.activation](shared_convolution(mixed, torch.cat(weights), groups))
    query, key, value = mixed.split([*map(len, weights)], 1)
    query, key = (part.unflatten(1, (-1, layer.head_k_dim)) for part in (query, key))
    value = value.unflatten(1, (-1, layer.head_v_dim))
    beta = split.own_heads(layer.in_proj_b(hidden).sigmoid())
    rate = softplus(layer.in_proj_a(hidden).float() + layer.dt_bias)
    decay = split.own_heads(-layer.A_log.float().exp() * rate)
    output = split.own_tokens(shared_delta_rule(query, key, value, decay, beta, groups))
    gate = layer.in_proj_z(hidden).view_as(output)
    return layer.out_proj(layer.norm(output, gate).flatten(1))[None]


@torch.compiler.disable
def shared_convolution(x: Tensor, weight: Tensor, groups: PackedGroups) -> Tensor:
    """Causal and depthwise, of x (tokens, channels) by weight (channels, kernel)."""
    if (reach := weight.shape[1] - 1) not in groups.spacings:
        groups.spacings[reach] = [own.to(x.device) for own in _spacing(groups.lengths, reach)]
    fed, kept = groups.spacings[reach]
    spaced = pad(x, (0, 0, 1, 0)).index_select(0, fed)
    convolve = _kernel("causal_conv1d_fn", is_fused(x, "causal_conv1d"))
    return convolve(spaced.T[None], weight, None)[0].T.index_select(0, kept)


def _spacing(lengths: list[list[int]], reach: int) -> tuple[Tensor, Tensor]:
    """One plain convolution serves all, once each part stands behind the inputs that it follows.

    Gives the tokens to feed it, from 1 and with 0 for zeros, and the places of the wanted outputs.
    """
    fed = []
    for prompt, *completions in tokens_of(lengths):
        fed.append(led := pad(prompt + 1, (reach, 0)))
        fed += [torch.cat([led[len(prompt) :], own + 1]) for own in completions]
    kept = torch.cat([torch.arange(len(part)) >= reach for part in fed])
    return torch.cat(fed), kept.nonzero()[:, 0]


@torch.compiler.disable
def shared_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, groups: PackedGroups
) -> Tensor:
    """All are (tokens, heads, ...). Query and key may have fewer heads, and get normalised."""
    if (repeats := value.shape[1] // key.shape[1]) > 1:
        query, key = query.repeat_interleave(repeats, 1), key.repeat_interleave(repeats, 1)
    lengths = [length for group in groups.lengths for length in group]
    parts = zip(*(part.split(lengths) for part in (query, key, value, decay, beta)), strict=True)
    by_group = [[next(parts) for _ in group] for group in groups.lengths]
    run = _end_to_end if is_fused(value, "fla.ops.gated_delta_rule") else _side_by_side
    prompts, states = run([group[0] for group in by_group], None)
    later = [(own, states[index]) for index, group in enumerate(by_group) for own in group[1:]]
    episodes = iter(run(*zip(*later, strict=True))[0] if later else ())
    outputs = []
    for prompt, group in zip(prompts, by_group, strict=True):
        outputs += [prompt, *(next(episodes) for _ in group[1:])]
    return torch.cat(outputs)


def is_fused(values: Tensor, package: str) -> bool:
    return _in_bf16_on_a_gpu(values) and _imports(package)


def _in_bf16_on_a_gpu(values: Tensor) -> bool:
    return values.is_cuda and values.dtype == torch.bfloat16


def _end_to_end(
    sequences: Sequence[Inputs], states: Sequence[Tensor] | None
) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    """Each sequence's output and last state, from flash-linear-attention's kernel."""
    lengths = [len(own[0]) for own in sequences]
    inputs = [torch.cat(parts)[None] for parts in zip(*sequences, strict=True)]
    offsets = Spans.of(lengths, inputs[0].device).offsets.long()
    output, last = _delta_rule(True, inputs, states and torch.stack([*states]), cu_seqlens=offsets)
    return output[0].split(lengths), last.unbind()


def _side_by_side(
    sequences: Sequence[Inputs], states: Sequence[Tensor] | None
) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    """The same in plain torch, which takes only a batch. Padding with zeros changes no state."""
    chunk = GPU_CHUNK if _in_bf16_on_a_gpu(sequences[0][0]) else CHUNK
    stretches = [
        [*zip(*(part.split(STRETCH * chunk) for part in own), strict=True)] for own in sequences
    ]
    outputs: list[list[Tensor]] = [[] for _ in sequences]
    last = dict(enumerate(states or ()))
    for step in range(max(map(len, stretches))):
        going = {index: own[step] for index, own in enumerate(stretches) if step < len(own)}
        inputs = [pad_sequence([*parts], True) for parts in zip(*going.values(), strict=True)]
        start = torch.stack([last[index] for index in going]) if last else None
        found = _delta_rule(False, inputs, start, chunk_size=min(inputs[0].shape[1], chunk))
        for (index, own), output, state in zip(going.items(), *found, strict=True):
            outputs[index].append(output[: len(own[0])])
            last[index] = state
    return [torch.cat(own) for own in outputs], [last[index] for index in range(len(sequences))]


def _delta_rule(fused: bool, inputs: Inputs, start: Any, **options: Any) -> tuple[Tensor, Tensor]:
    options |= {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
    return _kernel("torch_chunk_gated_delta_rule", fused)(*inputs, initial_state=start, **options)


def _kernel(name: str, fused: bool) -> Callable[..., Any]:
    """transformers wraps its own function in a call of the fused one, even on a CPU."""
    from transformers.models.qwen3_5 import modeling_qwen3_5

    return getattr(modeling_qwen3_5, name) if fused else unwrap(getattr(modeling_qwen3_5, name))


@cache
def _imports(package: str) -> bool:
    """Where that fails in any way, transformers keeps its own function."""
    try:
        return bool(import_module(package))
    except Exception:
        return False
