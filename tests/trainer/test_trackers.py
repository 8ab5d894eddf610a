"""TensorBoard's and W&B's own clients, on a real run."""

import json

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import rlvlm
from rlvlm.trainer.logs.trackers import TensorBoard
from tests.runs import before_call, metrics, small_run

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("local")]


@pytest.fixture
def run(tiny, tmp_path):
    return [
        *small_run(tiny("qwen3_vl"), tmp_path),
        "algorithm.kl_coef=0",
        f"data.val={tmp_path}/rows.jsonl",
    ]


def test_tensorboard_reads_back_every_figure_and_the_samples(run):
    rlvlm.train([*run, "trainer.trackers=[tensorboard]"])
    folder = rlvlm.train([*run, "trainer.trackers=[tensorboard]", "trainer.steps=3"])
    events = EventAccumulator(str(folder / "tensorboard")).Reload()
    for name in ("reward/mean", "kl", "val/reward", "time/step"):
        expected = {line["step"]: line[name] for line in metrics(folder) if name in line}
        assert [e.step for e in events.Scalars(name)] == list(expected)
        assert [e.value for e in events.Scalars(name)] == pytest.approx(list(expected.values()))
    table = events.Tensors("samples/train/text_summary")[-1].tensor_proto.string_val[0].decode()
    assert "Name a number." in table and "&lt;|im_start|&gt;" in table


def test_wandb_gets_the_figures_and_tables_with_pictures_offline(
    run, tmp_path, monkeypatch, capsys
):
    import wandb

    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for kind in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{kind}_DIR", str(tmp_path / kind))
    try:
        folder = rlvlm.train([*run, "trainer.trackers=[wandb]"])
    finally:
        wandb.teardown()
    assert "goes on without" not in capsys.readouterr().out
    (log,) = folder.glob("wandb/offline-run-*/*.wandb")
    assert json.dumps(metrics(folder)[2]["grad_norm"]).encode() in log.read_bytes()
    tables = list(folder.glob("wandb/offline-run-*/files/media/table/samples/train*"))
    table = json.loads(tables[0].read_text())
    assert len(tables) == 2 and len(table["data"]) == 9 and table["columns"][0] == "picture"
    assert sum(row[0] is not None for row in table["data"]) == 6


def test_a_tracker_that_fails_does_not_stop_training(run, monkeypatch, capsys):
    before_call(monkeypatch, TensorBoard, "scalars", 2, lambda: 1 / 0)
    assert len(metrics(rlvlm.train([*run, "trainer.trackers=[tensorboard]"]))) == 3
    assert capsys.readouterr().out.count("Training goes on without tensorboard") == 1
