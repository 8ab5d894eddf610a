"""What is frozen is computed and sent once."""

import re
from collections import Counter

import pytest
from transformers import Qwen3VLVisionModel as Tower

import rlvlm
from rlvlm.workers.rollout.client import RolloutClient
from rlvlm.workers.rollout.transformers_engine import TransformersEngine
from rlvlm.workers.runtime.placement import Cluster
from tests.conftest import extra
from tests.episodes import wandering
from tests.oracle import relative_error
from tests.runs import before_step, metrics, recorded_gradients, small_run

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("local")]
DEALT = "env.factory=tests.tools:Dealer"


@pytest.mark.parametrize("kind", ["one turn", "turns", extra("own prompts")])
def test_a_frozen_tower_runs_only_in_the_rollout(tiny, tmp_path, monkeypatch, kind):
    run = [*small_run(tiny("qwen3_vl"), tmp_path, "image video"), "model.freeze_vision=true"]
    run += {"one turn": [], "turns": wandering(tmp_path), "own prompts": [DEALT]}[kind]
    run += ["trainer.prompts_per_step=4", "actor.lr=1e-4", "rollout.n=2", "trainer.steps=3"]
    gradients, patches, forward = recorded_gradients(monkeypatch), Counter(), Tower.forward

    def counted(tower, pixels, *args, **named):
        patches[id(tower)] += len(pixels)
        return forward(tower, pixels, *args, **named)

    def train(name):
        with monkeypatch.context() as patch:
            before_step(patch, 3, lambda: towers.append(len(patches)) or patches.clear())
            lines = metrics(rlvlm.train([*run, f"trainer.output_dir={tmp_path}/{name}"]))
        towers.append(len(patches))
        counts = [*patches.values()]
        patches.clear()
        return lines[-1], counts

    monkeypatch.setattr(Tower, "forward", counted)
    towers = []
    once, passed = train("once")
    monkeypatch.setattr(RolloutClient, "_can_pass_features_now", lambda _: False)
    thrice, own = train("thrice")
    assert towers == [3, 1, 3, 3] and passed == own[:1]
    assert relative_error(gradients[2], gradients[5]) < 1e-4
    assert once["mismatch/mean_abs"] < 1e-5 and once["kl"] == pytest.approx(thrice["kl"], rel=1e-2)


@pytest.mark.parametrize(
    ("override", "part"),
    [
        ("model.freeze_vision=true", "language_model|lm_head"),
        ("model.lora={rank:4,targets:[q_proj]}", "q_proj.weight:lora"),
    ],
)
def test_only_the_first_sync_brings_frozen_weights(tiny, tmp_path, monkeypatch, override, part):
    sent, load = {}, TransformersEngine.load_bucket

    def recorded(engine, bucket):
        sent.setdefault(engine.version, set()).update(names[0] for names, *_ in bucket.labels)
        load(engine, bucket)

    monkeypatch.setattr(TransformersEngine, "load_bucket", recorded)
    monkeypatch.setattr(Cluster, "shares_gpus", lambda *_: True)
    run = [*small_run(tiny("qwen3_vl"), tmp_path), override, "algorithm.kl_coef=0", "actor.lr=1e-2"]
    assert metrics(rlvlm.train(run))[-1]["mismatch/mean_abs"] < 1e-5
    expected = {name for name in sent[0] if re.search(part, name)}
    assert set() < sent[1] == sent[2] == expected < sent[0]
