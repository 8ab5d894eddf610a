"""Real ranks on Ray: the result must not depend on how the work is spread."""

import pytest
import ray
import torch

from rlvlm.algorithm.updates import add_advantages
from rlvlm.batch import by_episode, set_tokens
from rlvlm.models.spec import ModelSpec
from rlvlm.workers.training import client as training_group
from tests.conftest import cases, extra
from tests.engines import MAX_TOKENS, RecordingFsdp, made_up_rollout, rollout_setup, training_setup
from tests.oracle import Oracle, relative_error
from tests.resuming import assert_resumes
from tests.rows import image_row, mixed_rows, text_row, video_row
from tests.runs import actor_role, rollout_role, start_groups

pytestmark = pytest.mark.slow
ALGORITHMS = ["grpo", "dapo", "dr_grpo", "gspo", "cispo", "sapo", "rloo"]


@pytest.fixture
def start(pool, local, monkeypatch):
    monkeypatch.setitem(training_group.ENGINES, "fsdp", "tests.engines:RecordingFsdp")

    def started(ranks, path, *overrides, **options):
        role = actor_role(training_setup(path, *overrides, **options), ranks)
        return start_groups(pool if ranks > 1 else local, role)[0]

    return started


def update(group, batch, lr=1e-3):
    batch = add_advantages(batch.clone(), group.setup.algorithm, MAX_TOKENS)
    return group.update(batch, lr), group.call(RecordingFsdp.gradients)[0]


def assert_equals_oracle(group, path, rows, lengths):
    batch = made_up_rollout(ModelSpec(group.setup.model), rows, lengths)
    oracle, groups = Oracle(path), by_episode(batch)
    expected = oracle.all_log_probs(rows, groups).detach()
    torch.testing.assert_close(group.log_probs(batch), expected, rtol=0, atol=2e-5)
    set_tokens(batch, "rollout_log_probs", expected)
    reference = batch["ref_log_probs"].values()
    loss, gradients = oracle.grpo(rows, groups, batch["rewards"], reference, 0.04)
    metrics, found = update(group, batch)
    assert metrics["loss"] == pytest.approx(loss, rel=1e-5, abs=1e-7)
    assert relative_error(found, gradients) < 1e-5
    norm = sum(gradient.square().sum() for gradient in gradients.values()).sqrt()
    assert metrics["grad_norm"] == pytest.approx(float(norm), rel=1e-5)
    assert metrics["mismatch/mean_abs"] < 1e-5


@pytest.mark.parametrize(
    ("family", "budget"),
    [
        *[("qwen3_vl", 1), ("qwen3_vl", 150), extra("qwen3_vl", 8192)],
        *(extra("idefics3", budget) for budget in (1, 150, 8192)),
    ],
)
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("share", [True, False], ids=["shared", "plain"])
def test_loss_and_gradients_equal_a_plain_loop(start, tiny, family, share, ranks, budget):
    """Three prompts, with five completions of 1 to 100 tokens each."""
    overrides = f"actor.share_prefix={share}", f"actor.micro_batch_tokens={budget}"
    group = start(ranks, tiny(family), *overrides)
    assert_equals_oracle(group, tiny(family), mixed_rows("image"), (1, 100, 7, 2, 12))


@pytest.mark.parametrize(
    "rows",
    [[image_row()], [text_row(), image_row()], [video_row(), image_row()], [text_row()] * 2],
    ids=["one prompt", "text beside image", "video beside image", "no media"],
)
def test_two_ranks_take_any_rows(start, tiny, rows):
    assert_equals_oracle(start(2, tiny("qwen3_vl_moe")), tiny("qwen3_vl_moe"), rows, (3, 1))


@pytest.mark.parametrize("option", ["model.lora.rank=4", "model.freeze_vision=true"])
def test_frozen_weights_give_the_same_update_with_a_text_rank_beside_an_image_rank(
    start, tiny, option
):
    results = []
    for ranks in (1, 2):
        group = start(ranks, tiny("qwen3_vl"), option)
        batch = made_up_rollout(ModelSpec(group.setup.model), [text_row(), image_row()])
        update(group, batch)
        results.append((update(group, batch)[1], group.call(RecordingFsdp.state)[0]))
    assert relative_error(results[1][0], results[0][0]) < 1e-5
    assert relative_error(results[1][1], results[0][1]) < 1e-5


@pytest.mark.parametrize("algorithm", cases(ALGORITHMS, "grpo", "dapo", "gspo"))
def test_each_algorithm_gives_one_gradient_on_any_ranks_and_budget(start, tiny, algorithm):
    """The old log-probs are given, and lie so far from the policy's that the clip acts."""
    results, spread = [], {"cispo": 1.5, "sapo": 1.5, "rloo": 0.5}.get(algorithm, 0.3)
    for ranks, budget in [(1, 8192), (1, 60), (2, 8192), (2, 1)]:
        overrides = f"algorithm={algorithm}", f"actor.micro_batch_tokens={budget}"
        group = start(ranks, tiny("llama"), *overrides)
        if not results:
            batch = made_up_rollout(ModelSpec(group.setup.model), [text_row()] * 4, (5, 1, 9, 3))
            current = group.log_probs(batch)
            noise = torch.randn(len(current), generator=torch.Generator().manual_seed(0))
            set_tokens(batch, "rollout_log_probs", current)
            on_policy = update(group, batch, lr=0.0)[1]
            set_tokens(batch, "old_log_probs", current + spread * noise)
        results.append(update(group, batch, lr=0.0))
    assert relative_error(results[0][1], on_policy) > 0.1
    assert (0 < results[0][0]["clip_fraction"] < 1) == (algorithm != "sapo")  # It has a gate.
    for metrics, gradients in results[1:]:
        assert relative_error(gradients, results[0][1]) < 1e-5
        assert metrics["clip_fraction"] == results[0][0]["clip_fraction"]


