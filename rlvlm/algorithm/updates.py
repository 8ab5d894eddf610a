"""From a scored rollout to the updates that it gives."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from tensordict import TensorDict

from rlvlm.algorithm.advantage_inputs import Played, advantage_inputs
from rlvlm.algorithm.losses import LOSSES
from rlvlm.algorithm.parts import ADVANTAGE_INPUTS, advantage_function, describe_error, inputs_named
from rlvlm.batch import by_episode, by_turn, column, over_tokens, set_tokens, tokens_in_loss
from rlvlm.episode import Group
from rlvlm.errors import TrainingError, UserError
from rlvlm.settings import ActorSettings
from rlvlm.settings.algorithm import AlgorithmSettings

NOT_GIVEN = Played()


def add_advantages(
    batch: TensorDict, settings: AlgorithmSettings, max_tokens: int, played: Played = NOT_GIVEN
) -> TensorDict:
    """Gives each token its advantage, and takes unscored episodes out of the loss.

    Only a user's own advantage needs `played`.
    """
    lengths, known = batch["completion_lengths"], ~batch["rewards"].isnan()
    rewards = shaped_rewards(batch, settings, max_tokens)
    if settings.uses_rewards:
        advantages = finite_advantages(settings, rewards, known, played)
    else:
        known = lengths > 0  # No episode needs a reward to be in the loss.
        advantages = torch.full_like(rewards, 1.0 if settings.supervised else 0.0)
    if advantages.ndim == 3:
        _set_turn_advantages(batch, played.groups, advantages)
    else:
        batch["episode_advantages"] = advantages
        set_tokens(batch, "advantages", over_tokens(batch, advantages.float()))
    in_loss = known & ~batch["truncated"] if settings.mask_truncated else known
    set_tokens(batch, "loss_mask", over_tokens(batch, in_loss) & batch["sampled"].values().numpy())
    return batch


def shaped_rewards(batch: TensorDict, settings: AlgorithmSettings, max_tokens: int) -> torch.Tensor:
    """(B, n), with the penalty for length. An unscored episode's has no meaning."""
    rewards = batch["rewards"].double().nan_to_num(0.0)
    if buffer := settings.overlong_share * max_tokens:
        excess = (batch["longest_branches"].double() - (max_tokens - buffer)).clamp(min=0)
        # A failure pays its group's largest penalty, or it would beat an answer that is long.
        excess = torch.where(batch["failed"], excess.amax(1, keepdim=True), excess)
        rewards = rewards - settings.overlong_penalty * excess / buffer
    return rewards


def finite_advantages(
    settings: AlgorithmSettings,
    rewards: torch.Tensor,
    known: torch.Tensor,
    played: Played = NOT_GIVEN,
) -> torch.Tensor:
    """(B, n), or (B, n, turns) from a function that gives a value for each turn."""
    function, name = advantage_function(settings), f"algorithm.advantage={settings.advantage}"
    inputs = advantage_inputs(inputs_named(function, ADVANTAGE_INPUTS), played, rewards)
    try:
        advantages = function(rewards, known, **inputs)
    except Exception as error:
        raise UserError(f"{name} failed with {describe_error(error)}") from error
    mask, shape = known, getattr(advantages, "shape", ())
    if len(shape) == 3 and played.groups:
        mask = advantage_inputs(["turn_mask"], played, rewards)["turn_mask"]
    if not isinstance(advantages, torch.Tensor) or shape != mask.shape:
        given = (
            f"the shape {tuple(shape)}" if torch.is_tensor(advantages) else f"{advantages!r:.60}"
        )
        raise UserError(f"{name} gave {given}, not a tensor of the shape {tuple(mask.shape)}.")
    advantages = advantages.detach().double().masked_fill(~mask, 0)
    if not advantages.float().isfinite().all():
        gaps = [part for part, v in inputs.get("reward_parts", {}).items() if v.isnan().any()]
        raise TrainingError(
            f"{name} gave a non-finite value in float32, from rewards of up to "
            f"{rewards.abs().max():.3g}."
            + (f" The reward part {gaps[0]} is NaN where it doesn't apply." if gaps else "")
        )
    return advantages


def _set_turn_advantages(
    batch: TensorDict, groups: Sequence[Group], advantages: torch.Tensor
) -> None:
    """From (B, n, turns). An episode's own is the mean of its turns'."""
    set_tokens(batch, "advantages", torch.zeros(int(batch["completion_lengths"].sum())))
    turns = torch.ones(advantages.shape[:2])
    views = by_episode(batch, "advantages")
    for row, group in enumerate(groups):
        for index, episode in enumerate(group.episodes):
            turns[row, index] = max(episode.turns, 1)
            of_turns = advantages[row, index].tolist()
            for tokens, value in zip(by_turn(episode, views[row][index]), of_turns, strict=False):
                tokens.fill_(value)
    batch["episode_advantages"] = advantages.sum(2) / turns


