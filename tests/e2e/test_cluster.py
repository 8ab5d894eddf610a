"""A real Ray cluster on loopback, with the image's head. Its GPUs are only declared."""

import json
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import urllib.request
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch

from rlvlm.workers.runtime.cluster import LOOPBACK_ONLY
from tests.conftest import ROOT
from tests.hosts import until
from tests.processes import MADE_UP_GPUS, environment, shell

pytestmark = pytest.mark.slow

# As in ray.cluster_utils. `ray start` adds no node while the loopback switch is set.
JOIN = """
import signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams

sizes = {"num_gpus": int(sys.argv[2]), "num_cpus": 1, "object_store_memory": 10**8}
ports = {"node_manager_port": 0, "min_worker_port": 0, "max_worker_port": 0}
places = {"gcs_address": sys.argv[1], "node_ip_address": "127.0.0.1", "temp_dir": sys.argv[3]}
node = Node(RayParams(**sizes, **ports, **places, dashboard_agent_listen_port=None))
print("--block")
signal.pause()
"""
PLACE = """
import json, os, ray
from contextlib import ExitStack
from rlvlm.workers.runtime.event_loop import wait
from rlvlm.errors import UserError
from rlvlm.settings import ClusterSettings
from rlvlm.workers.runtime.cluster import connected
from rlvlm.workers.runtime.hardware import Hardware
from rlvlm.workers.runtime.placement import Cluster, Placement
from rlvlm.workers.runtime.slots import Demand

def look(worker):
    return ray.get_runtime_context().get_node_id(), os.environ["CUDA_VISIBLE_DEVICES"].split(",")

with connected(), ExitStack() as cleanup:
    # Not from a survey, which refuses GPUs that are only declared.
    cluster, settings = Cluster(True, Hardware.detect()), ClusterSettings(wait_s=0)
    demands = {"rollout": Demand(2, 2), "actor": Demand(4)}
    placement = Placement(cluster, demands, settings, cleanup)
    workers = wait(placement.start(*demands))
    found = {g: ray.get([w.__ray_call__.remote(look) for w in workers[g]]) for g in workers}
    found["neighbours"] = placement.neighbours("rollout", "actor")
    threes = Demand(2, 3, key="rollout.tensor_parallel")
    cuda = Cluster(True, Hardware("cuda", True, True))  # As if the survey had met a good node.
    one = {"actor": Demand(1)}
    for name, refused in {
        "threes": lambda: Placement(cluster, {"rollout": threes}, settings, cleanup),
        "taken": lambda: Placement(cluster, {"rollout": Demand(6)}, settings, cleanup),
        "survey": lambda: Cluster.survey(60),
        "placement": lambda: wait(Placement(cuda, one, settings, cleanup).gpu_nodes()),
    }.items():
        try:
            refused()
        except UserError as error:
            found[name] = str(error)
print(json.dumps(found))
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def kill_tree(process):
    with suppress(psutil.NoSuchProcess):
        for member in [root := psutil.Process(process.pid), *root.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                member.send_signal(signal.SIGKILL)
    process.wait()


class Nodes:
    def __init__(self, home):
        self.home, self.started = home, []
        self.address, self.dashboard = f"127.0.0.1:{free_port()}", free_port()
        (home / "ray_bootstrap_config.yaml").write_text("{}")  # As in the image.
        self.environment = environment(**LOOPBACK_ONLY, **MADE_UP_GPUS) | {
            "HOME": str(home),
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_ADDRESS": f"http://127.0.0.1:{self.dashboard}",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1/",
            "RAY_health_check_period_ms": "500",
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
        }

    def add(self, gpus, tries=3):
        own = self.home / str(len(self.started))  # Nodes that share one delete each other's files.
        if any(node.poll() is None for node in self.started):
            command = [sys.executable, "-u", "-c", JOIN, self.address, str(gpus), own]
        else:
            command = [ROOT / "docker/entrypoint.sh", "head", f"--port={self.address[10:]}"]
            command += [f"--num-gpus={gpus}", "--num-cpus=1", "--object-store-memory=100000000"]
            command += ["--node-ip-address=127.0.0.1", f"--dashboard-port={self.dashboard}"]
            command += [f"--dashboard-agent-listen-port={free_port()}"]
            command += ["--min-worker-port=0", "--max-worker-port=0", f"--temp-dir={own}"]
        with (log := self.home / f"node{len(self.started)}.log").open("w") as output:
            node = subprocess.Popen(command, env=self.environment, stdout=output, stderr=output)
        self.started.append(node)
        until(lambda: "--block" in log.read_text() or node.poll() is not None)
        # Ray's own abort on a busy machine, after which compose.yaml also starts a node again.
        errors = "".join(path.read_text() for path in own.glob("session_*/logs/raylet*.err"))
        if tries > 1 and "Timed out waiting for file" in errors:
            kill_tree(node)
            return self.add(gpus, tries - 1)
        assert node.poll() is None, log.read_text()
        return node


@pytest.fixture(scope="module")
def nodes():
    with tempfile.TemporaryDirectory() as home:  # pytest's paths are too long for Ray's sockets.
        made = Nodes(Path(home))
        try:
            made.add(gpus=1)
            yield made
        finally:
            for node in reversed(made.started):
                kill_tree(node)


def test_the_dashboard_needs_the_token_and_listens_on_loopback(nodes):
    with pytest.raises(urllib.error.HTTPError, match="401"):
        urllib.request.urlopen(f"http://127.0.0.1:{nodes.dashboard}/api/jobs/")
    head = next(node for node in nodes.started if node.poll() is None)
    family = psutil.Process(head.pid).children(recursive=True)
    sockets = [link.laddr for member in family for link in member.net_connections("tcp")]
    assert {address.ip for address in sockets if address.port == nodes.dashboard} == {"127.0.0.1"}


@pytest.fixture(scope="module")
def found(nodes):
    nodes.add(gpus=4)
    nodes.add(gpus=2)
    joined = nodes.environment | {"RAY_ADDRESS": nodes.address}
    return json.loads(shell(sys.executable, "-c", PLACE, env=joined).stdout.splitlines()[-1])


@pytest.mark.extra
@pytest.mark.parametrize("moment", ["survey", "placement"])
def test_gpus_that_torch_cannot_use_are_refused(found, moment):
    said = f"Ray has GPUs on 127.0.0.1, but torch can't use them: torch {torch.__version__} "
    assert found[moment].startswith(said)


@pytest.mark.extra
def test_replicas_share_the_actors_gpus_within_a_node_and_too_much_is_refused(found):
    ranks = [(node, gpu) for node, (gpu,) in found["actor"]]
    assert len(set(ranks)) == 4
    for (node, gpus), neighbours in zip(found["rollout"], found["neighbours"], strict=True):
        assert [(node, gpu) for gpu in gpus] == [ranks[rank] for rank in neighbours]
    assert "sets of 3 on one node" in found["threes"] and "4 + 2 + 1" in found["threes"]
    assert "needs 6 GPUs, but the cluster has 3" in found["taken"]
