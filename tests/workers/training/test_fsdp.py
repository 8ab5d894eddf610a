"""The FSDP engine on one rank, in this process."""

import math
import shutil

import pytest
import torch
import transformers as tf
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from rlvlm.algorithm.updates import add_loss_weights
from rlvlm.batch import by_episode, collate, from_rows, rows_of, set_tokens
from rlvlm.episode import Episode, Segment
from rlvlm.errors import TrainingError, UserError
from rlvlm.models.adapters import ADAPTERS
from rlvlm.models.forward import head, policy
from rlvlm.models.structure import vision_parameters
from rlvlm.settings import NO_TRUNCATION, Truncation
from rlvlm.workers.rollout.transformers_engine import TransformersEngine
from rlvlm.workers.training import sharing_check as comparison
from tests.conftest import extra
from tests.engines import (
    RecordingFsdp,
    made_up_rollout,
    prompt_groups,
    prompt_lengths,
    ready_to_update,
    rollout_setup,
    save_checkpoint,
    sync,
    take,
    training_setup,
)
from tests.oracle import Oracle, gradients, relative_error
from tests.rows import image_row, mixed_rows, text_row
from tests.tiny import TEXT

pytestmark = pytest.mark.usefixtures("one_rank")
ROWS = mixed_rows("image")


def engine_and_batch(path, *overrides, rows=ROWS, **options):
    engine = RecordingFsdp(training_setup(path, *overrides, **options))
    return engine, ready_to_update(made_up_rollout(engine.spec, rows), engine.setup.algorithm)


@pytest.mark.parametrize("family", ["qwen3_vl", "idefics3"])
def test_packed_image_prompts_get_the_log_probs_of_each_alone(tiny, family):
    engine, batch = engine_and_batch(tiny(family), rows=[image_row(0), image_row(1, (32, 64))])
    alone = torch.cat([engine.log_probs(take(batch, [row])) for row in (0, 1)])
    torch.testing.assert_close(engine.log_probs(batch), alone, rtol=0, atol=1e-5)


@pytest.mark.parametrize("share", [True, False])
def test_the_image_matters_and_missing_pixels_are_an_error(tiny, share):
    overrides = (tiny("qwen3_vl"), f"actor.share_prefix={share}")
    engine, batch = engine_and_batch(*overrides, rows=[image_row(0)])
    other = made_up_rollout(engine.spec, [image_row(1)])
    assert (engine.log_probs(batch) - engine.log_probs(other)).abs().mean() > 1e-2
    with pytest.raises(TrainingError, match="pixels did not arrive"):
        engine.log_probs(from_rows([rows_of(batch)[0] | {"multi_modal_inputs": {}}]))


@pytest.mark.parametrize(("share", "copies"), [(True, 1), (False, 3)])
def test_the_tower_and_the_prompt_run_once_per_group(tiny, share, copies):
    overrides = (f"actor.share_prefix={share}", "actor.gradient_checkpointing=false")
    engine, batch = engine_and_batch(tiny("qwen3_vl"), *overrides, rows=[image_row()])
    patches, tokens = [], []
    engine.model.model.visual.register_forward_pre_hook(lambda _, a: patches.append(len(a[0])))
    layer = engine.model.get_decoder().layers[0]
    layer.register_forward_pre_hook(lambda _, args: tokens.append(args[0].shape[:2].numel()))
    engine.update(batch, lr=0.0)
    prompt = sum(prompt_lengths(batch))
    assert patches == [24 * copies]
    assert tokens == [prompt + 4 + 0 + 8 if share else 3 * (prompt + 8)]


@pytest.mark.parametrize(("cut", "whole_rows"), [(NO_TRUNCATION, 0), (Truncation(top_k=300), 4)])
def test_logits_exist_only_a_chunk_at_a_time(tiny, monkeypatch, cut, whole_rows):
    engine, batch = engine_and_batch(tiny("llama"), "algorithm.entropy_coef=0.1", rows=[text_row()])
    engine.policy.distribution.truncation = cut
    engine.update(batch, lr=0.0)
    whole = engine.gradients()
    monkeypatch.setattr(head, "CHUNK_LOGITS", 4 * 320)
    with torch.profiler.profile(record_shapes=True) as profile:
        engine.update(batch, lr=0.0)
    shapes = [shape for event in profile.events() for shape in event.input_shapes]
    hidden = engine.spec.config.hidden_size  # The head's own weight is not logits.
    rows = [s[-2] for s in shapes if len(s) > 1 and s[-1] == 320 and s[-2] != hidden]
    assert max(rows) == (whole_rows if engine.device.type == "cpu" else 4)
    raised = (e.input_shapes[0] for e in profile.events() if e.name in ("aten::exp", "aten::exp_"))
    assert 3 * 320 < max(map(math.prod, raised)) <= 4 * 320
    assert relative_error(engine.gradients(), whole) < 1e-6


