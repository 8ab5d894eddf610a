"""Jobs on two hosts whose own names resolve to 127.0.1.1, with no interface set by hand."""

import pytest

from tests.hosts import Network, obstacle
from tests.jobs import Job

pytestmark = pytest.mark.slow

# The driver notes the host that gave it each row.
ROWS = """
from rlvlm.workers.data.client import DataClient

async def noting(client, preparing, prepared=DataClient.wait_for_row):
    found = await prepared(client, preparing)
    worker = client.workers[preparing.calls[0].worker]
    host = await worker.__ray_call__.remote(lambda _: socket.gethostname())
    pathlib.Path(os.environ["NOTES"], f"{host}.rows").touch()
    return found

DataClient.wait_for_row = noting
"""


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    if reason := obstacle():
        pytest.skip(f"Hosts need root, iproute2 and namespaces: {reason}")
    made = Network(tmp_path_factory.mktemp("hosts"))
    try:
        made.add_node()
        made.add_node()
        yield made
    finally:
        made.close()


@pytest.mark.extra
def test_a_colocated_job_outlives_a_host_and_goes_on_with_its_replacement(network, tiny, tmp_path):
    (tmp_path / "hold").touch()
    overrides = ["actor.workers=2", "trainer.steps=4", "trainer.save_every=2"]
    overrides += ['data.system_prompt="Be brief, $USER; please."']
    job = Job(network, tiny("qwen3_vl"), tmp_path, *overrides)
    job.reach("run/checkpoints/step_000002")
    (lost := network.hosts[-1]).power_off()
    (tmp_path / "hold").unlink()
    new = network.add_node()
    said = job.finish(steps=4)

    assert said.count("Nodes: 2, colocated") >= 2 and "Resuming after step 2" in said
    assert job.notes() == dict.fromkeys(["host1", lost.name, new.name], ["127.0.1.1", 2, "true"])
    assert "Be brief, $USER; please." in (tmp_path / "run/rollouts/step_000004.jsonl").read_text()
    assert len(list(tmp_path.glob("run/logs/*-actor-?.log"))) >= 4


@pytest.mark.extra
@pytest.mark.parametrize("engine", ["transformers", "vllm"])
def test_a_split_job_broadcasts_its_weights_to_the_other_host(network, tiny, tmp_path, engine):
    split = ["cluster.placement=split", "cluster.sync=nccl", f"rollout={engine}"]
    split += [f"data.train={tmp_path}/project/rows.jsonl"]  # Shared, unlike each host's upload.
    said = Job(network, tiny("qwen3_vl"), tmp_path, *split, more=ROWS).finish(steps=2)
    assert "Nodes: 2, split; weight sync: nccl" in said and f"rollout: 1 × {engine}" in said
    assert len(list(tmp_path.glob("*.rows"))) == 2


@pytest.mark.extra
def test_megatrons_subgroups_span_the_hosts(network, tiny, tmp_path):
    job = Job(network, tiny("qwen3_vl"), tmp_path, "actor=megatron")
    assert "actor: 2 × megatron" in job.finish(steps=2) and len(job.notes()) == 2


WHERE = """
import pathlib, socket
from PIL import Image

class Where:
    def step(self, text):
        pathlib.Path(NOTES, f"{socket.gethostname()}.env").touch()
        return Image.new("RGB", (64, 32), "red"), len(text) % 3, False
"""


@pytest.mark.extra
def test_environments_run_on_both_hosts(network, tiny, tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/where.py").write_text(f"NOTES = {str(tmp_path)!r}\n{WHERE}")
    overrides = ["env.factory=where.py:Where", "env.workers=2", "env.max_turns=3"]
    Job(network, tiny("qwen3_vl"), tmp_path, *overrides).finish(steps=2)
    assert len([*tmp_path.glob("*.env")]) == 2
