"""The real driver on Ray workers, for what a single process can't show."""

import gzip
import json
import os
import resource
import signal
import time
from pathlib import Path

import psutil
import pytest
import ray

import rlvlm
from rlvlm.workers.roles import require_shared
from rlvlm.workers.rollout.client import ENGINES, RolloutClient
from rlvlm.workers.runtime.client import Client
from rlvlm.workers.runtime.event_loop import wait
from rlvlm.workers.training.client import TrainingClient
from tests.conftest import extra
from tests.runs import (
    assert_recipe_runs,
    before_call,
    before_step,
    command,
    comparable,
    metrics,
    rollouts,
    small_run,
    stop_before,
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("pooled")]


@pytest.fixture
def run(tiny, tmp_path):
    return [*small_run(tiny("llama"), tmp_path, ""), "trainer.steps=4", "trainer.save_every=1"]


def process_id(worker):
    return ray.get(worker.__ray_call__.remote(lambda _: os.getpid()))


def test_the_number_of_workers_does_not_change_a_run(tiny, tmp_path):
    run = small_run(tiny("qwen3_vl"), tmp_path)

    def train(name, *overrides):
        own = ["rollout.n=5", "trainer.steps=2", f"trainer.output_dir={tmp_path / name}"]
        return rlvlm.train([*run, *own, *overrides])

    more = "rollout.workers=2", "actor.workers=2", "reference.workers=1"
    first, spread = train("a"), train("b", *more)
    assert rollouts(spread, 2) == rollouts(first, 2)
    for ours, theirs in zip(*map(comparable, (metrics(spread), metrics(first))), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-4, abs=1e-6)
    lone = train("c", *more, "trainer.prompts_per_step=1")
    assert [line["sample"] for line in rollouts(lone, 2)] == [0, 1, 2, 3, 4]


