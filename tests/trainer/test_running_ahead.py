"""Sampling that goes on through the updates, and a reference that works beside it."""

import threading
import time
from collections import defaultdict

import pytest

import rlvlm
from rlvlm.errors import UserError
from rlvlm.trainer.playing.player import Player
from rlvlm.trainer.session.sampling import PendingGroups
from rlvlm.workers.rollout.transformers_engine import TransformersEngine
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
def run(tiny, tmp_path):
    overrides = [*text_run(tiny, tmp_path), "cluster.placement=split", "trainer.prompts_per_step=2"]
    rows = [{"prompt": f"Name number {index}.", "answer": "7"} for index in range(ROWS)]
    write_jsonl(tmp_path / "rows.jsonl", rows)
    return [*overrides, *UNEVEN, "trainer.steps=null", "trainer.epochs=1", "trainer.save_every=1"]


@pytest.fixture
def slow_actor(monkeypatch):
    """Each update lasts until every batch that has been started is played and scored."""
    play_batch, forward_backward = Player.play_batch, FsdpEngine.forward_backward
    batches = []

    async def watched(*args):
        batches.append(has_ended := threading.Event())
        try:
            return await play_batch(*args)
        finally:
            has_ended.set()

    def waiting(*args):
        assert all(has_ended.wait(60) for has_ended in batches)
        return forward_backward(*args)

    monkeypatch.setattr(Player, "play_batch", watched)
    monkeypatch.setattr(FsdpEngine, "forward_backward", waiting)


def slow_rollout(patch):
    """Once an engine has ended the two groups that the next update needs, it waits for weights."""
    submit, step = TransformersEngine.submit, TransformersEngine.step
    submitted, first_version = defaultdict(list), {}

    def noting(engine, request):
        first_version.setdefault(engine, engine.version)
        submitted[engine].append(request.id)
        submit(engine, request)

    def waiting(engine):
        needed = submitted[engine][: 2 * (engine.version - first_version[engine] + 1)]
        if engine.running.keys() & needed:
            return step(engine)
        time.sleep(0.002)
        return {}

    patch.setattr(TransformersEngine, "submit", noting)
    patch.setattr(TransformersEngine, "step", waiting)


def rows_by_step(folder):
    steps = range(1, len(metrics(folder)) + 1)
    return [[line["row"] for line in rollouts(folder, s) if not line["sample"]] for s in steps]


def test_weights_arrive_amid_episodes_and_each_step_keeps_its_prompts(run, tmp_path, monkeypatch):
    fresh = rlvlm.train([*run, f"trainer.output_dir={tmp_path}/fresh"])
    amid, begin = [], TransformersEngine.begin_sync
    monkeypatch.setattr(
        TransformersEngine, "begin_sync", lambda e, *a: amid.append(len(e._batch)) or begin(e, *a)
    )
    slow_rollout(monkeypatch)
    stop_before(5, run := [*run, "trainer.max_staleness=3", "trainer.max_mismatch=null"])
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
    met, result = [], PendingGroups.result

    def recorded(pending):
        groups = result(pending)
        met.extend(group.row for group in groups)
        for episode in (e for group in groups if group.row % 3 == 0 for e in group.episodes):
            episode.reward = 0.0
        return groups

    monkeypatch.setattr(PendingGroups, "result", recorded)
    run += ["trainer.max_staleness=2", "algorithm.dynamic_sampling_rounds=2", "data.shuffle=false"]
    stop_before(3, run)
    lines = metrics(rlvlm.train(run))
    assert met == list(range(ROWS)) and sum(line["sampling/extra_rounds"] for line in lines) > 1
    assert max(line["rollout/staleness"] for line in lines) in (1, 2)


def test_all_turns_are_played_during_an_update(tiny, tmp_path, slow_actor):
    run = [*small_run(tiny("qwen3_vl"), tmp_path), *wandering(tmp_path), "reward.functions=[]"]
    run += ["algorithm.kl_coef=0", "cluster.placement=split", "trainer.max_staleness=1"]
    lines = metrics(rlvlm.train([*run, "trainer.steps=3", "trainer.prompts_per_step=1"]))
    assert lines[2]["env/turns"] > 1
    assert [line["rollout/staleness"] for line in lines] == [0, 1, 1]


def test_a_later_steps_error_waits_for_the_steps_before_it_to_be_saved(run, tmp_path, slow_actor):
    reward = "def checksum(completions: list[str], step):\n    return [1 / (3 - s) for s in step]"
    (tmp_path / "reward.py").write_text(reward)
    with pytest.raises(UserError, match="ZeroDivisionError"):
        rlvlm.train([*run, "trainer.max_staleness=2", "trainer.save_every=0"])
    assert [path.name for path in tmp_path.glob("run/checkpoints/*")] == ["step_000002"]


def test_so_does_one_that_an_engine_meets_during_an_update(run, tmp_path, monkeypatch):
    def fail():
        has_failed.set()
        raise UserError("from the engine")

    def meet_it():
        before_call(monkeypatch, TransformersEngine, "step", 1, fail)
        assert has_failed.wait(60)

    has_failed = threading.Event()
    slow_rollout(monkeypatch)
    before_call(monkeypatch, FsdpEngine, "forward_backward", 1, meet_it)
    with pytest.raises(UserError, match="from the engine"):
        rlvlm.train([*run, "trainer.max_staleness=3", "trainer.save_every=0"])
    assert [path.name for path in tmp_path.glob("run/checkpoints/*")] == ["step_000001"]


@pytest.mark.parametrize("share", [True, extra(False)])
def test_the_reference_works_while_the_rollout_samples(run, tiny, tmp_path, monkeypatch, share):
    run += ["algorithm.kl_coef=0.1", "trainer.epochs=null", "trainer.steps=2"]
    run += ["trainer.prompts_per_step=4", f"actor.share_prefix={share}"]
    run += [f"teacher.path={tiny('qwen3')}", "actor.micro_batch_tokens=90"]
    run += ["rollout.engine_kwargs.max_num_seqs=3"]
    together = rlvlm.train(
        [*run, "cluster.placement=colocated", f"trainer.output_dir={tmp_path}/c"]
    )
    has_begun, step = threading.Event(), TransformersEngine.step

    def waiting(engine):
        """The last request can't go on until the reference has begun with the others."""
        if ended and len(engine.running) == 1:
            assert has_begun.wait(60)
        ended.extend(finished := step(engine))
        return finished

    ended = []
    before_call(monkeypatch, FsdpEngine, "log_probs", 1, has_begun.set)
    monkeypatch.setattr(TransformersEngine, "step", waiting)
    split = metrics(rlvlm.train(run))
    assert split[1]["kl"] > 1e-5
    for ours, theirs in zip(comparable(split), comparable(metrics(together)), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-4, abs=1e-6)
