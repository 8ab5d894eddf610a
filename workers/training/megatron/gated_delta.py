"""Qwen3.5's recurrent layer, with its heads split between the tensor-parallel ranks.

Megatron's own GatedDeltaNet can't be built without flash-linear-attention, and starts every
sequence from an empty state, so that no node could go on from its parent's.
"""

from typing import Any

import torch
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor, nn
from torch.nn.functional import silu, softplus
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5RMSNormGated

from rlvlm.models.forward.sharing.recurrent import shared_convolution, shared_delta_rule


class GatedDelta(MegatronModule):
    """The rows of its weights lie by key head, each with the value heads that share it."""

    def __init__(self, config: Any, pg_collection: Any, **unused: Any) -> None:
        super().__init__(config)
        self.tp_group, dtype = pg_collection.tp, config.params_dtype
        heads, self.value_size = config.linear_num_key_heads, config.linear_value_head_dim
        self.own_heads = heads // self.tp_group.size()
        shared_by = config.linear_num_value_heads // heads
        key, value = config.linear_key_head_dim, shared_by * self.value_size
        #: A key head's channels: query, key and values; then those, the gates, beta and decay.
        self.convolved = [key, key, value]
        self.projected = [sum(self.convolved), value, shared_by, shared_by]

        options = {"config": config, "init_method": None, "bias": False, "skip_bias_add": True}
        options["tp_group"] = self.tp_group
        width = config.hidden_size
        self.in_proj = ColumnParallelLinear(width, heads * sum(self.projected), **options)
        self.out_proj = RowParallelLinear(heads * value, width, input_is_parallel=True, **options)
        kernels = self.own_heads * sum(self.convolved), 1, config.linear_conv_kernel_dim
        self.convolution = nn.Parameter(torch.empty(kernels, dtype=dtype))
        self.A_log = nn.Parameter(torch.empty(self.own_heads * shared_by, dtype=dtype))
        self.dt_bias = nn.Parameter(torch.empty_like(self.A_log))
        self.norm: Any = Qwen3_5RMSNormGated(self.value_size, config.layernorm_epsilon).to(dtype)
        self.norm.weight.sum_gradients_across_tp_domain = True  # All heads share it.

    def forward(self, hidden: Tensor, attention_mask: Any, **unused: Any) -> tuple[Tensor, None]:
        """Takes and gives (this rank's tokens, 1, hidden). `attention_mask` is the Context."""
        trees, by_head = attention_mask.trees, (self.own_heads, -1)
        projected = self.in_proj(hidden)[0][:, 0].unflatten(1, by_head)
        mixed, gate, beta, rate = (part.flatten(1) for part in projected.split(self.projected, 2))
        mixed = silu(shared_convolution(mixed, self.convolution[:, 0], trees))
        query, key, value = mixed.unflatten(1, by_head).split(self.convolved, 2)
        value = value.reshape(len(value), -1, self.value_size)
        decay = -self.A_log.float().exp() * softplus(rate.float() + self.dt_bias)
        output = shared_delta_rule(query, key, value, decay, beta.sigmoid(), trees)
        return self.out_proj(self.norm(output, gate.view_as(output)).flatten(1)[:, None])

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None
    ) -> dict[str, Any]:
        """Megatron would take the weights outside the linear layers to be equal on all ranks."""
        direct = dict(self.named_parameters(recurse=False))
        groups = {"tp_group": self.tp_group, "dp_cp_group": metadata["dp_cp_group"]}
        axes = dict.fromkeys(direct, 0)
        split = make_sharded_tensors_for_checkpoint(direct, prefix, axes, sharded_offsets, **groups)
        return super().sharded_state_dict(prefix, sharded_offsets, metadata) | split
