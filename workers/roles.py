"""The roles of a run. To add one, add an entry to `role_table`."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import cast

import torch
from tensordict import TensorDict

from rlvlm.batch import require_declared, set_tokens
from rlvlm.console import say
from rlvlm.episode import Group
from rlvlm.errors import UserError, require
from rlvlm.models.spec import ModelSpec
from rlvlm.rewards.extras import Server
from rlvlm.rewards.judge_settings import JudgeSettings
from rlvlm.settings import ActorSettings, Settings, TeacherSettings
from rlvlm.workers.data import DataEngine
from rlvlm.workers.env.player import Player
from rlvlm.workers.env.pool import Environments
from rlvlm.workers.judge.engine import JudgeSetup
from rlvlm.workers.judge.group import JudgeGroup
from rlvlm.workers.rewards.scorer import Scorer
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
from rlvlm.workers.training.teacher import TeacherGroup


def role_table(
    s: Settings,
    spec: ModelSpec,
    media: Mapping[str, int],
    cluster: Cluster,
    trains: bool = True,
    samples: bool = True,
    judges: Mapping[str, JudgeSettings] | None = None,
) -> list[Role]:
    """`media` has the most images and videos in one sequence."""
    dtype, longest = cluster.hardware.compute_dtype(s.model.dtype), s.longest_sequence
    training = TrainingSetup(s.model, s.actor, s.algorithm, dtype, 1.0, longest)
    training = replace(training, max_tokens=s.longest_trained, seed=s.trainer.seed, trains=trains)
    if not s.algorithm.supervised:  # It is trained on the distribution that was sampled.
        training = replace(training, temperature=s.rollout.temperature, cut=s.rollout.cut)
    key = "actor.shard_size" if s.actor.shard_size else "actor.tensor_parallel"
    together = s.actor.shard_size or s.actor.tensor_parallel
    ranks = Demand(s.actor.workers, 1, together, s.actor.fewest_workers, key)
    actor = Role("actor", TrainingGroup, s.actor.engine, training, ranks, stateful=True)

    table = [_rollout_role(s, spec, media, cluster, dtype), actor] if samples else [actor]
    fills = ("ref_log_probs", "reference")
    if trains and s.algorithm.kl_coef and s.model.lora.rank:
        table[-1] = replace(actor, fills=fills)  # The actor as it began is the reference.
    elif trains and s.algorithm.kl_coef:
        frozen = replace(training, trains=False)
        size = replace(ranks, workers=s.reference.workers or s.actor.workers)
        table.append(Role("reference", TrainingGroup, s.actor.engine, frozen, size, fills=fills))
    if trains and s.teacher.path:
        table.append(_teacher_role(s, training))
    served = (judges or {}).items() if samples else ()
    return table + [_judge_role(name, judge, s, cluster) for name, judge in served]


def _rollout_role(
    s: Settings, spec: ModelSpec, media: Mapping[str, int], cluster: Cluster, dtype: torch.dtype
) -> Role:
    engine, takes_turns = (
        cluster.hardware.rollout_engine(s.rollout.engine),
        cluster.takes_turns(s.cluster),
    )
    setup = RolloutSetup(s.model, s.rollout, dtype, s.longest_sequence, dict(media), takes_turns)
    setup = replace(setup, multi_turn=s.env.is_used)
    _check_rollout(engine, setup, spec, cluster.hardware.device)
    replicas = Demand(s.rollout.workers, s.rollout.tensor_parallel, key="rollout.tensor_parallel")
    role = Role("rollout", RolloutGroup, engine, setup, replicas, weights_from="actor")
    return replace(role, starts_alone=True)  # vLLM sizes its cache by the free memory.


def _teacher_role(s: Settings, student: TrainingSetup) -> Role:
    """It runs on FSDP, which takes any family. Only its own context limits its prompts."""
    shares, budget = s.actor.share_prefix, s.actor.micro_batch_tokens
    sharding = ActorSettings(share_prefix=shares, micro_batch_tokens=budget)
    setup = replace(student, model=s.teacher.model(s.model), actor=sharding, trains=False)
    setup, ranks = replace(setup, longest=2**31), Demand(s.teacher.workers or s.actor.workers)
    return Role(
        "teacher", TeacherGroup, "fsdp", setup, ranks, fills=("teacher_log_probs", "teacher")
    )


def _judge_role(name: str, judge: JudgeSettings, s: Settings, cluster: Cluster) -> Role:
    hardware, key = cluster.hardware, f"reward.kwargs.{name}.tensor_parallel"
    engine, size = hardware.rollout_engine(s.rollout.engine), judge.tensor_parallel
    require(key, size, size == 1 or engine == "vllm", "1, unless rollout=vllm")
    dtype, on_cpu = hardware.compute_dtype(s.model.dtype), hardware.device == "cpu"
    setup = JudgeSetup(judge, dtype, on_cpu, s.model.trust_remote_code)
    return Role(name, JudgeGroup, engine, setup, Demand(1, size, key=key, apart=True))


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
        #: Supervised training has a rollout only to validate, and may have none.
        self.samples, self._supervised = "rollout" in self.groups, settings.algorithm.supervised
        self.actor = cast(TrainingGroup, self.groups["actor"])
        if folder and saves:
            require_shared(folder, self.actor, settings.cluster.start_timeout_s)
        say("Loading the model. A Hub model is downloaded the first time, which can take minutes.")
        count = settings.data.workers or min(8, max(1, usable_cores() // 4))
        local = start_local_workers(count, cleanup)
        self.data = WorkerGroup[DataEngine]("data", local, settings.cluster.timeout_s)
        if "teacher" not in self.groups:  # Then the data workers make no twins.
            settings = replace(settings, teacher=TeacherSettings())
        given: tuple = (
            settings,
            self.actor.setup.dtype,
            any(role.engine == "vllm" for role in table),
        )
        given += (env.catalogue if env else None,)
        starting = self.data.each(lambda w: w.start.remote("rlvlm.workers.data:DataEngine", *given))
        self.load(*self.groups, beside=starting)
        #: None if every episode is a single completion.
        self.player = (
            Player(env, self.rollout, self.data, settings) if env and self.samples else None
        )
        if self.player:
            cleanup.callback(self.player.close)

    @property
    def rollout(self) -> RolloutGroup:
        return cast(RolloutGroup, self.groups["rollout"])

    @property
    def judges(self) -> dict[str, Callable[[], Server]]:
        groups = self.groups.items()
        return {name: group.address for name, group in groups if isinstance(group, JudgeGroup)}

    def pass_on_weights(self) -> None:
        if not self._supervised:
            self.rollout.load_weights()
        elif self.samples:
            self.rollout.outdate()

    def with_log_probs(self, batch: TensorDict, groups: Sequence[Group]) -> TensorDict:
        """Adds the frozen log-probs of each role that `fills` a field."""
        for group in self.groups.values():
            if group.role.fills:
                field, phase = group.role.fills
                with self.timer.phase(phase):
                    values = cast(TrainingGroup, group).frozen_log_probs(batch, groups)
                    set_tokens(batch, field, values)
        return batch


def start_roles(
    settings: Settings,
    spec: ModelSpec,
    media: Mapping[str, int],
    cleanup: ExitStack,
    trains: bool,
    env: Environments | None,
    scorer: Scorer,
) -> Roles:
    """For a command that has no checkpoint to restart from."""
    cleanup.enter_context(connected())
    cluster = Cluster.survey(settings.cluster.wait_s)
    samples, folder = not (trains and settings.algorithm.supervised), settings.trainer.output_dir
    table = role_table(settings, spec, media, cluster, trains, samples, scorer.served)
    roles = Roles(
        table, cluster, settings, cleanup, folder=Path(folder) if folder else None, env=env
    )
    scorer.use_servers(roles.judges)
    return roles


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
    syncs = ", ".join(routes) or "none"
    say(f"Nodes: {nodes}, {placement.settings.placement}; weight sync: {syncs}")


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
