"""Reserves a plan's slots in a Ray placement group, and starts the workers' processes in them."""

import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.util import scheduling_strategies as strategies
from ray.util.placement_group import placement_group, remove_placement_group

from rlvlm.compat.ray import available_resources_per_node
from rlvlm.errors import UserError
from rlvlm.settings import ClusterSettings
from rlvlm.workers.runtime.group import WorkerLost
from rlvlm.workers.runtime.hardware import Hardware
from rlvlm.workers.runtime.slots import Demand, Plan, Slot, on_cpus, on_gpus, sized
from rlvlm.workers.runtime.worker import Worker

POLL_S = 2
# Ray needs some share to show a worker its GPU. The reservation is what keeps other jobs off it.
GPU_SHARE = 0.01


@dataclass(frozen=True)
class Cluster:
    """The hardware detected at start-up. It is reused when the run restarts on fewer nodes."""

    has_gpus: bool
    #: The workers' hardware, which may differ from the driver's.
    hardware: Hardware

    @classmethod
    def survey(cls, wait_s: float) -> "Cluster":
        if not (gpus := sum(_nodes("GPU").values())):
            return cls(False, Hardware.detect())
        probe = ray.remote(num_gpus=0.01, num_cpus=0)(lambda: Hardware.detect()).remote()
        if not ray.wait([probe], timeout=max(wait_s, 60))[0]:
            raise UserError(f"Other jobs hold all {gpus} of the cluster's GPUs (cluster.wait_s).")
        return cls(True, ray.get(probe))

    def takes_turns(self, settings: ClusterSettings) -> bool:
        """Whether the roles share GPUs, and so can't all stay in their memory."""
        return self.has_gpus and settings.placement == "colocated"


class Placement:
    def __init__(
        self,
        cluster: Cluster,
        demands: Mapping[str, Demand],
        settings: ClusterSettings,
        cleanup: ExitStack,
        expects_nodes: bool = False,
    ) -> None:
        """With `expects_nodes`, a cluster that is too small gets `wait_s` to grow back."""
        self.has_gpus, self.settings, self.cleanup = cluster.has_gpus, settings, cleanup
        self.takes_turns, self.device = cluster.takes_turns(settings), cluster.hardware.device
        deadline = time.monotonic() + settings.wait_s
        while True:
            late = time.monotonic() >= deadline
            try:
                if plan := self._plan(demands, settings.placement, late):
                    self.plan = plan
                    self.slots = sorted({s for group in plan.values() for w in group for s in w})
                    if self._reserve():
                        return
                if late:
                    raise UserError("The cluster has no free node for the run (cluster.wait_s).")
            except UserError:
                if late or not expects_nodes:
                    raise
            time.sleep(POLL_S)

    def start(self, *groups: str) -> dict[str, list[Any]]:
        """New processes for the groups, which `cleanup` ends."""
        workers = {group: self._workers(group) for group in groups}
        starting = [worker.where.remote() for group in workers.values() for worker in group]
        # Ray would wait for ever for a slot whose node has gone.
        while starting := ray.wait(starting, num_returns=len(starting), timeout=POLL_S)[1]:
            if not self.intact():
                raise WorkerLost("cluster", "A node died while its workers were starting.")
        return workers

    def intact(self) -> bool:
        return {node for node, _ in self.slots} <= {n["NodeID"] for n in ray.nodes() if n["Alive"]}

    def neighbours(self, group: str, other: str) -> list[list[int]] | None:
        """For each GPU of each of `group`'s workers, `other`'s rank on it. None if one has none."""
        ranks = {slots[0]: rank for rank, slots in enumerate(self.plan[other])}
        with suppress(KeyError):
            return [[ranks[slot] for slot in slots] for slots in self.plan[group]]
        return None

    def _plan(self, demands: Mapping[str, Demand], placement: str, late: bool) -> Plan | None:
        """None while other jobs hold what the run needs."""
        if not self.has_gpus:
            nodes = sorted(_nodes("CPU"))
            return on_cpus(sized(demands, placement, []), placement, nodes) if nodes else None
        totals, available = _nodes("GPU"), available_resources_per_node()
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

    def _workers(self, group: str) -> list[Any]:
        cores, workers = _nodes("CPU"), []
        # On CPUs the groups take turns, so each may use every core.
        sharers = self.slots if self.has_gpus else [s for w in self.plan[group] for s in w]
        for slots in self.plan[group]:
            node, gpus = slots[0][0], None
            if self.has_gpus and len(slots) > 1:
                probe = ray.remote(lambda: ray.get_gpu_ids()[0])
                ids = ray.get([probe.options(**self._in(slot)).remote() for slot in slots])
                gpus = ",".join(map(str, ids))
            threads = cores.get(node, 1) // sum(other == node for other, _ in sharers)
            workers.append(_start(max(threads, 1), gpus, self.cleanup, self._in(slots[0])))
        return workers

    def _in(self, slot: Slot) -> dict[str, Any]:
        place = strategies.PlacementGroupSchedulingStrategy(self.reserved, self.slots.index(slot))
        share = GPU_SHARE if self.has_gpus else 0
        return {"scheduling_strategy": place, "num_gpus": share, "num_cpus": 0}


def start_local_workers(count: int, cleanup: ExitStack) -> list[Any]:
    """Processes beside the driver, which see the same files."""
    here = strategies.NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), False)
    options = {"scheduling_strategy": here, "num_cpus": 0}
    return [_start(1, None, cleanup, options) for _ in range(count)]


def _start(threads: int, gpus: str | None, cleanup: ExitStack, options: dict[str, Any]) -> Any:
    worker = ray.remote(Worker).options(**options).remote(threads, Path.cwd(), gpus)
    cleanup.callback(ray.kill, worker)
    return worker


def _nodes(resource: str) -> dict[str, int]:
    """How much each living node has of it, for those that have some."""
    amounts = {n["NodeID"]: int(n["Resources"].get(resource, 0)) for n in ray.nodes() if n["Alive"]}
    return {node: amount for node, amount in amounts.items() if amount}