def add_given_advantages(
    batch: TensorDict, groups: Sequence[Group], settings: AlgorithmSettings
) -> TensorDict:
    """Puts in each `Episode.advantage` that is set. Its episode is in the loss, scored or not."""
    if all(episode.advantage is None for group in groups for episode in group.episodes):
        return batch
    # These are views, so writing to them changes the batch.
    advantages, masks = by_episode(batch, "advantages"), by_episode(batch, "loss_mask")
    for row, group in enumerate(groups):
        for index, episode in enumerate(group.episodes):
            if episode.advantage is None:
                continue
            sampled = torch.from_numpy(episode.sampled_mask)
            given = _given_advantage(episode.advantage, int(sampled.sum()), row, index)
            if given.ndim:
                advantages[row][index].zero_().masked_scatter_(sampled, given)
            else:
                advantages[row][index].fill_(given)
            batch["episode_advantages"][row, index] = given.mean() if given.numel() else 0
            if not (settings.mask_truncated and episode.truncated):
                masks[row][index].copy_(sampled)
    return batch


def _given_advantage(value: Any, tokens: int, row: int, index: int) -> torch.Tensor:
    name = f"groups[{row}].episodes[{index}].advantage"
    try:
        given = torch.as_tensor(value).detach().cpu().float()
    except (TypeError, ValueError, RuntimeError):
        raise UserError(f"{name} is {value!r:.60}, not a number or a list of numbers.") from None
    if given.ndim and given.shape != (tokens,):
        raise UserError(
            f"{name} has the shape {tuple(given.shape)}. Give one number, or one for each of the "
            f"episode's {tokens} sampled tokens."
        )
    if not given.isfinite().all():
        raise UserError(f"{name} is not finite.")
    return given


def add_loss_weights(batch: TensorDict, aggregation: str, max_tokens: int) -> TensorDict:
    """Adds each token's weight in one update.

    The denominators are fixed here, so splitting the batch or skipping groups changes no loss.
    """
    tokens = tokens_in_loss(batch).double()
    sequences = (tokens > 0).sum()
    denominator = {
        "token_mean": tokens.sum(),
        "sequence_mean": sequences * tokens,
        "constant": sequences * max_tokens,
        "sum": torch.ones(()),
    }[aggregation]
    weights = torch.where(tokens > 0, 1 / denominator.double().clamp(min=1), 0).float()
    set_tokens(batch, "loss_weights", over_tokens(batch, weights))
    return batch


def groups_to_compute(batch: TensorDict, settings: AlgorithmSettings, loss: str) -> set[int]:
    """The groups that can have a gradient. If none can, one runs for the mismatch and entropy."""
    has_teacher = "teacher_log_probs" in batch
    if has_teacher or settings.kl_coef or settings.entropy_coef or loss not in LOSSES:
        return set(range(len(batch)))
    with_advantage = {row for row, values in enumerate(column(batch, "advantages")) if values.any()}
    first_with_episodes = int(batch["completion_lengths"].any(1).nonzero()[0])
    return with_advantage or {first_with_episodes}


def mini_batches(groups: int, settings: AlgorithmSettings, seed: int) -> Iterator[list[int]]:
    """The rows of each update, in order. Groups stay whole."""
    count = min(settings.mini_batches, groups)
    order, shuffler = list(range(groups)), random.Random(seed)
    for _ in range(settings.epochs):
        shuffler.shuffle(order)
        yield from (sorted(order[start::count]) for start in range(count))


def learning_rates(settings: ActorSettings, step: int, steps: int) -> dict[str, float]:
    """`lr`, and `vision_lr` if the tower has its own."""
    rates = {"lr": learning_rate(settings, step, steps)}
    if settings.vision_lr is not None:
        rates["vision_lr"] = learning_rate(replace(settings, lr=settings.vision_lr), step, steps)
    return rates


def learning_rate(settings: ActorSettings, step: int, steps: int) -> float:
    """For `step` from 1 to `steps`. No step gets a rate of 0."""
    if step <= settings.warmup_steps:
        return settings.lr * step / settings.warmup_steps
    done = (step - 1 - settings.warmup_steps) / (steps - settings.warmup_steps)
    factors = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return settings.lr * factors[settings.lr_schedule]
