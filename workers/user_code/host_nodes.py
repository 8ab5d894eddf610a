"""Chooses the node for each host of environments."""

import asyncio
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rlvlm.compat.ray import available_resources_per_node

Resources = Mapping[str, float]


class Node(NamedTuple):
    id: str
    total: Resources
    #: What no job holds.
    free: Resources
    #: Whether the run has a model there.
    computes: bool

    def has_free(self, wanted: Resources) -> bool:
        return all(self.free.get(name, 0) >= amount for name, amount in wanted.items())


def living_nodes(computing: Collection[str]) -> list[Node]:
    free = available_resources_per_node()
    totals = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    return [Node(node, totals[node], free.get(node, {}), node in computing) for node in totals]


async def answers(node: str, limit_s: float) -> bool:
    """Whether it runs a task. Ray lists a node as alive while it drains, and just after it dies."""
    there = NodeAffinitySchedulingStrategy(node, soft=False)
    task = ray.remote(num_cpus=0, scheduling_strategy=there)(lambda: True)
    try:
        return await asyncio.wait_for(task.remote(), limit_s)
    except (ray.exceptions.RayError, TimeoutError):
        return False


def with_room(nodes: Sequence[Node], wanted: Resources, taken: Sequence[str]) -> list[Node]:
    """Those that can hold one more host, the best first. `taken` has each other host's node.

    Hosts go round the nodes, and first to those whose cores no model needs.
    """

    def has_room(node: Node) -> bool:
        if not wanted:  # A head with no CPUs is one that is meant to be left alone.
            return bool(node.total.get("CPU"))
        hosts = taken.count(node.id) + 1
        return all(node.total.get(name, 0) >= hosts * amount for name, amount in wanted.items())

    def preference(node: Node) -> tuple[float, ...]:
        is_held, has_gpus = not node.has_free(wanted), bool(node.total.get("GPU"))
        return is_held, taken.count(node.id), node.computes, has_gpus, -node.total.get("CPU", 0)

    return sorted(filter(has_room, nodes), key=preference)


def spread(hosts: int, nodes: Sequence[Node], wanted: Resources) -> list[str]:
    """A node for each host, or for as many as there is room for."""
    chosen: list[str] = []
    while len(chosen) < hosts and (candidates := with_room(nodes, wanted, chosen)):
        chosen.append(candidates[0].id)
    return chosen
