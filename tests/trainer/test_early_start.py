"""The workers' processes start beside a long scan, and beside users' code that is slow to load."""

import signal

import pytest

import rlvlm
from rlvlm.trainer.inputs import preflight
from rlvlm.trainer.inputs.preflight import Inputs
from rlvlm.trainer.run import run as run_module
from rlvlm.workers.roles import Roles
from rlvlm.workers.runtime.event_loop import Job
from tests.runs import before_call, command, comparable, metrics, small_run

# Its import ends only once the other file's has begun, and the workers have started.
MEETS = """
import pathlib, time
here = pathlib.Path(__file__)
here.with_suffix(".began").touch()
for _ in range(600):
    if len([*here.parent.glob("*.began")]) == 3:
        break
    time.sleep(0.1)
else:
    raise TimeoutError

def length(completions: list[str]):
    return [len(text) for text in completions]

def answer() -> int:
    "Gives the answer."
    return 42
"""


@pytest.fixture
def run(tiny, tmp_path, local):
    return [*small_run(tiny("qwen3_vl"), tmp_path), "algorithm.kl_coef=0"]


def test_they_start_before_the_scan_and_still_learn_what_it_found(run, tmp_path, monkeypatch):
    usual, events = rlvlm.train([*run, f"trainer.output_dir={tmp_path}/usual"]), []
    monkeypatch.setattr(run_module, "EARLY_START_ROWS", 1)
    before_call(monkeypatch, Roles, "__init__", 1, lambda: events.append("processes"))
    before_call(monkeypatch, Inputs, "scan", 1, lambda: events.append("scan"))

    def note(session, line):
        events.append(session._steps.roles.rollout.role.setup.media_limits["image"])

    assert comparable(metrics(rlvlm.train(run, callbacks=[note]))) == comparable(metrics(usual))
    assert events[:3] == ["processes", "scan", 2]


def test_a_refusal_after_the_scan_leaves_no_folder(run, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(run_module, "EARLY_START_ROWS", 1)
    run += [f"data.val={tmp_path}/rows.jsonl", "trainer.best=val/absent"]
    before_call(monkeypatch, Inputs, "scan", 1, (tmp_path / "run/logs").mkdir)  # As a worker does.
    assert command("train", *run) == 2
    assert "val/absent" in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_rewards_tools_and_workers_start_side_by_side(run, tmp_path, monkeypatch):
    monkeypatch.setattr(preflight, "QUICK_LOAD_S", 0)
    for name in ("scores", "uses"):
        (tmp_path / f"{name}.py").write_text(MEETS)
    before_call(monkeypatch, Roles, "__init__", 1, (tmp_path / "workers.began").touch)
    run += [f"reward.functions=[{tmp_path}/scores.py:length]", "trainer.steps=1"]
    (line,) = metrics(rlvlm.train([*run, f"env.tools=[{tmp_path}/uses.py:answer]"]))
    assert line["reward/length"] > 0


@pytest.mark.parametrize(("patience_s", "starts"), [(600, 0), (0, 1)])
def test_code_that_fails_to_load_leaves_no_folder(
    run, tmp_path, monkeypatch, capsys, patience_s, starts
):
    monkeypatch.setattr(preflight, "QUICK_LOAD_S", patience_s)
    events, gate = [], tmp_path / "gate"
    waits = f"while {starts} and not os.path.exists({str(gate)!r}): time.sleep(0.1)"
    (tmp_path / "broken.py").write_text(f"import os, time\n{waits}\nimport absent_library")
    before_call(monkeypatch, Roles, "__init__", 1, lambda: events.append(gate.touch()))
    assert command("train", *run, f"reward.functions=[{tmp_path}/broken.py:score]") == 2
    assert "absent_library" in capsys.readouterr().err and not (tmp_path / "run").exists()
    assert len(events) == starts


def test_a_tool_that_fails_to_load_does_not_wait_for_a_slow_reward(
    run, tmp_path, monkeypatch, capsys
):
    waits = iter([lambda job, seconds: False, Job.ends_within])  # The reward's comes first.
    monkeypatch.setattr(Job, "ends_within", lambda *given: next(waits)(*given))
    monkeypatch.setattr(run_module, "connected", lambda: pytest.fail("Ray was started"))
    (tmp_path / "broken.py").write_text("import absent_library")
    assert command("train", *run, f"env.tools=[{tmp_path}/broken.py:tool]") == 2
    assert "absent_library" in capsys.readouterr().err


def test_ctrl_c_during_the_start_promises_no_save(run, monkeypatch, capfd):
    monkeypatch.setattr(run_module, "EARLY_START_ROWS", 1)
    before_call(monkeypatch, Inputs, "scan", 1, lambda: signal.raise_signal(signal.SIGINT))
    assert command("train", *run) == 130
    assert "Saving first" not in capfd.readouterr().out
