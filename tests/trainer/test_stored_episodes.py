"""Runs with an environment, a mixture and `best/`, as commit 0037c2b saved them in format 2.

These folders are never made again. Only their absolute paths were made relative.
"""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import rlvlm
from tests.conftest import ROOT
from tests.rows import read_jsonl
from tests.runs import command, metrics, rollouts

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("local")]
STORED = ROOT / "tests/stored/format_2"


@pytest.fixture
def copy(tmp_path, monkeypatch):
    monkeypatch.chdir(folder := shutil.copytree(STORED, tmp_path / "copy"))
    return folder


def played(lines):
    """The fields that no later release may change."""
    return [(line["row"], line["completion_ids"], line["reward"]) for line in lines]


def resume(run, *overrides):
    return command("train", "--config-dir", run, "--config-name", "config", *overrides)


def test_an_unfinished_run_goes_on_as_its_own_release_did(copy, capsys):
    """It has the records of three steps, and the checkpoint of the second."""
    ours, theirs = copy / "unfinished_episodes", STORED / "unfinished_episodes"
    assert resume(ours) == 0
    said = capsys.readouterr().out
    assert "Resuming after step 2" in said and "Changed since" not in said
    assert played(rollouts(ours, 3)) == played(rollouts(theirs, 3))
    assert [line["step"] for line in metrics(ours)] == [0, 1, 2, 3, 4]
    found, expected = metrics(ours)[3], metrics(theirs)[3]
    assert found["grad_norm"] == pytest.approx(expected["grad_norm"], rel=1e-3)
    assert found["data/dropped_rows"] >= metrics(theirs)[2]["data/dropped_rows"] == 2
    # No later validation is better than that of step 0, so its record stands.
    assert json.loads((ours / "best/best.json").read_text())["step"] == 0
    assert (ours / "model").is_dir()


def test_a_finished_run_reports_exports_evaluates_and_goes_on(copy):
    run = copy / "episodes"
    assert command("report", run) == 0 and "Again." in (run / "report.html").read_text()

    assert command("export", run, copy / "exported") == 0
    models = (load_file(path / "model.safetensors") for path in (copy / "exported", run / "model"))
    torch.testing.assert_close(*models, rtol=0, atol=0)

    for name, results, step in [("episodes", "eval", 2), ("episodes/best", "eval-2", 0)]:
        rlvlm.evaluate([f"run={name}"])
        expected = read_jsonl(run / f"validation/step_{step:06d}.jsonl")
        assert played(read_jsonl(run / results / "completions.jsonl")) == played(expected)

    assert resume(run, "trainer.steps=3") == 0
    assert played(rollouts(run, 3)) == played(rollouts(STORED / "unfinished_episodes", 3))
    assert (run / "finished/step_000002/model").is_dir()
