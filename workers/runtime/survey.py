"""What the cluster's nodes have, and whether torch can use it."""

import time
from dataclasses import dataclass
from typing import Any

import ray

from rlvlm.errors import UserError
from rlvlm.settings import ClusterSettings
from rlvlm.workers.runtime.hardware import Hardware, can_compile, cuda_obstacle
from rlvlm.workers.runtime.starting import Reminder

POLL_S = 2
# A first import of torch from a network disk can take minutes.
PROBE_GRACE_S = 600
# Ray needs some share to show a worker its GPU. The reservation is what keeps other jobs off it.
GPU_SHARE = 0.01


@dataclass(frozen=True)
class GpuNode:
    address: str
    hardware: Hardware
    compiles: bool

    @classmethod
    def here(cls) -> "GpuNode":
        """Refuses a node on which the workers would fall back to the CPU."""
        address = ray.util.get_node_ip_address()
        if obstacle := cuda_obstacle():
            raise UserError(
                f"Ray has GPUs on {address}, but torch can't use them: {obstacle}\n"
                "To train on CPUs, start Ray, or rlvlm if it starts its own, with "
                "CUDA_VISIBLE_DEVICES set to nothing."
            )
        return cls(address, Hardware.detect(), can_compile())


@dataclass(frozen=True)
class Cluster:
    """The hardware detected at start-up. It is reused when the run restarts on fewer nodes."""

    has_gpus: bool
    #: The workers' hardware, which may differ from the driver's.
    hardware: Hardware

    @classmethod
    def survey(cls, wait_s: float) -> "Cluster":
        if not (gpus := sum(nodes_with("GPU").values())):
            return cls(False, Hardware.detect())
        probe = ray.remote(num_gpus=GPU_SHARE, num_cpus=0)(lambda: GpuNode.here()).remote()
        reminder, deadline = Reminder(), time.monotonic() + max(wait_s, 60)
        while not ray.wait([probe], timeout=POLL_S)[0]:
            if time.monotonic() > deadline and ray.available_resources().get("GPU", 0) < GPU_SHARE:
                held = f"Other jobs hold all {gpus} of the cluster's GPUs (cluster.wait_s)."
                raise UserError(held)
            if time.monotonic() > deadline + PROBE_GRACE_S:
                raise UserError("Ray could not start torch on a GPU node. See that node's logs.")
            reminder.waiting_for("a look at a free GPU")
        return cls(True, probe_result(probe).hardware)

    def shares_gpus(self, settings: ClusterSettings) -> bool:
        """Whether the roles share GPUs, and so can't all stay in their memory."""
        return self.has_gpus and settings.placement == "colocated"


def has_idle_gpus_only() -> bool:
    """Whether a run could have its place at once, since no other job holds a GPU."""
    return ray.available_resources().get("GPU", 0) >= sum(nodes_with("GPU").values())


def probe_result(probe: Any) -> Any:
    try:
        return ray.get(probe)
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, UserError):
            raise error.cause from None
        raise


def nodes_with(resource: str) -> dict[str, int]:
    """How much each living node has of it, for those that have some."""
    amounts = {n["NodeID"]: int(n["Resources"].get(resource, 0)) for n in ray.nodes() if n["Alive"]}
    return {node: amount for node, amount in amounts.items() if amount}
