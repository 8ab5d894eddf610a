"""Policy losses and KL estimators.

A policy loss takes `log_probs`, `old_log_probs`, `advantages` and `mask`, each (sequences, tokens).
It gives the loss per token, and may add which tokens it clipped.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

# Keeps exp() finite, so that one wild token can't turn a clipped loss into NaN.
MAX_LOG_RATIO = 20.0


def clip(
    pool: Callable[[Tensor, Tensor], Tensor],
    log_probs: Tensor,
    old_log_probs: Tensor,
    advantages: Tensor,
    mask: Tensor,
    clip_low: float,
    clip_high: float,
    dual_clip: float | None,
) -> tuple[Tensor, Tensor]:
    """PPO's clipped loss (Schulman et al. 2017).

    `pool` keeps a log-ratio for each token, or averages or sums them over each sequence.
    """
    ratios = ratio(pool(log_probs - old_log_probs, mask).expand_as(mask))
    unclipped = -advantages * ratios
    loss = torch.maximum(unclipped, -advantages * ratios.clamp(1 - clip_low, 1 + clip_high))
    if dual_clip is not None:
        loss = torch.where(advantages < 0, torch.minimum(loss, -dual_clip * advantages), loss)
    return loss, loss != unclipped


def cispo(
    log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, mask: Tensor, clip_high: float
) -> tuple[Tensor, Tensor]:
    """Caps the ratio as a weight, so that every token keeps a gradient (MiniMax 2025)."""
    weight = ratio(log_probs - old_log_probs).detach()
    return -weight.clamp(max=1 + clip_high) * advantages * log_probs, weight > 1 + clip_high


def sapo(
    log_probs: Tensor,
    old_log_probs: Tensor,
    advantages: Tensor,
    mask: Tensor,
    tau_positive: float = 1.0,
    tau_negative: float = 1.05,
) -> Tensor:
    """A smooth gate in place of the clip (Gao et al. 2025)."""
    tau = torch.where(advantages > 0, tau_positive, tau_negative)
    return -advantages * 4 / tau * torch.sigmoid(tau * (ratio(log_probs - old_log_probs) - 1))


def likelihood(
    log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, mask: Tensor
) -> Tensor:
    """The cross-entropy, weighted by the advantage."""
    return -advantages * log_probs


def kl_estimate(estimator: str, log_probs: Tensor, ref_log_probs: Tensor) -> Tensor:
    """Each token's estimate of KL(policy ‖ reference), as a term of the loss (Schulman 2020)."""
    difference = log_probs - ref_log_probs
    if estimator == "k1":
        # The gradient of `difference` alone doesn't depend on the reference, and is 0 on average.
        # The policy also drew the token, so the KL's gradient is difference × ∇log_probs. This
        # expression has that gradient, and the value of `difference`.
        value = difference.detach()
        return value + value * (difference - value)
    if estimator == "k2":
        return difference.square() / 2
    difference = difference.clamp(min=-MAX_LOG_RATIO)
    return torch.expm1(-difference) + difference


def rollout_weights(level: str, log_ratio: Tensor, mask: Tensor, limit: float) -> Tensor:
    """Corrects for sampling from the rollout engine. `log_ratio` is old − rollout log-probs."""
    if level == "token":
        return ratio(log_ratio).clamp(max=limit)
    weights = ratio(sequence_sum(log_ratio, mask))
    return weights * ((weights >= 1 / limit) & (weights <= limit))


def ratio(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(max=MAX_LOG_RATIO).exp()


def sequence_sum(values: Tensor, mask: Tensor) -> Tensor:
    return (values * mask).sum(1, keepdim=True)


def sequence_mean(values: Tensor, mask: Tensor) -> Tensor:
    return sequence_sum(values, mask) / mask.sum(1, keepdim=True).clamp(min=1)


LOSSES: dict[str, Callable[..., Any]] = {
    "clip": partial(clip, lambda log_ratio, mask: log_ratio),
    "gspo": partial(clip, sequence_mean),  # The ratios' geometric mean (Zheng et al. 2025).
    "sequence_clip": partial(clip, sequence_sum),  # Their product, as in RLOO.
    "cispo": cispo,
    "sapo": sapo,
    "likelihood": likelihood,
}
#: In these, a token's loss depends on no other token.
TOKEN_LOSSES = ("clip", "cispo", "sapo", "likelihood")
