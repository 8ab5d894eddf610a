"""Sampling that goes on through the updates, and a reference that works beside it."""

import time

import pytest

import rlvlm
from rlvlm.errors import UserError
from rlvlm.trainer.sources.pipeline import Pipeline
from rlvlm.workers.roles import Roles
from rlvlm.workers.rollout import engine as rollout_engine
from rlvlm.workers.rollout.client import RolloutClient
from rlvlm.workers.rollout.transformers_engine import TransformersEngine
from rlvlm.workers.runtime import side_work
from rlvlm.workers.training.client import TrainingClient
from rlvlm.workers.training.fsdp import FsdpEngine
from tests.conftest import extra
from tests.episodes import wandering
from tests.rows import write_jsonl
from tests.runs import before_call, comparable, metrics, rollouts, small_run, stop_before, text_run

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("local")]
ROWS = 14
# Completions end at very different times, and an engine has room for little more than a step's.
UNEVEN = ["rollout.stop=[a,b,c,d,e,f,g,h,i,j,k,l]", "rollout.max_tokens=30"]
UNEVEN += ["rollout.engine_kwargs.max_num_seqs=9"]


@pytest.fixture
def run(tiny, tmp_path, monkeypatch):
    """Each call of the rollout is one decoding step."""
    monkeypatch.setattr(rollout_engine, "AHEAD_SLICE_S", 0)
    overrides = [*text_run(tiny, tmp_path), "cluster.placement=split", "trainer.prompts_per_step=2"]
    rows = [{"prompt": f"Name number {index}.", "answer": "7"} for index in range(ROWS)]
    write_jsonl(tmp_path / "rows.jsonl", rows)
    return [*overrides, *UNEVEN, "trainer.steps=null", "trainer.epochs=1", "trainer.save_every=1"]


@pytest.fixture
def slow_actor(monkeypatch):
    """The driver looks round so many times while it waits for each update."""

    def as_completed(calls, every_s, meanwhile, real=side_work.as_completed):
        for _ in range(looks[0]):
            meanwhile(calls)
        return real(calls)

    monkeypatch.setattr(side_work, "as_completed", as_completed)
    return (looks := [400])


def rows_by_step(folder):
    steps = range(1, len(metrics(folder)) + 1)
    return [[line["row"] for line in rollouts(folder, s) if not line["sample"]] for s in steps]


def test_weights_arrive_amid_episodes_and_each_step_keeps_its_prompts(run, tmp_path, monkeypatch):
    fresh = rlvlm.train([*run, f"trainer.output_dir={tmp_path}/fresh"])
    amid, begin = [], TransformersEngine.begin_sync
    monkeypatch.setattr(
        TransformersEngine, "begin_sync", lambda e, *a: amid.append(len(e._batch)) or begin(e, *a)
    )
    stop_before(5, run := [*run, "trainer.max_staleness=3"])
    ahead = rlvlm.train(run)
    assert rows_by_step(ahead) == rows_by_step(fresh)
    assert sorted(sum(rows_by_step(ahead), [])) == list(range(ROWS))
    assert rollouts(ahead, 1) == rollouts(fresh, 1) and sum(map(bool, amid)) > 2
    stale = [line["rollout/staleness"] for line in metrics(ahead)]
    assert stale[0] == stale[4] == 0 < max(stale) <= 3
    assert [line["mismatch/mean_abs"] > 1e-3 for line in metrics(ahead)] == [*map(bool, stale)]


@pytest.mark.parametrize("ahead", [extra(1), 2])
def test_a_slow_actor_gets_samples_that_are_as_old_as_allowed(run, tmp_path, slow_actor, ahead):
    (tmp_path / "reward.py").write_text("def checksum(completions, step):\n    return step\n")
    lines = metrics(rlvlm.train([*run, f"trainer.max_staleness={ahead}"]))
    assert [line["rollout/staleness"] for line in lines] == [min(s, ahead) for s in range(7)]
    assert [line["reward/mean"] for line in lines] == [line["step"] for line in lines]


def test_dynamic_sampling_meets_each_prompt_once_across_a_resume(run, monkeypatch, slow_actor):
    met, take = [], Pipeline.take

    def recorded(pipeline):
        groups = take(pipeline)
        met.extend(group.row for group in groups)
        for episode in (e for group in groups if group.row % 3 == 0 for e in group.episodes):
            episode.reward = 0.0
        return groups

    monkeypatch.setattr(Pipeline, "take", recorded)
    run += ["trainer.max_staleness=2", "algorithm.dynamic_sampling_rounds=2", "data.shuffle=false"]
    stop_before(3, run)
    lines = metrics(rlvlm.train(run))
    assert met == list(range(ROWS)) and sum(line["sampling/extra_rounds"] for line in lines) > 1
    assert max(line["rollout/staleness"] for line in lines) in (1, 2)


