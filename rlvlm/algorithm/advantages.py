"""Advantages. Each takes float64 `rewards` (B, n) and a `mask` of those known, and gives (B, n)."""

import torch


def centered(rewards: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """R − mean (Dr. GRPO, Liu et al. 2025)."""
    mean = (rewards * mask).sum(1, keepdim=True) / mask.sum(1, keepdim=True).clamp(min=1)
    # The mean of equal rewards can be off by a rounding error, which a division would magnify.
    return (rewards - mean) * (mask & ~is_constant(rewards, mask)[:, None])


def grpo(rewards: torch.Tensor, mask: torch.Tensor, eps: float = 1e-6) -> torch.Tensor:
    """(R − mean) / (std + eps), with Bessel's std (Shao et al. 2024)."""
    # Squares of very large or small rewards don't fit a float. A power of 2 rescales them exactly.
    exponent = (rewards * mask).abs().amax(1, keepdim=True).frexp().exponent
    scale = 2.0 ** -exponent.clamp(-1000, 1000).double()
    deviations = centered(rewards * mask * scale, mask)
    variance = deviations.square().sum(1, keepdim=True) / _others(mask)
    return deviations / (variance.sqrt() + eps * scale).clamp(min=torch.finfo(rewards.dtype).tiny)


def rloo(rewards: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """R − the mean of the other rewards (Ahmadian et al. 2024)."""
    return centered(rewards, mask) * mask.sum(1, keepdim=True) / _others(mask)


def none(rewards: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    return torch.zeros_like(rewards)


def is_constant(rewards: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """(B,): whether a group has no two different rewards."""
    highest = rewards.masked_fill(~mask, -torch.inf).amax(1)
    return highest <= rewards.masked_fill(~mask, torch.inf).amin(1)


def _others(mask: torch.Tensor) -> torch.Tensor:
    return (mask.sum(1, keepdim=True) - 1).clamp(min=1)


ADVANTAGES = {"grpo": grpo, "centered": centered, "rloo": rloo, "none": none}
