"""What a user's advantage gets if it names it. Each tensor starts with (prompts, n)."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from rlvlm.episode import Episode, Group


class Played(NamedTuple):
    """What a batch was made from."""

    groups: Sequence[Group] = ()
    #: Each reward function's, by its name.
    weights: Mapping[str, float] = {}


def advantage_inputs(names: Sequence[str], played: Played, rewards: torch.Tensor) -> dict[str, Any]:
    """`rewards` have any penalty for length. Like them, an unscored episode's values are 0."""
    groups = played.groups

    def table(value_of: Callable[[Episode], float]) -> torch.Tensor:
        rows = ([*map(value_of, group.episodes)] for group in groups)
        padded = [row + [0.0] * (rewards.shape[1] - len(row)) for row in rows]
        return torch.tensor(padded, dtype=torch.float64)

    def parts() -> Iterable[str]:
        return dict.fromkeys(name for g in groups for e in g.episodes for name in e.reward_parts)

    def reward_weights() -> dict[str, float]:
        """An environment's part weighs 1. The other numbers of a dict are only logged."""
        return {name: played.weights.get(name, 0.0 if "/" in name else 1.0) for name in parts()}

    def turn_mask() -> torch.Tensor:
        turns = table(lambda episode: 0 if episode.reward is None else episode.turns)
        return torch.arange(max(int(turns.max()), 1)) < turns[..., None]

    def turn_rewards() -> torch.Tensor:
        values = [
            reward
            for group, totals in zip(groups, rewards.tolist(), strict=True)
            for episode, total in zip(group.episodes, totals, strict=False)
            for reward in shaped_turn_rewards(episode, total)
        ]
        mask = turn_mask()
        return rewards.new_zeros(mask.shape).masked_scatter(mask, rewards.new_tensor(values))

    def columns() -> dict[str, list[Any]]:
        keys = dict.fromkeys(key for group in groups for key in group.columns)
        return {key: [group.columns.get(key) for group in groups] for key in keys}

    makers: dict[str, Callable[[], Any]] = {
        "lengths": lambda: table(lambda e: 0 if e.reward is None else int(e.sampled_mask.sum())),
        "reward_parts": lambda: {name: table(partial(_part, name)) for name in parts()},
        "reward_weights": reward_weights,
        "turn_rewards": turn_rewards,
        "turn_mask": turn_mask,
        "columns": columns,
    }
    return {name: makers[name]() for name in names}


def shaped_turn_rewards(episode: Episode, total: float) -> list[float]:
    """They add up to `total`, so the last has any penalty for length. Empty if it is unscored."""
    if episode.reward is None or not episode.turns:
        return []
    rewards = episode.turn_rewards
    rewards[-1] += total - episode.reward
    return rewards


def _part(name: str, episode: Episode) -> float:
    """NaN where a part doesn't apply, since a 0 would pass for a score."""
    if episode.reward is None:
        return 0.0
    value = episode.reward_parts.get(name)
    return math.nan if value is None else value