def test_the_same_command_resumes_without_an_output_dir_and_on_more_workers(
    run, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    run += ["trainer.output_dir=null", "reference.workers=1"]
    stop_before(3, run)
    resumed = rlvlm.train([*run, "actor.workers=2", "rollout.workers=2"])
    assert "Resuming after step 2" in capsys.readouterr().out
    again = rlvlm.train(run)
    assert sorted((tmp_path / "runs").iterdir()) == [resumed, again]
    for ours, theirs in zip(*(comparable(metrics(f)) for f in (resumed, again)), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-4, abs=1e-6)


def test_a_rollout_that_runs_ahead_works_while_the_loop_is_busy(run, pool, monkeypatch):
    (worker,), left = pool("rollout", 1), []

    def running():
        return ray.get(worker.__ray_call__.remote(lambda w: len(w.engine.running)))

    def busy():
        left.append(running())
        deadline = time.monotonic() + 60
        while running() and time.monotonic() < deadline:
            time.sleep(0.05)
        left.append(running())

    before_call(monkeypatch, rlvlm.Session, "update", 1, busy)
    ahead = ["cluster.placement=split", "trainer.max_staleness=2", "cluster.sync=nccl"]
    ahead += ["rollout.max_tokens=60", "rollout.ignore_eos=true", "algorithm.kl_coef=0"]
    ahead += ["rollout.engine_kwargs.max_num_seqs=9"]
    lines = metrics(rlvlm.train([*run, *ahead]))
    assert [line["rollout/staleness"] for line in lines[:3]] == [0, 1, 2]
    assert left[0] > 0 and left[1] == 0


@pytest.mark.extra
@pytest.mark.parametrize("actor", ["fsdp", "megatron"])
def test_a_probe_of_vllm_tells_old_samples_from_a_sync_that_changes_nothing(
    tiny, tmp_path, monkeypatch, actor
):
    monkeypatch.setitem(ENGINES, "vllm", "tests.vllm_engine:in_turn")
    run = [*small_run(tiny("qwen3_vl"), tmp_path), "rollout=vllm", f"actor={actor}"]
    run += ["cluster.placement=split", "trainer.max_staleness=2", "algorithm.kl_coef=0"]
    run += ["trainer.steps=4", "actor.lr=1e-2", "rollout.engine_kwargs.max_num_seqs=4"]
    assert metrics(rlvlm.train(run))[-1]["mismatch/mean_abs"] > 0.01

    async def only_the_version(rollout):
        count = rollout.workers[0].__ray_call__.remote
        await count(lambda worker: setattr(worker.engine, "version", worker.engine.version + 1))

    monkeypatch.setattr(RolloutClient, "load_weights", only_the_version)
    with pytest.raises(rlvlm.TrainingError, match="log-probs differ"):
        rlvlm.train([*run, f"trainer.output_dir={tmp_path}/broken"])
    assert [path.name for path in tmp_path.glob("broken/checkpoints/*")] == ["step_000001"]


def test_one_step_is_profiled(run):
    folder = rlvlm.train([*run, "trainer.profile_step=2"])
    traces = {path.name: gzip.decompress(path.read_bytes()) for path in folder.glob("profile/*")}
    assert traces.keys() == {f"step_000002_{g}.json.gz" for g in ("rollout", "actor", "reference")}
    assert [b"Optimizer.step" in traces[name] for name in sorted(traces)] == [True, False, False]
    assert all(json.loads(trace)["traceEvents"] for trace in traces.values())


@pytest.mark.parametrize("engine", ["fsdp", extra("megatron")])
def test_a_full_disk_leaves_the_last_checkpoint_whole(run, pool, tmp_path, capsys, engine):
    run += ["trainer.keep_checkpoints=1", f"actor={engine}"]
    actor = psutil.Process(process_id(pool("actor", 1)[0]))
    limits = actor.rlimit(resource.RLIMIT_FSIZE)
    with pytest.MonkeyPatch.context() as patch:
        small = (resource.RLIMIT_FSIZE, (2**17, limits[1]))
        before_step(patch, 3, lambda: actor.rlimit(*small))
        status = command("train", *run)
    actor.rlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 1 and "Is the disk full" in capsys.readouterr().err
    assert [path.name for path in tmp_path.glob("run/checkpoints/*")] == ["step_000002"]
    assert [line["step"] for line in metrics(rlvlm.train(run))] == [1, 2, 3, 4]


def test_the_megatron_recipe_runs_on_a_tiny_model(tiny, tmp_path):
    assert_recipe_runs(tiny, tmp_path, "geometry3k_qwen3_vl_30b_megatron")


def test_workers_avoid_cudnns_attention_and_its_rounding_of_fp32(pool):
    def enabled(worker):
        from torch.backends import cuda, cudnn

        return cuda.cudnn_sdp_enabled() or cudnn.allow_tf32

    assert not ray.get(pool("actor", 1)[0].__ray_call__.remote(enabled))


def test_a_folder_that_a_worker_does_not_see_is_refused(pool, tmp_path, monkeypatch):
    actor = Client("actor", pool("actor", 1), 60)
    wait(require_shared(tmp_path, actor))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(rlvlm.UserError, match="not shared with actor worker 0"):
        wait(require_shared(Path("/proc/self/cwd"), actor))  # Another folder in each process.


@pytest.mark.extra
def test_the_run_outlives_a_frozen_rollout_worker_and_a_killed_actor_rank(
    tiny, pool, tmp_path, monkeypatch, capsys
):
    run = [*small_run(tiny("llama"), tmp_path, ""), "trainer.save_every=2", "trainer.steps=4"]
    run += ["actor.workers=2", "reference.workers=1", "cluster.max_restarts=1"]
    unbroken = rlvlm.train([*run, f"trainer.output_dir={tmp_path}/unbroken"])
    frozen, killed = process_id(pool("rollout", 1)[0]), process_id(pool("actor", 2)[1])
    before_call(
        monkeypatch, RolloutClient, "load_weights", 2, lambda: os.kill(frozen, signal.SIGSTOP)
    )
    before_call(monkeypatch, TrainingClient, "update", 4, lambda: os.kill(killed, signal.SIGKILL))
    recovered = rlvlm.train([*run, "cluster.timeout_s=10"])
    assert comparable(metrics(recovered)) == comparable(metrics(unbroken))
    said = capsys.readouterr().out
    assert f"rollout worker 0 (process {frozen} on" in said and "no answer in 10 s" in said
    assert f"actor worker 1 (process {killed} on" in said and "Resuming after step 2" in said
