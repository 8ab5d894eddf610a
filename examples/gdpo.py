"""GDPO (Liu et al. 2026): each reward is normalised in its group before the rewards are added.

GRPO normalises their sum, in which a reward with a wide range drowns the others.

    rlvlm train recipe=quickstart 'reward.functions=[accuracy,format]' \\
        algorithm.advantage=examples/gdpo.py:advantage
"""

import torch
from torch import Tensor


def advantage(
    rewards: Tensor, mask: Tensor, reward_parts: dict[str, Tensor], reward_weights: dict[str, float]
) -> Tensor:
    """The tensors are (prompts, n). The last two arguments are given because they are named.

    It uses only the parts, so algorithm.overlong_share and a number in reward.on_failure, which
    change only the total, have no effect. A failure still has its group's lowest parts.
    """
    total = torch.zeros_like(rewards)
    for name, part in reward_parts.items():
        total += reward_weights[name] * normalised(part, mask & ~part.isnan())
    # Over the whole batch too, so that the advantages don't grow with the number of rewards.
    return normalised(total.view(1, -1), mask.view(1, -1)).view_as(total)


def normalised(values: Tensor, known: Tensor) -> Tensor:
    """(value − mean) / std in each row, over the values that are known. The others give 0."""
    count = known.sum(1, keepdim=True)
    mean = values.where(known, 0).sum(1, keepdim=True) / count.clamp(min=1)
    deviations = (values - mean).where(known, 0)
    variance = deviations.square().sum(1, keepdim=True) / (count - 1).clamp(min=1)
    return deviations / (variance.sqrt() + 1e-4)
