"""The `algorithm` group of the settings. `algorithm=NAME` sets several of them at once."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from rlvlm.errors import require
from rlvlm.settings.limits import (
    FINITE,
    FRACTION,
    Count,
    Limit,
    Natural,
    NonNegative,
    at_least,
    one_of,
)

GAMMA = 0.95


@dataclass
class AlgorithmSettings:
    #: `grpo`, `centered`, `rloo`, your own `file.py:name`, or `none` to learn from no reward.
    advantage: str = "grpo"
    #: `clip`, `gspo`, `sequence_clip`, `cispo`, `sapo`, `likelihood`, or your own `file.py:name`.
    loss: str = "clip"
    #: Keyword arguments for the advantage and the loss. Each takes those that it names.
    kwargs: dict[str, Any] = field(default_factory=dict)
    #: The weight of each turn's own advantage: its return, against those of its group's turns that
    #: saw the same observation. `algorithm=gigpo` sets it.
    turn_coef: NonNegative = 0.0
    #: The discount of later turns' rewards in that return.
    gamma: Annotated[float, FRACTION] = GAMMA
    #: `token_mean`, `sequence_mean`, or `constant` (sum / (sequences × `rollout.max_tokens`)).
    aggregation: Annotated[str, one_of("token_mean", "sequence_mean", "constant")] = "token_mean"
    #: The ratio is clipped below at 1 − this.
    clip_low: NonNegative = 0.2
    #: The ratio is clipped above at 1 + this.
    clip_high: NonNegative = 0.2
    #: Caps the loss at this many times −A where A < 0 (Ye et al. 2020). Null is no cap.
    dual_clip: Annotated[float | None, Limit(lambda cap: cap > 1, "above 1")] = None
    #: The weight of the KL term. 0 starts no reference, unless the loss names `ref_log_probs`.
    kl_coef: NonNegative = 0.04
    #: `k1`, `k2` or `k3` (Schulman 2020). `k1` has the gradient of `k2`.
    kl_estimator: Annotated[str, one_of("k1", "k2", "k3")] = "k3"
    #: The weight of the entropy bonus.
    entropy_coef: NonNegative = 0.0
    #: Updates per pass over a rollout, each on whole groups.
    mini_batches: Count = 1
    #: Passes over each rollout.
    epochs: Count = 1
    #: Weighs the loss by actor / rollout probability: per `token`, per `sequence`, or `none`.
    rollout_correction: Annotated[str, one_of("token", "sequence", "none")] = "token"
    #: A token's weight is capped here. A sequence is dropped outside 1 / this to this.
    rollout_correction_max: Annotated[float, at_least(1)] = 2.0
    #: Extra rollouts a step may spend replacing groups whose rewards are all equal, and with
    #: `turn_coef` were paid in the same turns. 0 is none.
    dynamic_sampling_rounds: Natural = 0
    #: Over this last share of `rollout.max_tokens`, the reward falls linearly. 0 is no penalty.
    overlong_share: Annotated[float, FRACTION] = 0.0
    #: How much the reward has fallen at `rollout.max_tokens`.
    overlong_penalty: NonNegative = 1.0
    #: Leave completions that hit `rollout.max_tokens` out of the loss.
    mask_truncated: bool = False
    #: Train on the data's own answers, each token with an advantage of 1. Set by `algorithm=sft`.
    supervised: bool = False
    #: With `teacher.path`: the weight of its log-prob minus the student's, in each advantage.
    #: 0 leaves the teacher to a loss of your own.
    distill_coef: Annotated[float, at_least(0), FINITE] = 1.0

    @property
    def uses_rewards(self) -> bool:
        return not self.supervised and self.advantage != "none"

    def idle_clip(self) -> str | None:
        """A note for the user, if these settings never reach the algorithm's special clipping."""
        special = self.loss in ("gspo", "cispo", "sapo") or self.clip_high != self.clip_low
        if self.mini_batches * self.epochs == 1 and (special or self.dual_clip):
            return (
                "With one update per rollout the ratio is always 1, so nothing is clipped. "
                "For off-policy updates, raise algorithm.mini_batches."
            )
        return None

    def validate(self) -> None:
        unused = f"{GAMMA}, since only algorithm=gigpo (algorithm.turn_coef) discounts rewards"
        require("algorithm.gamma", self.gamma, bool(self.turn_coef) or self.gamma == GAMMA, unused)
        if self.loss in ("cispo", "sapo", "likelihood"):
            unused = f"null, since it has no meaning for algorithm.loss={self.loss}"
            require("algorithm.dual_clip", self.dual_clip, not self.dual_clip, unused)
