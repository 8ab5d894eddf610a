"""The loss of one micro-batch. Every training engine calls this one."""

import torch
from tensordict import TensorDict

from rlvlm.algorithm.losses import LOSSES, kl_estimate, rollout_weights
from rlvlm.algorithm.parts import loss_function
from rlvlm.settings.algorithm import AlgorithmSettings

# What a micro-batch reports, as sums, so that micro-batches and ranks simply add up.
SUMS = ("loss", "kl", "entropy", "clipped", "loss_tokens", "mismatch", "tokens", "distill")


class Objective:
    def __init__(self, settings: AlgorithmSettings) -> None:
        self.settings = settings
        self.policy_loss = loss_function(settings)

    def __call__(
        self, batch: TensorDict, log_probs: torch.Tensor, entropy: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The micro-batch's part of the update's loss, and its SUMS.

        `log_probs` and `entropy` are flat, with a value for each token after the prompts.
        """
        settings, device = self.settings, log_probs.device
        lengths = batch["completion_lengths"]
        real = torch.arange(lengths.max()) < lengths[lengths > 0][:, None]
        places = real.flatten().nonzero()[:, 0].to(device)

        def padded(flat: torch.Tensor) -> torch.Tensor:
            """(episodes, longest), by one kernel. `pad_sequence` would run one for each episode."""
            zeros = flat.new_zeros(real.numel(), *flat.shape[1:], device=device)
            return zeros.index_copy(0, places, flat.to(device)).unflatten(0, real.shape)

        def per_token(name: str) -> torch.Tensor:
            return padded(batch[name].values())

        log_probs, entropy, mask = padded(log_probs), padded(entropy), per_token("loss_mask")
        # With one update per rollout, the old policy is the one that just ran.
        old = per_token("old_log_probs") if "old_log_probs" in batch else log_probs.detach()
        sampled, advantages = per_token("sampled"), per_token("advantages")
        # Episodes that no rollout made, such as demonstrations, need no correction.
        rollout = per_token("rollout_log_probs") if "rollout_log_probs" in batch else old
        gap = (old - rollout).masked_fill(~sampled, 0)
        lead = torch.zeros_like(old)  # The student's over the teacher's: the reverse KL's estimate.
        if "teacher_log_probs" in batch:
            lead = (old - per_token("teacher_log_probs")).masked_fill(~sampled, 0)
            advantages = advantages - settings.distill_coef * lead
        if settings.loss not in LOSSES and (advantages == advantages[:, :1])[mask].all():
            advantages = advantages[:, :1]  # The shape that users' own losses are promised.

        result = self.policy_loss(log_probs, old, advantages, mask)
        losses, clipped = result if isinstance(result, tuple) else (result, torch.zeros_like(mask))
        if settings.rollout_correction != "none":
            limit = settings.rollout_correction_max
            losses = losses * rollout_weights(settings.rollout_correction, gap, mask, limit)
        kl = torch.zeros_like(log_probs)
        if settings.kl_coef:
            kl = kl_estimate(settings.kl_estimator, log_probs, per_token("ref_log_probs"))
        losses = losses + settings.kl_coef * kl - settings.entropy_coef * entropy
        loss = (losses.masked_fill(~mask, 0) * per_token("loss_weights")).sum()

        sums = [loss, (kl * mask).sum(), (entropy * sampled).sum(), (clipped * mask).sum()]
        sums += [mask.sum(), gap.abs().sum(), sampled.sum(), lead.sum()]
        return loss, torch.stack([value.detach().double() for value in sums])


def summarise(updates: list[dict[str, float]], taught: bool = False) -> dict[str, float]:
    """One step's metrics, from what the engine reported for each of its updates."""
    total = {name: sum(update[name] for update in updates) for name in updates[0]}
    loss_tokens = max(total["loss_tokens"], 1)
    metrics = {
        "loss": total["loss"] / len(updates),
        "grad_norm": total["grad_norm"] / len(updates),
        "kl": total["kl"] / loss_tokens,
        "entropy": total["entropy"] / total["tokens"],
        "clip_fraction": total["clipped"] / loss_tokens,
        "mismatch/mean_abs": total["mismatch"] / total["tokens"],
        "updates/skipped": total["skipped"],
        "memory/actor_peak_gib": max(update["memory"] for update in updates) / 2**30,
        "actor/tokens_computed": int(total["fed"]),
    }
    if total["replayed"]:
        metrics["actor/routing_differs"] = total["rerouted"] / total["replayed"]
    return metrics | ({"distill/kl": total["distill"] / total["tokens"]} if taught else {})
