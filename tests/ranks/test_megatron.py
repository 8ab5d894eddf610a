"""Real megatron-core on gloo, against the FSDP engine."""

import sys

import pytest
import torch

from rlvlm.algorithm.updates import add_advantages
from rlvlm.batch import set_tokens
from rlvlm.errors import UserError
from rlvlm.models.spec import ModelSpec
from rlvlm.workers.training import client as training_group
from rlvlm.workers.training.megatron.families import check_supported
from tests.conftest import extra
from tests.engines import (
    MAX_TOKENS,
    RecordingFsdp,
    made_up_rollout,
    ready_to_update,
    training_setup,
)
from tests.oracle import Oracle, relative_error
from tests.processes import shell
from tests.resuming import assert_resumes
from tests.rows import mixed_rows, text_row
from tests.runs import actor_role, start_groups

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("one_rank")]
TP, PP, EP = (f"actor.{kind}_parallel=2" for kind in ("tensor", "pipeline", "expert"))
# Ranks, overrides, and the share of the layers' weights that a rank may hold.
LAYOUTS = {
    "ONE": (1, [], 1),
    "DP": (2, [], 1),
    "TP": (2, [TP], 0.9),
    "PP": (2, [PP], 0.5),
    "EP": (2, [EP], 0.7),
    "TPxPP": (4, [TP, PP], 0.45),
    "TPxEPxDP": (4, [TP, EP], 0.6),
}


@pytest.fixture
def start(pool, monkeypatch):
    monkeypatch.setitem(
        training_group.ENGINES, "megatron", "tests.megatron_engine:RecordingMegatron"
    )

    def started(path, layout, *overrides, **options):
        ranks, sizes, _ = LAYOUTS[layout]
        setup = training_setup(path, "actor=megatron", *sizes, *overrides, **options)
        return start_groups(pool, actor_role(setup, ranks))[0]

    return started


def assert_equals_fsdp(start, path, layout, *overrides, rows=None):
    overrides = ("rollout.temperature=0.6", "actor.weight_decay=0.1", *overrides)
    fsdp, group = RecordingFsdp(training_setup(path, *overrides)), start(path, layout, *overrides)
    torch.testing.assert_close(group.call(RecordingFsdp.state)[0], fsdp.state(), rtol=0, atol=0)
    assert max(group.call(RecordingFsdp.share_held)) <= LAYOUTS[layout][2]
    batch = made_up_rollout(fsdp.spec, rows or mixed_rows(fsdp.spec.adapter.modalities()))
    torch.testing.assert_close(group.log_probs(batch), fsdp.log_probs(batch), rtol=0, atol=1e-5)

    before, algorithm = fsdp.state(), fsdp.setup.algorithm
    for _ in range(2):  # The second shows that the first was applied, and cleared, on every rank.
        expected = fsdp.update(ready_to_update(batch.clone(), algorithm), 1e-4)
        found = group.update(add_advantages(batch.clone(), algorithm, MAX_TOKENS), 1e-4)
        gradients = group.call(RecordingFsdp.gradients)[0]
        error = relative_error({n: gradients[n] for n in fsdp.gradients()}, fsdp.gradients())
        print(f"The gradients differ by {error:.1e}")
        assert error < 1e-5
        assert found["grad_norm"] == pytest.approx(expected["grad_norm"], rel=1e-5)
        assert found["loss"] == pytest.approx(expected["loss"], rel=1e-5, abs=1e-6)
        assert found["entropy"] == pytest.approx(expected["entropy"] / expected["tokens"], rel=1e-5)
    states = (group.call(RecordingFsdp.state)[0], fsdp.state())
    moved = [{name: state[name] - before[name] for name in before} for state in states]
    print(f"The weights differ by {relative_error(*states):.1e}")
    assert relative_error(*states) < 1e-5
    assert relative_error(*moved) < 1e-2  # Adam magnifies the rounding of gradients near 0.


@pytest.mark.parametrize(
    "overrides",
    [("rollout.top_p=0.7", "rollout.top_k=40", "rollout.min_p=0.05"), ("algorithm=sft",)],
)
def test_a_cut_or_whole_softmax_over_a_split_vocabulary_equals_fsdp(start, tiny, overrides):
    assert_equals_fsdp(start, tiny("qwen3_vl"), "TP", *overrides)


@pytest.mark.parametrize("layout", ["PP", extra("DP")])
def test_the_tower_moves_at_its_own_rate(start, tiny, layout):
    group = start(tiny("qwen3_vl"), layout, "actor.vision_lr=1e-5")
    before = group.call(RecordingFsdp.state)[0]
    batch = made_up_rollout(ModelSpec(group.setup.model), mixed_rows("image"))
    group.update(add_advantages(batch, group.setup.algorithm, MAX_TOKENS), 1e-3, 1e-5)
    after = group.call(RecordingFsdp.state)[0]
    for sees, rate in ((False, 1e-3), (True, 1e-5)):
        moved = max((after[n] - before[n]).abs().max() for n in before if ("visual" in n) == sees)
        assert moved == pytest.approx(rate, rel=0.02)


