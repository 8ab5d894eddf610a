"""A rank's experts in two grouped products, where there is no Transformer Engine to do that."""

from typing import Any

import torch
from megatron.core.transformer.moe.experts import SequentialMLP
from torch import Tensor
from torch.nn.functional import grouped_mm, silu

from rlvlm.compat.torch import with_zeros_for_idle_experts
from rlvlm.to_device import to_device

#: The grouped product wants each row to start at a multiple of so many bytes.
ALIGNMENT = 16


class GroupedExperts(SequentialMLP):
    """Its weights stay those of Megatron's loop over the experts, and so do its checkpoints."""

    def forward(self, hidden: Tensor, tokens_per_expert: Tensor, weights: Tensor) -> Any:
        """`hidden` (tokens, width) is in the experts' order, and `weights` has the router's."""
        widths = hidden.shape[1], self.config.moe_ffn_hidden_size
        is_aligned = all(width * hidden.itemsize % ALIGNMENT == 0 for width in widths)
        has_kernel = hidden.is_cpu or hidden.dtype == torch.bfloat16
        if not (len(hidden) and is_aligned and has_kernel):
            return super().forward(hidden, tokens_per_expert, weights)
        ends = to_device(tokens_per_expert.cumsum(0).int(), hidden.device)
        first = torch.stack([expert.linear_fc1.weight for expert in self.local_experts])
        second = torch.stack([expert.linear_fc2.weight for expert in self.local_experts])
        first, second = (with_zeros_for_idle_experts(part, ends) for part in (first, second))
        gate, up = grouped_mm(hidden, first.mT, offs=ends).chunk(2, -1)
        inner = (silu(gate) * up * weights[:, None]).to(hidden.dtype)
        return grouped_mm(inner, second.mT, offs=ends), None
