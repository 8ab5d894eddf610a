"""The part of `rlvlm check` that runs the engines on rows of each modality."""

import math
from dataclasses import replace
from typing import Any

from tensordict import TensorDict

from rlvlm.batch import collate, set_tokens
from rlvlm.console import say, warn
from rlvlm.episode import Group
from rlvlm.errors import TrainingError
from rlvlm.settings import Settings
from rlvlm.trainer.inputs.datasets import Dataset
from rlvlm.trainer.inputs.preflight import Inputs
from rlvlm.trainer.run.guards import Guards
from rlvlm.trainer.run.probe import mismatch_of
from rlvlm.trainer.sources.prompts import PromptStream
from rlvlm.trainer.sources.round import start_round
from rlvlm.workers.roles import Roles

SAMPLED_TOKENS = 16
TRIAL_RATES = (1e-5, 1e-4, 1e-3, 1e-2)
#: For each modality, a set and the order of its first rows.
Examples = dict[str, tuple[Dataset, list[tuple[int, int]]]]


def check_engines(settings: Settings, inputs: Inputs, roles: Roles) -> dict[str, Any]:
    """Gives `mismatch`, or in supervised training `loss`, by modality."""
    examples, supervised = Examples(), settings.algorithm.supervised
    for dataset in (own for own in inputs.data.values() if own.supervised == supervised):
        for kind, rows in dataset.examples.items():
            examples.setdefault(kind, (dataset, [(0, row) for row in rows]))
    if supervised:
        return {"loss": _learn_once(settings, examples, roles)}
    return {"mismatch": _compare_engines(settings, examples, roles)}


def _groups(examples: Examples, roles: Roles, seed: int) -> list[list[Group]]:
    streams = (
        PromptStream(data, order, roles, len(order), seed) for data, order in examples.values()
    )
    return [stream.take() for stream in streams]


def _learn_once(settings: Settings, examples: Examples, roles: Roles) -> dict[str, float]:
    losses = {}
    for kind, groups in zip(examples, _groups(examples, roles, settings.trainer.seed), strict=True):
        set_tokens(batch := collate(groups), "advantages", batch["sampled"].values().float())
        losses[kind] = roles.actor.update(roles.with_log_probs(batch, groups), 0.0)["loss"]
        say(f"Loss on {kind} rows: {losses[kind]:.3f}")
    if not all(map(math.isfinite, losses.values())):
        raise TrainingError("The actor gave a non-finite loss. Try model.dtype=float32.")
    return losses


def _compare_engines(settings: Settings, examples: Examples, roles: Roles) -> dict[str, float]:
    """Compares rollout and actor, moves every weight, syncs, and compares them again."""
    limit = min(SAMPLED_TOKENS, settings.rollout.max_tokens)
    sampling = replace(settings.rollout.train_sampling, n=2, max_tokens=limit)
    guards = Guards(settings.trainer, roles.actor)
    worst = dict.fromkeys(examples, 0.0)
    roles.rollout.passes_features = False  # So that the two towers are compared as well.

    def compare(moment: str) -> list[TensorDict]:
        batches = []
        for groups in _groups(examples, roles, settings.trainer.seed):
            list(start_round(groups, sampling, roles.player or roles.rollout).sampled())
            batches.append(roles.with_log_probs(collate(groups), groups))
        gaps = [mismatch_of(roles.actor, batch) for batch in batches]
        shown = ", ".join(f"{kind} {gap:.1e}" for kind, gap in zip(examples, gaps, strict=True))
        worst.update(
            {kind: max(worst[kind], own) for kind, own in zip(examples, gaps, strict=True)}
        )
        say(f"Mismatch {moment}: {shown}")
        if not all(map(math.isfinite, gaps)):
            raise TrainingError("An engine gave non-finite log-probs. Try model.dtype=float32.")
        guards.check_mismatch(max(gaps))
        return batches

    batches = compare("at the start")
    for lr in TRIAL_RATES:  # The rate rises until stale weights would stand out from rounding.
        for batch in batches:
            set_tokens(batch, "advantages", -batch["sampled"].values().float())
            roles.actor.update(batch, lr)
        moved = max(mismatch_of(roles.actor, batch) for batch in batches)
        if moved > 2 * (guards.max_mismatch or 0):
            break
    else:
        warn("Trial updates barely changed the model, so the sync is not proven.")
    say(f"Trial updates moved the actor's log-probs by {moved:.1e}.")
    roles.rollout.load_weights()
    compare("after syncing the changed weights")
    return worst
