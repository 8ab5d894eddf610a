"""Real workers that are slow, stuck or broken at the start."""

import os
import time
from contextlib import ExitStack
from unittest import mock

import pytest
import ray

from rlvlm.settings import ClusterSettings
from rlvlm.workers.runtime import starting
from rlvlm.workers.runtime.client import Call, Client
from rlvlm.workers.runtime.event_loop import wait
from rlvlm.workers.runtime.faults import WorkerLost
from rlvlm.workers.runtime.hardware import Hardware
from rlvlm.workers.runtime.placement import Cluster, Placement
from rlvlm.workers.runtime.slots import Demand

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def client(running_ray, tmp_path_factory):
    """One new worker, whose log is in a run's folder."""
    cluster, logs = Cluster(False, Hardware.detect()), tmp_path_factory.mktemp("run") / "logs"
    with ExitStack() as cleanup:
        placement = Placement(
            cluster, {"actor": Demand(1)}, ClusterSettings(), cleanup, False, logs
        )
        made = Client("actor", wait(placement.start("actor"))["actor"], 60)
        made.log = lambda rank: placement.logs["actor", rank]
        yield made


def started(client, function, limit_s):
    calls = [Call(client, 0, client.workers[0].__ray_call__.remote(function))]
    return wait(starting.gather_starting(calls, limit_s))


def test_a_workers_errors_and_nccls_logs_go_to_the_runs_folder(client):
    with pytest.raises(ValueError):
        ray.get(client.workers[0].start.remote("datetime:date", 2000, 13, 1))
    log = client.log(0).path
    assert "ValueError: month must be in 1..12" in log.read_text()
    (seen,) = started(client, lambda _: dict(os.environ), 60)
    assert seen["NCCL_DEBUG"] == "INFO"
    assert seen["NCCL_DEBUG_FILE"] == f"{log.parent}/{log.stem}.nccl-%p.log"


def test_a_download_may_outlast_the_limit(client, tmp_path):
    def download(_):
        with (tmp_path / "weights").open("wb") as file:
            for _ in range(40):
                file.seek(0)
                file.write(bytes(2**20))
                time.sleep(0.1)
        return "whole"

    assert started(client, download, limit_s=1.5) == ["whole"]


def test_a_worker_that_cannot_be_looked_at_is_not_taken_to_hang(client, monkeypatch):
    monkeypatch.setattr(starting, "_on_their_nodes", mock.AsyncMock(return_value={}))
    assert started(client, lambda _: time.sleep(1), 0.2) == [None]


def test_a_worker_that_spins_is_named_while_awaited_and_given_up_with_its_stack(
    client, monkeypatch, capsys
):
    def spin_like_nccl(_):
        while True:
            pass

    monkeypatch.setattr(starting, "REMIND_S", 0.3)
    with pytest.raises(WorkerLost, match=r"worker 0 .* to load.*start_timeout_s") as lost:
        started(client, spin_like_nccl, limit_s=2)
    assert lost.value.in_setup and str(client.log(0).path.parent) in str(lost.value)
    assert f"Waiting for {client.label(0)} to load (0:00:" in capsys.readouterr().out
    deadline = time.monotonic() + 30
    while "in spin_like_nccl" not in client.log(0).path.read_text():
        assert time.monotonic() < deadline
        time.sleep(0.1)
