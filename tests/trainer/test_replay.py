"""Whole runs with `actor.replay_routing`, on an actor whose routers are disturbed."""

import pytest

import rlvlm
from rlvlm.workers.rollout.engine import RolloutEngine
from rlvlm.workers.training import client as training_group
from tests import dry_runs
from tests.conftest import extra
from tests.episodes import wandering
from tests.runs import command, metrics, rollouts, small_run
from tests.tools import Dealer

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("local")]
REPLAY = "actor.replay_routing=true"
AHEAD = "trainer.max_staleness=1 cluster.placement=split algorithm.rollout_correction=token"


@pytest.fixture
def disturbed(monkeypatch):
    monkeypatch.setitem(training_group.ENGINES, "fsdp", "tests.routes:Disturbed")


@pytest.mark.usefixtures("disturbed")
@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("qwen3_vl_moe", "actor.micro_batch_tokens=70 actor.gradient_checkpointing=true"),
        extra("qwen3_vl_moe", "algorithm.dynamic_sampling_rounds=1 model.lora.rank=4"),
        extra("qwen3_vl_moe", f"{AHEAD} actor.lr=0"),  # So that the actor is still the oracle.
        extra("qwen3_5_moe", ""),
        extra("gemma4", ""),
    ],
)
def test_the_actor_uses_the_rollouts_experts(tiny, tmp_path, family, overrides):
    folder = rlvlm.train([*small_run(tiny(family), tmp_path), REPLAY, *overrides.split()])
    assert [line["actor/routing_differs"] > 0.5 for line in metrics(folder)] == [True, True]


@pytest.mark.usefixtures("disturbed")
def test_it_does_in_turns_and_observations_and_behind_prompts_that_differ(tiny, tmp_path):
    run = [*small_run(tiny("qwen3_vl_moe"), tmp_path), REPLAY, "algorithm.kl_coef=0"]
    run += ["trainer.steps=1", "actor.micro_batch_tokens=300"]
    wandered = rlvlm.train([*run, *wandering(tmp_path)])
    assert len({line["turns"] for line in rollouts(wandered, 1)}) > 2
    dealt = rlvlm.train([*run, f"trainer.output_dir={tmp_path}/dealt"], environment_factory=Dealer)
    assert len({line["prompt"] for line in rollouts(dealt, 1)}) == 9
    assert min(metrics(own)[0]["actor/routing_differs"] for own in (wandered, dealt)) > 0.5


@pytest.mark.parametrize("plays", [False, extra(True)])
def test_only_what_is_trained_on_carries_routes(tiny, tmp_path, monkeypatch, plays):
    asked, add = [], RolloutEngine._add_routes
    monkeypatch.setattr(RolloutEngine, "_add_routes", lambda *own: asked.append(1) or add(*own))
    run = [*small_run(tiny("qwen3_vl_moe"), tmp_path), "algorithm.kl_coef=0", "trainer.steps=1"]
    run += [f"data.val={tmp_path}/rows.jsonl", "trainer.val_every=1", *wandering(tmp_path) * plays]
    off = rlvlm.train([*run, f"trainer.output_dir={tmp_path}/off"])
    assert "actor/routing_differs" not in metrics(off)[-1] and not asked
    last = metrics(on := rlvlm.train([*run, REPLAY]))[-1]
    assert last["actor/routing_differs"] == 0 and "val/reward" in last
    assert last["grad_norm"] == pytest.approx(metrics(off)[-1]["grad_norm"], rel=1e-5)
    assert command("eval", f"run={on}") == 0
    assert len(asked) == (sum(line["turns"] for line in rollouts(on, 1)) if plays else 3)


@pytest.mark.extra
def test_plain_sequences_replay_too(tiny, tmp_path):
    run = [*small_run(tiny("qwen3_vl_moe"), tmp_path), *wandering(tmp_path), "trainer.steps=1"]
    (line,) = metrics(rlvlm.train([*run, REPLAY, "actor.share_prefix=false"]))
    assert line["actor/routing_differs"] == 0 and line["mismatch/mean_abs"] < 1e-5


def test_check_compares_the_engines_with_it(tiny, tmp_path, capsys):
    assert command("check", *small_run(tiny("qwen3_vl_moe"), tmp_path), REPLAY) == 0
    assert "Mismatch after syncing" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["train", "check"])
def test_a_dense_model_is_refused(tiny, tmp_path, capsys, name):
    assert command(name, *small_run(tiny("llama"), tmp_path, ""), REPLAY) == 2
    assert "no experts. Unset actor.replay_routing" in "".join(capsys.readouterr())


@pytest.mark.extra
def test_plan_refuses_it_too(tiny, apart):
    status, _, said = apart(dry_runs.plan, f"model.path={tiny('llama')}", REPLAY)
    assert status == 2 and "no experts. Unset actor.replay_routing" in said
