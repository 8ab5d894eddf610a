"""From a scored rollout to the updates that it gives."""

import math
import random

import torch
from tensordict import TensorDict

from rlvlm.algorithm.advantages import is_constant
from rlvlm.algorithm.losses import LOSSES
from rlvlm.algorithm.parts import advantage_function
from rlvlm.algorithm.settings import AlgorithmSettings
from rlvlm.batch import completions, set_tokens, take
from rlvlm.errors import TrainingError
from rlvlm.settings import ActorSettings


def constant_groups(batch: TensorDict) -> torch.Tensor:
    """(B,): groups whose rewards can't tell one completion from another."""
    return is_constant(batch["rewards"], ~batch["rewards"].isnan())


def with_advantages(batch: TensorDict, settings: AlgorithmSettings, max_tokens: int) -> TensorDict:
    """Adds `advantages`, and takes unscored (NaN) completions out of `loss_mask`."""
    lengths, known = batch["completion_lengths"], ~batch["rewards"].isnan()
    rewards = batch["rewards"].double().nan_to_num(0.0)
    if buffer := settings.overlong_share * max_tokens:
        excess = (lengths.double() - (max_tokens - buffer)).clamp(min=0)
        rewards = rewards - settings.overlong_penalty * excess / buffer
    batch["advantages"] = advantage_function(settings)(rewards, known).masked_fill(~known, 0)
    if not batch["advantages"].isfinite().all():
        raise TrainingError(f"algorithm.advantage={settings.advantage} gave a non-finite value.")
    in_loss = known & ~batch["truncated"] if settings.mask_truncated else known
    tokens = in_loss.flatten().repeat_interleave(lengths.flatten())
    set_tokens(batch, "loss_mask", batch["loss_mask"].values() & tokens)
    return batch


def with_loss_weights(batch: TensorDict, aggregation: str, max_tokens: int) -> TensorDict:
    """Adds the weight of each completion's tokens in one update.

    The denominators are fixed here, so it no longer matters where or whether a completion runs.
    """
    masks = completions(batch, "loss_mask")
    tokens = torch.tensor([[int(mask.sum()) for mask in group] for group in masks]).double()
    sequences = (tokens > 0).sum()
    denominator = {
        "token_mean": tokens.sum(),
        "sequence_mean": sequences * tokens,
        "constant": sequences * max_tokens,
    }[aggregation]
    batch["loss_weights"] = (tokens > 0).double() / denominator.clamp(min=1)
    return batch


def groups_to_compute(batch: TensorDict, settings: AlgorithmSettings) -> torch.Tensor:
    """(B,): the groups that can have a gradient. One always runs, for mismatch and entropy."""
    if settings.kl_coef or settings.entropy_coef or settings.loss not in LOSSES:
        return torch.ones(len(batch), dtype=torch.bool)
    useful = (batch["advantages"] != 0).any(1)
    useful[0] |= ~useful.any()
    return useful


def mini_batches(batch: TensorDict, settings: AlgorithmSettings, seed: int) -> list[TensorDict]:
    """The batch of each update, in order. Groups stay whole."""
    count = min(settings.mini_batches, len(batch))
    order, shuffler = list(range(len(batch))), random.Random(seed)
    updates = []
    for _ in range(settings.epochs):
        shuffler.shuffle(order)
        updates += [take(batch, sorted(order[start::count])) for start in range(count)]
    return updates


def learning_rate(settings: ActorSettings, step: int, steps: int) -> float:
    """For `step` from 1 to `steps`. No step gets a rate of 0."""
    if step <= settings.warmup_steps:
        return settings.lr * step / settings.warmup_steps
    done = (step - 1 - settings.warmup_steps) / (steps - settings.warmup_steps)
    factors = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return settings.lr * factors[settings.lr_schedule]
