"""The roles of a run. To add one, add an entry to `role_table`."""

import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import cast

import torch
from tensordict import TensorDict

from rlvlm.batch import require_declared, set_tokens
from rlvlm.console import say
from rlvlm.errors import UserError, require
from rlvlm.models.spec import ModelSpec
from rlvlm.settings import Settings
from rlvlm.workers.data import DataEngine
from rlvlm.workers.env.player import Player
from rlvlm.workers.env.pool import Environments
from rlvlm.workers.rollout.engine import RolloutSetup
from rlvlm.workers.rollout.group import RolloutGroup
from rlvlm.workers.runtime.cluster import connected
from rlvlm.workers.runtime.group import WorkerGroup
from rlvlm.workers.runtime.hardware import GET_VLLM, usable_cores
from rlvlm.workers.runtime.placement import Placement, start_local_workers
from rlvlm.workers.runtime.slots import Demand
from rlvlm.workers.runtime.starting import gather_starting
from rlvlm.workers.runtime.supervisor import Restarts, Role, Supervisor
from rlvlm.workers.runtime.survey import Cluster, GpuNode
from rlvlm.workers.sync.stream import choose_route
from rlvlm.workers.training.engine import TrainingSetup
from rlvlm.workers.training.group import TrainingGroup


def role_table(
    s: Settings, spec: ModelSpec, media: Mapping[str, int], cluster: Cluster, trains: bool = True
) -> list[Role]:
    """`media` has the most images and videos in one sequence."""
    engine = cluster.hardware.rollout_engine(s.rollout.engine)
    dtype, longest = cluster.hardware.compute_dtype(s.model.dtype), s.longest_sequence
    takes_turns, sample_limit = cluster.takes_turns(s.cluster), s.longest_trained
    sampling = RolloutSetup(s.model, s.rollout, dtype, longest, dict(media), takes_turns)
    sampling = replace(sampling, multi_turn=s.env.is_used)
    _check_rollout(engine, sampling, spec, cluster.hardware.device)
    replicas = Demand(s.rollout.workers, s.rollout.tensor_parallel, key="rollout.tensor_parallel")
    rollout = Role("rollout", RolloutGroup, engine, sampling, replicas, weights_from="actor")
    rollout = replace(rollout, starts_alone=True)  # vLLM sizes its cache by the free memory.

    training = TrainingSetup(s.model, s.actor, s.algorithm, dtype, s.rollout.temperature, longest)
    training = replace(training, max_tokens=sample_limit, seed=s.trainer.seed, trains=trains)
    key = "actor.shard_size" if s.actor.shard_size else "actor.tensor_parallel"
    together = s.actor.shard_size or s.actor.tensor_parallel
    ranks = Demand(s.actor.workers, 1, together, s.actor.fewest_workers, key)
    actor = Role("actor", TrainingGroup, s.actor.engine, training, ranks, stateful=True)

    table, fills = [rollout, actor], ("ref_log_probs", "reference")
    if trains and s.algorithm.kl_coef and s.model.lora.rank:
        table[1] = replace(actor, fills=fills)  # The actor as it began is the reference.
    elif trains and s.algorithm.kl_coef:
        frozen = replace(training, trains=False)
        size = replace(ranks, workers=s.reference.workers or s.actor.workers)
        table.append(Role("reference", TrainingGroup, s.actor.engine, frozen, size, fills=fills))
    return table


