from contextlib import ExitStack

import pytest

from rlvlm.workers.runtime.placement import start_local_workers
from tests.engines import RecordingFsdp, training_setup
from tests.rows import read_jsonl
from tests.runs import command, small_run, use_hosts

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("pooled", "one_rank")]


def test_fsdp_and_megatron_give_the_same_five_steps_with_vllm(tiny, pool, tmp_path, monkeypatch):
    # FSDP starts from the Hub's layout of the experts, and Megatron from transformers'.
    RecordingFsdp(training_setup(tiny("qwen3_vl_moe"))).save_model(tmp_path / "hub")
    runs = {
        "fsdp": [f"model.path={tmp_path}/hub", "reference.workers=1"],
        "megatron": ["actor.expert_parallel=2"],
    }
    lines = {}
    for engine, own in runs.items():

        def hosts(role, count, engine=engine):
            if role == "rollout":
                return start_local_workers(1, cleanup)  # One vLLM per process.
            return pool({("megatron", "reference"): "second"}.get((engine, role), role), count)

        use_hosts(hosts, monkeypatch)
        overrides = small_run(tiny("qwen3_vl_moe"), tmp_path / engine, "image video")
        overrides += [f"actor={engine}", "rollout=vllm", "trainer.steps=5", "actor.workers=2"]
        with ExitStack() as cleanup:
            assert command("train", *overrides, "actor.lr=1e-4", *own) == 0
        lines[engine] = read_jsonl(tmp_path / engine / "run/metrics.jsonl")

    assert len(lines["fsdp"]) == 5
    for fsdp, megatron in zip(lines["fsdp"], lines["megatron"], strict=True):
        assert max(fsdp["mismatch/mean_abs"], megatron["mismatch/mean_abs"]) < 1e-4
        assert megatron["reward/mean"] == fsdp["reward/mean"]
        assert megatron["grad_norm"] == pytest.approx(fsdp["grad_norm"], rel=1e-3)
        # With equal lengths, the first loss is 0 but for rounding.
        assert megatron["loss"] == pytest.approx(fsdp["loss"], rel=1e-3, abs=1e-7)
