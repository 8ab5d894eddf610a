"""The loss of one micro-batch. Every training engine calls this one."""

from typing import Any

import torch
from tensordict import TensorDict

from rlvlm.algorithm.losses import LOSSES, TOKEN_LOSSES, kl_estimate, rollout_weights
from rlvlm.algorithm.parts import LOSS_INPUTS, Loss, describe_error, inputs_named, loss_function
from rlvlm.errors import TrainingError
from rlvlm.settings.algorithm import AlgorithmSettings
from rlvlm.to_device import to_device

# What a micro-batch reports, as sums, so that micro-batches and ranks simply add up.
SUMS = ("loss", "kl", "entropy", "clipped", "loss_tokens", "mismatch", "tokens", "distill")


def needs_whole_episodes(settings: AlgorithmSettings, loss: str) -> bool:
    """Whether a token's gradient depends on the log-probs of its episode's other tokens."""
    return settings.rollout_correction == "sequence" or loss not in TOKEN_LOSSES


class Objective:
    def __init__(self, settings: AlgorithmSettings, loss: Loss | None = None) -> None:
        self.settings, self.loss_name = settings, loss.name if loss else settings.loss
        self.policy_loss = loss_function(settings, loss)
        self._inputs = inputs_named(self.policy_loss, LOSS_INPUTS)
        #: Without it, the backward pass skips the entropy's part.
        self.needs_entropy_gradient = settings.entropy_coef > 0 or "entropy" in self._inputs
        self._error: str | None = None

    def take_error(self) -> str | None:
        """What went wrong in a user's own loss since the last time, if anything did."""
        error, self._error = self._error, None
        return error

    def __call__(
        self, batch: TensorDict, log_probs: torch.Tensor, entropy: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The micro-batch's part of the update's loss, and its SUMS.

        `log_probs` and `entropy` are flat, with a value for each token after the prompts. Of an
        episode that spans micro-batches, only the `sampled` tokens were computed here. The loss
        still sees all of it, with the others as constants, so the parts' gradients add up exactly.
        """
        settings, device = self.settings, log_probs.device
        lengths = batch["completion_lengths"]
        not_padding = torch.arange(lengths.max()) < lengths[lengths > 0][:, None]
        flat_indices = to_device(not_padding.flatten().nonzero()[:, 0], device)

        def padded(flat: torch.Tensor) -> torch.Tensor:
            """(episodes, longest), by one kernel. `pad_sequence` would run one for each episode."""
            zeros = flat.new_zeros(not_padding.numel(), *flat.shape[1:], device=device)
            return zeros.index_copy(0, flat_indices, to_device(flat, device)).unflatten(
                0, not_padding.shape
            )

        def per_token(name: str) -> torch.Tensor:
            return padded(batch[name].values())

        log_probs, entropy, mask = padded(log_probs), padded(entropy), per_token("loss_mask")
        sampled, advantages = per_token("sampled"), per_token("advantages")
        if "current_log_probs" in batch:
            log_probs = torch.where(sampled, log_probs, per_token("current_log_probs"))
            entropy = torch.where(sampled, entropy, per_token("current_entropy"))
        elif needs_whole_episodes(settings, self.loss_name) and (
            (batch["loss_mask"].values() & ~batch["sampled"].values()).any()
        ):
            raise TrainingError("An episode was cut, but the loss needs all its log-probs.")
        # With one update per rollout, the old policy is the one that just ran.
        old = per_token("old_log_probs") if "old_log_probs" in batch else log_probs.detach()
        # Episodes that no rollout made, such as demonstrations, need no correction.
        rollout = per_token("rollout_log_probs") if "rollout_log_probs" in batch else old
        of_policy = sampled | mask
        rollout_log_ratio = (old - rollout).masked_fill(~of_policy, 0)
        reverse_kl = torch.zeros_like(old)  # An estimate of KL(student ‖ teacher).
        if "teacher_log_probs" in batch:
            reverse_kl = (old - per_token("teacher_log_probs")).masked_fill(~of_policy, 0)
            advantages = advantages - settings.distill_coef * reverse_kl

        if self.loss_name in LOSSES:
            result = self.policy_loss(log_probs, old, advantages, mask)
        else:
            at_hand = {"entropy": entropy, "rollout_log_probs": rollout}
            named = {n: at_hand[n] if n in at_hand else per_token(n) for n in self._inputs}
            result = self._users_loss(log_probs, old, advantages, mask, named)
        losses, clipped = result if isinstance(result, tuple) else (result, torch.zeros_like(mask))
        if settings.rollout_correction != "none":
            limit = settings.rollout_correction_max
            losses = losses * rollout_weights(
                settings.rollout_correction, rollout_log_ratio, mask, limit
            )
        kl = torch.zeros_like(log_probs)
        if settings.kl_coef:
            kl = kl_estimate(settings.kl_estimator, log_probs, per_token("ref_log_probs"))
        losses = losses + settings.kl_coef * kl - settings.entropy_coef * entropy
        losses = losses.masked_fill(~mask, 0) * per_token("loss_weights")
        loss, counted = losses.sum(), mask & sampled

        sums = {
            "loss": losses.masked_fill(~sampled, 0).sum(),
            "kl": (kl * counted).sum(),
            "entropy": (entropy * sampled).sum(),
            "clipped": (clipped * counted).sum(),
            "loss_tokens": counted.sum(),
            "mismatch": (rollout_log_ratio * sampled).abs().sum(),
            "tokens": sampled.sum(),
            "distill": (reverse_kl * sampled).sum(),
        }
        return loss, torch.stack([sums[name].detach().double() for name in SUMS])

    def _users_loss(
        self,
        log_probs: torch.Tensor,
        old: torch.Tensor,
        advantages: torch.Tensor,
        mask: torch.Tensor,
        named: dict[str, torch.Tensor],
    ) -> Any:
        """An error waits for the end of the pass, since the other ranks wait for this one."""
        if (advantages == advantages[:, :1])[mask].all():
            advantages = advantages[:, :1]  # (episodes, 1), unless they vary by token.
        try:
            result = self.policy_loss(log_probs, old, advantages, mask, **named)
            losses = result[0] if isinstance(result, tuple) else result
            torch.broadcast_shapes(losses.shape, mask.shape)
            if not losses.requires_grad:
                raise ValueError("its result has no gradient, so it doesn't come from log_probs")
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            self._error = f"The loss {self.loss_name} failed with {describe_error(error)}"
            return 0 * log_probs
        return result


def summarise(sums_by_update: list[dict[str, float]]) -> dict[str, float]:
    """One step's metrics, from what the engine reported for each of its optimizer steps."""
    total = {name: sum(sums[name] for sums in sums_by_update) for name in sums_by_update[0]}
    loss_tokens = max(total["loss_tokens"], 1)
    metrics = {
        "loss": total["loss"] / len(sums_by_update),
        "grad_norm": total["grad_norm"] / len(sums_by_update),
        "kl": total["kl"] / loss_tokens,
        "entropy": total["entropy"] / total["tokens"],
        "clip_fraction": total["clipped"] / loss_tokens,
        "mismatch/mean_abs": total["mismatch"] / max(total["mismatch_tokens"], 1),
        "updates/skipped": total["skipped"],
        "memory/actor_peak_gib": max(sums["memory"] for sums in sums_by_update) / 2**30,
        "actor/tokens_computed": int(total["forward_tokens"]),
        "actor/images_computed": int(total["images"]),
    }
    if total["replayed"]:
        metrics["actor/routing_differs"] = total["rerouted"] / total["replayed"]
    if total["distill_tokens"]:
        metrics["distill/kl"] = total["distill"] / total["distill_tokens"]
    return metrics | {"groups/not_computed": 1 - total["groups_computed"] / total["groups"]}
