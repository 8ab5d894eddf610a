"""What to change when a run doesn't fit. Changes that keep its results come first."""

import math
from collections.abc import Iterator
from typing import Any

from rlvlm.settings import Settings
from rlvlm.trainer.planning.estimate import (
    PROCESS_GPU,
    ROLLOUT_WORKSPACE,
    SPARE,
    Estimate,
    episodes,
)

Changes = dict[str, Any]
# With these, vLLM ignores `rollout.gpu_memory_share`.
OWN_SIZES = {"gpu_memory_utilization", "kv_cache_memory_bytes"}


def remedies(s: Settings, found: Estimate) -> Iterator[Changes]:
    """Each may help with one of the problems. Some may be invalid for the model or the nodes."""
    filling: Changes = {f"{name}.workers": None for name in found.workers if vars(s)[name].workers}
    more_nodes = filling | {"plan.nodes": 2 * s.plan.nodes}
    if "placement" in found.problems:
        yield filling
        yield filling | {"cluster.placement": "colocated"}
        together = (s.rollout.tensor_parallel, s.actor.tensor_parallel, s.actor.shard_size or 1)
        if max(together) <= s.plan.gpus:
            yield more_nodes
    elif "rollout" in found.problems:
        yield {"rollout.gpu_memory_share": _largest_share(found)}
    elif "cache" in found.problems:
        yield from _for_the_cache(s, found)
    else:
        yield from _for_training(s, found)
        if found.usage["actor"].state > SPARE * found.gpu:  # Only the state is spread.
            yield more_nodes


def _for_the_cache(s: Settings, found: Estimate) -> Iterator[Changes]:
    sizes, cache, share = found.rollout, found.phases["rollout"]["cache"], _largest_share(found)
    gains = share > (sizes.weights + cache + ROLLOUT_WORKSPACE) / found.gpu + 0.005
    if gains and not s.rollout.engine_kwargs.keys() & OWN_SIZES:
        yield {"rollout.gpu_memory_share": share}
    # With a margin, since vLLM rounds its blocks up.
    if sizes.recurrent > cache and (room := int(0.8 * cache / sizes.recurrent * sizes.sequences)):
        yield {"rollout.engine_kwargs.max_num_seqs": room}
    yield from _wider_replicas(s)


def _largest_share(found: Estimate) -> float:
    beside = max(SPARE * found.gpu, found.outside_share) + found.phases["rollout"]["CUDA and NCCL"]
    return math.floor(100 * (1 - beside / found.gpu)) / 100


def _wider_replicas(s: Settings) -> Iterator[Changes]:
    if (split := 2 * s.rollout.tensor_parallel) <= s.plan.gpus:
        fewer = {"rollout.workers": max(s.rollout.workers // 2, 1)} if s.rollout.workers else {}
        yield {"rollout.tensor_parallel": split} | fewer


def _for_training(s: Settings, found: Estimate) -> Iterator[Changes]:
    actor, usage = s.actor, found.usage["actor"]
    state = usage.state
    room = (1 - SPARE) * found.gpu - PROCESS_GPU * len(found.workers) - state
    if "actor" in found.problems and room > 0:
        if not actor.gradient_checkpointing:
            yield {"actor.gradient_checkpointing": True}
        # Some of the rest doesn't shrink with the tokens, so it aims low.
        halvings = max(math.ceil(math.log2(1.5 * (usage.peak - state) / room)), 1)
        sequence = math.ceil(usage.longest / actor.context_parallel)
        tokens = max(actor.micro_batch_tokens >> halvings, sequence)
        if tokens < actor.micro_batch_tokens:
            yield {"actor.micro_batch_tokens": tokens}
        elif actor.engine == "fsdp" and actor.share_prefix:  # One sequence is too much for a rank.
            yield from _splitting(s, found.workers["actor"], halvings)
    if actor.shard_size:
        yield {"actor.shard_size": None}
    if found.problems.keys() == {"sync"} and s.cluster.placement == "colocated":
        yield from _wider_replicas(s)
    if actor.engine == "megatron":
        for kind in ("expert", "tensor", "pipeline"):
            if found.workers["actor"] % (size := 2 * getattr(actor, f"{kind}_parallel")) == 0:
                yield {f"actor.{kind}_parallel": size}
    elif not s.model.lora.rank:
        yield {"model.lora.rank": 32} | ({"reference.workers": None} if s.reference.workers else {})


def _splitting(s: Settings, workers: int, halvings: int) -> Iterator[Changes]:
    """The most ranks that may be needed come first. Between them, they hold a whole group."""
    group = s.data.max_prompt_tokens + episodes(s) * s.longest_trained
    for doublings in range(halvings, 0, -1):
        if workers % (ranks := s.actor.context_parallel << doublings) == 0:
            tokens = math.ceil(group / ranks)
            changes = {"actor.context_parallel": ranks, "actor.micro_batch_tokens": tokens}
            yield changes | ({"actor.compile": False} if s.actor.compile else {})
