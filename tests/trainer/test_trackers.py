"""TensorBoard's, W&B's and MLflow's own clients, on a real run."""

import json

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import rlvlm
from rlvlm.trainer.logs.trackers import TensorBoard
from tests.rows import text_row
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


@pytest.mark.extra
def test_mlflow_keeps_one_run_with_every_figure_through_a_resume(run, monkeypatch, capsys):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    run += ["trainer.trackers=[mlflow]", "reward.kwargs.unused=1"]
    rows = [text_row() | {"data_source": name} for name in ("a+b", "../c")]
    rlvlm.train(run, train_data=rows)
    folder = rlvlm.train([*run, "trainer.steps=3"], train_data=rows)
    assert "goes on without" not in capsys.readouterr().out
    from mlflow import MlflowClient  # Only now that the run has switched its telemetry off.

    client = MlflowClient(f"sqlite:///{folder}/mlflow/mlflow.db")
    (kept,) = client.search_runs([client.get_experiment_by_name("rlvlm").experiment_id])
    assert kept.data.params["rollout.n"] == "3" and kept.info.status == "FINISHED"
    for name in ("reward/mean", "val/reward", "source/a+b/prompts"):
        history = client.get_metric_history(kept.info.run_id, name.replace("+", "_"))
        expected = {line["step"]: line[name] for line in metrics(folder) if name in line}
        assert {point.step: point.value for point in history} == expected
    (table,) = folder.glob("mlflow/*/artifacts/samples/train/step_000003.json")
    assert "Name a number." in table.read_text()


def test_a_tracker_that_fails_does_not_stop_training(run, monkeypatch, capsys):
    before_call(monkeypatch, TensorBoard, "scalars", 2, lambda: 1 / 0)
    assert len(metrics(rlvlm.train([*run, "trainer.trackers=[tensorboard]"]))) == 3
    assert capsys.readouterr().out.count("Training goes on without tensorboard") == 1
