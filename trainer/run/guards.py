"""Stops a run that would otherwise go on being wrong."""

import torch

from rlvlm.errors import TrainingError, UserError
from rlvlm.settings import Settings
from rlvlm.trainer.team import Team

# Rounding gives about 1e-5 in fp32 and 0.03 in bf16; stale weights or caches give 0.1 and more.
MISMATCH_LIMITS = {torch.float32: 0.01, torch.bfloat16: 0.15}


def check_step(metrics: dict[str, float], settings: Settings, team: Team, unscored: int) -> None:
    if not metrics["rollout/staleness"]:  # Else the two sides hold different weights by design.
        check_mismatch(metrics["mismatch/mean_abs"], settings, team.dtype)
    check_skipped_updates(team.actor.most_skipped_in_a_row, settings.trainer.max_skipped_updates)
    check_scored(unscored)


def mismatch_limit(settings: Settings, dtype: torch.dtype) -> float | None:
    if settings.trainer.max_mismatch != "auto":
        return settings.trainer.max_mismatch
    # A low temperature magnifies the noise in the logits.
    return MISMATCH_LIMITS[dtype] / min(settings.rollout.temperature, 1)


def check_mismatch(mismatch: float, settings: Settings, dtype: torch.dtype) -> None:
    limit = mismatch_limit(settings, dtype)
    if limit is not None and mismatch > limit:
        raise TrainingError(
            f"The rollout engine's and the actor's log-probs differ by {mismatch:.3g} on average, "
            f"over trainer.max_mismatch ({limit:.3g}), though they should hold the same weights. "
            "Likely causes:\n"
            "  - rollout.engine_kwargs changes the model or its sampling, as quantization does\n"
            "  - the two engines treat this model's media or positions differently: try "
            "rollout=transformers, then actor.share_prefix=false\n"
            "  - a weight or a cache didn't survive the sync: `rlvlm check` tests that\n"
            "To train regardless, raise trainer.max_mismatch or set it to null."
        )


def check_scored(unscored_steps: int) -> None:
    if unscored_steps >= 3:
        raise UserError(
            f"reward.functions gave None or NaN for every completion of {unscored_steps} steps "
            "in a row, so there is nothing to learn from."
        )


def check_skipped_updates(in_a_row: int, limit: int) -> None:
    if in_a_row >= limit:
        raise TrainingError(
            f"{in_a_row} updates in a row had a non-finite loss or gradient, and none of them "
            "reached the weights. Lower actor.lr, try model.dtype=float32, or look at a loss or "
            "reward of your own. The limit is trainer.max_skipped_updates."
        )
