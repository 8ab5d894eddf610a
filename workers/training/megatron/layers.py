"""Megatron's layer, with the shared-prefix attention as its core."""

from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from megatron.core.models.backends import get_backend
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.transformer import transformer_block
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_config import TransformerConfig
from megatron.core.transformer.transformer_layer import (
    TransformerLayer,
    get_transformer_layer_offset,
)
from megatron.core.transformer.utils import sharded_state_dict_default
from torch import Tensor, nn
from transformers.models.qwen3_5.modeling_qwen3_5 import apply_rotary_pos_emb

from rlvlm.compat.megatron import local_norm
from rlvlm.models.forward.sharing.attention import shared_prefix_attention
from rlvlm.models.forward.sharing.trees import PackedTrees
from rlvlm.workers.training.engine import TrainingSetup
from rlvlm.workers.training.megatron.experts import GroupedExperts
from rlvlm.workers.training.megatron.families import Architecture
from rlvlm.workers.training.megatron.gated_delta import GatedDelta
from rlvlm.workers.training.megatron.replay import ReplayingLayer, ReplayingRouter, Routes
from rlvlm.workers.training.megatron.weight_map import QK_NORM, QKV_BIAS

#: Megatron and transformers name these alike.
_RECURRENT_SIZES = (
    "linear_num_key_heads",
    "linear_num_value_heads",
    "linear_key_head_dim",
    "linear_value_head_dim",
    "linear_conv_kernel_dim",
)


@dataclass
class Context:
    """A micro-batch's layout, passed as `attention_mask`, which Megatron forwards untouched."""

    trees: PackedTrees
    #: cos and sin, each (1, tokens, how many of a head's first channels are rotated).
    rotary: tuple[Tensor, Tensor]
    #: The tower's features to add to this rank's tokens after each of the first layers.
    deepstack: list[Tensor]
    routes: Routes | None


class CoreAttention(nn.Module):
    """Applies transformers' rotary angles itself, since Megatron's mRoPE is not interleaved."""

    def __init__(self, **unused: Any) -> None:
        super().__init__()

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, context: Context, **_: Any
    ) -> Tensor:
        """Takes (tokens, 1, heads, head size), and gives (tokens, 1, heads × head size)."""
        cos, sin = (angles[0] for angles in context.rotary)
        query, key = apply_rotary_pos_emb(query[:, 0], key[:, 0], cos, sin)
        output = shared_prefix_attention(query, key, value[:, 0], context.trees, None)
        return output.flatten(1)[:, None]


class GatedSharedExpert(SharedExpertMLP):
    """Its gate is a layer, where Megatron's is a bare weight, so that it can take an adapter."""

    def __init__(self, config: Any, **options: Any) -> None:
        super().__init__(config, **options)
        self.gate = nn.Linear(config.hidden_size, 1, bias=False, dtype=config.params_dtype)
        self.gate.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]

    def forward(self, hidden_states: Tensor) -> Tensor:
        return super().forward(hidden_states) * self.gate(hidden_states).sigmoid()

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None
    ) -> dict[str, Any]:
        """Megatron's MLP would have every tensor-parallel rank write its copy of the gate."""
        place = f"{prefix}gate.", sharded_offsets, metadata
        gate = sharded_state_dict_default(self.gate, *place, tp_group=self.tp_group)
        return super().sharded_state_dict(prefix, sharded_offsets, metadata) | gate