def test_a_head_that_is_not_a_linear_layer_gives_its_own_logits(tiny):
    engine, batch = engine_and_batch(tiny("qwen2"), rows=[text_row()])
    expected = engine.log_probs(batch)
    engine.policy.share_prefix(False)
    engine.model.lm_head = torch.nn.Sequential(engine.model.lm_head)
    engine.policy = policy.Policy(engine.model, torch.float32, engine.spec.banned_ids, 1.0)
    comparison.choose_paths(engine.policy, engine.spec, True, 512, engine.device)
    assert engine.policy.model_computes_logits
    torch.testing.assert_close(engine.log_probs(batch), expected)


def test_adams_moments_already_take_their_memory_in_the_first_pass(tiny):
    engine, batch = engine_and_batch(tiny("llama"), rows=[text_row()])
    held = []
    engine.policy.register_forward_hook(lambda *_: held.append(len([*engine._optimizer_state()])))
    engine.update(batch, lr=0.0)
    assert held == [2 * len(engine.trained)]


def test_placeholders_and_ids_past_the_tokenizer_have_no_probability(tiny):
    engine, batch = engine_and_batch(tiny("qwen3_vl"), rows=[text_row()])
    assert engine.spec.banned_ids == sorted(Oracle(tiny("qwen3_vl")).banned)
    ids = batch["completion_ids"].values().clone()
    ids[4], ids[-1] = engine.spec.config.image_token_id, 319
    set_tokens(batch, "completion_ids", ids)
    assert (engine.log_probs(batch).exp() == 0).nonzero().flatten().tolist() == [4, 14]


def test_steps_equal_torchs_adamw_with_clipping_even_where_the_tower_is_unused(tiny):
    overrides = ["actor.max_grad_norm=0.1", "actor.weight_decay=0.1", "actor.betas=[0.8,0.9]"]
    engine, oracle = (
        RecordingFsdp(training_setup(tiny("qwen3_vl"), *overrides)),
        Oracle(tiny("qwen3_vl")),
    )
    parameters = dict(oracle.model.named_parameters())
    start = {name: value.detach().clone() for name, value in parameters.items()}
    optimizer = torch.optim.AdamW(parameters.values(), 1e-2, (0.8, 0.9), weight_decay=0.1)
    for rows in ([image_row()], [text_row()]):
        batch = ready_to_update(made_up_rollout(engine.spec, rows), engine.setup.algorithm)
        norm = engine.update(batch, lr=1e-2)["grad_norm"]
        for name, gradient in engine.gradients().items():
            parameters[name].grad = gradient
        assert norm == pytest.approx(
            float(torch.nn.utils.clip_grad_norm_(parameters.values(), 0.1))
        )
        optimizer.step()
    moved = {name: value - start[name] for name, value in engine.state().items()}
    assert relative_error(moved, {n: p.detach() - start[n] for n, p in parameters.items()}) < 1e-5


@pytest.mark.parametrize("family", ["qwen3_vl", "idefics3", "llava", "gemma3"])
def test_a_frozen_tower_and_projector_do_not_move(tiny, family):
    engine, batch = engine_and_batch(tiny(family), "model.freeze_vision=true")
    before = engine.state()
    engine.update(batch, lr=1e-2)
    for name, value in engine.state().items():
        visual = any(part in name for part in ("vis", "connector", "projector"))
        assert torch.equal(value, before[name]) == visual, name


