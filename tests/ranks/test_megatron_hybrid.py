"""Qwen3.5 on Megatron, against plain transformers."""

from functools import cache

import pytest
import torch

from rlvlm.algorithm.updates import add_advantages
from rlvlm.errors import UserError
from rlvlm.models.spec import ModelSpec
from rlvlm.settings import ModelSettings
from rlvlm.workers.training.megatron.families import check_supported
from tests import dry_runs
from tests.conftest import extra
from tests.engines import MAX_TOKENS, RecordingFsdp, made_up_rollout, prompt_lengths, training_setup
from tests.episodes import EpisodeOracle, made_up_episodes
from tests.oracle import Oracle, relative_error
from tests.ranks import test_megatron
from tests.ranks.test_megatron_lora import LORA, peft_adapter
from tests.resuming import assert_resumes
from tests.rows import mixed_rows

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("one_rank")]
start = test_megatron.start
DENSE, MOE = "qwen3_5_uneven", "qwen3_5_moe_uneven"


@cache
def expected(path):
    rows = mixed_rows("image video")
    batch = made_up_episodes(ModelSpec(ModelSettings(path)), rows)
    return batch, EpisodeOracle(path).expect(batch, rows)


@pytest.mark.parametrize(
    ("model", "layout", "options"),
    [
        (MOE, "TPxPP", []),
        extra(MOE, "TPxEPxDP", ["actor.micro_batch_tokens=450"]),
        extra(MOE, "EP", ["actor.share_prefix=false"]),
        extra(f"{DENSE}-tied", "TPxPP", ["actor.micro_batch_tokens=450"]),
        extra(f"{DENSE}-tied", "ONE", ["actor.gradient_checkpointing=false"]),
    ],
)
def test_packed_episodes_give_the_gradients_of_plain_transformers(
    start, tiny, model, layout, options
):
    group, (batch, gradients) = start(tiny(model), layout, *options), expected(tiny(model))
    metrics = group.update(add_advantages(batch.clone(), group.setup.algorithm, MAX_TOKENS), 0.0)
    found = group.call(RecordingFsdp.gradients)[0]
    print(f"The gradients differ by {(error := relative_error(found, gradients)):.1e}")
    assert error < 1e-4 and metrics["mismatch/mean_abs"] < 1e-5
    for name in (name for name in gradients if "language_model" in name):  # Small ones too.
        assert relative_error({name: found[name]}, {name: gradients[name]}) < 1e-3, name
    norm = torch.nn.utils.get_total_norm(gradients.values())
    assert metrics["grad_norm"] == pytest.approx(float(norm), rel=1e-4)
    if not options:
        lengths = batch["completion_lengths"]
        once = sum(prompt_lengths(batch)) + int(lengths.sum()) - lengths.numel()
        assert metrics["actor/tokens_computed"] == once


def test_adapters_equal_fsdps(start, tiny):
    test_megatron.assert_equals_fsdp(start, tiny(MOE), "TP", LORA)


@pytest.mark.extra
def test_an_adapter_on_some_parts_of_a_fused_weight_equals_fsdps(start, tiny, tmp_path):
    targets = ["q_proj", "in_proj_qkv", "in_proj_a"]
    given = peft_adapter(tiny(DENSE), tmp_path, target_modules=targets)
    test_megatron.assert_equals_fsdp(start, given, "TPxPP", LORA)


@pytest.mark.parametrize("model", [MOE, extra(f"{DENSE}-tied")])
def test_loading_and_exporting_returns_every_weight_bit_for_bit(start, tiny, tmp_path, model):
    start(tiny(model), "TPxPP", trains=False).save_model(tmp_path / "model")
    states = (Oracle(path).model.state_dict() for path in (tmp_path / "model", tiny(model)))
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.extra
@pytest.mark.parametrize(("saved", "resumed"), [("TP", "PP"), extra("TPxEPxDP", "TPxPP")])
def test_a_checkpoint_resumes_in_another_layout(start, tiny, tmp_path, saved, resumed):
    path = tiny(MOE)
    assert_resumes(lambda: start(path, saved), lambda: start(path, resumed), tmp_path, 1e-4)


@pytest.mark.extra
def test_bf16_stays_near_fp32(start, tiny):
    group = start(path := tiny(MOE), "TP", dtype=torch.bfloat16)
    fsdp = RecordingFsdp(training_setup(path))
    batch = made_up_rollout(fsdp.spec, mixed_rows("image"))
    assert (group.log_probs(batch) - fsdp.log_probs(batch)).abs().mean() < 0.05
    metrics = group.update(add_advantages(batch, group.setup.algorithm, MAX_TOKENS), 1e-3)
    assert metrics["grad_norm"] > 0 and not metrics["updates/skipped"]


@pytest.mark.extra
@pytest.mark.parametrize("rank", [0, 4])
def test_it_is_planned(apart, tiny, rank):
    run = [f"model.path={tiny(MOE)}", "actor=megatron", f"model.lora.rank={rank}"]
    run += [test_megatron.TP, test_megatron.EP]
    run += ["data.max_prompt_tokens=200", "rollout.max_tokens=50"]
    status, found, said = apart(dry_runs.plan, *run)
    assert status == 0 and found["fits"], said


def test_the_recurrent_heads_must_divide_between_the_ranks(tiny):
    setup = training_setup(tiny(MOE), "actor=megatron", "actor.tensor_parallel=4")
    with pytest.raises(UserError, match=r"recurrent key heads \(6\). These would work: 1, 2\.$"):
        check_supported(ModelSpec(setup.model), setup.actor, 1)
