"""Credit for each turn, as in GiGPO (Feng et al. 2025).

A group's episodes often come to the same screen. The turns taken there form a small group of their
own, in which a turn's discounted return plays the part of the reward. That needs no more sampling.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, repeat
from typing import NamedTuple

import torch
from tensordict import TensorDict
from torch.nn.utils.rnn import pad_sequence

from rlvlm.algorithm.advantage_inputs import shaped_turn_rewards
from rlvlm.algorithm.parts import ADVANTAGE_INPUTS, advantage_function, inputs_named
from rlvlm.algorithm.updates import finite_advantages, shaped_rewards
from rlvlm.batch import by_episode, by_turn
from rlvlm.episode import Group
from rlvlm.settings.algorithm import AlgorithmSettings


class _Turn(NamedTuple):
    #: A view of its tokens' advantages in the batch.
    advantages: torch.Tensor
    discounted_return: float
    #: Whether it is of a failed episode, which must not gain by the losses that it was spared.
    ranks_last: bool


def add_turn_advantages(
    batch: TensorDict,
    groups: Sequence[Group],
    settings: AlgorithmSettings,
    max_tokens: int,
    on_failure: str | float,
) -> TensorDict:
    """Adds to the advantages that `add_advantages` gave. A turn with no peer gets nothing."""
    if not (settings.turn_coef and settings.uses_rewards):
        return batch
    totals, peers = shaped_rewards(batch, settings, max_tokens).tolist(), defaultdict(list)
    for row, (group, advantages) in enumerate(
        zip(groups, by_episode(batch, "advantages"), strict=True)
    ):
        for episode, values, total in zip(group.episodes, advantages, totals[row], strict=False):
            if episode.reward is None or not episode.turns:
                continue
            rewards = shaped_turn_rewards(episode, total)
            returns = accumulate(reversed(rewards), lambda later, now: now + settings.gamma * later)
            observed = episode.record.observed if episode.record else [b""]
            ranks_last = repeat(on_failure == "lowest" and episode.penalty_cause is not None)
            played = map(_Turn, by_turn(episode, values), reversed([*returns]), ranks_last)
            for observation, turn in zip(observed, played, strict=False):
                peers[row, observation].append(turn)
    if compared := [turns for turns in peers.values() if len(turns) > 1]:
        padded = pad_sequence([*map(_returns, compared)], batch_first=True, padding_value=torch.nan)
        if inputs_named(advantage_function(settings), ADVANTAGE_INPUTS):
            settings = replace(settings, advantage="grpo")  # What it names, only episodes have.
        relative = finite_advantages(settings, padded.nan_to_num(0.0), ~padded.isnan())
        for turns, of_turns in zip(compared, relative.tolist(), strict=True):
            for turn, advantage in zip(turns, of_turns, strict=False):
                turn.advantages.add_(settings.turn_coef * advantage)
    return batch


def _returns(peers: list[_Turn]) -> torch.Tensor:
    lowest = min(turn.discounted_return for turn in peers)
    returns = [lowest if turn.ranks_last else turn.discounted_return for turn in peers]
    return torch.tensor(returns, dtype=torch.float64)
