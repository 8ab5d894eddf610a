from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rlvlm.errors import UserError
from rlvlm.workers.runtime.slots import Demand, on_cpus, on_gpus, sized


@pytest.mark.parametrize(
    ("demands", "placement", "gpus", "sizes"),
    [
        ([Demand(None), Demand(None, multiple=2)], "colocated", [], [1, 2]),
        ([Demand(3), Demand(2)], "split", [], [3, 2]),
        ([Demand(None), Demand(2)], "colocated", [8], [8, 2]),
        ([Demand(None, gpus=4), Demand(None, multiple=4)], "colocated", [8, 6], [3, 12]),
        ([Demand(2, gpus=2), Demand(None)], "split", [8], [2, 4]),
        ([Demand(None)] * 3, "split", [8], [3, 3, 2]),
    ],
)
def test_sizes_that_are_not_stated_fill_the_cluster(demands, placement, gpus, sizes):
    found = sized(dict(enumerate(demands)), placement, gpus)
    assert [demand.workers for demand in found.values()] == sizes


@pytest.mark.parametrize("workers", [1, 3])
def test_a_stated_size_is_never_rounded_down(workers):
    with pytest.raises(UserError, match=f"teacher.workers={workers} .* a multiple of 2"):
        sized({"teacher": Demand(workers, together=2, multiple=2)}, "colocated", [8])


def test_a_request_that_the_gpus_cannot_hold_is_refused_with_the_numbers():
    with pytest.raises(UserError, match="actor.workers=3 needs 5 GPUs, but the cluster has 4"):
        on_gpus({"rollout": Demand(2), "actor": Demand(3)}, "split", {"a": 4})
    threes = {"actor": Demand(6, together=3, key="actor.shard_size")}
    with pytest.raises(UserError, match=r"sets of 3 on one node \(actor.shard_size\).*4 \+ 2"):
        on_gpus(threes, "colocated", {"a": 2, "b": 4})


@pytest.mark.parametrize(
    ("nodes", "stated", "by_node"),
    [
        (2, [None, None, None], [[4], [8], [4]]),
        (2, [4, 8, 4], [[4], [8], [4]]),
        (2, [2, None, None], [[2], [8], [6]]),
        (2, [2, None], [[2], [8, 6]]),
        (3, [None, None], [[8, 8], [8]]),
        (4, [None, None, None], [[8], [8, 8], [8]]),
        (4, [4, 16, 6], [[4], [8, 8], [6]]),
    ],
)
def test_split_groups_get_whole_nodes_where_the_sizes_allow(nodes, stated, by_node):
    demands = dict(zip(("rollout", "actor", "reference"), map(Demand, stated), strict=False))
    plan = on_gpus(sized(demands, "split", [8] * nodes), "split", dict.fromkeys("abcd"[:nodes], 8))
    counts = [Counter(slots[0][0] for slots in workers) for workers in plan.values()]
    assert [list(count.values()) for count in counts] == by_node


@given(
    st.lists(st.sampled_from([1, 2, 4, 8]), min_size=3, max_size=3),
    st.integers(2, 6),
    st.sampled_from([4, 8]),
)
def test_split_sizes_that_are_not_stated_fit_whenever_the_least_would(units, nodes, each):
    width, actor, reference = min(units[0], each), *units[1:]
    demands = {"rollout": Demand(None, width), "actor": Demand(None, multiple=actor)}
    demands["reference"] = Demand(None, multiple=reference)
    if width + actor + reference <= nodes * each:
        cluster = {str(node): each for node in range(nodes)}
        assert all(on_gpus(sized(demands, "split", [each] * nodes), "split", cluster).values())


def test_on_cpus_ranks_go_round_the_nodes():
    plan = on_cpus({"rollout": Demand(1), "actor": Demand(4, together=2)}, "split", ["a", "b"])
    assert [slots[0][0] for slots in plan["rollout"] + plan["actor"]] == list("abbaa")


@given(
    st.lists(st.tuples(st.integers(1, 3), st.sampled_from([1, 2, 4])), min_size=2, max_size=2),
    st.lists(st.integers(1, 8), min_size=1, max_size=5),
    st.sampled_from(["colocated", "split"]),
)
def test_a_plan_keeps_blocks_on_a_node_and_is_refused_only_when_none_exists(asked, gpus, placement):
    (replicas, width), (blocks, together) = asked
    demands = {"rollout": Demand(replicas, width), "actor": Demand(blocks * together, 1, together)}
    nodes = {str(index): count for index, count in enumerate(gpus)}
    sizes = [[width] * replicas, [together] * blocks]
    needs = sizes if placement == "colocated" else [sizes[0] + sizes[1]]
    # With powers of two, counting at each size decides whether blocks can be packed.
    possible = all(
        sum(size for size in need if size >= unit) <= sum(count // unit * unit for count in gpus)
        for need in needs
        for unit in (1, 2, 4)
    )
    if not possible:
        with pytest.raises(UserError):
            on_gpus(demands, placement, nodes)
        return
    plan = on_gpus(demands, placement, nodes)
    rollout, actor = ([slot for worker in plan[group] for slot in worker] for group in demands)
    for slots, block in ((rollout, width), (actor, together)):
        assert len(set(slots)) == len(slots) and all(index < nodes[n] for n, index in slots)
        assert all(slot[0] == slots[i - i % block][0] for i, slot in enumerate(slots))
    assert (len(rollout), len(actor)) == (replicas * width, blocks * together)
    assert placement == "colocated" or not set(rollout) & set(actor)


@pytest.mark.parametrize("placement", ["colocated", "split"])
@pytest.mark.parametrize("nodes", [{"a": 8}, {"a": 8, "b": 8}])
def test_a_judge_has_its_gpus_alone_and_the_others_fill_the_rest(placement, nodes):
    demands = {"rollout": Demand(None), "actor": Demand(None), "judge": Demand(1, 2, apart=True)}
    plan = on_gpus(sized(demands, placement, [*nodes.values()]), placement, nodes)
    (judges,) = plan.pop("judge")
    others = {slot for workers in plan.values() for slots in workers for slot in slots}
    assert len({node for node, _ in judges}) == 1 and len(others) == sum(nodes.values()) - 2
    assert len(others | {*judges}) == sum(nodes.values())


def test_a_judge_that_leaves_no_gpu_is_named():
    demands = {"actor": Demand(None), "judge": Demand(1, apart=True)}
    with pytest.raises(UserError, match="without the GPUs that judge must have alone"):
        on_gpus(sized(demands, "colocated", [1]), "colocated", {"a": 1})