@pytest.mark.parametrize("rank", [0, 4])
def test_an_audio_tower_is_not_trained_and_does_not_decay(tiny, rank):
    options = f"model.lora.rank={rank}", "actor.weight_decay=0.5"
    engine, batch = engine_and_batch(tiny("gemma4_small"), *options)
    before = engine.state()
    engine.update(batch, lr=1e-2)
    moved = [name for name, value in engine.state().items() if not torch.equal(value, before[name])]
    assert any("audio" in name for name in before) and any("vision" in name for name in moved)
    assert not any("audio" in name for name in [*moved, *engine.gradients()])


@pytest.mark.parametrize("rank", [0, extra(4)])
def test_a_checkpoint_that_holds_an_audio_tower_resumes(tiny, tmp_path, monkeypatch, rank):
    given = tiny("gemma4_small"), f"model.lora.rank={rank}"
    resumed, batch = engine_and_batch(*given)
    for module in (
        "models.forward.lora",
        "workers.training.fsdp",
    ):  # As format 1's release trained it.
        monkeypatch.setattr(f"rlvlm.{module}.frozen_parameters", lambda *_: set())
    stored, _ = engine_and_batch(*given)
    stored.update(batch, lr=1e-2)
    assert any("audio" in name for name in stored.gradients())
    save_checkpoint(stored, tmp_path)
    resumed.load_checkpoint(tmp_path)
    for engine in (stored, resumed):
        engine.update(batch, lr=1e-2)
    torch.testing.assert_close(resumed.state(), stored.state())


def test_bf16_computes_on_fp32_master_weights(tiny):
    exact, batch = engine_and_batch(tiny("qwen3_vl"))
    engine, _ = engine_and_batch(tiny("qwen3_vl"), dtype=torch.bfloat16)
    reference, _ = engine_and_batch(tiny("qwen3_vl"), dtype=torch.bfloat16, trains=False)
    assert torch.equal(engine.log_probs(batch), reference.log_probs(batch))
    assert 1e-4 < (engine.log_probs(batch) - exact.log_probs(batch)).abs().mean() < 0.05
    before = engine.model.lm_head.weight.detach().clone()
    engine.update(batch, lr=1e-6)  # Far less than bf16 could hold.
    assert (engine.model.lm_head.weight != before).float().mean() > 0.7
    assert {value.dtype for value in engine.state().values()} == {torch.bfloat16}


@pytest.mark.parametrize("field", ["ref_log_probs", "rollout_log_probs"])
def test_a_non_finite_update_never_reaches_the_weights(tiny, field):
    engine, batch = engine_and_batch(tiny("llama"), rows=[text_row()])
    before, broken = engine.state(), take(batch, [0])
    broken[field].values()[3] = torch.nan
    assert engine.update(broken, lr=1e-2)["skipped"]
    torch.testing.assert_close(engine.state(), before, rtol=0, atol=0)
    assert not any(v.any() for state in engine.optimizer.state.values() for v in state.values())
    assert not engine.update(batch, lr=1e-2)["skipped"]


def test_the_start_up_comparison_notices_sharing_that_is_not_exact(tiny, monkeypatch):
    monkeypatch.delitem(ADAPTERS, "gemma3")  # Only its adapter knows that images attend both ways.
    engine = RecordingFsdp(training_setup(tiny("gemma3")))
    assert not engine.shares_prompts
    assert "sharing changed its log-probs" in engine.notes[0]


@pytest.mark.parametrize(
    ("family", "options", "cause"),
    [
        ("qwen3_next", {"layer_types": ["linear_attention", "full_attention"]}, "linear_attention"),
        # The comparison's own sequences are too short to show this window.
        ("phimoe", {"sliding_window": 400, "num_local_experts": 2}, "only in its mask"),
        ("phimoe", {"sliding_window": 600, "num_local_experts": 2}, None),
        ("starcoder2", {"sliding_window": 16}, None),
    ],
)
def test_an_unknown_family_shares_only_where_that_is_exact(tiny, tmp_path, family, options, cause):
    small = {"num_experts": 2, "num_experts_per_tok": 2, "linear_num_key_heads": 2}
    small |= {"linear_num_value_heads": 2} if family == "qwen3_next" else {}
    config = AutoConfig.for_model(family, **TEXT | small | options)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    AutoTokenizer.from_pretrained(tiny("llama")).save_pretrained(tmp_path)
    engine = RecordingFsdp(training_setup(tmp_path))
    assert engine.shares_prompts == (not cause) and (not cause or cause in engine.notes[0])
    if family == "qwen3_next":
        with pytest.raises(UserError, match="needs actor.context_parallel=1: it has linear_"):
            comparison.require_splittable(engine.spec, 2)


