"""A host of environments that dies or hangs, on a node that lives."""

import os
import signal
import threading
import time
from unittest.mock import AsyncMock

import pytest

import rlvlm
from rlvlm.errors import TrainingError
from rlvlm.workers.runtime.faults import WorkerLost
from rlvlm.workers.user_code.remote import HostClient
from tests.episodes import WANDER
from tests.hosts import until
from tests.rows import image_row, read_jsonl, text_row
from tests.runs import before_step, comparable, metrics, rollouts, small_run
from tests.sessions import tiny_session

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("pooled")]

# The episode that finds the file `once` does to its own host what that file says.
FRAGILE = """
import pathlib, time
import psutil

class Fragile(Wander):
    def step(self, text):
        folder = pathlib.Path(FOLDER)
        try:
            fate = (folder / "once").rename(folder / "done").read_text()
        except FileNotFoundError:
            fate = "die" if (folder / "always").exists() else None
        if fate:
            parents = psutil.Process().parents()
            host = next(p for p in parents if p.cmdline()[0].startswith("ray::RemoteEnvHost"))
            if fate == "shut down":  # The episode fails first, and the test then ends the host.
                (folder / "host").symlink_to(str(host.pid))
                raise ConnectionError("The browser has gone.")
            host.suspend() if fate == "hang" else host.kill()
            time.sleep(600)
        return super().step(text)
"""
COUNTS = ["env/lost_hosts", "env/replayed_groups"]


def fragile(folder):
    (folder / "fragile.py").write_text(f"FOLDER = {str(folder)!r}\n{WANDER}{FRAGILE}")
    run = [f"env.factory={folder}/fragile.py:Fragile", "env.max_tokens=400", "env.max_images=6"]
    return [*run, "rollout.engine_kwargs.max_num_seqs=1"]  # So timing can't change the rounding.


def training(tiny, folder):
    run = [*small_run(tiny("qwen3_vl"), folder), *fragile(folder)]
    return [*run, "algorithm.kl_coef=0", "trainer.save_every=0", "env.max_turns=3"]


@pytest.mark.extra
def test_a_run_that_loses_a_host_in_mid_step_equals_the_unbroken_one(
    tiny, tmp_path, monkeypatch, capsys
):
    run = training(tiny, tmp_path)
    unbroken = rlvlm.train([*run, f"trainer.output_dir={tmp_path}/unbroken"])
    before_step(monkeypatch, 2, lambda: (tmp_path / "once").write_text("die"))
    broken = rlvlm.train([*run, "env.workers=2"])

    said = "".join(capsys.readouterr())
    assert "Replacing the host" in said and "Starting all workers again" not in said
    lines = comparable(metrics(broken))
    first, (lost_hosts, replayed) = ([line.pop(name) for name in COUNTS] for line in lines)
    assert first == [0, 0] and lost_hosts == 1
    assert replayed in (1, 2)  # The other host had the rest of the three groups.
    assert lines == comparable(metrics(unbroken))
    assert all(rollouts(broken, step) == rollouts(unbroken, step) for step in (1, 2))


@pytest.mark.extra
@pytest.mark.parametrize("fate", ["die", "hang", "shut down"])
def test_a_session_gets_the_same_episodes_from_its_only_hosts_replacement(
    tiny, tmp_path, capsys, fate
):
    run = [*tiny_session(tiny("qwen3_vl"), tmp_path), *fragile(tmp_path), "env.max_turns=1"]
    # Where there are two cores, the replacement needs what the lost host held.
    run += ["env.resources={CPU:1.5}", "cluster.timeout_s=30"]

    def end_the_host():
        until((tmp_path / "host").is_symlink)
        time.sleep(0.3)
        os.kill(int((tmp_path / "host").readlink().name), signal.SIGKILL)

    if fate == "shut down":
        threading.Thread(target=end_the_host, daemon=True).start()
    found = []
    for is_broken in (False, True):
        with rlvlm.Session(run) as session:
            if is_broken:
                (tmp_path / "once").write_text(fate)
            (group,) = session.sample([image_row()])
        found.append([(e.ids, e.reward, e.env_failure) for e in group.episodes])
    assert found[0] == found[1] and "Started env host 0" in "".join(capsys.readouterr())


@pytest.mark.extra
def test_a_host_that_dies_at_the_start_on_a_living_node_stops_the_run(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(
        HostClient, "load", load := AsyncMock(side_effect=WorkerLost("env", "Died"))
    )
    with pytest.raises(TrainingError, match="Died\nA failure at the start is not retried"):
        rlvlm.train([*training(tiny, tmp_path), "env.workers=1"])
    assert load.call_count == 1


@pytest.mark.extra
def test_a_validation_that_loses_its_host_equals_the_unbroken_one(tiny, tmp_path):
    run = [*training(tiny, tmp_path), f"data.val={tmp_path}/rows.jsonl", "trainer.steps=1"]
    unbroken = rlvlm.train([*run, f"trainer.output_dir={tmp_path}/unbroken"])
    (tmp_path / "once").write_text("die")
    broken = rlvlm.train([*run, "env.workers=1"])

    first = metrics(broken)[0]
    assert first["val/env/lost_hosts"] == 1 and first["val/env/replayed_groups"] >= 1
    name = "validation/step_000000.jsonl"
    assert read_jsonl(broken / name) == read_jsonl(unbroken / name)


@pytest.mark.extra
def test_a_run_that_samples_ahead_outlives_its_host(tiny, tmp_path, monkeypatch, capsys):
    run = [*training(tiny, tmp_path), "env.workers=1", "trainer.steps=4"]
    before_step(monkeypatch, 2, lambda: (tmp_path / "once").write_text("die"))
    lines = metrics(rlvlm.train([*run, "cluster.placement=split", "trainer.max_staleness=1"]))

    assert "Starting all workers again" not in "".join(capsys.readouterr())
    assert sum(line["env/lost_hosts"] for line in lines) == 1 and len(lines) == 4
    assert sum(line["env/replayed_groups"] for line in lines) >= 1
    assert not any(line["env/errors"] or line["rollout/staleness"] > 1 for line in lines)


@pytest.mark.extra
def test_an_environment_that_always_kills_its_host_ends_the_run(tiny, tmp_path, capsys):
    run = [*tiny_session(tiny("qwen3_vl"), tmp_path), *fragile(tmp_path)]
    (tmp_path / "always").touch()
    with (
        pytest.raises(TrainingError, match=r"after 2 replays \(cluster.max_restarts\)"),
        rlvlm.Session([*run, "env.workers=1", "cluster.max_restarts=2"]) as session,
    ):
        session.sample([text_row()])
    assert "".join(capsys.readouterr()).count("Started env host 0") == 2
