"""A Unix socket's path has at most 107 bytes, whatever TMPDIR is."""

import sys
import tempfile
from pathlib import Path

import pytest

from tests.conftest import ROOT, extra
from tests.processes import environment, shell
from tests.runs import metrics, small_run

pytestmark = pytest.mark.slow

#: In a worker and in a child of it, such as a judge's server, it binds a socket as vLLM does.
BIND = """
import subprocess, sys, ray
from pathlib import Path
from rlvlm.workers.runtime.cluster import connected
from rlvlm.workers.runtime.worker import Worker

SOCKETS = '''
import multiprocessing.connection, os, socket, tempfile, uuid
folder = os.environ.get("VLLM_RPC_BASE_PATH", tempfile.gettempdir())
socket.socket(socket.AF_UNIX).bind(path := f"{folder}/{uuid.uuid4()}")
multiprocessing.connection.Listener().close()
'''

def bind():
    Worker(1, Path.cwd())
    exec(SOCKETS, names := {})
    child = subprocess.check_output([sys.executable, "-c", SOCKETS + "print(path)"], text=True)
    return names["path"], child.strip()

with connected():
    print(*ray.get(ray.remote(bind).remote()), sep="\\n")
"""
MANAGER = """
import multiprocessing
def shared(completions: list[str]):
    with multiprocessing.Manager() as manager:
        return list(manager.list(range(len(completions))))
"""


@pytest.fixture
def scratch(length):
    with tempfile.TemporaryDirectory(dir="/tmp") as parent:
        folder = Path(f"{parent}/".ljust(length, "x"))
        folder.mkdir()
        yield folder
        for link in Path("/tmp").glob("rlvlm-*"):
            if link.is_symlink() and link.readlink().is_relative_to(folder):
                link.unlink()


@pytest.mark.extra
@pytest.mark.parametrize("length", [extra(30), 150])
def test_workers_and_their_children_bind_sockets_inside_it(scratch):
    own = environment(TMPDIR=str(scratch), PYTHONPATH=str(ROOT))
    said = shell(sys.executable, "-c", BIND, env=own).stdout
    in_worker, in_child = (Path(line).resolve() for line in said.splitlines())
    assert in_worker.is_relative_to(scratch / "ray") and in_child.parent == scratch


@pytest.mark.extra
@pytest.mark.parametrize("length", [30, 150])
def test_tensor_parallel_vllm_and_a_rewards_own_sockets_start(tiny, tmp_path, scratch):
    (tmp_path / "manager.py").write_text(MANAGER)
    run = small_run(tiny("llama"), tmp_path, "") + ["algorithm.kl_coef=0", "trainer.steps=1"]
    run += ["rollout=vllm", "rollout.tensor_parallel=2", "reward.functions=[manager.py:shared]"]
    own = environment(TMPDIR=str(scratch), PYTHONPATH=str(ROOT))
    shell(sys.executable, "-m", "rlvlm", "train", *run, env=own, cwd=tmp_path)
    assert metrics(tmp_path / "run")[0]["reward/mean"] == 1