def test_a_window_that_a_tested_family_ignores_changes_nothing(tiny, tmp_path):
    config = AutoConfig.from_pretrained(path := shutil.copytree(tiny("llama"), tmp_path / "model"))
    config.sliding_window = 8
    config.save_pretrained(path)
    engine, batch = engine_and_batch(path, rows=[text_row()])
    expected = Oracle(path).all_log_probs([text_row()], by_episode(batch))
    torch.testing.assert_close(engine.log_probs(batch), expected, rtol=0, atol=2e-5)


@pytest.mark.parametrize("share", [True, False])
@pytest.mark.parametrize("budget", [60, 8192])
def test_the_tokens_computed_are_those_that_the_layers_get(tiny, share, budget):
    """The prompts and the completions have one length each, so that nothing is padded."""
    overrides = f"actor.share_prefix={share}", f"actor.micro_batch_tokens={budget}"
    engine, seen = RecordingFsdp(training_setup(tiny("qwen3_5"), *overrides)), []
    norm = engine.model.get_decoder().norm
    norm.register_forward_pre_hook(lambda _, args: seen.append(args[0].shape[:2].numel()))
    batch = made_up_rollout(engine.spec, [text_row()] * 2, (11, 11, 11, 11))
    assert engine.update(ready_to_update(batch, engine.setup.algorithm), 0.0)[
        "forward_tokens"
    ] == sum(seen)
    copies = 4 if not share else 2 if budget == 60 else 1
    assert sum(seen) == copies * sum(prompt_lengths(batch)) + 8 * 10


@pytest.mark.parametrize("frozen", [True, False])
def test_lora_trains_adapters_serves_the_reference_and_exports_both(tiny, tmp_path, frozen):
    path, options = tiny("qwen3_vl"), ("model.lora.rank=4", f"model.freeze_vision={frozen}")
    engine, batch = engine_and_batch(path, *options)
    base = engine.log_probs(batch)
    engine.update(batch, lr=1e-2)
    assert all(".lora_" in name for name in engine.gradients())
    assert any("visual" in n and g.any() for n, g in engine.gradients().items()) != frozen
    adapted = engine.log_probs(batch)
    assert (adapted - base).abs().mean() > 0.01
    engine.save_model(tmp_path / "model")
    engine.save_adapter(tmp_path / "adapter")
    # Neither merging nor switching off may leave a trace.
    assert torch.equal(engine.log_probs(batch, frozen=True), base)
    assert torch.equal(engine.log_probs(batch), adapted)

    merged, with_adapter = Oracle(tmp_path / "model"), Oracle(path)
    with_adapter.model = PeftModel.from_pretrained(with_adapter.model, tmp_path / "adapter")
    for oracle in (merged, with_adapter):
        found = oracle.all_log_probs(ROWS, by_episode(batch))
        torch.testing.assert_close(found, adapted, rtol=0, atol=2e-5)
    rollout = TransformersEngine(rollout_setup(path))
    sync(engine, rollout)
    torch.testing.assert_close(rollout.model.cpu().state_dict(), merged.model.state_dict())


def test_lora_keeps_frozen_weights_in_the_compute_dtype(tiny):
    engine, batch = engine_and_batch(tiny("qwen3_vl"), "model.lora.rank=4", dtype=torch.bfloat16)
    assert not engine.update(batch, lr=1e-3)["skipped"]
    kinds = {(p.requires_grad, p.dtype) for p in engine.model.parameters()}
    assert kinds == {(True, torch.float32), (False, torch.bfloat16)}
    assert vision_parameters(engine.model) & set(engine.trained)


