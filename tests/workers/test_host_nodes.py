"""Which nodes get the hosts of environments, and how long a group waits for one."""

import asyncio
from types import SimpleNamespace

import pytest

from rlvlm.env.loading import FromPython, list_code
from rlvlm.errors import TrainingError
from rlvlm.settings.env import EnvSettings
from rlvlm.workers.user_code import hosts
from rlvlm.workers.user_code.env_setup import EnvSetup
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


def test_the_wait_for_a_host_ends_though_one_is_always_starting(monkeypatch):
    async def never(_):
        await asyncio.Event().wait()

    starting = SimpleNamespace(is_ready=False, actor=None, load=never)
    monkeypatch.setattr(hosts, "HostClient", lambda *_: starting)
    monkeypatch.setattr(hosts, "living_nodes", lambda _: NODES)
    monkeypatch.setattr(hosts, "ray", SimpleNamespace(kill=lambda _: None))
    limits = SimpleNamespace(wait_s=0.1, start_timeout_s=0.1, timeout_s=1)
    placement = SimpleNamespace(settings=limits, slots=[], intact=lambda: True)
    placement.new_log = lambda *_: None
    setup = EnvSetup(list_code(EnvSettings(), FromPython()), None, EnvSettings(), None)

    async def wait_for_one():
        all_hosts = hosts.Hosts(setup, placement, None, never, is_restart=False)
        start = asyncio.create_task(all_hosts.start())
        try:
            await asyncio.wait_for(all_hosts.host_for(0), 30)
        finally:
            start.cancel()

    with pytest.raises(TrainingError, match="Every host of environments is lost"):
        asyncio.run(wait_for_one())
