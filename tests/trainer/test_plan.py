"""`rlvlm plan`, and the CUDA branches of the engines, on the fake GPU."""

import json
from pathlib import Path

import pytest
import torch

from rlvlm.models.forward.made_up import ConfigSpec
from rlvlm.packing import Packing
from rlvlm.settings import ModelSettings
from rlvlm.trainer.inputs.composition import compose
from rlvlm.trainer.planning.dry_run import Load
from rlvlm.workers.rollout.sizes import RolloutSizes
from tests import dry_runs
from tests.conftest import ROOT, cases, extra
from tests.engines import rollout_setup
from tests.real_configs import MODELS, write_config

pytestmark = pytest.mark.slow
RECIPES = [p.stem for p in sorted(ROOT.glob("configs/recipe/*.yaml")) if " GPU" in p.read_text()]
TIGHTEST = ("geometry3k_qwen3_vl_30b_megatron",)
SMALL, LARGE, MOE = (f"Qwen/Qwen3-VL-{size}-Instruct" for size in ("2B", "8B", "30B-A3B"))
FIELDS = {"fits", "actor_peak_gib", "rollout_kv_tokens", "host_gib", "suggested"}


@pytest.fixture
def plan(apart):
    def planned(folder, *overrides):
        status, found, said = apart(dry_runs.plan, *overrides, f"model.path={folder}")
        assert status == 0 and found.keys() >= FIELDS, said
        return found | {"said": said}

    return planned


@pytest.mark.parametrize("name", MODELS)
def test_the_configs_have_the_published_number_of_weights(name, tmp_path):
    model = ConfigSpec(ModelSettings(str(write_config(name, tmp_path)))).skeleton
    assert model.num_parameters() / 1e9 == pytest.approx(MODELS[name][3], abs=0.005)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.extra
def test_each_recipe_fits_the_hardware_that_it_names(plan, recipe, tmp_path):
    """From two small depths, since each further layer, or Qwen3.5's four, adds as much again."""
    s, text = compose([f"recipe={recipe}"]), (ROOT / f"configs/recipe/{recipe}.yaml").read_text()
    gigabytes = {79: 80, 22: 24}[s.plan.gpu_gib]
    assert f"For {s.plan.nodes * s.plan.gpus} GPU" in text and f" of {gigabytes} GB" in text
    family, language, tower, _ = MODELS[s.model.path]
    low, high = (4, 8) if family in ("qwen3_5", "qwen4_exp") else (3, 4)
    more = (max(language["num_hidden_layers"], tower["depth"] if tower else 0) - high) / (
        high - low
    )
    less, found = (
        plan(write_config(s.model.path, tmp_path, depth, depth), f"recipe={recipe}")["gpu_gib"]
        for depth in (low, high)
    )
    full = {
        phase: {use: size + more * (size - less[phase][use]) for use, size in parts.items()}
        for phase, parts in found.items()
    }
    assert full["rollout"]["cache"] > 5
    assert max(sum(parts.values()) for parts in full.values()) < 0.9 * s.plan.gpu_gib + 0.02


@pytest.mark.extra
def test_a_teacher_a_judge_and_supervised_training_are_planned(plan, tmp_path):
    student, teacher = (write_config(name, tmp_path / name[-11:], 2, 2) for name in (SMALL, LARGE))
    own = ["algorithm=distill", f"teacher.path={teacher}", "teacher.workers=2", "rollout.top_p=0.9"]
    found = plan(student, *own, "reward.functions=[judge]", "reward.kwargs.judge.path=any")
    assert "7 rollout, 7 actor, 2 teacher" in found["said"] and found["fits"]
    assert found["gpu_gib"]["teacher"]["weights"] > found["gpu_gib"]["actor"]["weights"]
    found = plan(student, "algorithm=sft")
    assert (
        "rollout" not in found["gpu_gib"] and found["step_flop"]["rollout"] == 0 and found["fits"]
    )


@pytest.mark.extra
def test_replayed_routes_take_host_memory(plan, tmp_path):
    folder, step = write_config(MOE, tmp_path, 2, 1), "trainer.prompts_per_step=4096"
    sizes = "data.max_prompt_tokens=1000", "rollout.max_tokens=1000", "rollout.n=9", step
    without, found = (plan(folder, *sizes, f"actor.replay_routing={on}") for on in (False, True))
    tokens = 3 * 4096 * 10_000 + 8 * found["rollout_kv_tokens"]
    added = found["host_gib"] - without["host_gib"]
    assert added == pytest.approx(tokens * 2 * 8 * 2 / 2**30, abs=0.11) and added > 3


