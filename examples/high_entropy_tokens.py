"""Learns only from the 20% of each completion's tokens that the model was least sure of.

The idea is from "Beyond the 80/20 Rule" (Wang et al. 2025). The paper ranks a whole batch's tokens.
This ranks each completion's own, so the result doesn't depend on how the batch is split.

    rlvlm train recipe=quickstart algorithm.loss=examples/high_entropy_tokens.py:loss
"""

import torch
from torch import Tensor


def loss(
    log_probs: Tensor,
    old_log_probs: Tensor,
    advantages: Tensor,
    mask: Tensor,
    entropy: Tensor,
    clip_low: float,
    clip_high: float,
    top_share: float = 0.2,  # Change it with algorithm.kwargs.top_share.
) -> Tensor:
    """The tensors are (completions, tokens). `entropy` is given because it is named."""
    entropy = entropy.detach().masked_fill(~mask, torch.nan)
    threshold = entropy.nanquantile(1 - top_share, dim=1, keepdim=True)
    ratio = (log_probs - old_log_probs).exp()
    clipped = ratio.clamp(1 - clip_low, 1 + clip_high)
    return -torch.minimum(ratio * advantages, clipped * advantages) * (entropy >= threshold)
