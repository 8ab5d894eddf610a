"""Real workers are killed or frozen under a run."""

import os
import signal
from pathlib import Path

import pytest
import ray

import rlvlm
from rlvlm.trainer.team import Team, require_shared
from rlvlm.workers.runtime.group import WorkerGroup, WorkerLost
from tests.runs import before_call, command, comparable, metrics, small_run

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("pooled")]


@pytest.fixture
def run(tiny, tmp_path):
    return [*small_run(tiny("llama"), tmp_path, ""), "trainer.steps=6", "trainer.save_every=2"]


def process_id(host):
    return ray.get(host.__ray_call__.remote(lambda _: os.getpid()))


def test_the_run_outlives_a_rollout_worker_a_reference_and_an_actor_rank(
    run, pool, tmp_path, monkeypatch, capsys
):
    run += ["actor.workers=2", "reference.workers=1", "cluster.max_restarts=1"]
    unbroken = rlvlm.train([*run, f"trainer.output_dir={tmp_path}/unbroken"])
    for method, call, hosts in [
        ("start_generating", 2, pool("rollout", 1)),
        ("with_ref_log_probs", 3, pool("reference", 1)),
        ("update", 6, pool("actor", 2)),
    ]:
        victim = process_id(hosts[-1])
        before_call(monkeypatch, Team, method, call, lambda v=victim: os.kill(v, signal.SIGKILL))
    assert comparable(metrics(rlvlm.train(run))) == comparable(metrics(unbroken))
    said = capsys.readouterr().out
    assert "Replacing the rollout workers" in said and "Replacing the reference workers" in said
    assert f"actor worker 1 (process {victim} on" in said
    assert said.count("Resuming after step") == said.count("Resuming after step 4") == 1


def test_a_hung_worker_is_named_and_replaced(run, pool, monkeypatch, capsys):
    victim = process_id(pool("rollout", 1)[0])
    before_call(monkeypatch, Team, "sync", 2, lambda: os.kill(victim, signal.SIGSTOP))
    assert len(metrics(rlvlm.train([*run, "cluster.timeout_s=10"]))) == 6
    said = capsys.readouterr().out
    assert f"rollout worker 0 (process {victim} on" in said and "no answer in 10 s" in said


def test_a_fault_that_always_returns_ends_the_run_with_its_steps_saved(
    run, tmp_path, monkeypatch, capsys
):
    original, calls = Team.with_ref_log_probs, []

    def failing(team, batch):
        calls.append(batch)
        if len(calls) > 3:
            raise WorkerLost("data", "data worker 0 died")
        return original(team, batch)

    monkeypatch.setattr(Team, "with_ref_log_probs", failing)
    assert command("train", *run, "cluster.max_restarts=2") == 1
    assert "Giving up after 2 restarts" in capsys.readouterr().err and len(calls) == 3 + 3
    assert (tmp_path / "run/checkpoints/step_000003").exists()


def test_a_folder_that_a_worker_does_not_see_is_refused(pool, tmp_path, monkeypatch):
    actor = WorkerGroup("actor", pool("actor", 1))
    require_shared(tmp_path, actor)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(rlvlm.UserError, match="not shared with actor worker 0"):
        require_shared(Path("/proc/self/cwd"), actor)  # Another folder in each process.
