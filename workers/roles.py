"""A run's workers, started from its table of roles."""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import ray
import torch
from tensordict import TensorDict

from rlvlm.batch import require_declared, set_tokens
from rlvlm.console import say
from rlvlm.episode import Group
from rlvlm.errors import UserError
from rlvlm.progress import doing
from rlvlm.settings import Settings, TeacherSettings
from rlvlm.workers.data.client import DRIVERS_NODE, DataClient, data_workers
from rlvlm.workers.data.client import ENGINE as DATA_ENGINE
from rlvlm.workers.data.engine import media_forms
from rlvlm.workers.judge.client import JudgeClient
from rlvlm.workers.rollout.client import RolloutClient
from rlvlm.workers.rollout.weight_sync import choose_route
from rlvlm.workers.runtime.client import Client
from rlvlm.workers.runtime.event_loop import Job, together, wait
from rlvlm.workers.runtime.hardware import GET_VLLM, usable_cores
from rlvlm.workers.runtime.placement import Placement, start_local_workers
from rlvlm.workers.runtime.starting import gather_starting
from rlvlm.workers.runtime.supervisor import Restarts, Role, Supervisor
from rlvlm.workers.runtime.survey import Cluster, GpuNode, nodes_with
from rlvlm.workers.runtime.timer import Timer
from rlvlm.workers.table import REFERENCE_FIELD, reference_role
from rlvlm.workers.training.client import TrainingClient
from rlvlm.workers.user_code.client import EnvClient
from rlvlm.workers.user_code.environments import Environments
from rlvlm.workers.user_code.hosts import Hosts
from rlvlm.workers.user_code.scorer import FindServer


