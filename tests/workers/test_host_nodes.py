"""Which nodes get the hosts of environments."""

from rlvlm.workers.user_code.host_nodes import Node, spread


def node(name, computes=False, free=None, **total):
    return Node(name, total, total if free is None else free, computes)


NODES = [
    node("head", memory=8),
    node("trains", computes=True, CPU=96, GPU=8),
    node("spare", CPU=96, GPU=8),
    node("small", CPU=8, browser=1),
    node("large", CPU=32, browser=2),
]


def test_hosts_go_round_the_nodes_and_last_to_those_that_train():
    assert spread(6, NODES, {}) == ["large", "small", "spare", "trains", "large", "small"]


def test_a_node_gets_only_the_hosts_that_its_resources_hold():
    assert spread(9, NODES, {"browser": 1}) == ["large", "small", "large"]
    assert spread(9, NODES, {"browser": 1, "CPU": 16}) == ["large", "large"]


def test_a_node_that_another_job_holds_comes_last():
    nodes = [node("held", free={}, CPU=32), node("free", CPU=8)]
    assert spread(3, nodes, {"CPU": 4}) == ["free", "free", "held"]
