"""Every family on two ranks, which take other groups or split each sequence, against the oracle."""

from functools import cache

import pytest
import ray
import torch

import rlvlm
from rlvlm.algorithm.updates import add_advantages
from rlvlm.batch import column, from_rows, rows_of
from rlvlm.compat.torch import as_tensor
from rlvlm.models.forward.features import FEATURES
from rlvlm.models.spec import ModelSpec
from rlvlm.settings import ModelSettings, Sampling
from rlvlm.workers.rollout.engine import Request
from rlvlm.workers.rollout.transformers_engine import TransformersEngine
from rlvlm.workers.training import client as training_group
from tests.conftest import cases, extra
from tests.engines import (
    MAX_TOKENS,
    RecordingFsdp,
    made_up_rollout,
    prompt_groups,
    prompt_lengths,
    rollout_setup,
    training_setup,
)
from tests.episodes import EpisodeOracle, made_up_episodes
from tests.families import FAMILIES
from tests.oracle import relative_error
from tests.routes import disturbed, routed_rollout
from tests.rows import image_row, mixed_rows, text_row, video_row
from tests.runs import actor_role, metrics, small_run, start_groups

pytestmark = pytest.mark.slow
SPLIT = "actor.context_parallel=2"
#: One of each kind of layer and of media.
USUAL = {"qwen4_exp", "gemma2", "gemma4_small", "mistral3"}


@pytest.fixture
def start(pool, local, monkeypatch):
    monkeypatch.setitem(training_group.ENGINES, "fsdp", "tests.engines:RecordingFsdp")

    def started(ranks, path, *overrides):
        role = actor_role(training_setup(path, *overrides), ranks)
        return start_groups(pool if ranks > 1 else local, role)[0]

    return started


def update(group, batch):
    logged = group.update(add_advantages(batch.clone(), group.setup.algorithm, MAX_TOKENS), 0.0)
    return logged, group.call(RecordingFsdp.gradients)[0]


@cache
def expected(path, modalities):
    """Four groups of episodes with up to four turns. Every prompt is longer than any window."""
    rows = (mixed_rows(modalities) * 4)[:4]
    batch = made_up_episodes(ModelSpec(ModelSettings(path)), rows)
    assert min(prompt_lengths(batch)) > 16
    return batch, EpisodeOracle(path).expect(batch, rows)


@pytest.mark.parametrize("layout", [(), (SPLIT,)], ids=["data", "context"])
@pytest.mark.parametrize("family", cases(FAMILIES, *USUAL))
def test_packed_episodes_give_the_gradients_of_plain_transformers(start, tiny, family, layout):
    group = start(2, tiny(family), "actor.gradient_checkpointing=true", *layout)
    batch, gradients = expected(tiny(family), FAMILIES[family])
    logged, found = update(group, batch)
    print(f"The gradients differ by {(error := relative_error(found, gradients)):.1e}")
    assert error < 1e-5 and logged["mismatch/mean_abs"] < 1e-5
    lengths = batch["completion_lengths"]
    once = sum(prompt_lengths(batch)) + int(lengths.sum()) - lengths.numel()
    assert logged["actor/tokens_computed"] == once


@pytest.mark.parametrize(
    ("family", "ranks", "overrides"),
    [
        extra("qwen3_vl", 4, ["actor.context_parallel=4"]),  # More ranks than key-value heads.
        extra("qwen3_vl", 4, [SPLIT, "actor.micro_batch_tokens=30"]),
        extra("qwen3_5", 2, [SPLIT, "actor.share_prefix=false"]),
        ("qwen3_vl", 2, [SPLIT, "algorithm=gspo", "algorithm.entropy_coef=0.1"]),
        extra("qwen3_vl", 2, [SPLIT, "model.lora.rank=4", "model.freeze_vision=true"]),
        extra("qwen3_vl", 4, [SPLIT, "actor.shard_size=2", "actor.gradient_checkpointing=false"]),
    ],
)
def test_split_sequences_of_any_length_give_one_ranks_update(start, tiny, family, ranks, overrides):
    alone = [own for own in overrides if "context" not in own and "shard" not in own]
    groups = start(1, tiny(family), *alone), start(ranks, tiny(family), *overrides)
    spec = ModelSpec(groups[0].setup.model)
    for rows, lengths in [
        ([video_row(6), image_row(), text_row()], (5, 1, 10)),
        ([video_row(6)], (2, 2)),
        ([video_row(6)], (2, 3)),  # This total or the one before is odd.
        ([text_row()], (1, 1)),  # Only one rank has a token to predict from.
    ]:
        batch = made_up_rollout(spec, rows, lengths)
        torch.testing.assert_close(*(group.log_probs(batch) for group in groups), rtol=0, atol=2e-5)
        (one, gradients), (several, found) = (update(group, batch) for group in groups)
        assert relative_error(found, gradients) < 1e-5
        for name in ("loss", "grad_norm", "entropy", "kl"):
            assert several[name] == pytest.approx(one[name], rel=1e-4, abs=1e-7), name


