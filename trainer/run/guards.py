"""Stops a run that would otherwise go on being wrong."""

from math import isnan

import torch

from rlvlm.console import warn
from rlvlm.errors import TrainingError, UserError
from rlvlm.settings import TrainerSettings
from rlvlm.workers.training.group import TrainingGroup

# Rounding gives about 1e-5 in fp32 and 0.03 in bf16; stale weights or caches give 0.1 and more.
MISMATCH_LIMITS = {torch.float32: 0.01, torch.bfloat16: 0.15}


class Guards:
    def __init__(self, settings: TrainerSettings, actor: TrainingGroup) -> None:
        self.settings, self.actor, self.unscored_steps = settings, actor, 0
        self.max_mismatch: float | None = settings.max_mismatch
        if settings.max_mismatch == "auto":  # A low temperature magnifies the noise in the logits.
            self.max_mismatch = MISMATCH_LIMITS[actor.setup.dtype] / min(actor.setup.temperature, 1)

    def check_update(self, metrics: dict[str, float], max_staleness: int) -> None:
        # Stale samples may differ, and demonstrations have nothing to differ from.
        if "mismatch/mean_abs" in metrics and not 0 < metrics["rollout/staleness"] <= max_staleness:
            self.check_mismatch(metrics["mismatch/mean_abs"])
        if (skipped := self.actor.most_skipped_in_a_row) >= self.settings.max_skipped_updates:
            raise TrainingError(
                f"{skipped} updates in a row had a non-finite loss or gradient, and none of them "
                "reached the weights. Lower actor.lr, try model.dtype=float32, or look at a loss "
                "or reward of your own. The limit is trainer.max_skipped_updates."
            )

    def check_rewards(self, step: int, mean: float) -> None:
        self.unscored_steps = self.unscored_steps + 1 if isnan(mean) else 0
        if self.unscored_steps:
            warn(f"No completion of step {step} got a reward.")
        if self.unscored_steps >= 3:
            raise UserError(
                f"reward.functions gave None or NaN for every completion of {self.unscored_steps} "
                "steps in a row, so there is nothing to learn from."
            )

    def check_mismatch(self, mismatch: float) -> None:
        if self.max_mismatch is not None and mismatch > self.max_mismatch:
            raise TrainingError(
                f"The rollout engine's and the actor's log-probs differ by {mismatch:.3g} on "
                f"average, over trainer.max_mismatch ({self.max_mismatch:.3g}), though they should "
                "hold the same weights. Likely causes:\n"
                "  - rollout.engine_kwargs changes the model or its sampling, as quantization "
                "does\n"
                "  - the two engines treat this model's media or positions differently: try "
                "rollout=transformers, then actor.share_prefix=false\n"
                "  - a weight or a cache didn't survive the sync: `rlvlm check` tests that\n"
                "To train regardless, raise trainer.max_mismatch or set it to null."
            )
