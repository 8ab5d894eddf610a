"""With many rows, the workers' processes start beside the scan."""

import pytest

import rlvlm
from rlvlm.trainer.inputs.preflight import Inputs
from rlvlm.trainer.run import run as run_module
from rlvlm.workers.roles import Roles
from tests.runs import before_call, command, comparable, metrics, small_run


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