def transformer_config(model: Architecture, setup: TrainingSetup, on_cpu: bool) -> Any:
    text, actor = model.text, setup.actor
    heads = text.num_attention_heads
    others: dict[str, Any] = {}
    if model.experts:
        others |= {
            "num_moe_experts": model.experts,
            "moe_router_topk": text.num_experts_per_tok,
            "moe_ffn_hidden_size": text.moe_intermediate_size,
            "moe_shared_expert_intermediate_size": model.shared_expert or None,
            "moe_router_load_balancing_type": "none",
            "moe_grouped_gemm": uses_transformer_engine(on_cpu),
            "expert_model_parallel_size": actor.expert_parallel,
        }
    if model.hybrid:
        others |= {name: getattr(text, name) for name in _RECURRENT_SIZES}
    return TransformerConfig(
        num_layers=text.num_hidden_layers,
        hidden_size=text.hidden_size,
        ffn_hidden_size=text.moe_intermediate_size if model.experts else text.intermediate_size,
        num_attention_heads=heads,
        num_query_groups=text.num_key_value_heads,
        kv_channels=getattr(text, "head_dim", None) or text.hidden_size // heads,
        normalization="RMSNorm",
        layernorm_epsilon=text.rms_norm_eps,
        layernorm_zero_centered_gamma=model.hybrid,
        attention_output_gate=model.hybrid,
        hetereogenous_dist_checkpoint=model.hybrid,  # Unlike layers can't be stacked in one tensor.
        qk_layernorm=QK_NORM[0] in model.rules,
        add_qkv_bias=QKV_BIAS in model.rules,
        add_bias_linear=False,
        gated_linear_unit=True,
        activation_func=nn.functional.silu,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        params_dtype=setup.dtype,
        pipeline_dtype=setup.dtype,
        bf16=setup.dtype == torch.bfloat16,
        perform_initialization=False,
        use_cpu_initialization=on_cpu,
        tensor_model_parallel_size=actor.tensor_parallel,
        sequence_parallel=actor.tensor_parallel > 1,
        pipeline_model_parallel_size=actor.pipeline_parallel,
        expert_tensor_parallel_size=1,
        variable_seq_lengths=True,
        moe_token_dispatcher_type="alltoall",
        **others,
    )


def uses_transformer_engine(on_cpu: bool) -> bool:
    return not on_cpu and find_spec("transformer_engine") is not None


def block_spec(config: Any, model: Architecture, setup: TrainingSetup, on_cpu: bool) -> Any:
    """This pipeline stage's layers."""
    options = {"num_experts": config.num_moe_experts, "qk_layernorm": config.qk_layernorm}
    # Transformer Engine fuses a norm into the next linear layer. An adapter or a recurrent layer
    # needs that norm's output, so with those it computes only the experts.
    if uses_transformer_engine(on_cpu) and not (setup.adapts or model.hybrid):
        parts = gpt_layer_specs.get_gpt_layer_with_transformer_engine_submodules(**options)
    else:
        parts = gpt_layer_specs.get_gpt_layer_local_submodules(**options, normalization="RMSNorm")
        parts.input_layernorm = parts.pre_mlp_layernorm = local_norm
        if config.qk_layernorm:
            attention = parts.self_attention.submodules
            attention.q_layernorm = attention.k_layernorm = local_norm
    parts.self_attention.submodules.core_attention = CoreAttention
    if model.experts:
        mlp, grouped = parts.mlp.keywords["submodules"], config.moe_grouped_gemm
        backend = get_backend("transformer_engine" if grouped else "local")
        mlp.experts, mlp.router = backend.grouped_mlp_modules(grouped), ReplayingRouter
        # Without recomputation, every layer's stacked copy would wait for the backward pass.
        if not grouped and (setup.actor.gradient_checkpointing or not setup.trains):
            mlp.experts = partial(GroupedExperts, **mlp.experts.keywords)
        mlp.shared_experts = partial(GatedSharedExpert, **mlp.shared_experts.keywords)
    kind = ReplayingLayer if model.experts else TransformerLayer
    recurrent = replace(parts, self_attention=GatedDelta)
    first = get_transformer_layer_offset(config)
    layers = [
        ModuleSpec(kind, submodules=recurrent if model.is_recurrent(first + index) else parts)
        for index in range(transformer_block.get_num_layers_to_build(config))
    ]
    return transformer_block.TransformerBlockSubmodules(layers, layer_norm=local_norm)
