"""A run's workers, started from its table of roles."""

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
from rlvlm.errors import UserError
from rlvlm.models.spec import ModelSpec
from rlvlm.rewards.extras import Server
from rlvlm.settings import Settings, TeacherSettings
from rlvlm.workers.data.client import ENGINE as DATA_ENGINE
from rlvlm.workers.data.client import DataClient, data_workers
from rlvlm.workers.env.player import Player
from rlvlm.workers.env.pool import Environments
from rlvlm.workers.judge.client import JudgeClient
from rlvlm.workers.rewards.scorer import Scorer
from rlvlm.workers.rollout.client import RolloutClient
from rlvlm.workers.rollout.weight_sync import choose_route
from rlvlm.workers.runtime.client import Client
from rlvlm.workers.runtime.cluster import connected
from rlvlm.workers.runtime.hardware import GET_VLLM, usable_cores
from rlvlm.workers.runtime.placement import Placement, start_local_workers
from rlvlm.workers.runtime.starting import gather_starting
from rlvlm.workers.runtime.supervisor import Restarts, Role, Supervisor
from rlvlm.workers.runtime.survey import Cluster, GpuNode
from rlvlm.workers.table import role_table
from rlvlm.workers.training.client import TrainingClient
from rlvlm.workers.training.stream import LogProbStream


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
        self.actor = cast(TrainingClient, self.groups["actor"])
        if folder and saves:
            require_shared(folder, self.actor, settings.cluster.start_timeout_s)
        say("Loading the model. A Hub model is downloaded the first time, which can take minutes.")
        others = placement.other_nodes([role.name for role in table if not role.demand.apart])
        near, *far = data_workers([usable_cores(), *others.values()], settings.data.workers)
        spread = [
            worker
            for node, count in zip(others, far, strict=True)
            for worker in start_local_workers(count, cleanup, node)
        ]
        self.data = DataClient(
            start_local_workers(near, cleanup), spread, settings.cluster.timeout_s
        )
        if "teacher" not in self.groups:  # Then the data workers make no twins.
            settings = replace(settings, teacher=TeacherSettings())
        keeps_raw = self.samples and self.rollout.role.engine == "vllm"
        given = settings, self.actor.setup.dtype, keeps_raw, env.catalogue if env else None
        starting = self.data.each(lambda w: w.start.remote(DATA_ENGINE, *given))
        self.load(*self.groups, beside=starting)
        #: By role, for the frozen models that are idle while the rollout samples.
        self.streams = {
            role.name: LogProbStream(cast(TrainingClient, self.groups[role.name]), role.fills[0])
            for role in table
            if role.fills and not role.stateful and settings.cluster.placement == "split"
            if not self._supervised
        }
        #: None if every episode is a single completion.
        self.player = (
            Player(env, self.rollout, self.data, settings) if env and self.samples else None
        )
        if self.player:
            cleanup.callback(self.player.close)

    @property
    def rollout(self) -> RolloutClient:
        return cast(RolloutClient, self.groups["rollout"])

    @property
    def judges(self) -> dict[str, Callable[[], Server]]:
        groups = self.groups.items()
        return {name: group.address for name, group in groups if isinstance(group, JudgeClient)}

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
                    if stream := self.streams.get(group.name):
                        values = stream.values(groups)
                    else:
                        values = cast(TrainingClient, group).frozen_log_probs(batch, groups)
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


def require_shared(folder: Path, group: Client, limit_s: float = 300) -> None:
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