@pytest.mark.extra
def test_a_frozen_towers_features_take_host_memory(plan, tiny):
    sizes = "data.max_prompt_tokens=1000", "trainer.prompts_per_step=16384", "rollout.max_tokens=8"
    config = json.loads(Path(folder := tiny("qwen3_vl"), "config.json").read_text())
    without, found = (plan(folder, *sizes, f"model.freeze_vision={on}") for on in (False, True))
    layers = 1 + len(config["vision_config"]["deepstack_visual_indexes"])
    added = 2 * 16384 * 1000 * layers * config["text_config"]["hidden_size"] * 2 / 2**30
    assert found["host_gib"] - without["host_gib"] == pytest.approx(added, abs=0.2) and added > 1


@pytest.mark.parametrize("family", cases(["llama", "gemma2", "gemma4", "qwen3_5"], "gemma4"))
def test_layers_that_would_break_the_graph_are_left_uncompiled(apart, tiny, family):
    compiled, notes = apart(dry_runs.compiled_layers, tiny(family))
    assert any("Decoder" in name for name in compiled) == (not notes) == (family == "llama")
    assert any("Vision" in name for name in compiled) == (family in ("gemma4", "qwen3_5"))


@pytest.mark.extra
def test_the_suggested_changes_make_a_run_fit(plan, tmp_path):
    folder = write_config("Qwen/Qwen2.5-1.5B-Instruct", tmp_path, 2)
    tight = "recipe=gsm8k", "plan.gpu_gib=14", "actor.micro_batch_tokens=65536"
    tight += "actor.gradient_checkpointing=false", "algorithm.kl_coef=0"
    found = plan(folder, *tight)
    assert not found["fits"] and found["suggested_fits"] and "It fits with: " in found["said"]
    keys = [override.partition("=")[0] for override in found["suggested"]]
    assert keys == ["actor.gradient_checkpointing", "actor.micro_batch_tokens"]
    mended = plan(folder, *tight, *found["suggested"])
    assert mended["fits"] and mended["suggested"] == []


def test_too_few_gpus_are_a_finding_and_a_wrong_setting_is_an_error(plan, apart, tiny):
    found = plan(tiny("llama"), "cluster.placement=split", "plan.gpus=1")
    assert not found["fits"] and "needs 3 GPUs, but the cluster has 1" in found["problems"][0]
    assert found["suggested"] == ["cluster.placement='colocated'"] and found["suggested_fits"]
    for wrong, cause in [("plan.gpus=0", "1 or more"), ("actor.tensor_parallel=3", "must divide")]:
        status, _, said = apart(
            dry_runs.plan, f"model.path={tiny('llama')}", "actor=megatron", wrong
        )
        assert status == 2 and cause in said


def test_a_model_too_large_for_any_change_says_so(plan, tiny):
    found = plan(tiny("llama"), "plan.gpus=1", "plan.gpu_gib=2")
    assert not found["fits"] and not found["suggested_fits"] and "larger GPUs" in found["said"]


def test_a_share_that_vllm_would_refuse_does_not_fit(plan, tiny):
    short = "data.max_prompt_tokens=20", "rollout.max_tokens=10", "algorithm.kl_coef=0"
    found = plan(tiny("llama"), *short, "cluster.placement=split", "rollout.gpu_memory_share=1")
    assert not found["fits"] and found["suggested"] == ["rollout.gpu_memory_share=0.9"]


def test_a_recurrent_model_needs_a_block_for_each_sequence(plan, tiny):
    short = "data.max_prompt_tokens=20", "rollout.max_tokens=10", "algorithm.kl_coef=0"
    found = plan(tiny("qwen3_5"), *short, f"rollout.engine_kwargs.kv_cache_memory_bytes={2**23}")
    assert not found["fits"] and found["suggested_fits"]
    assert found["suggested"] == ["rollout.engine_kwargs.max_num_seqs=48"]


