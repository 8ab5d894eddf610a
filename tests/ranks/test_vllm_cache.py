"""vLLM's compile cache: its key, by vLLM's own hash, and replicas that share it."""

import json
import shutil

import pytest
import ray
import torch

from rlvlm.workers.runtime.placement import start_local_workers
from tests import vllm_probes as probes
from tests.engines import rollout_setup

pytestmark = pytest.mark.slow
IMAGES = {"image": 1, "video": 0}


@pytest.fixture
def ask(pool, tmp_path):
    sessions = (tmp_path / f"session {number}" for number in range(99))

    def asked(setup, worker=None, cache=tmp_path / "cache"):
        worker = worker or pool("rollout", 1)[0]
        return worker.__ray_call__.remote(probes.compile_key, setup, cache, next(sessions))

    return asked


@pytest.mark.extra
def test_a_second_run_has_the_same_key(ask, tiny):
    first, second = (ray.get(ask(rollout_setup(tiny("llama")))) for _ in range(2))
    assert first == second


@pytest.mark.extra
def test_whatever_changes_the_compiled_graph_changes_the_key(ask, tiny, tmp_path):
    path = shutil.copytree(tiny("qwen3_vl"), tmp_path / "model")
    keys = [
        ray.get(ask(rollout_setup(path, *overrides, media=media)))[0]
        for overrides, media in [
            ([], IMAGES),
            (["rollout.temperature=0.5", "trainer.seed=3"], IMAGES),
            ([], {"image": 0, "video": 0}),  # vLLM then feeds the model ids, not embeddings.
            (["rollout.engine_kwargs={max_num_seqs:7}"], IMAGES),
        ]
    ]
    keys.append(ray.get(ask(rollout_setup(path, media=IMAGES, dtype=torch.bfloat16)))[0])
    config = json.loads((path / "config.json").read_text())
    config["text_config"]["rms_norm_eps"] *= 2
    (path / "config.json").write_text(json.dumps(config))
    keys.append(ray.get(ask(rollout_setup(path, media=IMAGES)))[0])
    assert keys[0] == keys[1] and len(set(keys)) == len(keys) - 1


@pytest.mark.extra
def test_processes_that_start_at_once_share_one_folder_and_key(ask, pool, tiny, tmp_path):
    setup, workers = (
        rollout_setup(tiny("qwen3_vl"), media=IMAGES),
        start_local_workers(2, pool.cleanup),
    )
    first, second = ray.get([ask(setup, worker) for worker in workers])
    for worker in workers:
        ray.kill(worker)
    assert first == second and list((tmp_path / "cache/rlvlm").iterdir()) == [first[1]]


@pytest.mark.extra
def test_a_damaged_or_unwritable_cache_stops_nothing(ask, tiny, tmp_path):
    setup = rollout_setup(tiny("llama"))
    key, folder = ray.get(ask(setup))
    (folder / "config.json").unlink()
    assert ray.get(ask(setup)) == (key, folder) and (folder / "config.json").exists()
    (tmp_path / "a file").touch()
    assert "session" in str(ray.get(ask(setup, cache=tmp_path / "a file/cache"))[1])


def test_a_replica_never_reads_half_of_the_caches_index(pool, tmp_path):
    call = pool("rollout", 1)[0].__ray_call__.remote(probes.index_as_read_during_a_save, tmp_path)
    assert ray.get(call) == [{1: "old"}, {1: "new"}] and len(list(tmp_path.iterdir())) == 1
