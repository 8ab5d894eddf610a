"""Decides how many workers each role has, and on which node and GPUs each one runs."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import count

from rlvlm.errors import UserError, require

#: A node, and which of the run's GPUs on it. A node without GPUs has the one slot 0.
Slot = tuple[str, int]
#: For each role, each worker's slots.
Plan = dict[str, list[list[Slot]]]


@dataclass(frozen=True)
class Demand:
    #: None takes what the cluster has.
    workers: int | None
    #: The GPUs of each worker.
    gpus: int = 1
    #: So many workers in a row must share a node.
    together: int = 1
    #: The number of workers must be a multiple of this.
    multiple: int = 1
    #: The setting behind `gpus` or `together`.
    key: str = ""
    #: Its GPUs are its own in any placement. It has one worker.
    apart: bool = False


def sized(demands: Mapping[str, Demand], placement: str, gpus: list[int]) -> dict[str, Demand]:
    """Fills in the sizes that weren't stated. `gpus` is each node's count; empty on CPUs."""
    for role, demand in demands.items():
        fits = (demand.workers or 0) % demand.multiple == 0
        require(f"{role}.workers", demand.workers, fits, f"a multiple of {demand.multiple}")
    if gpus and any(demand.apart for demand in demands.values()):
        _, others, left = _set_apart(demands, {str(node): n for node, n in enumerate(gpus)})
        return {**demands} | sized(others, placement, [*left.values()])
    free = sum(gpus) - sum((demand.workers or 0) * demand.gpus for demand in demands.values())
    unstated = [role for role, demand in demands.items() if demand.workers is None]
    result, rounds_up = dict(demands), False
    while unstated:
        demand = demands[role := unstated.pop()]
        block = demand.gpus * demand.together
        usable = sum(node // block * block for node in gpus)
        share = usable if placement == "colocated" else min(usable, free // (len(unstated) + 1))
        if placement == "split" and unstated and len(gpus) > 1 and len(set(gpus)) == 1:
            spare = free - sum(demands[name].gpus * demands[name].multiple for name in unstated)
            # Rounding down and up in turn keeps the last role's share near the others'.
            sizes = _tidy_sizes(demand, gpus[0], free, min(spare, usable))
            share, rounds_up = _rounded(share, sizes, rounds_up), not rounds_up
        workers = max(share // demand.gpus // demand.multiple, 1) * demand.multiple
        result[role], free = replace(demand, workers=workers), free - workers * demand.gpus
    return result


def _tidy_sizes(demand: Demand, node: int, free: int, most: int) -> list[int]:
    """Numbers of GPUs that are whole nodes, an even part of one, or the rest of one."""
    unit = demand.gpus * demand.multiple
    allowed = range(unit, most + 1, unit)
    return [n for n in allowed if n % node == 0 or node % n == 0 or n == free % node]


def _rounded(share: int, sizes: list[int], up: bool) -> int:
    """The nearest size on that side, or else on the other."""
    return min(sizes, key=lambda n: (n < share if up else n > share, abs(n - share)), default=share)


def on_cpus(demands: Mapping[str, Demand], placement: str, nodes: list[str]) -> Plan:
    """Workers go round the nodes. Split roles go on from where the last one ended."""
    plan: Plan = {}
    positions = count()
    for role, demand in demands.items():
        positions = count() if placement == "colocated" else positions
        blocks = [next(positions) for _ in range((demand.workers or 0) // demand.together)]
        slots = [(nodes[block % len(nodes)], 0) for block in blocks]
        plan[role] = [[slot] * demand.gpus for slot in slots for _ in range(demand.together)]
    return plan


def on_gpus(demands: Mapping[str, Demand], placement: str, nodes: Mapping[str, int]) -> Plan:
    """Raises UserError, with the numbers, if the nodes are too few."""
    apart, demands, nodes = _set_apart(demands, nodes)
    plan = _on_few_nodes(demands, nodes) if placement == "split" and nodes else None
    if not (plan := plan or _packed(demands, placement, nodes)):
        refusal = _refusal(demands, placement, list(nodes.values()))
        if apart:
            refusal += f" That is without the GPUs that {' and '.join(apart)} must have alone."
        raise UserError(refusal)
    return plan | apart


def _set_apart(
    demands: Mapping[str, Demand], nodes: Mapping[str, int]
) -> tuple[Plan, dict[str, Demand], dict[str, int]]:
    """The plan of the roles that are `apart`, the other demands, and the GPUs left for those."""
    plan, left = Plan(), dict(sorted(nodes.items()))
    for role, demand in demands.items():
        if demand.apart:
            if not (roomy := [node for node in reversed(left) if left[node] >= demand.gpus]):
                raise UserError(f"No node has {demand.gpus} GPUs left for {role} ({demand.key}).")
            left[node := min(roomy, key=left.__getitem__)] -= demand.gpus
            plan[role] = _workers(node, left[node], demand.gpus, demand.gpus)
    return plan, {role: demand for role, demand in demands.items() if not demand.apart}, left


def _on_few_nodes(demands: Mapping[str, Demand], nodes: Mapping[str, int]) -> Plan | None:
    """Gives each role whole nodes, and its remainder the fullest node that holds all of it."""
    plan: Plan = {role: [] for role in demands}
    room = dict(sorted(nodes.items()))
    for role, demand in sorted(demands.items(), key=lambda d: -(d[1].workers or 0) * d[1].gpus):
        left, block = (demand.workers or 0) * demand.gpus, demand.gpus * demand.together
        while left >= block:
            roomy = [node for node in room if room[node] >= left]
            node = min(roomy, key=room.__getitem__) if roomy else max(room, key=room.__getitem__)
            if not (taken := min(left, room[node]) // block * block):
                return None
            plan[role] += _workers(node, nodes[node] - room[node], taken, demand.gpus)
            room[node], left = room[node] - taken, left - taken
    return plan


def _packed(demands: Mapping[str, Demand], placement: str, nodes: Mapping[str, int]) -> Plan | None:
    """Fills the largest nodes first, with the largest blocks first, which wastes the least."""
    plan: Plan = {role: [] for role in demands}
    used = dict.fromkeys(sorted(nodes, key=lambda node: (-nodes[node], node)), 0)
    for role, demand in sorted(demands.items(), key=lambda d: -d[1].gpus * d[1].together):
        used = dict.fromkeys(used, 0) if placement == "colocated" else used
        block = demand.gpus * demand.together
        for _ in range((demand.workers or 0) // demand.together):
            node = next((node for node in used if used[node] + block <= nodes[node]), None)
            if node is None:
                return None
            plan[role] += _workers(node, used[node], block, demand.gpus)
            used[node] += block
    return plan


def _workers(node: str, first: int, gpus: int, each: int) -> list[list[Slot]]:
    return [[(node, i + j) for j in range(each)] for i in range(first, first + gpus, each)]


def _refusal(demands: Mapping[str, Demand], placement: str, gpus: list[int]) -> str:
    needs = [(demand.workers or 0) * demand.gpus for demand in demands.values()]
    listed = ", ".join(f"{role}.workers={demand.workers}" for role, demand in demands.items())
    blocks = {d.key: d.gpus * d.together for d in demands.values() if d.gpus * d.together > 1}
    rules = "".join(f", in sets of {size} on one node ({key})" for key, size in blocks.items())
    nodes = " + ".join(map(str, sorted(gpus, reverse=True)))
    return (
        f"cluster.placement={placement} with {listed} needs "
        f"{max(needs) if placement == 'colocated' else sum(needs)} GPUs{rules}, but the cluster "
        f"has {sum(gpus)}" + (f" (by node: {nodes})." if len(gpus) > 1 else ".")
    )


def even_share(total: int, parts: int, index: int) -> int:
    """The size of that part, when the first parts take the remainder."""
    return len(range(index, total, parts))
