"""GDPO (Liu et al. 2026): each reward is normalised in its group before the rewards are added.

GRPO normalises their sum, in which a reward with a wide range drowns the others.

    rlvlm train recipe=quickstart 'reward.functions=[accuracy,format]' \\
        algorithm.advantage=examples/gdpo.py:advantage
"""

import torch
from torch import Tensor


def advantage(
    rewards: Tensor,
    mask: Tensor,
    reward_parts: dict[str, Tensor],
    part_weights: dict[str, float] | None = None,
) -> Tensor:
    """The tensors are (prompts, n). `reward_parts` is given because it is named.

    The parts come unweighted, so weigh them here, as in algorithm.kwargs.part_weights.format=0.5.
    """
    total = torch.zeros_like(rewards)
    for name, part in reward_parts.items():
        if "/" not in name:  # The others are the extra numbers of a function that gives a dict.
            weight = (part_weights or {}).get(name, 1.0)
            total += weight * normalised(part, mask & ~part.isnan())
    # Over the whole batch too, so that the advantages don't grow with the number of rewards.
    return normalised(total.view(1, -1), mask.view(1, -1)).view_as(total)


def normalised(values: Tensor, known: Tensor) -> Tensor:
    """(value − mean) / std in each row, over the values that are known. The others give 0."""
    count = known.sum(1, keepdim=True)
    mean = values.where(known, 0).sum(1, keepdim=True) / count.clamp(min=1)
    deviations = (values - mean).where(known, 0)
    variance = deviations.square().sum(1, keepdim=True) / (count - 1).clamp(min=1)
    return deviations / (variance.sqrt() + 1e-4)
