import os

import pytest
import ray

from rlvlm.workers.runtime.cluster import LOOPBACK_ONLY, connected


@pytest.fixture
def seen_by_ray(monkeypatch):
    """The environment in which Ray would have started."""
    seen = {}
    for name in LOOPBACK_ONLY:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr(ray, "init", lambda address, **_: seen.update(os.environ, address=address))
    monkeypatch.setattr(ray, "shutdown", lambda: None)
    return seen


def test_joining_a_cluster_sets_none_of_the_loopback_switches(seen_by_ray, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:1")
    before = dict(os.environ)
    with connected():
        assert seen_by_ray == before | {"address": "127.0.0.1:1"} and dict(os.environ) == before


def test_a_private_ray_sets_those_that_the_user_has_not(seen_by_ray, monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "mine")
    with connected():
        assert (LOOPBACK_ONLY | {"NCCL_SOCKET_IFNAME": "mine"}).items() <= seen_by_ray.items()
