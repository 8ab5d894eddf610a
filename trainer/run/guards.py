"""Stops a run that would otherwise go on being wrong."""

from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Mapping
from math import isfinite, isnan
from statistics import fmean
from typing import Any, NamedTuple

import torch

from rlvlm.console import warn
from rlvlm.errors import TrainingError, UserError
from rlvlm.settings import TrainerSettings
from rlvlm.workers.training.client import TrainingClient

# Rounding gives about 1e-5 in fp32 and 0.03 in bf16; stale weights or caches give 0.1 and more.
MISMATCH_LIMITS = {torch.float32: 0.01, torch.bfloat16: 0.15}
#: `trainer.max_unscored` is a share of so many steps.
UNSCORED_STEPS = 3
NON_FINITE = "Lower actor.lr, try model.dtype=float32, or look at a loss or reward of your own."


class Tally(NamedTuple):
    """Of all that was sampled for a step, also what was not trained on."""

    episodes: int
    unscored: int


class Guards:
    def __init__(self, settings: TrainerSettings, actor: TrainingClient) -> None:
        self.settings, self.actor = settings, actor
        self.max_mismatch: float | None = settings.max_mismatch
        if settings.max_mismatch == "auto":  # A low temperature magnifies the noise in the logits.
            self.max_mismatch = MISMATCH_LIMITS[actor.setup.dtype] / min(actor.setup.temperature, 1)
        self._tallies: deque[Tally] = deque(maxlen=UNSCORED_STEPS)
        #: The mismatch that `accepts` last decided by.
        self._deciding_mismatch = 0.0

    async def accepts(self, probe: Callable[[], Awaitable[float]] | None, mismatch: float) -> bool:
        """Whether the engines agree well enough for an update to reach the weights.

        Stale samples come with a `probe`. Their age alone can take the mismatch over its limit, so
        the mismatch on a few fresh tokens then decides.
        """
        if probe and self._is_over(mismatch) and not isnan(mismatch):
            mismatch = await probe()
        self._deciding_mismatch = mismatch
        return not self._is_over(mismatch)

    def refusal(self) -> TrainingError:
        """For an update that it did not accept."""
        return self._mismatch_error(self._deciding_mismatch)

    def check_skipped(self) -> None:
        if (skipped := self.actor.most_skipped_in_a_row) >= self.settings.max_skipped_updates:
            raise TrainingError(
                f"{skipped} updates in a row had a non-finite loss or gradient, and none of them "
                f"reached the weights. {NON_FINITE} The limit is trainer.max_skipped_updates."
            )

    def check_mismatch(self, mismatch: float) -> None:
        if self._is_over(mismatch):
            raise self._mismatch_error(mismatch)

    def check_rewards(self, step: int, tally: Tally, is_last: bool) -> None:
        if tally.unscored == tally.episodes:
            warn(f"No completion of step {step} got a reward.")
        self._tallies.append(tally)
        steps = len(self._tallies)
        if steps < UNSCORED_STEPS and not is_last:
            return
        # A run that ends before its third step counts the missing ones as scored.
        window = UNSCORED_STEPS * fmean(counts.episodes for counts in self._tallies)
        unscored = sum(counts.unscored for counts in self._tallies)
        if unscored > self.settings.max_unscored * window:
            episodes = sum(counts.episodes for counts in self._tallies)
            when = f"{steps} steps in a row" if steps > 1 else f"step {step}"
            raise UserError(
                f"{unscored} of the {episodes} completions of {when} got no reward, which is over "
                f"trainer.max_unscored={self.settings.max_unscored:g}. The rest may not be a fair "
                "sample to learn from. Mend what the warnings above name, or the function in "
                "reward.functions that gives None. If that is intended, raise the limit."
            )

    def require_a_reward(self, lines: Iterable[Mapping[str, Any]]) -> None:
        """`lines` are all of the run's metrics, so that starting it again can't finish it."""
        scored = any(line.get("reward/mean") is not None for line in lines)
        if not scored and self.settings.max_unscored < 1:
            raise UserError(
                "No completion of this run got a reward, so it has learnt nothing. Mend "
                "reward.functions, and start again in another trainer.output_dir."
            )

    def _is_over(self, mismatch: float) -> bool:
        return self.max_mismatch is not None and (mismatch > self.max_mismatch or isnan(mismatch))

    def _mismatch_error(self, mismatch: float) -> TrainingError:
        return TrainingError(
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


def may_be_ruined(metrics: dict[str, float]) -> bool:
    """Whether an update was not finite because of what an earlier one did to the weights.

    Adam moves a weight by about the learning rate, so only a huge rate can make one overflow.
    """
    rate = max(metrics["lr"], metrics.get("vision_lr", 0))
    return rate >= 1 or not isfinite(metrics["entropy"])


def no_update_error() -> TrainingError:
    """For a run that ends before it could reach `trainer.max_skipped_updates`."""
    return TrainingError(
        "Every update of this run had a non-finite loss or gradient, and none of them reached "
        f"the weights. {NON_FINITE}"
    )
