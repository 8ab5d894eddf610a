"""Starts the worker groups of a run."""

from contextlib import ExitStack
from dataclasses import dataclass, replace

import torch
from tensordict import TensorDict

from rlvlm.batch import set_tokens
from rlvlm.errors import UserError
from rlvlm.settings import Settings
from rlvlm.trainer.console import say
from rlvlm.trainer.preflight import Inputs
from rlvlm.workers.cluster import connected
from rlvlm.workers.group import WorkerGroup
from rlvlm.workers.hardware import usable_cores
from rlvlm.workers.placement import cluster_hardware, start_hosts, start_local_hosts
from rlvlm.workers.rollout.engine import RolloutSetup
from rlvlm.workers.rollout_group import RolloutGroup
from rlvlm.workers.training.engine import TrainingSetup
from rlvlm.workers.training_group import TrainingGroup


@dataclass
class Team:
    preparers: WorkerGroup
    rollout: RolloutGroup
    actor: TrainingGroup
    #: None if there is no KL term, or if a LoRA actor serves as the reference.
    reference: TrainingGroup | None
    dtype: torch.dtype

    def with_ref_log_probs(self, batch: TensorDict) -> TensorDict:
        if self.reference:
            set_tokens(batch, "ref_log_probs", self.reference.log_probs(batch))
        elif self.actor.setup.algorithm.kl_coef:
            set_tokens(batch, "ref_log_probs", self.actor.log_probs(batch, method="base_log_probs"))
        return batch


def start_team(settings: Settings, inputs: Inputs, cleanup: ExitStack, trains: bool = True) -> Team:
    """The groups, with the actor's weights in the rollout engines. `cleanup` ends them."""
    cleanup.enter_context(connected())
    hardware = cluster_hardware()
    engine = hardware.rollout_engine(settings.rollout.engine)
    dtype = hardware.compute_dtype(settings.model.dtype)
    media = {
        kind: max(dataset.most_media[kind] for dataset in inputs.data.values())
        for kind in inputs.spec.adapter.modalities()
    }
    used = {kind for kind in media if media[kind]}
    obstacle = inputs.spec.adapter.vllm_obstacle(used, hardware.device, dtype)
    if engine == "vllm" and obstacle:
        raise UserError(f"vLLM can't run this: {obstacle}. Use rollout=transformers, which can.")

    ranks = settings.actor.workers
    if hardware.device == "cpu":
        ranks = ranks or settings.actor.fewest_workers
    asked = {"rollout": settings.rollout.workers, "actor": ranks}
    if trains and settings.algorithm.kl_coef and not settings.model.lora.rank:
        asked["reference"] = settings.reference.workers or ranks
    hosts = start_hosts(asked, settings.cluster.placement, cleanup)
    for group in hosts.keys() - {"rollout"}:
        settings.actor.require_fit(f"{group}.workers", len(hosts[group]))
    names = {"rollout": engine, "actor": settings.actor.engine, "reference": settings.actor.engine}
    listed = ", ".join(f"{group}: {len(hosts[group])} × {names[group]}" for group in hosts)
    say(f"Workers on {hardware.device}, in {str(dtype).removeprefix('torch.')}; {listed}")

    say("Loading the model. A Hub model is downloaded the first time, which can take minutes.")

    shares_gpu = hardware.device == "cuda" and settings.cluster.placement == "colocated"
    longest = settings.longest_sequence
    rollout_setup = RolloutSetup(
        settings.model, settings.rollout, dtype, longest, media, shares_gpu
    )
    setup = TrainingSetup(
        settings.model,
        settings.actor,
        settings.algorithm,
        dtype,
        settings.rollout.temperature,
        longest,
        settings.trainer.seed,
        trains,
    )
    rollout = RolloutGroup(hosts["rollout"], engine, rollout_setup)
    if shares_gpu:  # vLLM counts whatever fills the GPU during its start as its own.
        rollout.ready()
    actor = TrainingGroup("actor", hosts["actor"], setup)
    reference = None
    if "reference" in hosts:
        reference = TrainingGroup("reference", hosts["reference"], replace(setup, trains=False))
    preparers = _start_preparers(settings, dtype, engine == "vllm", cleanup)
    for note in actor.ready():
        say(note)
    if reference:
        reference.ready()
    rollout.ready()
    rollout.load_weights(actor)
    return Team(preparers, rollout, actor, reference, dtype)


def _start_preparers(
    settings: Settings, dtype: torch.dtype, keep_raw: bool, cleanup: ExitStack
) -> WorkerGroup:
    count = settings.data.workers or min(8, max(1, usable_cores() // 4))
    group = WorkerGroup("data", start_local_hosts(count, cleanup))
    arguments = (
        settings.model,
        settings.data,
        settings.rollout.longest_completion,
        dtype,
        keep_raw,
    )
    engine = "rlvlm.workers.preparer:Preparer"
    group.results([host.start.remote(engine, *arguments) for host in group.hosts])
    return group