class Roles(Supervisor):
    """A table's running workers, the data workers and the hosts of environments."""

    def __init__(
        self,
        table: list[Role],
        cluster: Cluster,
        settings: Settings,
        cleanup: ExitStack,
        restarts: Restarts | None = None,
        folder: Path | None = None,
    ) -> None:
        """Starts their processes, which import their libraries while the caller goes on.

        `open` then starts the engines, and `cleanup` ends it all. The logs go under `folder`.
        """
        require_declared(role.fills[0] for role in table if role.fills)
        restarts = restarts or Restarts(settings.cluster.max_restarts)
        demands = {role.name: role.demand for role in table}
        is_restart, logs = restarts.total > 0, folder / "logs" if folder else None
        placement = Placement(cluster, demands, settings.cluster, cleanup, is_restart, logs)
        super().__init__(placement, restarts)
        self._settings, self._is_restart = settings, is_restart
        self._data_workers = self._start_data_workers(table, settings.data.workers, cleanup)
        self._starting = Job(self._start_processes(table, cluster))
        cleanup.callback(self._starting.cancel)
        self._starting.start()

    def open(
        self,
        table: list[Role],
        saves_to: Path | None = None,
        environments: Environments | None = None,
    ) -> None:
        """`table` has the same roles and sizes as before, but its setups may know the data by now.

        An actor that `saves_to` a folder must see it.
        """
        settings, placement, cleanup = self._settings, self.placement, self.placement.cleanup
        _announce(table, placement)
        with doing("starting the workers"):
            self._starting.result()
        for role in table:
            self.clients[role.name].role = role
        self.actor = cast(TrainingClient, self.clients["actor"])
        #: Supervised training has a rollout only to validate, and may have none.
        self.has_rollout = "rollout" in self.clients
        #: The `frozen` models that have GPUs of their own, and so work while the rollout samples.
        self.frozen_on_own_gpus = [
            model
            for model in self.frozen
            # With LoRA, the actor is also the reference.
            if settings.cluster.placement == "split" and model is not self.actor
        ]
        if saves_to:
            wait(require_shared(saves_to, self.actor, settings.cluster.start_timeout_s))
        say("Loading the model. A Hub model is downloaded the first time, which can take minutes.")
        if "teacher" not in self.clients:
            settings = replace(settings, teacher=TeacherSettings())
        forms = media_forms(settings, self.has_rollout and self.rollout.role.engine == "vllm")
        self.data = DataClient(self._data_workers, forms, settings.cluster.timeout_s)
        catalogue = environments.catalogue if environments else None
        self._data_arguments = settings, self.actor.setup.dtype, forms, catalogue
        self._most_data_workers = settings.data.workers
        #: None if every episode is a single completion.
        self.env: EnvClient | None = None
        hosts = None
        if environments and self.has_rollout:
            if settings.env.workers or settings.env.resources:
                hosts = Hosts(
                    environments.setup, placement, self.data, self._add_place, self._is_restart
                )
                cleanup.callback(lambda: wait(hosts.close()))
            self.env = EnvClient(environments, hosts, settings.cluster.max_restarts)
        if self.has_rollout:
            cleanup.callback(lambda: wait(self.rollout.stop()))
        loading = self.load(*self.clients, beside=self.data.each(self._start_data_engine))
        with doing("loading the model"):
            wait(together([loading, hosts.start()] if hosts else [loading]))
        self.restarts.started = True

    @property
    def rollout(self) -> RolloutClient:
        return cast(RolloutClient, self.clients["rollout"])

    @property
    def frozen(self) -> list[TrainingClient]:
        """The models that give frozen log-probs: the reference and the teacher."""
        return [cast(TrainingClient, c) for c in self.clients.values() if c.role.fills]

    @property
    def judges(self) -> dict[str, FindServer]:
        clients = self.clients.items()
        return {name: client.address for name, client in clients if isinstance(client, JudgeClient)}

    async def reference(self) -> TrainingClient:
        """A user's loop may be the first to need it. It then starts now, on the actor's GPUs."""
        role = reference_role(self._settings, self.actor.role)
        if role.name == self.actor.name:
            self.actor.role = role
        elif role.name not in self.clients:
            if self.placement.has_gpus and not self.placement.shares_gpus:
                raise UserError(
                    "This session has no reference, and with cluster.placement=split it needs GPUs "
                    "of its own from the start. Set reference.workers."
                )
            say("Starting the reference.")
            await self.add(role, beside=self.actor.name)
        return cast(TrainingClient, self.clients[role.name])

    async def pass_on_weights(self, will_sample: bool, timer: Timer) -> None:
        """After the actor's step. If no sampling is expected, the sync waits until it is needed."""
        if self.has_rollout and (will_sample or self.rollout.is_sampling):
            with timer.phase("sync"):
                await self.rollout.load_weights()
        else:
            await self.mark_weights_outdated()

    async def mark_weights_outdated(self) -> None:
        if self.has_rollout:
            self.rollout.mark_weights_outdated()

    async def with_log_probs(
        self,
        batch: TensorDict,
        groups: Sequence[Group],
        timer: Timer | None = None,
        skips_reference: bool = False,
    ) -> TensorDict:
        """Adds the frozen log-probs of each role that `fills` a field. `batch` is those groups."""
        episodes = [episode for group in groups for episode in group.episodes if episode.segments]
        for model in self.frozen:
            assert model.role.fills
            field, phase = model.role.fills
            if skips_reference and field == REFERENCE_FIELD:
                continue
            with (timer or Timer()).phase(phase):
                if all(field in episode.frozen_log_probs for episode in episodes):
                    known = [episode.frozen_log_probs[field] for episode in episodes]
                    set_tokens(batch, field, np.concatenate(known))
                else:
                    set_tokens(batch, field, await model.frozen_log_probs(batch, groups))
        return batch

    async def _start_processes(self, table: list[Role], cluster: Cluster) -> None:
        async def check_nodes() -> None:
            for node in await self.placement.gpu_nodes():
                require_fit(node, table, cluster)

        await together([check_nodes(), self.start(table)])

    def _start_data_workers(
        self, table: list[Role], total: int | None, cleanup: ExitStack
    ) -> dict[str, list[Any]]:
        """Beside the driver, and on each node that computes."""
        roles = [role.name for role in table if not role.demand.apart]
        cores = {DRIVERS_NODE: usable_cores()} | self.placement.other_nodes(roles)
        return {
            node: start_local_workers(count, cleanup, None if node == DRIVERS_NODE else node)
            for node, count in zip(cores, data_workers([*cores.values()], total), strict=True)
        }

    def _start_data_engine(self, worker: Any) -> Any:
        return worker.start.remote(DATA_ENGINE, *self._data_arguments)

    async def _add_place(self, node: str) -> str:
        """A new host's images need data workers on its node, which may have none yet."""
        settings = self.placement.settings

        async def start() -> list[Any]:
            (count,) = data_workers([nodes_with("CPU").get(node, 1)], None)
            with ExitStack() as unless_started:
                count = min(count, self._most_data_workers or count)
                workers = start_local_workers(count, unless_started, node)
                starting = Client[Any]("data", workers, settings.timeout_s)
                calls = starting.each(self._start_data_engine)
                await gather_starting(calls, settings.start_timeout_s)
                self.placement.cleanup.push(unless_started.pop_all())
            return workers

        is_here = node == ray.get_runtime_context().get_node_id()
        return await self.data.add_place(DRIVERS_NODE if is_here else node, start)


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


async def require_shared(folder: Path, client: Client, limit_s: float = 300) -> None:
    """Each rank writes its own part of a checkpoint, so each must see the run's folder."""
    with tempfile.NamedTemporaryFile(dir=folder, prefix=".probe-") as probe:
        calls = client.each(lambda worker: worker.sees.remote(Path(probe.name)))
        calls = [replace(call, purpose=f"read {folder}") for call in calls]
        seen = await gather_starting(calls, limit_s)
    if not all(seen):
        raise UserError(
            f"trainer.output_dir={folder} is not shared with {client.label(seen.index(False))}. "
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
