"""Qwen's gated delta layers over packed trees: each run starts from its parent's state.

That state is the convolution's last inputs and the delta rule's matrix. A root starts from zeros.
"""

from collections.abc import Callable, Iterator
from functools import cache, partial
from importlib import import_module
from inspect import unwrap
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus
from transformers.activations import ACT2FN

from rlvlm.models.forward.sharing.orders import Call, for_convolution, for_delta_rule
from rlvlm.models.forward.sharing.trees import PackedTrees

#: The layers that `_in_trees` computes.
DELTA_LAYERS = ("Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet", "Qwen4ExpTextGatedDeltaNet")
#: transformers' delta rule loops over chunks of tokens. A GPU waits for that loop, so in bf16,
#: whose rounding hides that of longer chunks, it takes those.
CHUNK, GPU_CHUNK = 64, 256
#: The chunks in one call, whose backward pass is quadratic in them.
STRETCH = 8
DELTA_KERNELS = "fla.ops.gated_delta_rule"


def delta_layers(model: nn.Module) -> list[Any]:
    return [layer for layer in model.modules() if type(layer).__name__ in DELTA_LAYERS]


def missing_kernels(model: nn.Module, device: torch.device, dtype: torch.dtype) -> list[str]:
    """A note for the user, if the model would be faster with a package that can't be imported."""
    could_fuse = device.type == "cuda" and dtype == torch.bfloat16 and delta_layers(model)
    if not could_fuse or _imports(DELTA_KERNELS):
        return []
    return [
        "flash-linear-attention can't be imported, so this model's recurrent layers run in a slow "
        "loop. In rlvlm's checkout, run `pip install '.[recurrent]'` on every node."
    ]


def patch_recurrent_layers(model: nn.Module) -> None:
    for layer in delta_layers(model):
        layer.forward = partial(_in_trees, layer)


def _in_trees(
    layer: Any, hidden_states: Tensor, packed_trees: PackedTrees | None = None, **others: Any
) -> Tensor:
    if (trees := packed_trees) is None:
        return type(layer).forward(layer, hidden_states, **others)
    hidden, split, sizes = hidden_states[0], trees.split, [layer.key_dim] * 2 + [layer.value_dim]
    mixed = torch.cat([*map(split.own_heads, layer.in_proj_qkv(hidden).split(sizes, 1))], 1)
    weights = [*map(split.of_own_heads, layer.conv1d.weight[:, 0].split(sizes))]
    mixed = ACT2FN[layer.activation](shared_convolution(mixed, torch.cat(weights), trees))
    query, key, value = mixed.split([*map(len, weights)], 1)
    query, key = (part.unflatten(1, (-1, layer.head_k_dim)) for part in (query, key))
    value = value.unflatten(1, (-1, layer.head_v_dim))
    beta = split.own_heads(layer.in_proj_b(hidden).sigmoid())
    rate = softplus(layer.in_proj_a(hidden).float() + layer.dt_bias)
    decay = split.own_heads(-layer.A_log.float().exp() * rate)
    output = split.own_tokens(shared_delta_rule(query, key, value, decay, beta, trees))
    gate = layer.in_proj_z(hidden).view_as(output)
    return layer.out_proj(layer.norm(output, gate).flatten(1))[None]


@torch.compiler.disable
def shared_convolution(x: Tensor, weight: Tensor, trees: PackedTrees) -> Tensor:
    """Causal and depthwise, of x (tokens, channels) by weight (channels, kernel)."""
    fed, kept = trees.once(for_convolution, weight.shape[1] - 1, x.device)
    convolve = _kernel("causal_conv1d_fn", is_fused(x, "causal_conv1d"))
    return convolve(gathered(x, fed).T[None], weight, None)[0].T.index_select(0, kept)


@torch.compiler.disable
def shared_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, trees: PackedTrees
) -> Tensor:
    """All are (tokens, heads, ...). Query and key may have fewer heads, and get normalised."""
    fused = is_fused(value, DELTA_KERNELS)
    chunk = None if fused else GPU_CHUNK if _in_bf16_on_a_gpu(value) else CHUNK
    order = trees.once(for_delta_rule, chunk and chunk * STRETCH, value.device)
    parts = [gathered(part, order.fed) for part in (query, key, value, decay, beta)]
    if (repeats := value.shape[1] // key.shape[1]) > 1:
        parts[:2] = (part.repeat_interleave(repeats, 1) for part in parts[:2])
    sizes = [call.shape.numel() for level in order.levels for call in level.calls]
    inputs = zip(*(part.split(sizes) for part in parts), strict=True)
    outputs: list[Tensor] = []
    states: Any = None
    for calls, parents in order.levels:
        states = None if parents is None else states.index_select(0, parents)
        of_level, states = _run(calls, inputs, states, chunk)
        outputs += of_level
    return torch.cat(outputs).index_select(0, order.kept)


def is_fused(values: Tensor, package: str) -> bool:
    return _in_bf16_on_a_gpu(values) and _imports(package)


def _in_bf16_on_a_gpu(values: Tensor) -> bool:
    return values.is_cuda and values.dtype == torch.bfloat16


def gathered(values: Tensor, fed: Tensor) -> Tensor:
    """In an order from `orders`."""
    return torch.cat([values.new_zeros(1, *values.shape[1:]), values]).index_select(0, fed)


def _run(
    calls: list[Call], inputs: Iterator[tuple[Tensor, ...]], states: Any, chunk: int | None
) -> tuple[list[Tensor], Tensor]:
    """Each call's output, and each sequence's last state. With no `chunk`, the kernel is fused."""
    rule, outputs, ended = _kernel("torch_chunk_gated_delta_rule", not chunk), [], []
    for call in calls:
        if states is not None and call.sequences < len(states):
            states, done = states.split([call.sequences, len(states) - call.sequences])
            ended.append(done)
        layout_options: dict[str, Any] = {"cu_seqlens": call.offsets, "chunk_indices": call.chunks}
        if chunk:
            layout_options = {"chunk_size": min(call.shape[1], chunk)}
        output, states = rule(
            *(part.unflatten(0, call.shape) for part in next(inputs)),
            initial_state=states,
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
            **layout_options,
        )
        outputs.append(output.flatten(0, 1))
    return outputs, torch.cat([states, *reversed(ended)]) if ended else states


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
