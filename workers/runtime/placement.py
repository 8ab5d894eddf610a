"""Reserves a plan's slots in a Ray placement group, and starts the workers' processes in them."""

import asyncio
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, TypeVar

import ray
from ray.util import scheduling_strategies as strategies
from ray.util.placement_group import placement_group, remove_placement_group

from rlvlm.compat.ray import available_resources_per_node
from rlvlm.errors import UserError
from rlvlm.settings import ClusterSettings
from rlvlm.workers.runtime.event_loop import cancel
from rlvlm.workers.runtime.faults import WorkerLost
from rlvlm.workers.runtime.logs import WorkerLog
from rlvlm.workers.runtime.slots import Demand, Plan, Slot, on_cpus, on_gpus, sized
from rlvlm.workers.runtime.starting import Reminder
from rlvlm.workers.runtime.survey import (
    GPU_SHARE,
    POLL_S,
    Cluster,
    GpuNode,
    nodes_with,
    probe_result,
)
from rlvlm.workers.runtime.worker import Worker

T = TypeVar("T")


class Placement:
    def __init__(
        self,
        cluster: Cluster,
        demands: Mapping[str, Demand],
        settings: ClusterSettings,
        cleanup: ExitStack,
        expects_nodes: bool = False,
        log_folder: Path | None = None,
    ) -> None:
        """With `expects_nodes`, a cluster that is too small gets `wait_s` to grow back."""
        self.log_folder = log_folder
        #: By role and rank, for the newest process.
        self.logs: dict[tuple[str, int], WorkerLog] = {}
        self.has_gpus, self.settings, self.cleanup = cluster.has_gpus, settings, cleanup
        self.shares_gpus, self.device = cluster.shares_gpus(settings), cluster.hardware.device
        reminder, deadline = Reminder(), time.monotonic() + settings.wait_s
        while True:
            late, awaited = time.monotonic() >= deadline, "what other jobs hold"
            try:
                if plan := self._plan(demands, settings.placement, late):
                    self.plan = plan
                    self.slots = sorted(
                        {s for workers in plan.values() for w in workers for s in w}
                    )
                    if self._reserve():
                        return
                if late:
                    raise UserError("The cluster has no free node for the run (cluster.wait_s).")
            except UserError:
                if late or not expects_nodes:
                    raise
                awaited = "a node to replace the lost one"
            reminder.waiting_for(f"{awaited}, for up to {settings.wait_s:g} s")
            time.sleep(POLL_S)

    async def start(self, *roles: str) -> dict[str, list[Any]]:
        """New processes for the roles, which `cleanup` ends."""
        workers = {role: await self._workers(role) for role in roles}
        starting = {
            worker.where.remote(): (f"{role} worker {rank}", self.plan[role][rank][0])
            for role in roles
            for rank, worker in enumerate(workers[role])
        }
        await self._until_started(starting)
        return workers

    async def gpu_nodes(self) -> list[GpuNode]:
        """Each node that the run uses, since one may differ from the node that was surveyed."""
        if not (self.has_gpus and self.device == "cuda"):
            return []
        one_slot_each = {slot[0]: slot for slot in self.slots}.values()
        return await self._probe(lambda: GpuNode.here(), one_slot_each)

    def intact(self) -> bool:
        return {node for node, _ in self.slots} <= {n["NodeID"] for n in ray.nodes() if n["Alive"]}

    def other_nodes(self, roles: Iterable[str]) -> dict[str, int]:
        """The cores of each node that those roles use, except the driver's."""
        used = {node for role in roles for worker in self.plan[role] for node, _ in worker}
        cores, here = nodes_with("CPU"), ray.get_runtime_context().get_node_id()
        return {node: cores.get(node, 1) for node in sorted(used - {here})}

    def neighbours(self, role: str, other: str) -> list[list[int]] | None:
        """For each GPU of each of `role`'s workers, `other`'s rank on it. None if one has none."""
        ranks = {slots[0]: rank for rank, slots in enumerate(self.plan[other])}
        with suppress(KeyError):
            return [[ranks[slot] for slot in slots] for slots in self.plan[role]]
        return None

    def _plan(self, demands: Mapping[str, Demand], placement: str, late: bool) -> Plan | None:
        """None while other jobs hold what the run needs."""
        if not self.has_gpus:
            # The driver's comes first, so that a small run needs no other node to survive.
            here = ray.get_runtime_context().get_node_id()
            nodes = sorted(nodes_with("CPU"), key=lambda node: (node != here, node))
            return on_cpus(sized(demands, placement, []), placement, nodes) if nodes else None
        totals, available = nodes_with("GPU"), available_resources_per_node()
        demands = sized(demands, placement, list(totals.values()))
        on_gpus(demands, placement, totals)
        try:
            free = {node: int(available.get(node, {}).get("GPU", 0)) for node in totals}
            return on_gpus(demands, placement, free)
        except UserError as error:
            if late:
                raise UserError(f"{error} Other jobs hold the rest (cluster.wait_s).") from None
            return None

    def _reserve(self) -> bool:
        bundles = [{"GPU": 1} if self.has_gpus else {"CPU": 0.01} for _ in self.slots]
        pins = [{"ray.io/node-id": node} for node, _ in self.slots]
        self.reserved = placement_group(bundles, bundle_label_selector=pins)
        self.cleanup.callback(remove_placement_group, self.reserved)
        if self.reserved.wait(5 * POLL_S):
            return True
        remove_placement_group(self.reserved)
        return False

    async def _workers(self, role: str) -> list[Any]:
        cores, workers = nodes_with("CPU"), []
        # On CPUs the roles take turns, so each may use every core.
        sharers = self.slots if self.has_gpus else [s for w in self.plan[role] for s in w]
        for rank, slots in enumerate(self.plan[role]):
            node, gpus = slots[0][0], None
            if self.has_gpus and len(slots) > 1:
                gpus = ",".join(map(str, await self._probe(lambda: ray.get_gpu_ids()[0], slots)))
            threads = max(cores.get(node, 1) // sum(other == node for other, _ in sharers), 1)
            log = self.new_log(role, rank)
            workers.append(_start(self.cleanup, self._in(slots[0]), threads, gpus, log))
        return workers

    def new_log(self, role: str, rank: int) -> WorkerLog | None:
        if self.log_folder:
            self.log_folder.mkdir(exist_ok=True)
            name = f"{time.strftime('%Y%m%d-%H%M%S')}-{role}-{rank}.log"
            self.logs[role, rank] = WorkerLog(self.log_folder / name)
        return self.logs.get((role, rank))

    async def _probe(self, function: Callable[[], T], slots: Iterable[Slot]) -> list[T]:
        # A process that has started CUDA keeps that GPU, so Ray must not reuse it as a worker.
        task = ray.remote(max_calls=1)(function)
        probes = {task.options(**self._in(s)).remote(): ("a look at a GPU", s) for s in slots}
        await self._until_started(probes)
        return [probe_result(probe) for probe in probes]

    async def _until_started(self, starting: Mapping[Any, tuple[str, Slot]]) -> None:
        """Waits for new processes. Each reference comes with its name and its slot."""
        # Many processes may import torch at once from a network disk, and can't be watched yet.
        reminder, limit_s = Reminder(), 3 * self.settings.start_timeout_s
        answers = {asyncio.ensure_future(ref): about for ref, about in starting.items()}
        try:
            while left := (await asyncio.wait(answers, timeout=POLL_S))[1]:
                # Ray would wait for ever for a slot whose node has gone.
                if not self.intact():
                    raise WorkerLost("cluster", "A node died while its workers were starting.")
                name, (node, _) = next(about for answer, about in answers.items() if answer in left)
                address = next(n["NodeManagerAddress"] for n in ray.nodes() if n["NodeID"] == node)
                awaited = f"{name} on {address}"
                if len(left) > 1:
                    awaited += f" and {len(left) - 1} more"
                if time.monotonic() - reminder.began > limit_s:
                    late = f"Ray did not start {awaited} in {limit_s:g} s"
                    raise WorkerLost("cluster", f"{late} (3 × cluster.start_timeout_s).", True)
                reminder.waiting_for(f"Ray to start {awaited}")
        finally:
            await cancel(answers)  # A process that failed also fails its next call.

    def _in(self, slot: Slot) -> dict[str, Any]:
        place = strategies.PlacementGroupSchedulingStrategy(self.reserved, self.slots.index(slot))
        share = GPU_SHARE if self.has_gpus else 0
        return {"scheduling_strategy": place, "num_gpus": share, "num_cpus": 0}


def start_local_workers(count: int, cleanup: ExitStack, node: str | None = None) -> list[Any]:
    """Processes with no GPU, on that node or else beside the driver."""
    node = node or ray.get_runtime_context().get_node_id()
    here = strategies.NodeAffinitySchedulingStrategy(node, False)
    options = {"scheduling_strategy": here, "num_cpus": 0}
    return [_start(cleanup, options) for _ in range(count)]


def _start(
    cleanup: ExitStack,
    options: dict[str, Any],
    threads: int = 1,
    gpus: str | None = None,
    log: WorkerLog | None = None,
) -> Any:
    worker = ray.remote(Worker).options(**options).remote(threads, Path.cwd(), gpus, log)
    cleanup.callback(ray.kill, worker)
    return worker