def test_an_unknown_lora_target_is_refused(tiny):
    with pytest.raises(UserError, match="has 'query', but the layers are: down_proj"):
        engine_and_batch(tiny("llama"), "model.lora.rank=4", "model.lora.targets=[q_proj,query]")


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen2_5_vl", "llava", "gemma3", "idefics3"])
def test_the_saved_model_is_the_trained_one(tiny, tmp_path, family):
    small = (
        "model.processor={max_image_size:{longest_edge:16},size:{longest_edge:32},image_seq_len:1}"
    )
    engine, batch = engine_and_batch(tiny(family), *[small] * (family == "idefics3"))
    engine.update(batch, lr=1e-2)
    engine.save_model(tmp_path)
    found = Oracle(tmp_path).all_log_probs(ROWS, by_episode(batch))
    torch.testing.assert_close(found, engine.log_probs(batch), rtol=0, atol=2e-5)
    ends = [tf.GenerationConfig.from_pretrained(f).eos_token_id for f in (tmp_path, tiny(family))]
    assert ends[0] == ends[1] and len(ends[0]) == 2


def test_experts_load_in_either_layout_and_are_saved_in_the_hubs(tiny, tmp_path):
    engine, batch = engine_and_batch(tiny("qwen3_vl_moe"))
    engine.save_model(tmp_path)
    name = "model.language_model.layers.0.mlp.experts.gate_up_proj"
    assert load_file(f"{tiny('qwen3_vl_moe')}/model.safetensors")[name].shape == (4, 192, 64)
    assert load_file(tmp_path / "model.safetensors")[name].shape == (4, 64, 192)
    from_hub_layout, _ = engine_and_batch(str(tmp_path))
    torch.testing.assert_close(from_hub_layout.state(), engine.state(), rtol=0, atol=0)


def test_a_folder_that_lacks_a_weight_is_refused(tiny, tmp_path):
    RecordingFsdp(training_setup(tiny("llama"))).save_model(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    del weights["model.norm.weight"]
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match="lacks 1 weights, such as model.norm.weight"):
        RecordingFsdp(training_setup(str(tmp_path)))


def test_text_between_sampled_turns_is_seen_but_neither_trained_nor_measured(tiny):
    engine, oracle = RecordingFsdp(training_setup(tiny("qwen3_vl"))), Oracle(tiny("qwen3_vl"))
    (group,), ids = prompt_groups(engine.spec, [image_row()]), torch.arange(10, 19)
    expected = oracle.log_probs(image_row(), ids)

    def turn(span):
        values = dict.fromkeys(("rollout_log_probs", "ref_log_probs"), expected[span].detach())
        return Segment(ids[span].numpy(), sampled=True, values=values)

    group.episodes = [Episode([turn(slice(3)), Segment(ids[3:7].numpy()), turn(slice(7, 9))])]
    batch, advantages = collate([group]), torch.linspace(-1, 2, 9)
    set_tokens(batch, "advantages", advantages)
    totals = engine.update(add_loss_weights(batch, "token_mean", 9), lr=0.0)
    (-advantages * expected)[[0, 1, 2, 7, 8]].mean().backward()
    assert relative_error(engine.gradients(), gradients(oracle.model)) < 1e-5
    assert totals["tokens"] == 5 and totals["mismatch"] < 1e-4


def test_a_users_loss_gets_one_advantage_for_each_completion(tiny, tmp_path):
    (tmp_path / "mine.py").write_text(
        "def loss(log_probs, old, advantages, mask):\n"
        "    return -advantages.view(len(mask), 1) * (log_probs - old).exp()"
    )
    found = []
    for loss in ("clip", f"{tmp_path}/mine.py:loss"):
        engine, batch = engine_and_batch(tiny("llama"), f"algorithm.loss={loss}", rows=[text_row()])
        engine.update(batch, lr=0.0)
        found.append(engine.gradients())
    assert relative_error(*found) < 1e-6


def test_a_filler_gives_no_gradient_even_if_a_users_loss_divides_by_the_mask(tiny, tmp_path):
    """A rank with fewer micro-batches runs fillers, and a NaN there would reach every rank."""
    (tmp_path / "own.py").write_text(
        "def loss(log_probs, old, advantages, mask):\n"
        "    mean = ((log_probs - old) * mask).sum(1, True) / mask.sum(1, True)\n"
        "    return -advantages * mean.exp().expand_as(mask)"
    )
    engine = RecordingFsdp(training_setup(tiny("llama"), f"algorithm.loss={tmp_path}/own.py:loss"))
    totals = engine.update(None, 1e-3)
    assert (totals["skipped"], totals["grad_norm"], totals["tokens"]) == (False, 0, 0)
