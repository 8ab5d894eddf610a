"""Decides how many workers each group has, and reserves their GPUs."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from rlvlm.errors import UserError
from rlvlm.workers.hardware import Hardware, usable_cores
from rlvlm.workers.host import Host

RESERVATION_TIMEOUT_S = 300


def cluster_gpus() -> int:
    return int(ray.cluster_resources().get("GPU", 0))


def cluster_hardware() -> Hardware:
    """The workers' hardware, which a head node without GPUs doesn't share."""
    if not cluster_gpus():
        return Hardware.detect()
    probe = ray.remote(num_gpus=0.01, num_cpus=0)(lambda: Hardware.detect()).remote()
    try:
        return ray.get(probe, timeout=RESERVATION_TIMEOUT_S)
    except ray.exceptions.GetTimeoutError:
        raise UserError(f"Other jobs hold all {cluster_gpus()} of the cluster's GPUs.") from None


def group_sizes(asked: Mapping[str, int | None], placement: str, gpus: int) -> dict[str, int]:
    """Fills in the groups with no stated size, and refuses what the GPUs can't hold."""
    unstated = [group for group, size in asked.items() if size is None]
    free = gpus - sum(size or 0 for size in asked.values())
    default = gpus if placement == "colocated" else free // max(len(unstated), 1)
    sizes = {group: size or max(default, 1) for group, size in asked.items()}
    needed = max(sizes.values()) if placement == "colocated" else sum(sizes.values())
    if gpus and needed > gpus:
        listed = ", ".join(f"{group}.workers={size}" for group, size in sizes.items())
        raise UserError(
            f"cluster.placement={placement} with {listed} needs {needed} GPUs, "
            f"but the cluster has {gpus}."
        )
    return sizes


def start_hosts(
    asked: Mapping[str, int | None], placement: str, cleanup: ExitStack
) -> dict[str, list[Any]]:
    """A process for each worker of each group, which `cleanup` ends."""
    gpus = cluster_gpus()
    sizes = group_sizes(asked, placement, gpus)
    colocated = placement == "colocated"
    reserved = None
    if gpus:
        reserved = _reserve(max(sizes.values()) if colocated else sum(sizes.values()), cleanup)
    hosts: dict[str, list[Any]] = {}
    first = 0
    for group, size in sizes.items():
        # The groups take turns, so on a CPU each may use every core.
        threads = max(1, usable_cores() // (gpus or size))
        hosts[group] = []
        for bundle in range(first, first + size):
            options: dict[str, Any] = {}
            if reserved:
                options["num_gpus"] = 0.25 if colocated else 1
                options["scheduling_strategy"] = PlacementGroupSchedulingStrategy(reserved, bundle)
            hosts[group].append(_start(threads, cleanup, **options))
        first += 0 if colocated else size
    return hosts


def start_local_hosts(count: int, cleanup: ExitStack) -> list[Any]:
    """Processes beside the driver, which see the same files."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    return [_start(1, cleanup, scheduling_strategy=here) for _ in range(count)]


def _start(threads: int, cleanup: ExitStack, **options: Any) -> Any:
    host = ray.remote(Host).options(num_cpus=0, **options).remote(threads, Path.cwd())
    cleanup.callback(ray.kill, host)
    return host


def _reserve(gpus: int, cleanup: ExitStack) -> Any:
    reserved = placement_group([{"GPU": 1}] * gpus, strategy="PACK")
    cleanup.callback(remove_placement_group, reserved)
    if not reserved.wait(RESERVATION_TIMEOUT_S):
        free = int(ray.available_resources().get("GPU", 0))
        raise UserError(f"The run needs {gpus} GPUs, but other jobs leave only {free} free.")
    return reserved
