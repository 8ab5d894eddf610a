"""Workers are lost under a run. ranks/test_driver.py kills and freezes real processes."""

import pytest

import rlvlm
from rlvlm.workers.roles import Roles
from rlvlm.workers.rollout.client import RolloutClient
from rlvlm.workers.rollout.transformers_engine import TransformersEngine
from rlvlm.workers.runtime.faults import WorkerLost
from rlvlm.workers.runtime.placement import Cluster
from rlvlm.workers.training.client import TrainingClient
from tests.runs import before_call, command, comparable, metrics, small_run, use_workers

pytestmark = pytest.mark.slow


@pytest.fixture
def run(tiny, tmp_path):
    return [*small_run(tiny("llama"), tmp_path, ""), "trainer.steps=6", "trainer.save_every=2"]


@pytest.fixture
def kill(local, monkeypatch):
    """Gives a function that kills the worker that a role has at that time."""
    newest = {}

    def workers(role, count):
        newest[role] = local(role, count)
        return newest[role]

    use_workers(workers, monkeypatch)
    return lambda role: lambda: setattr(newest[role][0], "dead", True)


@pytest.mark.parametrize("shares", [False, True], ids=["resident", "sharing GPUs"])
def test_the_run_outlives_a_worker_of_each_role(run, kill, tmp_path, monkeypatch, capsys, shares):
    run += ["cluster.max_restarts=1"]
    unbroken = rlvlm.train([*run, f"trainer.output_dir={tmp_path}/unbroken"])
    monkeypatch.setattr(Cluster, "shares_gpus", lambda *_: shares)
    before_call(monkeypatch, TransformersEngine, "advance", 2, kill("rollout"))
    before_call(monkeypatch, Roles, "with_log_probs", 3, kill("reference"))
    before_call(monkeypatch, RolloutClient, "load_weights", 4, kill("rollout"))
    before_call(monkeypatch, TrainingClient, "update", 6, kill("actor"))
    assert comparable(metrics(rlvlm.train(run))) == comparable(metrics(unbroken))
    said = capsys.readouterr().out
    assert [said.count(f"Replacing the {r} workers") for r in ("rollout", "reference")] == [2, 1]
    assert said.count("Resuming after step") == said.count("Resuming after step 4") == 1


def test_a_worker_that_dies_while_loading_is_not_retried(run, kill, monkeypatch, capsys):
    before_call(monkeypatch, TrainingClient, "load", 1, kill("actor"))
    assert command("train", *run) == 1
    said = capsys.readouterr()
    assert "actor worker 0" in said.err and "not retried" in said.err
    assert said.out.count("Loading the model") == 1


def test_a_rollout_lost_while_running_ahead_is_sampled_again_on_policy(run, kill, monkeypatch):
    before_call(monkeypatch, TrainingClient, "update", 2, kill("rollout"))
    run += ["trainer.max_mismatch=null"]  # Or a probe would meet the loss before the sync does.
    lines = metrics(rlvlm.train([*run, "cluster.placement=split", "trainer.max_staleness=1"]))
    assert [line["rollout/staleness"] for line in lines] == [0, 1, 0, 1, 1, 1]
    assert lines[2]["mismatch/mean_abs"] < 1e-5


@pytest.mark.extra
def test_a_rollout_lost_before_a_probe_is_replaced_and_probed(run, kill, monkeypatch, capsys):
    before_call(monkeypatch, TrainingClient, "update", 2, kill("rollout"))
    run += ["cluster.placement=split", "trainer.max_staleness=1", "actor.lr=1e-2"]
    assert metrics(rlvlm.train(run))[1]["mismatch/mean_abs"] > 0.01
    assert capsys.readouterr().out.count("Replacing the rollout workers") == 1


def test_a_fault_that_always_returns_ends_the_run_with_its_steps_saved(
    run, local, tmp_path, monkeypatch, capsys
):
    original, calls = Roles.with_log_probs, []

    def failing(roles, batch, *args):
        calls.append(batch)
        if len(calls) > 3:
            raise WorkerLost("data", "data worker 0 died")
        return original(roles, batch, *args)

    monkeypatch.setattr(Roles, "with_log_probs", failing)
    assert command("train", *run, "cluster.max_restarts=2") == 1
    assert "Giving up after 2 restarts" in capsys.readouterr().err and len(calls) == 3 + 3
    assert (tmp_path / "run/checkpoints/step_000003").exists()
