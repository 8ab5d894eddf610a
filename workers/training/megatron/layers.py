"""Megatron's layer, with the shared-prefix attention as its core."""

from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch
from megatron.core.models.gpt import gpt_layer_specs
from megatron.core.transformer import transformer_block
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from rlvlm.compat.megatron import local_norm
from rlvlm.models.attention import PackedGroups, shared_prefix_attention
from rlvlm.workers.training.engine import TrainingSetup
from rlvlm.workers.training.megatron.families import Architecture
from rlvlm.workers.training.megatron.weight_map import QK_NORM, QKV_BIAS


@dataclass
class Context:
    """A micro-batch's layout, passed as `attention_mask`, which Megatron forwards untouched."""

    groups: PackedGroups
    #: cos and sin, each (1, tokens, head size).
    rotary: tuple[Tensor, Tensor]
    #: The tower's features to add to this rank's tokens after each of the first layers.
    deepstack: list[Tensor]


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
        output = shared_prefix_attention(query, key, value[:, 0], context.groups, None)
        return output.flatten(1)[:, None]


def transformer_config(model: Architecture, setup: TrainingSetup, on_cpu: bool) -> Any:
    text, actor = model.text, setup.actor
    heads = text.num_attention_heads
    experts: dict[str, Any] = {}
    if model.experts:
        experts = {
            "num_moe_experts": model.experts,
            "moe_router_topk": text.num_experts_per_tok,
            "moe_ffn_hidden_size": text.moe_intermediate_size,
            "moe_router_load_balancing_type": "none",
            "moe_grouped_gemm": uses_transformer_engine(on_cpu),
            "expert_model_parallel_size": actor.expert_parallel,
        }
    return TransformerConfig(
        num_layers=text.num_hidden_layers,
        hidden_size=text.hidden_size,
        ffn_hidden_size=text.intermediate_size,
        num_attention_heads=heads,
        num_query_groups=text.num_key_value_heads,
        kv_channels=getattr(text, "head_dim", None) or text.hidden_size // heads,
        normalization="RMSNorm",
        layernorm_epsilon=text.rms_norm_eps,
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
        **experts,
    )


def uses_transformer_engine(on_cpu: bool) -> bool:
    return not on_cpu and find_spec("transformer_engine") is not None


def block_spec(config: Any, on_cpu: bool) -> Any:
    """This pipeline stage's layers."""
    options = {"num_experts": config.num_moe_experts, "qk_layernorm": config.qk_layernorm}
    options["moe_grouped_gemm"] = config.moe_grouped_gemm
    if uses_transformer_engine(on_cpu):
        layer = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(**options)
    else:
        layer = gpt_layer_specs.get_gpt_layer_local_spec(**options, normalization="RMSNorm")
        layer.submodules.input_layernorm = layer.submodules.pre_mlp_layernorm = local_norm
        if config.qk_layernorm:
            attention = layer.submodules.self_attention.submodules
            attention.q_layernorm = attention.k_layernorm = local_norm
    layer.submodules.self_attention.submodules.core_attention = CoreAttention
    layers = [layer] * transformer_block.get_num_layers_to_build(config)
    return transformer_block.TransformerBlockSubmodules(layers, layer_norm=local_norm)
