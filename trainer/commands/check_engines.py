"""The part of `rlvlm check` that runs the engines on rows of each modality."""

import math
from dataclasses import replace
from typing import Any

from tensordict import TensorDict

from rlvlm.batch import collate, set_tokens
from rlvlm.console import say, warn
from rlvlm.episode import Group
from rlvlm.errors import TrainingError
from rlvlm.trainer.inputs.datasets import Dataset
from rlvlm.trainer.logs.calls import image_numbers
from rlvlm.trainer.playing.player import Player, PlayOptions
from rlvlm.trainer.playing.scoring import require_an_episode
from rlvlm.trainer.run.guards import Guards
from rlvlm.trainer.run.probe import mismatch_of
from rlvlm.trainer.sources.prompts import PreparedPrompt, PromptStream
from rlvlm.workers.roles import Roles
from rlvlm.workers.runtime.event_loop import together

SAMPLED_TOKENS = 16
TRIAL_RATES = (1e-5, 1e-4, 1e-3, 1e-2)
#: For each modality, a set and the order of its first rows.
Examples = dict[str, tuple[Dataset, list[tuple[int, int]]]]


async def check_engines(player: Player) -> dict[str, Any]:
    """Gives `mismatch`, or in supervised training `loss`, by modality."""
    examples, supervised = Examples(), player.settings.algorithm.supervised
    for dataset in player.inputs.data.values():
        if dataset.supervised == supervised:
            for kind, rows in dataset.examples.items():
                examples.setdefault(kind, (dataset, [(0, row) for row in rows]))
    if supervised:
        return {"loss": await _learn_once(examples, player.roles)}
    return {"mismatch": await _compare_engines(examples, player)}


async def _prompts(examples: Examples, roles: Roles) -> dict[str, list[PreparedPrompt]]:
    return {
        kind: await PromptStream(data, order, roles.data, len(order)).take()
        for kind, (data, order) in examples.items()
    }


async def _learn_once(examples: Examples, roles: Roles) -> dict[str, float]:
    losses = {}
    for kind, rows in (await _prompts(examples, roles)).items():
        groups = [row.group for row in rows]
        set_tokens(batch := collate(groups), "advantages", batch["sampled"].values().float())
        metrics = await roles.actor.update(await roles.with_log_probs(batch, groups), 0.0)
        losses[kind] = metrics["loss"]
        say(f"Loss on {kind} rows: {losses[kind]:.3f}")
    if not all(map(math.isfinite, losses.values())):
        raise TrainingError("The actor gave a non-finite loss. Try model.dtype=float32.")
    return losses


async def _compare_engines(examples: Examples, player: Player) -> dict[str, float]:
    """Compares rollout and actor, moves every weight, syncs, and compares them again."""
    settings, roles = player.settings, player.roles
    limit = settings.rollout.max_tokens
    if not settings.env.has_agent:  # An agent may get no further with replies that are cut off.
        limit = min(SAMPLED_TOKENS, limit)
    sampling = replace(settings.rollout.train_sampling, n=2, max_tokens=limit)
    options = PlayOptions(sampling, for_training=True)
    guards = Guards(settings.trainer, roles.actor)
    worst = dict.fromkeys(examples, 0.0)
    roles.rollout.passes_features = False  # So that the two towers are compared as well.

    async def compare(moment: str) -> list[TensorDict]:
        batches, gaps, played = [], {}, []
        for kind, rows in (await _prompts(examples, roles)).items():
            groups = [row.seeded(settings.trainer.seed) for row in rows]
            await together(player.sample(group, options) for group in groups)
            require_an_episode(groups)
            played += groups
            batches.append(await roles.with_log_probs(collate(groups), groups))
            gaps[kind] = await mismatch_of(roles.actor, batches[-1])
            worst[kind] = max(worst[kind], gaps[kind])
        say(f"Mismatch {moment}: {', '.join(f'{kind} {gap:.1e}' for kind, gap in gaps.items())}")
        if settings.env.has_agent:
            say(f"  That is over {_calls_in(played)}.")
        if not all(map(math.isfinite, gaps.values())):
            raise TrainingError("An engine gave non-finite log-probs. Try model.dtype=float32.")
        guards.check_mismatch(max(gaps.values()))
        return batches

    batches = await compare("at the start")
    for lr in TRIAL_RATES:  # The rate rises until stale weights would stand out from rounding.
        for batch in batches:
            set_tokens(batch, "advantages", -batch["sampled"].values().float())
            await roles.actor.update(batch, lr)
        moved = max([await mismatch_of(roles.actor, batch) for batch in batches])
        if moved > 2 * (guards.max_mismatch or 0):
            break
    else:
        warn("Trial updates barely changed the model, so the sync is not proven.")
    say(f"Trial updates moved the actor's log-probs by {moved:.1e}.")
    await roles.rollout.load_weights()
    await compare("after syncing the changed weights")
    return worst


def _calls_in(groups: list[Group]) -> str:
    episodes = [(group, episode) for group in groups for episode in group.episodes]
    calls = sum(episode.turns for _, episode in episodes)
    images = {digest for pair in episodes for digest in image_numbers(*pair)}
    return f"{calls} calls of the agent, with the {len(images)} different images that it sent"
