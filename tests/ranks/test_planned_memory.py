"""What `rlvlm plan` predicts, against the allocator's own record of a real run on CPUs."""

import ctypes
import gc

import pytest
import ray

from rlvlm.algorithm.updates import add_advantages
from rlvlm.models.spec import ModelSpec
from rlvlm.workers.training import client as training_group
from scripts.gpu_check.measuring import peak_of, recording_memory
from tests import dry_runs, tiny
from tests.conftest import extra
from tests.engines import MAX_TOKENS, made_up_rollout, prompt_lengths, training_setup
from tests.rows import image_row
from tests.runs import actor_role, start_groups

pytestmark = pytest.mark.slow
TP, PP = (f"actor.{kind}_parallel=2" for kind in ("tensor", "pipeline"))
KEPT = "actor.gradient_checkpointing=false"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its weights and its activations take about as much memory as each other."""
    sizes = {"num_hidden_layers": 4, "intermediate_size": 2048, "vocab_size": 2048}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiny, "TEXT", tiny.TEXT | sizes)
        return tiny.build("qwen3_vl-untied", tmp_path_factory.mktemp("wide"))


def begin(worker):
    worker.engine, worker.recording = None, recording_memory()
    gc.collect()  # Or the last test's tensors would be freed within this record.
    worker.recording.start()


def end(worker):
    worker.recording.stop()
    peak = peak_of(vars(worker).pop("recording"))
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # The record is large, and a worker keeps what it frees.
    return peak


@pytest.mark.extra
@pytest.mark.parametrize(
    ("ranks", "overrides"),
    [
        (1, []),
        extra(1, ["actor=megatron"]),
        extra(2, []),
        extra(2, ["actor=megatron", TP]),
        extra(1, [KEPT]),
        extra(1, ["model.lora.rank=8"]),
        extra(2, ["actor=megatron", KEPT]),
        extra(2, ["actor=megatron", PP]),
    ],
    ids=str,
)
def test_the_planned_peak_is_within_15_percent(pool, apart, model, monkeypatch, ranks, overrides):
    monkeypatch.setitem(training_group.ENGINES, "megatron", "tests.megatron_engine:MegatronEngine")
    overrides = [*overrides, "actor.micro_batch_tokens=580", "algorithm.kl_coef=0", "rollout.n=4"]
    setup, rows = (
        training_setup(model, *overrides),
        [image_row(i, (64, 64)) for i in range(2 * ranks)],
    )
    batch = made_up_rollout(ModelSpec(setup.model), rows, [MAX_TOKENS] * 4)
    workers = pool("actor", ranks)
    ray.get([worker.__ray_call__.remote(begin) for worker in workers])
    (group,) = start_groups(pool, actor_role(setup, ranks))
    for _ in range(2):
        group.update(add_advantages(batch.clone(), setup.algorithm, MAX_TOKENS), 1e-4)
    measured = max(ray.get([worker.__ray_call__.remote(end) for worker in workers]))

    prompt = sum(prompt_lengths(batch)) // len(rows)
    overrides += [f"model.path={model}", f"plan.gpus={ranks}", "model.dtype=float32"]
    overrides += [f"data.max_prompt_tokens={prompt}", f"rollout.max_tokens={MAX_TOKENS}"]
    overrides += [f"trainer.prompts_per_step={len(rows)}", "rollout.ignore_eos=true"]
    planned = apart(dry_runs.plan, *overrides)[1]["actor_peak_gib"] * 2**30
    print(f"planned {planned / 2**20:.1f} MiB, measured {measured / 2**20:.1f}")
    assert planned == pytest.approx(measured, rel=0.15)
