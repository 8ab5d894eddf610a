from dataclasses import replace

import pytest
import torch

from rlvlm.batch import by_episode, collate
from rlvlm.errors import TrainingError
from rlvlm.settings import Sampling
from rlvlm.weights import Weight
from rlvlm.workers.rollout.engine import Request
from rlvlm.workers.rollout.transformers_engine import TransformersEngine
from rlvlm.workers.sync.buckets import Sender
from tests.conftest import extra
from tests.engines import assert_streams, generate, prompt_groups, rollout_setup, to_the_end
from tests.oracle import Oracle
from tests.routes import share_unlike_transformers
from tests.rows import image_row, text_row

ROWS = [text_row(), image_row()]


@pytest.fixture(scope="module")
def engine(tiny):
    return TransformersEngine(rollout_setup(tiny("qwen3_vl")))


def sample(engine, rows=ROWS, **sampling):
    return generate(engine, prompt_groups(engine.spec, rows), Sampling(**sampling))


def test_any_end_token_ends_a_completion_and_banned_ids_never_appear(engine):
    assert engine.spec.tokenizer.pad_token_id in engine.spec.end_ids
    batch = sample(engine, n=16, temperature=2.0, max_tokens=100)
    assert not set(batch["completion_ids"].values().tolist()) & set(engine.spec.banned_ids)
    assert batch["loss_mask"].values().all()
    sampled = [ids.tolist() for group in by_episode(batch) for ids in group]
    for ids, truncated in zip(sampled, batch["truncated"].flatten(), strict=True):
        assert not set(ids[:-1]) & set(engine.spec.end_ids)
        assert bool(truncated) == (ids[-1] not in engine.spec.end_ids)
    assert {ids[-1] for ids in sampled if len(ids) < 100} == set(engine.spec.end_ids)
    endless = sample(engine, n=16, temperature=2.0, max_tokens=100, ignore_eos=True)
    assert (endless["completion_lengths"] == 100).all()


def test_a_prompt_is_prefilled_once_for_all_its_samples(engine):
    shapes = []
    layer = engine.model.get_decoder().layers[0]
    with layer.register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape[:2])):
        sample(engine, [image_row()], n=5, temperature=1.0, max_tokens=3, ignore_eos=True)
    prompt = len(prompt_groups(engine.spec, [image_row()])[0].prompt.ids)
    assert shapes == [(1, prompt), (5, 1), (5, 1)]


@pytest.mark.parametrize(
    "sampling",
    [
        {},
        {"temperature": 1.0, "top_k": 1},
        {"temperature": 1.0, "top_p": 1e-6},
        {"temperature": 1.0, "min_p": 1.0},
    ],
)
def test_greedy_sampling_takes_the_likeliest_token(engine, tiny, sampling):
    groups = by_episode(sample(engine, max_tokens=6, **sampling))
    for row, (ids,) in zip(ROWS, groups, strict=True):
        assert torch.equal(Oracle(tiny("qwen3_vl")).distribution(row, ids).argmax(-1), ids.long())


def test_samples_depend_on_the_seed_and_not_on_the_other_rows(engine):
    groups, sampling = prompt_groups(engine.spec, ROWS), Sampling(3, 1.0, max_tokens=5)
    together = by_episode(generate(engine, groups, sampling))[1]
    torch.testing.assert_close(by_episode(generate(engine, groups[1:], sampling))[0], together)
    groups[1].seed += 1
    assert not torch.equal(by_episode(generate(engine, groups, sampling))[1][0], together[0])


def test_requests_come_and_go_one_at_a_time(engine):
    assert_streams(engine, prompt_groups(engine.spec, ROWS))


def test_an_unknown_or_missing_weight_is_an_error(engine):
    weights = [Weight((name,), value) for name, value in engine.model.state_dict().items()]

    def load(bucket):
        engine.load_bucket(*Sender(engine.device).pack([bucket], "host", sends=True))

    engine.begin_sync(1)
    with pytest.raises(TrainingError, match="unknown or repeated name: stray"):
        load([Weight(("stray",), torch.zeros(1))])
    load([weight for weight in weights if weight.names != ("lm_head.weight",)])
    with pytest.raises(TrainingError, match="left out 1, such as lm_head.weight"):
        engine.finish_sync()


@pytest.mark.parametrize("family", ["qwen3_vl_moe", extra("qwen3_5_moe")])
def test_it_reports_the_experts_that_plain_transformers_uses(tiny, family):
    engine = TransformersEngine(replace(rollout_setup(tiny(family)), keeps_routes=True))
    groups, sampling = (
        prompt_groups(engine.spec, ROWS),
        Sampling(4, 2.0, max_tokens=30, stop=[*"abc"]),
    )
    assert "routes" not in generate(engine, groups, sampling)  # As in validation.
    for group in groups:
        request = Request(group.prompt, sampling, group.seed, group.row, for_training=True)
        group.episodes = to_the_end(engine, [request])[request.id]
    batch = collate(groups)
    assert len(batch["completion_lengths"].unique()) > 2
    assert share_unlike_transformers(tiny(family), ROWS, batch) == 0