def test_the_cache_and_the_flop_equal_the_textbook_sums(plan, tmp_path):
    folder = write_config("Qwen/Qwen2.5-1.5B-Instruct", tmp_path, 2)
    found = plan(folder, "recipe=gsm8k", "actor.micro_batch_tokens=9000")
    layer = 1536 * (2 * 1536 + 2 * 256 + 3 * 8960)
    cache = 0.7 * 79 * 2**30 - 2 * (2 * layer + 151936 * 1536) - 4 * 2**30
    assert found["rollout_kv_tokens"] == pytest.approx(cache / (2 * 2 * 256 * 2), rel=1e-3)
    pairs = 512**2 / 2 + 8 * 1024 * (512 + 512)
    group = 2 * (2 * layer * (512 + 8192) + 4 * 1536 * pairs) + 2 * 151936 * 1536 * 8192
    assert found["step_flop"]["rollout"] == pytest.approx(128 * group, rel=0.01)
    assert 3.5 < found["step_flop"]["update"] / (128 * group) < 4.1


@pytest.mark.extra
@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        extra("smolvlm", ["model.dtype=float32", "rollout=transformers"]),
        extra("gemma3", ["model.lora.rank=4", "algorithm.kl_coef=0.1"]),
        ("qwen3_vl", ["actor=megatron", "actor.pipeline_parallel=2", "actor.tensor_parallel=2"]),
        *(extra(name, []) for name in ("qwen2_vl", "llava", "llava_next", "gemma2", "gemma4")),
        *(extra(name, []) for name in ("gemma4_small", "internvl", "glm4v", "mistral3")),
        extra("qwen3_5_moe", ["actor.context_parallel=2", "actor.replay_routing=true"]),
        extra("qwen3_vl", ["actor.share_prefix=false", "actor.shard_size=2", "actor.compile=true"]),
    ],
)
def test_other_families_and_layouts_are_planned(plan, tiny, family, overrides):
    found = plan(tiny(family), "data.max_prompt_tokens=200", "rollout.max_tokens=50", *overrides)
    assert found["fits"] and found["step_flop"]["update"] > 2 * found["step_flop"]["rollout"] > 0
    assert ("can't be made up" in found["said"]) == (family == "llava_next")


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("budget", [1, 100, 530, 700, 4096, 10**6])
def test_the_planned_micro_batches_are_ones_that_a_run_can_have(budget, shared):
    load = Load(groups=5, prompt=512, n=4, completion=100)
    for micro in (load.longest(Packing(budget, shared)), load.heaviest(Packing(budget, shared))):
        assert 0 < micro.tokens <= max(budget, 612) and micro.groups * micro.n <= 20
        assert 0 < micro.prompt <= 512 and 0 < micro.completion <= 100
    assert micro.tokens > 0.98 * min(budget, load.tokens)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_attention_computes_no_padding(apart, tmp_path, dtype):
    folder, lengths = write_config(LARGE, tmp_path, 1, 1), [2048, *[64] * 7]
    found = apart(dry_runs.update, folder, [], [(1000, 0, lengths)], 1, dtype)
    pairs = 1000 * 1001 // 2 + sum(1000 * n + n * (n + 1) // 2 for n in lengths)
    assert found["flop"]["forward", "attention"] == pytest.approx(4 * 4096 * pairs, rel=0.01)
    assert found["calls"].get("_flash_attention_backward") == (dtype == torch.bfloat16 or None)


def test_a_tower_makes_one_attention_call_in_a_layer_and_no_convolution(apart, tmp_path):
    folder = write_config("Qwen/Qwen2.5-VL-7B-Instruct", tmp_path, 1, 2)
    calls = apart(dry_runs.update, folder, [], [(2000, 1900, [5, 5])] * 3)["calls"]
    assert calls["_flash_attention_backward"] == 1 + 2
    assert not [name for name in calls if "convolution" in name or "scaled_dot" in name]


@pytest.mark.extra
@pytest.mark.parametrize("depth", [1, extra(None)])
def test_a_long_videos_activations_fall_with_the_ranks_that_split_it(apart, tmp_path, depth):
    folder, splits = write_config(LARGE, tmp_path, depth, depth), (1, 4) if depth else (1, 2, 4, 8)
    found = {split: apart(dry_runs.video_update, folder, split) for split in splits}
    print({split: [round(size / 2**30, 1) for size in sizes] for split, sizes in found.items()})
    # At any length, FSDP gathers the embeddings, the head and the tower, and has their gradients.
    model = ConfigSpec(ModelSettings(str(folder))).skeleton
    in_layers = sum(weight.numel() for weight in model.get_decoder().layers.parameters())
    gathered = 2 * 2 * (model.num_parameters() - in_layers)
    assert all(found[n][1] - gathered < 1.1 * (found[1][1] - gathered) / n for n in splits)
    assert found[4][0] < 0.6 * 79 * 2**30 and (depth or found[1][0] > 79 * 2**30)


