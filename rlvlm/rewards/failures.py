"""`reward.on_failure`: the reward of an episode that failed after the policy had acted.

Leaving such an episode out would let the policy escape a low reward by causing the failure.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from rlvlm.episode import Episode


class Failed(NamedTuple):
    episode: Episode
    #: Its total so far.
    earned: float
    #: The reward parts that the failure left unknown, each with what it had earned in that part.
    parts: Mapping[str, float]


def apply_on_failure(
    group: Sequence[Episode],
    failures: Sequence[Failed],
    rule: str | float,
    weights: Mapping[str, float],
) -> None:
    """Gives the failed episodes of one group their rewards. The others have theirs already.

    They all get the same one, or the policy would learn to fail before it has lost anything.
    Unknown parts are filled in too, so that no part's mean improves by a failure.
    """
    if rule == "unscored":
        return
    totals = [0.0, *(failure.earned for failure in failures)]
    totals += [episode.reward for episode in group if episode.reward is not None]
    for failure in failures:
        failure.episode.reward = min(totals) if rule == "lowest" else float(rule)
    for name in {name for failure in failures for name in failure.parts}:
        lacking = [failure for failure in failures if name in failure.parts]
        values = [0.0, *(failure.parts[name] for failure in lacking)]
        values += [v for episode in group if (v := episode.reward_parts.get(name)) is not None]
        is_penalty = weights.get(name.partition("/")[0], 1) < 0
        for failure in lacking:
            failure.episode.reward_parts[name] = max(values) if is_penalty else min(values)
