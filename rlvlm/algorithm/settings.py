"""The `algorithm` group of the settings. `algorithm=NAME` sets several of them at once."""

from dataclasses import dataclass, field
from typing import Any

from rlvlm.errors import UserError, require, require_choice


@dataclass
class AlgorithmSettings:
    #: `grpo`, `centered`, `rloo`, or your own `file.py:name`.
    advantage: str = "grpo"
    #: `clip`, `gspo`, `sequence_clip`, `cispo`, `sapo`, or your own `file.py:name`.
    loss: str = "clip"
    #: Keyword arguments for the advantage and the loss. Each takes those that it names.
    kwargs: dict[str, Any] = field(default_factory=dict)
    #: `token_mean`, `sequence_mean`, or `constant` (sum / (sequences × `rollout.max_tokens`)).
    aggregation: str = "token_mean"
    #: The ratio is clipped below at 1 − this.
    clip_low: float = 0.2
    #: The ratio is clipped above at 1 + this.
    clip_high: float = 0.2
    #: Caps the loss at this many times −A where A < 0 (Ye et al. 2020). Null is no cap.
    dual_clip: float | None = None
    #: The weight of the KL term. 0 starts no reference.
    kl_coef: float = 0.04
    #: `k1`, `k2` or `k3` (Schulman 2020).
    kl_estimator: str = "k3"
    #: The weight of the entropy bonus.
    entropy_coef: float = 0.0
    #: Updates per pass over a rollout, each on whole groups.
    mini_batches: int = 1
    #: Passes over each rollout.
    epochs: int = 1
    #: Weighs the loss by actor / rollout probability: per `token`, per `sequence`, or `none`.
    rollout_correction: str = "token"
    #: A token's weight is capped here. A sequence is dropped outside 1 / this to this.
    rollout_correction_max: float = 2.0
    #: Extra rollouts a step may spend replacing groups whose rewards are all equal. 0 is none.
    dynamic_sampling_rounds: int = 0
    #: Over this last share of `rollout.max_tokens`, the reward falls linearly. 0 is no penalty.
    overlong_share: float = 0.0
    #: How much the reward has fallen at `rollout.max_tokens`.
    overlong_penalty: float = 1.0
    #: Leave completions that hit `rollout.max_tokens` out of the loss.
    mask_truncated: bool = False

    def idle_clip(self) -> str | None:
        """A note for a recipe whose distinctive part these settings never reach."""
        special = self.loss in ("gspo", "cispo", "sapo") or self.clip_high != self.clip_low
        if self.mini_batches * self.epochs == 1 and (special or self.dual_clip):
            return (
                "With one update per rollout the ratio is always 1, so nothing is clipped. "
                "For off-policy updates, raise algorithm.mini_batches."
            )
        return None

    def validate(self) -> None:
        for name, choices in {
            "aggregation": ["token_mean", "sequence_mean", "constant"],
            "kl_estimator": ["k1", "k2", "k3"],
            "rollout_correction": ["token", "sequence", "none"],
        }.items():
            require_choice(f"algorithm.{name}", getattr(self, name), choices)
        for name, least in {
            "clip_low": 0,
            "clip_high": 0,
            "kl_coef": 0,
            "entropy_coef": 0,
            "mini_batches": 1,
            "epochs": 1,
            "rollout_correction_max": 1,
            "dynamic_sampling_rounds": 0,
            "overlong_penalty": 0,
        }.items():
            value = getattr(self, name)
            require(f"algorithm.{name}", value, value >= least, f"{least} or more")
        share = self.overlong_share
        require("algorithm.overlong_share", share, 0 <= share <= 1, "from 0 to 1")
        if self.dual_clip is not None:
            require("algorithm.dual_clip", self.dual_clip, self.dual_clip > 1, "above 1")
            if self.loss in ("cispo", "sapo"):
                raise UserError(
                    f"algorithm.dual_clip has no meaning for algorithm.loss={self.loss}. "
                    "Set it to null."
                )
