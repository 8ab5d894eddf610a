"""A run that is killed and started again ends as an unbroken one does."""

import os
import pickle
import sys

import pytest
import ray
import torch
from safetensors.torch import load_file

import rlvlm
from tests.conftest import ROOT
from tests.processes import shell
from tests.resuming import stored
from tests.runs import command, comparable, metrics, rollouts, small_run

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("pooled", "one_rank")]


@pytest.mark.parametrize("engine", ["fsdp", pytest.param("megatron", marks=pytest.mark.extra)])
def test_killed_in_rollout_in_the_update_and_while_saving(tiny, pool, tmp_path, engine):
    """Each killed driver borrows the pool's workers, which saves starting its own."""
    run = [*small_run(tiny("llama"), tmp_path, ""), f"actor={engine}", "actor.lr_schedule=cosine"]
    run += ["trainer.steps=7", "trainer.save_every=2", "trainer.keep_checkpoints=1"]
    run += ["trainer.prompts_per_step=2", f"data.val={tmp_path}/rows.jsonl", "trainer.val_every=3"]
    unbroken = rlvlm.train([*run, f"trainer.output_dir={tmp_path}/unbroken"])

    borrowed = {role: pool(role, 1) for role in ("rollout", "actor", "reference", "data")}
    (workers := tmp_path / "workers").write_bytes(pickle.dumps(borrowed))
    settings = os.environ | {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}
    folder = tmp_path / "run"
    driver = [sys.executable, "-m", "tests.ranks.killed_driver"]
    moments = "advance:4,forward_backward:5,begin_checkpoint:6"
    done = shell(*driver, moments, workers, *run, env=settings, cwd=ROOT)
    ends = [line for line in done.stdout.splitlines() if line.startswith("Ended:")]
    assert ends == [f"Ended: -9 step_00000{kept}" for kept in (2, 4, 4)], done.stdout + done.stderr
    assert list(folder.glob("checkpoints/.step_000006.partial/actor/*"))
    rlvlm.train(run)

    assert [line["step"] for line in metrics(folder)] == list(range(8))
    assert comparable(metrics(folder)) == comparable(metrics(unbroken))
    assert all(rollouts(folder, step) == rollouts(unbroken, step) for step in range(1, 8))
    assert [path.name for path in folder.glob("checkpoints/*")] == ["step_000007"]
    states = (stored(path / "checkpoints/step_000007/actor") for path in (folder, unbroken))
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert command("export", folder, tmp_path / "exported") == 0
    expected = load_file(unbroken / "model/model.safetensors")
    for model in (folder / "model", tmp_path / "exported"):
        torch.testing.assert_close(load_file(model / "model.safetensors"), expected, rtol=0, atol=0)
