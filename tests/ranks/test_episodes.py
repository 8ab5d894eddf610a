"""Episodes of several turns on real ranks and real vLLM."""

import os
import pickle
import sys
from functools import cache

import pytest
import ray
import torch
from safetensors.torch import load_file

import rlvlm
from rlvlm.algorithm.updates import add_advantages
from rlvlm.models.spec import ModelSpec
from rlvlm.settings import ModelSettings
from rlvlm.workers.rollout import client as rollout_group
from rlvlm.workers.training import client as training_group
from tests.conftest import ROOT, extra
from tests.engines import MAX_TOKENS, RecordingFsdp, training_setup
from tests.episodes import EpisodeOracle, made_up_episodes, wandering
from tests.oracle import relative_error
from tests.processes import shell
from tests.runs import (
    actor_role,
    before_step,
    comparable,
    metrics,
    rollouts,
    small_run,
    start_groups,
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("one_rank")]
TP_PP = ["actor=megatron", "actor.tensor_parallel=2", "actor.pipeline_parallel=2"]
LAYOUTS = {"one": (1, []), "two": (2, []), "megatron": (4, TP_PP)}


@cache
def expected(path):
    batch = made_up_episodes(ModelSpec(ModelSettings(path)))
    return batch, EpisodeOracle(path).expect(batch)


@pytest.mark.parametrize("share", [True, False], ids=["shared", "plain"])
@pytest.mark.parametrize("family", ["qwen3_vl", *map(extra, ("idefics3", "qwen2_5_vl", "smolvlm"))])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_gradients_equal_plain_transformers(tiny, pool, local, monkeypatch, layout, family, share):
    monkeypatch.setitem(training_group.ENGINES, "fsdp", "tests.engines:RecordingFsdp")
    monkeypatch.setitem(
        training_group.ENGINES, "megatron", "tests.megatron_engine:RecordingMegatron"
    )
    ranks, overrides = LAYOUTS[layout]
    budget = f"actor.micro_batch_tokens={8192 if ranks == 1 else 450}"  # The second cuts groups.
    setup = training_setup(tiny(family), f"actor.share_prefix={share}", budget, *overrides)
    (group,) = start_groups(pool if ranks > 1 else local, actor_role(setup, ranks))
    batch, gradients = expected(tiny(family))
    found = group.update(add_advantages(batch.clone(), setup.algorithm, MAX_TOKENS), 0.0)
    ours = group.call(RecordingFsdp.gradients)[0]
    error = relative_error({name: ours[name] for name in gradients}, gradients)
    print(f"The gradients differ by {error:.1e}")
    assert error < 1e-5 and found["mismatch/mean_abs"] < 1e-5


def count_patches(worker):
    def hook(model):
        model.patches = []
        model.visual.register_forward_pre_hook(lambda _, args: model.patches.append(len(args[0])))

    worker.engine.llm.apply_model(hook)


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen2_5_vl", "idefics3"])
@pytest.mark.extra
def test_vllm_agrees_with_the_actor_over_all_turns(
    tiny, pool, pooled, tmp_path, monkeypatch, family
):
    monkeypatch.setitem(rollout_group.ENGINES, "vllm", "tests.vllm_engine:in_turn")
    run = [*small_run(tiny(family), tmp_path), *wandering(tmp_path), "rollout=vllm"]
    (worker,) = pool("rollout", 1)
    if counts := family == "qwen3_vl":
        before_step(monkeypatch, 2, lambda: ray.get(worker.__ray_call__.remote(count_patches)))
    folder = rlvlm.train([*run, "actor.lr=1e-2", "algorithm.kl_coef=0", "rollout.n=4"])
    print("Mismatch:", [line["mismatch/mean_abs"] for line in metrics(folder)])
    assert [line["mismatch/mean_abs"] < 1e-4 for line in metrics(folder)] == [True, True]
    lines = rollouts(folder, 2)
    assert {line["turns"] for line in lines} == {1, 2, 3, 4}
    if counts:
        seen = worker.__ray_call__.remote(lambda w: w.engine.llm.apply_model(lambda m: m.patches))
        images = {
            (line["row"], line["sample"], index): part["size"]
            for line in lines
            for index, message in enumerate(line["messages"][1:])
            for part in message["content"]
            if isinstance(part, dict) and "size" in part  # A repeated image is seen once.
        }
        sizes = [(48, 32), (32, 64), (32, 32), *images.values()]
        assert sum(ray.get(seen)[0]) == sum(width * height // 64 for width, height in sizes)


@pytest.mark.extra
@pytest.mark.parametrize("batched", [False, extra(True)])
def test_a_killed_run_resumes_as_the_unbroken_one(tiny, pool, pooled, tmp_path, batched):
    """Timing decides which turns share a batch, and a product's rounding depends on its rows."""
    run = [*small_run(tiny("qwen3_vl"), tmp_path), *wandering(tmp_path), "algorithm.kl_coef=0"]
    run += ["trainer.steps=4", "trainer.save_every=2", "trainer.prompts_per_step=2"]
    run += [] if batched else ["rollout.engine_kwargs.max_num_seqs=1"]
    unbroken = rlvlm.train([*run, f"trainer.output_dir={tmp_path}/unbroken"])

    borrowed = {role: pool(role, 1) for role in ("rollout", "actor", "data")}
    (workers := tmp_path / "workers").write_bytes(pickle.dumps(borrowed))
    settings = os.environ | {"RAY_ADDRESS": ray.get_runtime_context().gcs_address}
    driver = [sys.executable, "-m", "tests.ranks.killed_driver", "advance:4", workers]
    assert "Ended: -9 step_000002" in shell(*driver, *run, env=settings, cwd=ROOT).stdout
    folder = rlvlm.train(run)

    for ours, theirs in zip(*(comparable(metrics(f)) for f in (folder, unbroken)), strict=True):
        assert ours == (pytest.approx(theirs, rel=1e-4, abs=1e-6) if batched else theirs)
    assert all(rollouts(folder, step) == rollouts(unbroken, step) for step in range(1, 5))
    models = (load_file(path / "model/model.safetensors") for path in (folder, unbroken))
    # A tenth of one step: Adam magnifies the rounding of a gradient that is nearly 0.
    torch.testing.assert_close(*models, rtol=0, atol=1e-4 if batched else 0)
