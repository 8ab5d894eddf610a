"""The `reward` group of the settings."""

import math
from dataclasses import dataclass, field
from typing import Annotated, Any

from rlvlm.errors import UserError, require
from rlvlm.settings.limits import FINITE, POSITIVE, Count, OptionalCount, one_of

CONVENTIONS = (
    *("native", "trl", "trl_chat", "verl", "verl_batch"),
    *("easyr1", "easyr1_single", "ms_swift"),
)


@dataclass
class RewardSettings:
    #: Built-in names (`accuracy`, `anls`, `format`, `iou`, `judge`), `file.py:name` or
    #: `module:name`. The name may be a class or `Class.method`.
    functions: list[str] = field(default_factory=lambda: ["accuracy"])
    #: One weight per function. Empty gives each a weight of 1; a weight of 0 only logs.
    weights: Annotated[list[float], FINITE] = field(default_factory=list)
    #: Extra arguments: `{iou: {threshold: 0.5}}` for one function, `{threshold: 0.5}` for each
    #: function that takes it.
    kwargs: dict[str, Any] = field(default_factory=dict)
    #: How to call each function: `auto`, `native`, `trl`, `trl_chat`, `verl`, `verl_batch`,
    #: `easyr1`, `easyr1_single` or `ms_swift`. Empty is `auto` for all.
    conventions: Annotated[list[str], one_of("auto", *CONVENTIONS)] = field(default_factory=list)
    #: What one call of each function gets: `group` is one prompt's completions, and `step` is all
    #: of a step's, as in TRL and verl. Empty is `group` for all.
    scope: Annotated[list[str], one_of("group", "step")] = field(default_factory=list)
    #: Seconds that a function may take for each completion before its process is killed.
    timeout_s: Annotated[float, POSITIVE] = 30.0
    #: Processes that run the functions. Null is half of the CPU cores, and at most 8.
    processes: OptionalCount = None
    #: The most calls of `async` functions, and requests to judges, that are in flight at once.
    concurrency: Count = 256
    #: The reward of an episode whose environment, tool process or reward function fails after the
    #: policy has acted. `lowest` is the least of its group's other rewards, what it had earned,
    #: and 0. Or a number, or `unscored`.
    on_failure: Any = "lowest"

    def validate(self) -> None:
        """Lengths are checked by the Scorer, because functions may come from Python instead."""
        if self.weights and not any(self.weights):
            raise UserError("reward.weights: all are 0, so there would be nothing to learn from.")
        rule = self.on_failure
        is_number = type(rule) in (int, float) and math.isfinite(rule)
        valid = is_number or rule in ("lowest", "unscored")
        require("reward.on_failure", rule, valid, "lowest, unscored or a finite number")
