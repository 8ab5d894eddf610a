"""LoRA on Megatron, against LoRA on FSDP and against peft."""

import sys

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file

import rlvlm
from rlvlm.errors import UserError
from rlvlm.models.spec import ModelSpec
from rlvlm.workers.training.megatron.families import check_supported
from tests import dry_runs
from tests.conftest import extra
from tests.engines import RecordingFsdp, made_up_rollout, training_setup
from tests.oracle import Oracle
from tests.processes import shell
from tests.ranks import test_megatron
from tests.ranks.test_megatron import assert_equals_fsdp
from tests.ranks.test_megatron_checkpoints import FROZEN, assert_same, updated, weights
from tests.real_configs import write_config
from tests.resuming import assert_resumes
from tests.rows import image_row, mixed_rows, text_row
from tests.runs import metrics, small_run

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("one_rank")]
start = test_megatron.start
LORA = "model.lora.rank=4"


def peft_adapter(base, folder, alpha=6, **options):
    torch.manual_seed(1)
    config = LoraConfig(r=4, lora_alpha=alpha, init_lora_weights=False, **options)
    get_peft_model(Oracle(base).model, config).save_pretrained(folder, save_embedding_layers=False)
    return str(folder)


@pytest.mark.parametrize(
    ("model", "layout", "options"),
    [
        ("qwen3_vl", "TPxPP", ["actor.micro_batch_tokens=130", "actor.max_grad_norm=0.01"]),
        extra("qwen3_vl_moe", "TPxEPxDP", ["model.lora.alpha=3", FROZEN]),
        extra("qwen2_5_vl", "TP", ["model.lora.targets=[v_proj,up_proj,down_proj]"]),
        extra("idefics3", "DP", ["actor.gradient_checkpointing=false"]),
        extra("llama", "ONE", ["actor.share_prefix=false"]),
        extra("qwen3_vl", "PP", ["model.lora.targets=[qkv]"]),  # The second stage trains nothing.
    ],
)
def test_adapters_start_and_move_as_on_fsdp(start, tiny, model, layout, options):
    assert_equals_fsdp(start, tiny(model), layout, LORA, *options)


@pytest.mark.extra
def test_a_rank_whose_rows_reach_no_adapter_still_serves_its_experts(start, tiny):
    rows, tower = [text_row(), image_row()], "model.lora.targets=[qkv]"
    assert_equals_fsdp(start, tiny("qwen3_vl_moe"), "EP", LORA, tower, rows=rows)


@pytest.mark.parametrize("options", [[], extra([FROZEN])])
def test_a_peft_adapter_is_continued_and_is_the_reference(start, tiny, tmp_path, options):
    base, targets = tiny("qwen3_vl"), ["q_proj", "v_proj", "up_proj", "o_proj", "qkv"]
    patterns = {"rank_pattern": {"layers.1.self_attn.v_proj": 2}, "alpha_pattern": {"q_proj": 1}}
    given = peft_adapter(
        base, tmp_path / "given", target_modules=targets, use_rslora=True, **patterns
    )
    assert_equals_fsdp(start, given, "TPxPP", LORA, *options)

    group = start(given, "TPxPP", LORA, *options)
    batch = made_up_rollout(ModelSpec(group.setup.model), mixed_rows("image"))
    before = group.log_probs(batch)
    after = updated(group).log_probs(batch)
    assert (after - before).abs().mean() > 0.01
    assert_same(group.log_probs(batch, frozen=True), before)
    assert_same(group.log_probs(batch), after)

    group.save_model(tmp_path / "saved", adapter_only=True)
    merged = PeftModel.from_pretrained(Oracle(base).model, tmp_path / "saved").merge_and_unload()
    torch.testing.assert_close(weights(group), dict(merged.named_parameters()), rtol=0, atol=1e-6)


def test_an_adapter_on_the_head_is_refused(tiny, tmp_path):
    given = peft_adapter(tiny("qwen3"), tmp_path, target_modules=["q_proj", "lm_head"])
    setup = training_setup(given, "actor=megatron", LORA)
    with pytest.raises(UserError, match=r"adapter on lm_head.*model\.lora\.rank=0"):
        check_supported(ModelSpec(setup.model), setup.actor, 1)


