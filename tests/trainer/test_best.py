"""`trainer.best`, and `rlvlm.evaluate` and `rlvlm.check` from Python."""

import json

import pytest

import rlvlm
from rlvlm.errors import UserError
from tests.conftest import extra
from tests.rows import text_row, write_jsonl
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


def record(folder):
    return json.loads((folder / "best.json").read_text())


def test_a_restart_keeps_a_better_model_and_sets_it_aside_once_the_rewards_change(
    run, tmp_path, capsys
):
    run += ["trainer.best=val/reward", "trainer.save_every=0"]
    best = tmp_path / "run/best"
    stop_before(3, run)
    kept = weights(best)
    stop_before(1, run)  # With no checkpoint, it validates step 0 again.
    assert (record(best)["step"], weights(best)) == (2, kept)

    (tmp_path / "steps.py").write_text(BY_STEP.replace("0.5", "0.1"))
    stop_before(1, run)
    assert (record(best)["step"], record(best)["value"]) == (0, pytest.approx(0.1))
    assert weights(tmp_path / "run/earlier_best/1") == kept != weights(best)
    assert "this has changed: the reward by_step." in capsys.readouterr().out


@pytest.mark.extra
@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("reward.weights=[0.1]", "reward.weights"),
        ("rollout.val.max_tokens=2", "rollout.val.max_tokens"),
        ("data.val=fewer.jsonl", "the rows of data.val"),
        ("trainer.best=val/length", "trainer.best"),
        ("actor.lr=0.1", None),
    ],
)
def test_a_resume_resets_the_record_only_if_it_is_measured_otherwise(
    run, tmp_path, monkeypatch, capsys, override, cause
):
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "fewer.jsonl", [text_row()])
    stop_before(4, run := [*run, "trainer.best=val/reward", "trainer.save_every=1"])
    folder, said = rlvlm.train([*run, override]), capsys.readouterr().out
    if cause:
        assert f"this has changed: {cause}." in said
        assert record(folder / "best")["step"] == 4
        assert record(folder / "earlier_best/1")["step"] == 2
        assert rlvlm.evaluate([f"model.path={folder}/earlier_best/1", f"run={folder}"])
    else:
        assert record(folder / "best")["step"] == 2 and not (folder / "earlier_best").exists()


@pytest.mark.extra
def test_a_reward_that_a_notebook_redefines_resets_the_record(run, tmp_path):
    def defined(value):
        cell = {"__name__": "cell"}
        exec(f"def score(completions: list[str]): return [{value}] * len(completions)", cell)
        return [cell["score"]]

    run += ["trainer.best=val/reward", "trainer.save_every=1"]
    values = []
    for steps, value in [(1, 0.9), (2, 0.9), (3, 0.2)]:
        folder = rlvlm.train([*run, f"trainer.steps={steps}"], rewards=defined(value))
        values.append((record(folder / "best")["step"], record(folder / "best")["value"]))
    assert values == [(0, pytest.approx(0.9)), (0, pytest.approx(0.9)), (3, pytest.approx(0.2))]


@pytest.mark.extra
def test_a_new_password_resets_no_record_and_a_stored_one_is_asked_for(run, tmp_path, capsys):
    (tmp_path / "steps.py").write_text(BY_STEP.replace("step):", "step, password):"))
    run += ["trainer.best=val/reward", "trainer.save_every=1"]
    stop_before(4, [*run, "reward.kwargs.password=hunter-2"])
    stored = ["--config-dir", tmp_path / "run", "--config-name", "config"]
    assert command("train", *stored) == 2
    assert "Add reward.kwargs.password=" in capsys.readouterr().err
    assert command("train", *stored, "reward.kwargs.password=hunter-3") == 0
    assert record(tmp_path / "run/best")["step"] == 2


@pytest.mark.extra
def test_a_validation_that_is_mostly_unscored_sets_no_record(run):
    def outage(completions: list[str], step, answer):
        if step[0] == 1 and len(completions) == 1:
            return [1.0 if answer[0] == 0 else None]
        return [0.5] * len(completions)

    rows = [text_row() | {"answer": index} for index in range(3)]
    run += ["trainer.best=val/reward", "trainer.steps=1"]
    folder = rlvlm.train(run, val_data=rows, rewards=[outage])
    assert metrics(folder)[1]["val/reward"] == 1 and record(folder / "best")["step"] == 0


@pytest.mark.parametrize("failing", [(0,), (0, 1, 2)])
def test_failures_that_beat_negative_rewards_set_no_record(run, failing):
    def cost(completions: list[str], step, answer):
        fails = step[0] == 1 and len(completions) == 1 and answer[0] in failing
        return [float("nan") if fails else -3.0] * len(completions)

    rows = [text_row() | {"answer": index} for index in range(3)]
    run += ["trainer.best=val/reward", "trainer.steps=1"]
    folder = rlvlm.train(run, val_data=rows, rewards=[cost])
    assert metrics(folder)[1]["val/reward"] > -3 and record(folder / "best")["step"] == 0


def test_an_unknown_metric_or_a_folder_in_the_way_is_refused(run, tmp_path, capsys):
    assert command("train", *run, "trainer.best=val/accuracy") == 2
    assert "trainer.best=val/accuracy is not" in (said := capsys.readouterr().err)
    assert "val/reward/by_step" in said
    (tmp_path / "run/best").mkdir(parents=True)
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