class Roles(Supervisor):
    """A table's running workers, and the data workers. `cleanup` ends them all."""

    def __init__(
        self,
        table: list[Role],
        cluster: Cluster,
        settings: Settings,
        cleanup: ExitStack,
        restarts: Restarts | None = None,
        folder: Path | None = None,
        saves: bool = False,
        env: Environments | None = None,
    ) -> None:
        """The workers' logs go under `folder`. An actor that `saves` there must see it."""
        require_declared(role.fills[0] for role in table if role.fills)
        restarts = restarts or Restarts(settings.cluster.max_restarts)
        demands = {role.name: role.demand for role in table}
        again, logs = restarts.total > 0, folder / "logs" if folder else None
        placement = Placement(cluster, demands, settings.cluster, cleanup, again, logs)
        for node in placement.gpu_nodes():
            require_fit(node, table, cluster)
        _announce(table, placement)
        super().__init__(table, placement, restarts)
        self.rollout = cast(RolloutGroup, self.groups["rollout"])
        self.actor = cast(TrainingGroup, self.groups["actor"])
        if folder and saves:
            require_shared(folder, self.actor, settings.cluster.start_timeout_s)
        say("Loading the model. A Hub model is downloaded the first time, which can take minutes.")
        count = settings.data.workers or min(8, max(1, usable_cores() // 4))
        local = start_local_workers(count, cleanup)
        self.data = WorkerGroup[DataEngine]("data", local, settings.cluster.timeout_s)
        given: tuple = (settings, self.actor.setup.dtype, self.rollout.role.engine == "vllm")
        given += (env.catalogue if env else None,)
        starting = self.data.each(lambda w: w.start.remote("rlvlm.workers.data:DataEngine", *given))
        self.load(*self.groups, beside=starting)
        #: None if every episode is a single completion.
        self.player = Player(env, self.rollout, self.data, settings) if env else None
        if self.player:
            cleanup.callback(self.player.close)

    def with_log_probs(self, batch: TensorDict) -> TensorDict:
        """Adds the frozen log-probs of each role that `fills` a field."""
        for group in self.groups.values():
            if group.role.fills:
                field, phase = group.role.fills
                with self.timer.phase(phase):
                    set_tokens(batch, field, cast(TrainingGroup, group).log_probs(batch, True))
        return batch


def start_roles(
    settings: Settings,
    spec: ModelSpec,
    media: Mapping[str, int],
    cleanup: ExitStack,
    trains: bool,
    env: Environments | None = None,
) -> Roles:
    """For a command that has no checkpoint to restart from."""
    cleanup.enter_context(connected())
    cluster = Cluster.survey(settings.cluster.wait_s)
    table, folder = role_table(settings, spec, media, cluster, trains), settings.trainer.output_dir
    return Roles(
        table, cluster, settings, cleanup, folder=Path(folder) if folder else None, env=env
    )


def require_fit(node: GpuNode, table: list[Role], cluster: Cluster) -> None:
    """Refuses a node that can't run what was chosen for the whole cluster."""
    engines, name = {role.engine for role in table}, f"The node {node.address}"
    if "vllm" in engines and not node.hardware.vllm:
        raise UserError(f"{name} lacks vLLM's CUDA build. {GET_VLLM}")
    if table[0].setup.dtype == torch.bfloat16 and cluster.hardware.bf16 > node.hardware.bf16:
        raise UserError(f"{name} has GPUs without bf16, unlike others. Set model.dtype=float32.")
    compiled = any(role.setup.actor.compile for role in table if role.stateful)
    if (compiled or engines & {"vllm", "megatron"}) and not node.compiles:
        raise UserError(
            f"{name} has no C compiler that finds Python.h, and Triton needs one. Install both "
            "(`apt-get install g++ python3-dev`), or set CC."
        )


def require_shared(folder: Path, group: WorkerGroup, limit_s: float = 300) -> None:
    """Each rank writes its own part of a checkpoint, so each must see the run's folder."""
    with tempfile.NamedTemporaryFile(dir=folder, prefix=".probe-") as probe:
        calls = group.each(lambda worker: worker.sees.remote(Path(probe.name)))
        seen = gather_starting([replace(c, purpose=f"read {folder}") for c in calls], limit_s)
    if not all(seen):
        raise UserError(
            f"trainer.output_dir={folder} is not shared with {group.label(seen.index(False))}. "
            "Choose a folder that every node mounts at the same path."
        )


def _announce(table: list[Role], placement: Placement) -> None:
    listed = ", ".join(f"{r.name}: {len(placement.plan[r.name])} × {r.engine}" for r in table)
    dtype = str(table[0].setup.dtype).removeprefix("torch.")
    say(f"Workers on {placement.device}, in {dtype}; {listed}")
    nodes = len({node for node, _ in placement.slots})
    routes = [choose_route(placement, r.name, r.weights_from) for r in table if r.weights_from]
    say(f"Nodes: {nodes}, {placement.settings.placement}; weight sync: {', '.join(routes)}")


def _check_rollout(engine: str, setup: RolloutSetup, spec: ModelSpec, device: str) -> None:
    size = setup.rollout.tensor_parallel
    if engine != "vllm":
        require("rollout.tensor_parallel", size, size == 1, "1, unless rollout=vllm")
        return
    used = {kind for kind, most in setup.media_limits.items() if most}
    if obstacle := spec.adapter.vllm_obstacle(used, device, setup.dtype):
        raise UserError(f"vLLM can't run this: {obstacle}. Use rollout=transformers, which can.")
    heads = getattr(spec.config.get_text_config(), "num_attention_heads", size)
    require("rollout.tensor_parallel", size, heads % size == 0, f"a divisor of {heads} heads")