@pytest.mark.extra
@pytest.mark.parametrize("depth", [2, None])
def test_the_actors_memory_does_not_grow_with_the_turns_of_a_window(plan, tmp_path, depth):
    folder, few = write_config(LARGE, tmp_path, depth, depth), 25
    found = {
        turns: plan(folder, "recipe=browser_qwen3_vl_8b", f"env.max_turns={turns}")
        for turns in (few, 50)
    }
    print({turns: (of["actor_peak_gib"], of["host_gib"]) for turns, of in found.items()})
    assert found[50]["fits"] and "at most 5 of them" in found[50]["said"]
    assert found[50]["actor_peak_gib"] == pytest.approx(found[few]["actor_peak_gib"], rel=0.005)
    assert found[50]["host_gib"] > found[few]["host_gib"]
    assert found[50]["step_flop"]["update"] > 2 * found[few]["step_flop"]["update"]


@pytest.mark.extra
def test_a_sequence_too_long_for_a_gpu_is_split(plan, tmp_path):
    unsplit = "actor.context_parallel=1", "actor.micro_batch_tokens=8192", "plan.gpu_gib=30"
    found = plan(write_config(LARGE, tmp_path, 2, 2), "recipe=long_video", *unsplit)
    changes = dict(override.split("=") for override in found["suggested"])
    assert not found["fits"] and found["suggested_fits"]
    assert (
        int(changes["actor.context_parallel"]) * int(changes["actor.micro_batch_tokens"]) >= 72192
    )


def test_a_sync_gathers_bf16_and_offload_frees_the_gpu_into_the_same_host_memory(apart, tmp_path):
    gathered, held = apart(dry_runs.sync_and_offload, write_config(SMALL, tmp_path, 1, 1))
    assert gathered == {torch.bfloat16}
    assert held[0][0] == held[2][0] > 2**28 and held[1] == held[3] and held[1][0] < 2**20


def test_a_recomputed_megatron_layer_keeps_no_activations(apart, tmp_path):
    sizes = ["actor=megatron", "actor.expert_parallel=8"]
    extras = []
    for depth in (2, 4):
        found = apart(
            dry_runs.update, write_config(MOE, tmp_path, depth, 1), sizes, [(99, 0, [8000])], 8
        )
        extras.append(found["peak"] - found["after"])
    assert extras[1] - extras[0] < 2 * 3 * (8099 * 2048 * 2)


#: For each family, how often a micro-batch waits for the GPU outside its layers. Nearly all of
#: that is transformers reading the sizes of images.
WAITS = {"qwen2": 0, "qwen2_5_vl": 21, "qwen4_exp": 18}
USUAL_WAITS = 15


@pytest.mark.parametrize("recipe", cases(RECIPES, "long_video", *TIGHTEST))
def test_no_layer_waits_for_the_gpu_but_to_size_the_experts_exchange(apart, recipe, tmp_path):
    name = compose([f"recipe={recipe}"]).model.path
    layers = 4 if (family := MODELS[name][0]) in ("qwen3_5", "qwen4_exp") else 2
    waits = apart(
        dry_runs.recipe_waits, write_config(name, tmp_path, layers, 2), f"recipe={recipe}"
    )
    # Once in the forward pass, and once when the layer is computed again.
    exchange = {"token_dispatcher._maybe_dtoh_and_synchronize": 2 * layers}
    inside = {wait.place: count for wait, count in waits.items() if wait.in_layer}
    assert inside == (exchange if "megatron" in recipe else {})
    assert waits.total() - sum(inside.values()) == WAITS.get(family, USUAL_WAITS), waits


def test_megatrons_experts_take_two_grouped_products(apart, tmp_path):
    sizes = ["actor=megatron", "actor.expert_parallel=8"]
    found = apart(dry_runs.update, write_config(MOE, tmp_path, 1, 1), sizes, [(99, 0, [80])], 8)
    assert found["calls"]["_grouped_mm"] == 2 * 4 and found["calls"]["mm"] < 24


@pytest.mark.parametrize(
    ("name", "gib", "least", "most"),
    [(LARGE, 79, 1024, 1024), (LARGE, 40, 256, 256), ("Qwen/Qwen3.5-9B", 79, 300, 1000)],
)
def test_vllm_runs_as_many_sequences_as_a_gpu_has_room_for(tmp_path, name, gib, least, most):
    setup = rollout_setup(write_config(name, tmp_path), dtype=torch.bfloat16)
    assert least <= RolloutSizes.of(ConfigSpec(setup.model), setup, gib * 2**30).sequences <= most
