"""Every family against plain transformers: the table in docs/models.md."""

import pytest
import torch

from rlvlm.batch import by_episode, collate
from rlvlm.compat.torch import as_tensor
from rlvlm.models.forward.features import FEATURES
from rlvlm.settings import Sampling
from rlvlm.workers.rollout.engine import Request
from rlvlm.workers.rollout.transformers_engine import TransformersEngine
from tests.conftest import cases, extra
from tests.engines import (
    RecordingFsdp,
    generate,
    made_up_rollout,
    prompt_groups,
    ready_to_update,
    rollout_setup,
    sync,
    to_the_end,
    training_setup,
)
from tests.families import FAMILIES
from tests.oracle import Oracle, relative_error
from tests.rows import image_row, mixed_rows

SEEING = [family for family, media in FAMILIES.items() if media and family != "llava_next"]


@pytest.mark.parametrize("share", [True, extra(False)], ids=["shared", "plain"])
@pytest.mark.parametrize("family", FAMILIES)
def test_log_probs_and_gradients_equal_plain_transformers(tiny, one_rank, family, share):
    modalities = FAMILIES[family]
    overrides = [f"actor.share_prefix={share}", "algorithm.rollout_correction=none"]
    setup = training_setup(tiny(family), "rollout.temperature=0.6", *overrides)
    engine = RecordingFsdp(setup)
    oracle = Oracle(tiny(family), engine.device)
    assert engine.spec.adapter.modalities() == set(modalities.split())
    assert engine.shares_prompts == share
    assert engine.policy.model_computes_logits == (family == "granite")

    rows = mixed_rows(modalities)
    batch = ready_to_update(made_up_rollout(engine.spec, rows), setup.algorithm)
    groups, reference = by_episode(batch), batch["ref_log_probs"].values()
    expected = oracle.all_log_probs(rows, groups, 0.6)
    torch.testing.assert_close(engine.log_probs(batch), expected, rtol=0, atol=2e-5)

    loss, gradients = oracle.grpo(rows, groups, batch["rewards"], reference, 0.04, 0.6)
    assert engine.update(batch, lr=1e-3)["loss"] == pytest.approx(loss, rel=1e-5, abs=1e-7)
    assert relative_error(engine.gradients(), gradients) < 1e-5


@pytest.mark.parametrize("family", FAMILIES)
def test_the_transformers_engine_matches_the_actor_through_a_sync(tiny, one_rank, family):
    setup = training_setup(tiny(family), "rollout.temperature=0.6")
    actor, rollout = RecordingFsdp(setup), TransformersEngine(rollout_setup(tiny(family)))
    rows = mixed_rows(FAMILIES[family])
    actor.update(ready_to_update(made_up_rollout(actor.spec, rows), setup.algorithm), lr=1e-2)
    sync(actor, rollout)
    rollout.spec.end_ids = list(range(40))  # So that completions end at different times.
    batch = generate(rollout, prompt_groups(actor.spec, rows), Sampling(4, 0.6, max_tokens=20))
    assert len(batch["completion_lengths"].unique()) > 1
    assert (actor.log_probs(batch) - batch["rollout_log_probs"].values()).abs().max() < 1e-4


@pytest.mark.parametrize("family", cases(SEEING, "qwen3_vl", "smolvlm", "gemma4_small"))
def test_the_rollouts_features_train_as_the_pixels_do(tiny, one_rank, family):
    """The last row keeps its pixels, so that one sequence has both."""
    actor = RecordingFsdp(training_setup(tiny(family), "model.freeze_vision=true"))
    rollout = TransformersEngine(rollout_setup(tiny(family)))
    groups = prompt_groups(actor.spec, [*mixed_rows(FAMILIES[family]), image_row(5)])
    sampling = Sampling(2, 1.0, max_tokens=4)
    requests = [Request(g.prompt, sampling, g.seed, g.row, features_of=(0,)) for g in groups]
    finished = to_the_end(rollout, requests)
    _, features = rollout.advance_with_features()
    assert len(features) == len(groups) - 1  # The first is text.

    def gradients():
        for group, request in zip(groups, requests, strict=True):
            group.episodes = finished[request.id]
            group.episodes[0].reward, group.episodes[1].reward = 0, 1
        batch = ready_to_update(collate(groups), actor.setup.algorithm)
        batch["ref_log_probs"] = batch["rollout_log_probs"]
        assert actor.update(batch, lr=0)["mismatch"] < 1e-3
        return actor.gradients()

    expected = gradients()
    for group, request in zip(groups[1:-1], requests[1:], strict=False):
        group.prompt.media = {FEATURES: as_tensor(features[request.id, 0])}
    assert relative_error(gradients(), expected) < 1e-5


@pytest.mark.parametrize(
    ("family", "overrides", "share"),
    [
        ("qwen4_exp", [], 0.99),
        ("qwen4_exp", ["model.lora.rank=1"], 0.05),
        ("qwen3_vl", ["model.lora.rank=1"], 0.05),
    ],
)
def test_a_later_sync_brings_only_what_training_changes(tiny, one_rank, family, overrides, share):
    setup = training_setup(tiny(family), *overrides)
    actor, rollout = RecordingFsdp(setup), TransformersEngine(rollout_setup(tiny(family)))
    batch = ready_to_update(made_up_rollout(actor.spec, mixed_rows("image")), setup.algorithm)
    first = sync(actor, rollout)
    for _ in range(2):
        actor.update(batch, lr=1e-2)
        assert sync(actor, rollout, is_first=False) < share * first
        expected = actor.state()
        torch.testing.assert_close({name: rollout.state[name].cpu() for name in expected}, expected)
