"""Decides what each worker group runs and where, and starts it."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from rlvlm.console import say
from rlvlm.errors import UserError, require
from rlvlm.settings import Settings
from rlvlm.trainer.inputs.preflight import Inputs
from rlvlm.workers.rollout.engine import RolloutSetup
from rlvlm.workers.rollout.group import RolloutGroup
from rlvlm.workers.runtime.group import START_TIMEOUT_S, WorkerGroup
from rlvlm.workers.runtime.hardware import usable_cores
from rlvlm.workers.runtime.placement import Cluster, Placement, start_local_workers
from rlvlm.workers.runtime.slots import Demand
from rlvlm.workers.training.engine import TrainingSetup
from rlvlm.workers.training.group import TrainingGroup


class Staffing:
    def __init__(
        self, settings: Settings, inputs: Inputs, cluster: Cluster, trains: bool = True
    ) -> None:
        self.settings, self.spec, self.cluster = settings, inputs.spec, cluster
        self.engine = cluster.hardware.rollout_engine(settings.rollout.engine)
        self.dtype = cluster.hardware.compute_dtype(settings.model.dtype)
        self.media = {
            kind: max(dataset.most_media[kind] for dataset in inputs.data.values())
            for kind in inputs.spec.adapter.modalities()
        }
        self.setup = TrainingSetup(
            settings.model,
            settings.actor,
            settings.algorithm,
            self.dtype,
            settings.rollout.temperature,
            settings.longest_sequence,
            settings.trainer.seed,
            trains,
        )
        self._check_rollout()

    def place(self, cleanup: ExitStack, restarted: bool) -> Placement:
        settings, demands = self.settings, self._demands()
        placement = Placement(self.cluster, demands, settings.cluster, cleanup, restarted)
        engines = dict.fromkeys(demands, settings.actor.engine) | {"rollout": self.engine}
        listed = ", ".join(f"{g}: {len(placement.plan[g])} × {engines[g]}" for g in demands)
        dtype = str(self.dtype).removeprefix("torch.")
        say(f"Workers on {self.cluster.hardware.device}, in {dtype}; {listed}")
        nodes = len({node for node, _ in placement.slots})
        say(f"Nodes: {nodes}, {settings.cluster.placement}; weight sync: {self._route(placement)}")
        return placement

    def rollout(self, hosts: list[Any], placement: Placement) -> RolloutGroup:
        s = self.settings
        setup = RolloutSetup(
            s.model, s.rollout, self.dtype, s.longest_sequence, self.media, placement.takes_turns
        )
        route, neighbours = self._route(placement), placement.neighbours()
        return RolloutGroup(hosts, self.engine, setup, s.cluster.timeout_s, route, neighbours)

    def training(self, name: str, hosts: list[Any]) -> TrainingGroup:
        setup = self.setup if name == "actor" else replace(self.setup, trains=False)
        return TrainingGroup(name, hosts, setup, self.settings.cluster.timeout_s)

    def preparers(self, cleanup: ExitStack) -> WorkerGroup:
        s = self.settings
        count = s.data.workers or min(8, max(1, usable_cores() // 4))
        group = WorkerGroup("data", start_local_workers(count, cleanup), s.cluster.timeout_s)
        given = (s.model, s.data, s.rollout.longest_completion, self.dtype, self.engine == "vllm")
        engine = "rlvlm.workers.data:DataEngine"
        group.results([host.start.remote(engine, *given) for host in group.hosts], START_TIMEOUT_S)
        return group

    def _demands(self) -> dict[str, Demand]:
        s, actor = self.settings, self.settings.actor
        key = "actor.shard_size" if actor.shard_size else "actor.tensor_parallel"
        together = actor.shard_size or actor.tensor_parallel
        ranks = Demand(actor.workers, 1, together, actor.fewest_workers, key)
        replicas = Demand(
            s.rollout.workers, s.rollout.tensor_parallel, key="rollout.tensor_parallel"
        )
        demands = {"rollout": replicas, "actor": ranks}
        if self.setup.trains and s.algorithm.kl_coef and not s.model.lora.rank:
            demands["reference"] = replace(ranks, workers=s.reference.workers or actor.workers)
        return demands

    def _route(self, placement: Placement) -> str:
        cluster = self.settings.cluster
        if cluster.sync == "ipc" and not placement.neighbours():
            raise UserError(
                "cluster.sync=ipc needs an actor rank on each of the rollout's GPUs. "
                "Raise actor.workers, or use cluster.sync=host."
            )
        if cluster.sync != "auto":
            return cluster.sync
        if self.cluster.hardware.device != "cuda":
            return "host"
        return (
            "nccl" if cluster.placement == "split" else "ipc" if placement.neighbours() else "host"
        )

    def _check_rollout(self) -> None:
        size = self.settings.rollout.tensor_parallel
        if self.engine != "vllm":
            require("rollout.tensor_parallel", size, size == 1, "1, unless rollout=vllm")
            return
        used = {kind for kind, most in self.media.items() if most}
        device = self.cluster.hardware.device
        if obstacle := self.spec.adapter.vllm_obstacle(used, device, self.dtype):
            raise UserError(
                f"vLLM can't run this: {obstacle}. Use rollout=transformers, which can."
            )
        heads = getattr(self.spec.config.get_text_config(), "num_attention_heads", size)
        require("rollout.tensor_parallel", size, heads % size == 0, f"a divisor of {heads} heads")