def test_split_sequences_replay_their_routes(start, tiny, tmp_path):
    batch, path = routed_rollout(tiny("qwen3_vl_moe"))[0], disturbed(tiny("qwen3_vl_moe"), tmp_path)
    one, gradients = update(start(1, path, "actor.replay_routing=true"), batch)
    two, found = update(start(2, path, "actor.replay_routing=true", SPLIT), batch)
    assert relative_error(found, gradients) < 1e-5
    assert two["actor/routing_differs"] == one["actor/routing_differs"] > 0.1


def watch(worker):
    model, worker.seen = worker.engine.model, []
    model.model.visual.register_forward_pre_hook(lambda _, args: worker.seen.append(len(args[0])))
    model.get_decoder().norm.register_forward_pre_hook(
        lambda _, args: worker.seen.append(args[0].shape[1])
    )


def test_each_rank_runs_half_of_a_videos_frames_and_half_of_the_tokens(start, tiny):
    group = start(2, tiny("qwen3_vl"), SPLIT)
    batch = made_up_rollout(ModelSpec(group.setup.model), [video_row(8)], (40, 30))
    ray.get([worker.__ray_call__.remote(watch) for worker in group.workers])
    tokens = update(group, batch)[0]["actor/tokens_computed"]
    seen = ray.get([worker.__ray_call__.remote(lambda w: w.seen) for worker in group.workers])
    patches = len(column(batch, "multi_modal_inputs")[0][0]["pixel_values_videos"])
    for in_tower, in_decoder in seen:
        assert in_tower == patches / 2 and abs(in_decoder - 1 - tokens / 2) < 1


@pytest.mark.extra
def test_the_reference_and_the_teacher_split_their_sequences_too(tiny, tmp_path, pooled, capsys):
    run = [*small_run(tiny("qwen3_5"), tmp_path, "image video"), "trainer.prompts_per_step=4"]
    for role, own in [
        ("reference", ["algorithm.kl_coef=0.1"]),
        ("teacher", ["algorithm=distill", f"teacher.path={tiny('qwen2_5_vl')}"]),
    ]:
        one, two = (
            metrics(rlvlm.train([*run, *own, *split, f"trainer.output_dir={tmp_path}/{role}{n}"]))
            for n, split in enumerate([[], [SPLIT]])
        )
        assert f"{role}: 2 × fsdp" in capsys.readouterr().out
        name = "kl" if role == "reference" else "distill/kl"
        for key in (name, "grad_norm", "actor/tokens_computed"):
            assert two[-1][key] == pytest.approx(one[-1][key], rel=1e-3) and one[-1][key] > 0


def with_features(path, rows):
    """One batch twice: with its pixels, and with features in place of all but the last row's."""
    rollout = TransformersEngine(rollout_setup(path))
    batch = made_up_rollout(rollout.spec, rows)
    groups, mixed = prompt_groups(rollout.spec, rows), rows_of(batch)
    for group, row in zip(groups[:-1], mixed, strict=False):
        request = Request(group.prompt, Sampling(max_tokens=1), 0, 0, features_of=(0,))
        for features in rollout.advance_with_features([request])[1].values():
            row["multi_modal_inputs"] = {0: {FEATURES: as_tensor(features)}}
    return batch, from_rows(mixed)


@pytest.mark.parametrize(
    "layout", [[SPLIT], ["actor=megatron", "actor.tensor_parallel=2"]], ids=["split", "megatron"]
)
def test_two_ranks_take_features_in_place_of_pixels(start, tiny, layout):
    group = start(2, tiny("qwen3_vl"), "model.freeze_vision=true", *layout)
    pixels, mixed = with_features(tiny("qwen3_vl"), [video_row(6), text_row(), image_row()] * 2)
    assert sum(FEATURES in own.get(0, {}) for own in column(mixed, "multi_modal_inputs")) == 3
    torch.testing.assert_close(group.log_probs(mixed), group.log_probs(pixels), rtol=0, atol=2e-5)
    norms = [
        group.update(add_advantages(own, group.setup.algorithm, MAX_TOKENS), 0.0)["grad_norm"]
        for own in (mixed, pixels)
    ]
    assert norms[0] == pytest.approx(norms[1], rel=1e-4)