def test_all_turns_are_played_during_an_update(tiny, tmp_path, monkeypatch):
    """The update lasts until the next step's episodes have ended, or for a minute."""
    left, init = [], Pipeline.__init__
    monkeypatch.setattr(Pipeline, "__init__", lambda *a: left.append(a[0]) or init(*a))

    def as_completed(calls, every_s, meanwhile, real=side_work.as_completed):
        deadline, entries = time.monotonic() + 60, left[0]._entries
        while any(entry.round.left for entry in entries) and time.monotonic() < deadline:
            meanwhile(calls)
        left.append([len(entry.round.left) for entry in entries])
        return real(calls)

    monkeypatch.setattr(side_work, "as_completed", as_completed)
    run = [*small_run(tiny("qwen3_vl"), tmp_path), *wandering(tmp_path), "reward.functions=[]"]
    run += ["algorithm.kl_coef=0", "cluster.placement=split", "trainer.max_staleness=1"]
    run += ["trainer.max_mismatch=null"]  # So that the driver waits for the actor only in updates.
    lines = metrics(rlvlm.train([*run, "trainer.steps=3", "trainer.prompts_per_step=1"]))
    assert left[1:] == [[0], [0], []] and lines[2]["env/turns"] > 1
    assert [line["rollout/staleness"] for line in lines] == [0, 1, 1]


def test_a_later_steps_error_waits_for_this_step_to_be_saved(
    run, tmp_path, monkeypatch, slow_actor
):
    def fail():
        raise UserError("from the side")

    before_call(
        monkeypatch,
        TrainingClient,
        "update",
        2,
        lambda: before_call(monkeypatch, Pipeline, "_hand_on", 1, fail),
    )
    with pytest.raises(UserError, match="from the side"):
        rlvlm.train([*run, "trainer.max_staleness=2", "trainer.save_every=0"])
    assert [path.name for path in tmp_path.glob("run/checkpoints/*")] == ["step_000002"]


def test_so_does_one_that_an_engine_meets_by_itself(run, tmp_path, monkeypatch):
    def fail():
        raise UserError("from the engine")

    def meet_it(group, load=RolloutClient.load_weights):
        engine = group.workers[0].inner.engine
        group.workers[0].where.remote().settle()  # The calls that wait in line come first.
        assert engine.can_carry_on
        before_call(monkeypatch, TransformersEngine, "step", 1, fail)
        engine.carry_on()
        load(group)

    monkeypatch.setattr(RolloutClient, "load_weights", meet_it)
    with pytest.raises(UserError, match="from the engine"):
        rlvlm.train([*run, "trainer.max_staleness=3", "trainer.save_every=0"])
    assert [path.name for path in tmp_path.glob("run/checkpoints/*")] == ["step_000001"]


@pytest.mark.parametrize("share", [True, extra(False)])
def test_the_reference_has_done_its_part_when_sampling_ends(
    run, tiny, tmp_path, monkeypatch, share
):
    run += ["algorithm.kl_coef=0.1", "trainer.epochs=null", "trainer.steps=2"]
    run += ["trainer.prompts_per_step=4", f"actor.share_prefix={share}"]
    run += [f"teacher.path={tiny('qwen3')}", "actor.micro_batch_tokens=90"]
    run += ["rollout.engine_kwargs.max_num_seqs=3"]
    together = rlvlm.train(
        [*run, "cluster.placement=colocated", f"trainer.output_dir={tmp_path}/c"]
    )
    events, log_probs, step = [], FsdpEngine.log_probs, TransformersEngine.step
    monkeypatch.setattr(FsdpEngine, "log_probs", lambda *a: events.append("r") or log_probs(*a))
    monkeypatch.setattr(TransformersEngine, "step", lambda e: events.append("s") or step(e))
    before_call(monkeypatch, Roles, "with_log_probs", 1, lambda: events.append("|"))
    monkeypatch.setattr(rollout_engine, "SLICE_S", 0)
    split = metrics(rlvlm.train(run))
    assert "rs" in "".join(events).partition("|")[0] and split[1]["kl"] > 1e-5
    for ours, theirs in zip(comparable(split), comparable(metrics(together)), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-4, abs=1e-6)
