"""`trainer.best`, and `rlvlm.evaluate` and `rlvlm.check` from Python."""

import json

import pytest

import rlvlm
from rlvlm.errors import UserError
from tests.conftest import extra
from tests.rows import text_row
from tests.runs import command, metrics, stop_before, text_run

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("local")]

BY_STEP = """
def by_step(completions: list[str], step):
    return [[0.5, 0.2, 0.9, 0.9, 0.4][step[0]] + i for i in range(len(completions))]
"""


@pytest.fixture
def run(tiny, tmp_path):
    (tmp_path / "steps.py").write_text(BY_STEP)
    own = [f"reward.functions=[{tmp_path}/steps.py:by_step]", f"data.val={tmp_path}/rows.jsonl"]
    return text_run(tiny, tmp_path) + own + ["trainer.steps=4", "trainer.val_every=1"]


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


@pytest.mark.parametrize(("metric", "step"), [("val/reward", 2), extra("-reward/by_step", 1)])
def test_the_best_model_is_kept_through_a_resume(run, tmp_path, metric, step):
    stop_before(4, run := [*run, f"trainer.best={metric}", "trainer.save_every=1"])
    folder = rlvlm.train(run)
    short = rlvlm.train([*run, f"trainer.steps={step}", f"trainer.output_dir={tmp_path}/short"])
    assert weights(folder / "best") == weights(short / "model") != weights(folder / "model")
    record = json.loads((folder / "best/best.json").read_text())
    assert record["step"] == step and record["value"] == metrics(folder)[step]["val/reward"]
    rlvlm.evaluate([f"run={folder}/best"])
    written = [folder / "eval/completions.jsonl", folder / f"validation/step_{step:06d}.jsonl"]
    ids = [json.loads(path.read_bytes().split(b"\n")[0])["completion_ids"] for path in written]
    assert ids[0] == ids[1]


def test_an_unknown_metric_or_a_folder_in_the_way_is_refused(run, tmp_path, capsys):
    assert command("train", *run, "trainer.best=val/accuracy") == 2
    assert "trainer.best=val/accuracy is not" in (said := capsys.readouterr().err)
    assert "val/reward/by_step" in said
    (tmp_path / "run/best").mkdir()
    with pytest.raises(UserError, match="trainer.best would overwrite"):
        rlvlm.train([*run, "trainer.best=val/reward"])


def test_evaluate_and_check_take_trains_arguments_and_give_dicts(run, tmp_path):
    def accuracy(completions: list[str], answer):
        return [
            float(text == own or own == "any")
            for text, own in zip(completions, answer, strict=True)
        ]

    given = {"val_data": [text_row(), text_row() | {"answer": "any"}], "rewards": [accuracy]}
    checked = rlvlm.check(
        [*run, f"trainer.output_dir={tmp_path}/checked"], train_data=[text_row()], **given
    )
    assert checked["data"]["data.val"]["rows"] == 2 and checked["mismatch"]["text"] < 1e-4
    assert checked["rewards"] == {"answer": [1, 1, 1], "nonsense": [0, 0, 1]}
    folder = rlvlm.train([*run, "trainer.steps=1"], **given)
    with pytest.raises(UserError, match="got data.val from Python"):
        rlvlm.evaluate({"run": folder})
    results = rlvlm.evaluate({"run": folder}, **given)
    assert results == json.loads((folder / "eval/results.json").read_text())
    assert results["overall"]["accuracy"]["value"] == 0.5