@pytest.mark.parametrize(
    ("layout", "head"),
    [
        *[("DP", "untied"), extra("DP", "tied"), ("TP", "untied"), extra("TP", "tied")],
        *[("PP", "untied"), extra("PP", "tied"), ("EP", "tied"), extra("EP", "untied")],
        *[("TPxPP", "tied"), extra("TPxPP", "untied")],
        *[("TPxEPxDP", "tied"), extra("TPxEPxDP", "untied")],
    ],
)
def test_moe_log_probs_and_gradients_equal_fsdps(start, tiny, layout, head):
    overrides = f"actor.gradient_checkpointing={head == 'tied'}", "actor.micro_batch_tokens=130"
    assert_equals_fsdp(start, tiny(f"qwen3_vl_moe-{head}"), layout, *overrides)


@pytest.mark.parametrize(
    "family", ["qwen3_vl", "qwen2_5_vl", "idefics3", extra("smolvlm"), "llama", "qwen2", "qwen3"]
)
def test_each_dense_family_equals_fsdp(start, tiny, family):
    assert_equals_fsdp(start, tiny(family), "TPxPP")


@pytest.mark.parametrize(
    "option", ["actor.share_prefix=false", "model.freeze_vision=true", "algorithm.entropy_coef=0.1"]
)
def test_options_equal_fsdps(start, tiny, option):
    assert_equals_fsdp(start, tiny("qwen3_vl"), "TP", option)


@pytest.mark.extra
def test_the_cpu_adaptation_leaves_the_meta_device_working():
    program = (
        "import torch; from rlvlm.compat.megatron import run_on_cpu; run_on_cpu()\n"
        "with torch.device('meta'): assert torch.tensor([]).is_meta and torch.ones(1).is_meta"
    )
    shell(sys.executable, "-c", program)


def test_a_sliding_window_is_refused_only_if_a_sequence_can_exceed_it(tiny):
    setup = training_setup(tiny("qwen3"), "actor=megatron")
    spec = ModelSpec(setup.model)
    spec.config.sliding_window, spec.config.layer_types = 16, ["sliding_attention"] * 2
    check_supported(spec, setup.actor, 16)
    with pytest.raises(UserError, match="17 tokens exceed its sliding window of 16"):
        check_supported(spec, setup.actor, 17)


@pytest.mark.parametrize("kind", ["chunked_attention", "linear_attention"])
def test_a_kind_of_layer_that_the_family_lacks_is_refused(tiny, kind):
    setup = training_setup(tiny("qwen3"), "actor=megatron")
    spec = ModelSpec(setup.model)
    spec.config.layer_types = [kind, "full_attention"]
    with pytest.raises(UserError, match=f"it has {kind} layers"):
        check_supported(spec, setup.actor, 1)


def test_one_text_prompt_on_two_expert_ranks(start, tiny):
    assert_equals_fsdp(start, tiny("qwen3_vl_moe"), "EP", rows=[text_row()])


@pytest.mark.parametrize("family", ["qwen3_vl_moe", "qwen3_vl"])
def test_a_round_trip_returns_every_weight_bit_for_bit(start, tiny, tmp_path, family):
    """Twice, since the second folder has its experts in the Hub's layout."""
    source, layout = tiny(family), "TPxEPxDP" if "moe" in family else "TPxPP"
    for folder in (tmp_path / "once", tmp_path / "twice"):
        start(str(source), layout, trains=False).save_model(source := folder)
        states = (Oracle(path).model.state_dict() for path in (folder, tiny(family)))
        torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("saved", "resumed"),
    [("DP", "ONE"), extra("ONE", "DP"), extra("TP", "PP"), ("TPxEPxDP", "TPxPP")],
)
def test_a_checkpoint_gives_the_same_next_update_in_another_layout(
    start, tiny, tmp_path, saved, resumed
):
    path = tiny("qwen3_vl_moe-tied")
    assert_resumes(lambda: start(path, saved), lambda: start(path, resumed), tmp_path)


def test_in_bf16_a_checkpoint_holds_the_master_weights_and_offload_loses_nothing(
    start, tiny, tmp_path
):
    def group():
        return start(tiny("qwen3_vl"), "ONE", "model.freeze_vision=true", dtype=torch.bfloat16)

    assert_resumes(group, group, tmp_path, tolerance=0)


def test_bf16_trains_and_a_non_finite_update_is_skipped(start, tiny):
    group = start(tiny("qwen3_vl"), "TP", dtype=torch.bfloat16)
    fsdp = RecordingFsdp(training_setup(tiny("qwen3_vl")))
    batch = ready_to_update(made_up_rollout(fsdp.spec, mixed_rows("image")), fsdp.setup.algorithm)
    before, broken = group.log_probs(batch), batch.clone()
    assert (before - fsdp.log_probs(batch)).abs().mean() < 0.05
    set_tokens(broken, "advantages", broken["advantages"].values() * torch.nan)
    assert group.update(broken, 1e-2)["updates/skipped"] == 1
    assert torch.equal(group.log_probs(batch), before)
    assert group.update(batch, 1e-2)["updates/skipped"] == 0
    assert (group.log_probs(batch) - before).abs().mean() > 0.1