def test_mini_batches_clip_against_the_first_policy_on_any_ranks(start, tiny):
    results = []
    for ranks, budget in [(1, 8192), (2, 60)]:
        overrides = "algorithm.mini_batches=2", f"actor.micro_batch_tokens={budget}"
        group = start(ranks, tiny("qwen3_vl"), "algorithm.clip_low=0.01", *overrides)
        batch = made_up_rollout(ModelSpec(group.setup.model), mixed_rows("image"), (5, 1, 9, 3, 2))
        results.append(update(group, batch, lr=1e-4))
    assert relative_error(results[1][1], results[0][1]) < 1e-5
    assert results[1][0]["clip_fraction"] == results[0][0]["clip_fraction"] > 0


@pytest.mark.parametrize("mini_batches", [1, 3])
def test_leaving_out_constant_groups_changes_nothing(start, tiny, monkeypatch, mini_batches):
    results = []
    for _ in range(2):
        overrides = "algorithm=dr_grpo", f"algorithm.mini_batches={mini_batches}"
        group = start(2, tiny("qwen3_vl"), *overrides)
        batch = made_up_rollout(ModelSpec(group.setup.model), mixed_rows("image"))
        batch["rewards"][0], start_state = 0.9, group.call(RecordingFsdp.state)[0]
        metrics, _ = update(group, batch, lr=1e-2)
        moved = {
            name: w - start_state[name] for name, w in group.call(RecordingFsdp.state)[0].items()
        }
        results.append((metrics, moved))
        monkeypatch.setattr(training_group, "groups_to_compute", lambda *_: {0, 1, 2})
    assert [m["groups/not_computed"] for m, _ in results] == pytest.approx([1 / 3, 0])
    for name in ("loss", "grad_norm"):
        assert results[0][0][name] == pytest.approx(results[1][0][name], rel=1e-5, abs=1e-8)
    assert relative_error(results[0][1], results[1][1]) < 1e-3  # Adam magnifies rounding near 0.


@pytest.mark.parametrize(("epochs", "passes"), [(1, 0), (2, 1)])
def test_old_log_probs_cost_a_pass_only_with_several_updates(start, tiny, epochs, passes):
    group, calls = start(1, tiny("llama"), f"algorithm.epochs={epochs}"), []
    log_probs = group.inner.log_probs
    group.log_probs = lambda *args, **named: calls.append(args) or log_probs(*args, **named)
    update(group, made_up_rollout(ModelSpec(group.setup.model), [text_row()]))
    assert len(calls) == passes


@pytest.mark.parametrize(("ranks", "size"), [(2, 1), (4, 2)])
def test_sharding_within_a_node_and_replicating_across_gives_the_same(start, tiny, ranks, size):
    group = start(ranks, tiny("qwen3_vl"), f"actor.shard_size={size}")
    assert group.call(RecordingFsdp.share_held) == pytest.approx([1 / size] * ranks, rel=0.01)
    assert_equals_oracle(group, tiny("qwen3_vl"), mixed_rows("image"), (4, 1, 7))


@pytest.mark.parametrize(
    "option", ["actor.lr=1", "model.lora.rank=4", extra("model.freeze_vision=true")]
)
@pytest.mark.parametrize(("saved", "resumed"), [(2, 1), (1, 2)])
def test_a_checkpoint_gives_the_same_next_update_on_other_ranks(
    start, tiny, tmp_path, saved, resumed, option
):
    path = tiny("qwen3_vl")
    assert_resumes(
        lambda: start(saved, path, option), lambda: start(resumed, path, option), tmp_path
    )


def test_in_bf16_a_checkpoint_holds_the_master_weights(start, tiny, tmp_path):
    def group():
        return start(2, tiny("llama"), dtype=torch.bfloat16)

    assert_resumes(group, group, tmp_path, tolerance=0)


@pytest.mark.parametrize("route", ["host", "ipc", "nccl"])
def test_each_route_brings_every_weight_to_every_rollout_worker(start, tiny, pool, route):
    setup = rollout_setup(tiny("qwen3_vl"))
    table = rollout_role(setup, "transformers", 2), actor_role(training_setup(tiny("qwen3_vl")), 2)
    rollout, actor = start_groups(pool, *table, sync=route)
    rollout.sync.bucket_bytes = 2**17
    rollout.sync.sources.reverse()
    for _ in range(2):
        update(actor, made_up_rollout(ModelSpec(setup.model), [image_row()]))
        rollout.load_weights()
        expected = actor.call(RecordingFsdp.state)[0]
        for worker in rollout.workers:
            found = ray.get(worker.__ray_call__.remote(lambda worker: worker.engine.state))
            assert all(torch.equal(found[name], value) for name, value in expected.items())
