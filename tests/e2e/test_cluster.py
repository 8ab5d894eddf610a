"""A real Ray cluster on loopback, with the image's head. Its GPUs are only declared."""

import json
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from rlvlm.workers.runtime.cluster import LOOPBACK_ONLY
from tests.conftest import ROOT
from tests.processes import environment, shell
from tests.runs import metrics, small_run

pytestmark = pytest.mark.slow

# It waits in the third step for the test to kill a node, and notes where the workers are.
LOSS = """
import json, os, pathlib, time
import ray, torch

def loss(log_probs, old, advantages, mask):
    if ray.is_initialized() and torch.distributed.is_initialized():
        node, rank = ray.get_runtime_context().get_node_id(), torch.distributed.get_rank()
        folder = pathlib.Path(os.environ["NOTES"])
        note = [node, torch.get_num_threads(), os.environ["TOKENIZERS_PARALLELISM"]]
        killed = (folder / "killed").exists
        if not killed():
            (folder / f"rank{rank}").write_text(json.dumps(note))
        while (folder / "run/checkpoints/step_000002").exists() and not killed():
            time.sleep(0.1)
    return -advantages * (log_probs - old).exp()
"""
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
from rlvlm.errors import UserError
from rlvlm.settings import ClusterSettings
from rlvlm.workers.runtime.cluster import connected
from rlvlm.workers.runtime.placement import Cluster, Placement
from rlvlm.workers.runtime.slots import Demand

def look(worker):
    return ray.get_runtime_context().get_node_id(), os.environ["CUDA_VISIBLE_DEVICES"].split(",")

with connected(), ExitStack() as cleanup:
    cluster, settings = Cluster.survey(60), ClusterSettings(wait_s=0)
    demands = {"rollout": Demand(2, 2), "actor": Demand(4)}
    placement = Placement(cluster, demands, settings, cleanup)
    workers = placement.start(*demands)
    found = {g: ray.get([w.__ray_call__.remote(look) for w in workers[g]]) for g in workers}
    found["neighbours"] = placement.neighbours("rollout", "actor")
    threes = Demand(2, 3, key="rollout.tensor_parallel")
    for name, demand in [("threes", threes), ("taken", Demand(6))]:
        try:
            Placement(cluster, {"rollout": demand}, settings, cleanup)
        except UserError as error:
            found[name] = str(error)
print(json.dumps(found))
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def until(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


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
        self.environment = environment(**LOOPBACK_ONLY) | {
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


def test_a_submitted_job_trains_on_two_nodes_and_outlives_one(nodes, tiny, tmp_path):
    second, project = nodes.add(gpus=1), tmp_path / "project"
    overrides = [text.replace(f"{project}/", "") for text in small_run(tiny("qwen3_vl"), project)]
    (project / "loss.py").write_text(LOSS)
    overrides += ["algorithm.loss=loss.py:loss", "algorithm.kl_coef=0", "trainer.steps=4"]
    overrides += [f"trainer.output_dir={tmp_path}/run", "trainer.save_every=2", "rollout.workers=1"]
    overrides += ['data.system_prompt="Be brief, $USER; please."']
    own = {"NOTES": str(tmp_path), "OMP_NUM_THREADS": "2", "TOKENIZERS_PARALLELISM": "true"}
    with (log := tmp_path / "job.log").open("w") as output:
        job = subprocess.Popen(
            [ROOT / "scripts/submit", "train", *overrides],
            cwd=project,
            env=nodes.environment | {"JOB_ENV": json.dumps(own)},
            stdout=output,
            stderr=output,
        )
    try:
        until(lambda: (tmp_path / "run/checkpoints/step_000002").exists() or job.poll() is not None)
        assert job.poll() is None, log.read_text()
        notes = [json.loads((tmp_path / f"rank{rank}").read_text()) for rank in (0, 1)]
        kill_tree(second)
        (tmp_path / "killed").touch()
        assert job.wait(600) == 0, log.read_text()
    finally:
        job.kill()

    assert notes[0][0] != notes[1][0] and notes[0][1:] == notes[1][1:] == [2, "true"]
    said = log.read_text()
    assert "actor: 2 × fsdp" in said and "actor: 1 × fsdp" in said.partition("Starting all")[2]
    lines = metrics(tmp_path / "run")
    assert [line["step"] for line in lines] == [1, 2, 3, 4]
    assert all(line["mismatch/mean_abs"] < 1e-4 for line in lines)
    assert "Be brief, $USER; please." in (tmp_path / "run/rollouts/step_000004.jsonl").read_text()
    assert (tmp_path / "run/model/model.safetensors").exists()


def test_replicas_share_the_actors_gpus_within_a_node_and_too_much_is_refused(nodes):
    nodes.add(gpus=4)
    nodes.add(gpus=2)
    joined = nodes.environment | {"RAY_ADDRESS": nodes.address}
    found = json.loads(shell(sys.executable, "-c", PLACE, env=joined).stdout)
    ranks = [(node, gpu) for node, (gpu,) in found["actor"]]
    assert len(set(ranks)) == 4
    for (node, gpus), neighbours in zip(found["rollout"], found["neighbours"], strict=True):
        assert [(node, gpu) for gpu in gpus] == [ranks[rank] for rank in neighbours]
    assert "sets of 3 on one node" in found["threes"] and "4 + 2 + 1" in found["threes"]
    assert "needs 6 GPUs, but the cluster has 3" in found["taken"]