@pytest.mark.parametrize(
    ("saved", "resumed", "targets"),
    [("TPxPP", "DP", "null"), extra("DP", "TPxPP", "null"), extra("PP", "TPxPP", "[qkv]")],
)
def test_a_checkpoint_resumes_in_another_layout(start, tiny, tmp_path, saved, resumed, targets):
    def group(layout):
        return start(tiny("qwen3_vl"), layout, LORA, f"model.lora.targets={targets}")

    assert_resumes(lambda: group(saved), lambda: group(resumed), tmp_path)


@pytest.mark.extra
def test_adapters_are_planned_and_take_less_memory_than_training_all(apart, tmp_path):
    folder = write_config("Qwen/Qwen3-VL-30B-A3B-Instruct", tmp_path, 4, 1)
    run = [f"model.path={folder}", "actor=megatron", "algorithm.kl_coef=0.1"]
    run += [test_megatron.TP, test_megatron.PP, test_megatron.EP]
    peaks = []
    for rank in (32, 0):
        status, found, said = apart(dry_runs.plan, *run, f"model.lora.rank={rank}")
        assert status == 0, said
        peaks.append(found["actor_peak_gib"])
    print(peaks)
    assert 0 < peaks[0] < 0.6 * peaks[1]


@pytest.mark.parametrize("layout", ["FSDP", "TP"])
@pytest.mark.parametrize("targets", [["v_proj", "up_proj"], ["o_proj", "down_proj"]])
def test_in_bf16_a_small_adapter_has_its_whole_effect(start, tiny, tmp_path, layout, targets):
    base = tiny("qwen3_vl")
    small = peft_adapter(base, tmp_path / "small", alpha=0.004, target_modules=targets)
    # Each token's rounding is larger than the effect, so it takes many to see it.
    batch = made_up_rollout(ModelSpec(training_setup(base).model), [text_row()], [100] * 160)

    def effect(layout, dtype):
        def log_probs(path):
            if layout == "FSDP":
                return RecordingFsdp(training_setup(path, LORA, dtype=dtype)).log_probs(batch)
            return start(path, layout, LORA, dtype=dtype).log_probs(batch)

        return log_probs(small) - log_probs(base)

    exact, found = effect("FSDP", torch.float32), effect(layout, torch.bfloat16)
    assert 0.7 < exact @ found / (exact @ exact) < 1.5  # Added after rounding, it is under 0.5.


@pytest.mark.extra
def test_in_bf16_adapters_are_fp32_and_are_merged_as_on_fsdp(start, tiny, tmp_path):
    path, bf16 = tiny("qwen3_vl"), {"dtype": torch.bfloat16}
    group = start(path, "TPxPP", LORA, **bf16)
    group.save_model(tmp_path / "ours", adapter_only=True)
    RecordingFsdp(training_setup(path, LORA, **bf16)).save_adapter(tmp_path / "theirs")
    assert_same(
        *(load_file(tmp_path / n / "adapter_model.safetensors") for n in ("ours", "theirs"))
    )

    updated(updated(group)).save_model(tmp_path / "moved", adapter_only=True)
    moved = load_file(tmp_path / "moved/adapter_model.safetensors").values()
    assert not any(torch.equal(matrix, matrix.bfloat16().float()) for matrix in moved)
    fsdp = RecordingFsdp(training_setup(tmp_path / "moved", LORA, **bf16))
    assert_same(weights(group), fsdp.state())


@pytest.mark.extra
def test_a_run_is_its_own_reference_and_one_process_exports_it(pooled, tiny, tmp_path):
    run = [*small_run(tiny("qwen3_vl"), tmp_path), "actor=megatron", "actor.workers=4", LORA]
    run += [test_megatron.TP, test_megatron.PP, "algorithm.kl_coef=0.1", "actor.lr=1e-2"]
    first, second = metrics(folder := rlvlm.train(run))
    assert first["kl"] < 1e-8 < 1e-4 < second["kl"]
    assert second["mismatch/mean_abs"] < 1e-4
    shell(sys.executable, "-m", "rlvlm", "export", folder, tmp_path / "exported")
    models = (tmp_path / "exported", folder / "model")
    assert_same(*(load_file(model / "model.safetensors") for model in models))
    assert (folder / "adapter/adapter_model.safetensors").exists()
