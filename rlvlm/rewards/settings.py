"""The `reward` group of the settings."""

import math
from dataclasses import dataclass, field
from typing import Any

from rlvlm.errors import UserError
from rlvlm.rewards.conventions import CONVENTIONS


@dataclass
class RewardSettings:
    #: Built-in names (`accuracy`, `format`, `iou`), `file.py:name` or `module:name`.
    functions: list[str] = field(default_factory=lambda: ["accuracy"])
    #: One weight per function. Empty gives each a weight of 1; a weight of 0 only logs.
    weights: list[float] = field(default_factory=list)
    #: Extra arguments: `{iou: {threshold: 0.5}}` for one function, `{threshold: 0.5}` for each
    #: function that takes it.
    kwargs: dict[str, Any] = field(default_factory=dict)
    #: How to call each function: `auto`, `native`, `trl`, `trl_chat`, `verl`, `verl_batch`,
    #: `easyr1` or `easyr1_single`. Empty is `auto` for all.
    conventions: list[str] = field(default_factory=list)
    #: Seconds that a function may spend on one completion before its process is killed.
    timeout_s: float = 30.0
    #: Processes that run the functions. Null is half of the CPU cores, and at most 8.
    processes: int | None = None

    def validate(self) -> None:
        """Lengths are checked by the Scorer, because functions may come from Python instead."""
        if not all(math.isfinite(weight) for weight in self.weights):
            raise UserError(f"reward.weights: {list(self.weights)} should be finite numbers.")
        if self.weights and not any(self.weights):
            raise UserError("reward.weights: all are 0, so there would be nothing to learn from.")
        for convention in self.conventions:
            if convention not in ("auto", *CONVENTIONS):
                raise UserError(
                    f"reward.conventions: '{convention}' should be one of "
                    f"auto, {', '.join(CONVENTIONS)}."
                )
        if not 0 < self.timeout_s < math.inf:
            raise UserError(f"reward.timeout_s: {self.timeout_s} should be finite and above 0.")
        if self.processes is not None and self.processes < 1:
            raise UserError(f"reward.processes: {self.processes} should be at least 1.")
