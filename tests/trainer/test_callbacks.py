"""`trainer.callbacks`, `session.stop()` and `session.set_weights`."""

import shutil
import signal

import pytest

import rlvlm
from rlvlm.errors import UserError
from rlvlm.trainer.run import steps as steps_module
from rlvlm.workers.training.client import TrainingClient
from tests.rows import text_row
from tests.runs import before_call, comparable, interrupt, metrics, rollouts, text_run

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("local")]


@pytest.fixture
def run(tiny, tmp_path):
    run = [*text_run(tiny, tmp_path), f"data.val={tmp_path}/rows.jsonl"]
    return [*run, "trainer.steps=4", "trainer.val_every=2"]


def remembering(session, metrics):
    """Its state is what it has been called with."""
    seen = metrics["step"], "reward/mean" in metrics, "val/reward" in metrics
    session.state = [*(session.state or []), seen]
    session.log({"calls": len(session.state)})
    remembering.last = session.state


EVERY_CALL = [(0, 0, 1), (1, 1, 0), (2, 1, 1), (3, 1, 0), (4, 1, 1)]


@pytest.mark.parametrize("moment", ["update", "validation", "callback"])
def test_each_step_reaches_the_state_once_wherever_the_run_is_stopped(run, monkeypatch, moment):
    has_stopped = []

    def stop_once():
        has_stopped.append(True)
        signal.raise_signal(signal.SIGINT)

    def saving(session, metrics):
        if moment == "callback" and session.step == 2 and not has_stopped:
            session.save()
            stop_once()

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        if moment == "update":
            before_call(patch, TrainingClient, "update", 2, stop_once)
        elif moment == "validation":
            before_call(patch, steps_module, "validate", 2, stop_once)
        rlvlm.train(run, callbacks=[remembering, saving])
    folder = rlvlm.train(run, callbacks=[remembering, saving])
    assert remembering.last == EVERY_CALL
    assert [line["calls"] for line in metrics(folder)] == [1, 2, 3, 4, 5]
    assert sorted(path.name[-1] for path in (folder / "checkpoints").iterdir()) == ["2", "4"]


def test_stop_saves_and_ends_the_run_and_the_same_command_goes_on(run, tmp_path):
    def stopping(session, metrics):
        session.sample([text_row()])  # Looking at samples changes nothing.
        if session.step == 1:
            session.stop()

    folder = rlvlm.train([*run, "trainer.save_every=0"], callbacks=[stopping])
    assert [(line["step"], "val/reward" in line) for line in metrics(folder)] == [(0, 1), (1, 1)]
    assert (folder / "model").exists() and (folder / "checkpoints/step_000001").exists()
    assert rlvlm.evaluate([f"run={folder}"])["overall"]["reward_parts"].keys() == {"checksum"}
    rlvlm.train(run)
    unbroken = rlvlm.train([*run, f"trainer.output_dir={tmp_path}/unbroken"])
    assert comparable(metrics(folder))[2:] == comparable(metrics(unbroken))[2:]
    with pytest.raises(UserError, match="already holds a finished run"):
        rlvlm.train(run)


def test_a_job_that_is_launched_again_does_not_undo_a_stop(run, tmp_path, monkeypatch):
    def stopping(session, metrics):
        if session.step:
            session.stop()

    run += ["trainer.output_dir=null", f"trainer.storage={tmp_path}/bucket", "trainer.val_every=0"]
    monkeypatch.chdir(tmp_path)
    shutil.rmtree(rlvlm.train(run, callbacks=[stopping]))
    with pytest.raises(UserError, match="has ended this run"):
        rlvlm.train(run, callbacks=[stopping])
    assert [*tmp_path.glob("runs/*/model")] and (tmp_path / "bucket/model").exists()


def test_a_loop_that_saves_its_own_state_gets_back_the_weights_that_went_with_it(tiny, tmp_path):
    run = [*text_run(tiny, tmp_path), "data.train=null", "data.weights=[1,0]"]
    data = [[text_row()] * 9] * 2
    with pytest.raises(KeyboardInterrupt), rlvlm.Session(run, train_data=data) as session:
        session.log(session.update(session.sample(session.draw())))
        session.save("easy")
        session.set_weights([0, 1])
        raise KeyboardInterrupt
    with rlvlm.Session(run, train_data=data) as session:
        assert session.state == "easy"
        assert {group.row // 9 for group in session.sample(session.draw())} == {0}


def test_stop_ends_a_loop_that_does_not_ask_whether_it_is_finished(tiny, tmp_path):
    def stopping(session, metrics):
        with pytest.raises(UserError, match="A callback can't train"):
            session.update(session.sample([text_row()]))
        with pytest.raises(UserError, match="set_weights needs data.weights"):
            session.set_weights([1])
        session.stop()

    with rlvlm.Session(text_run(tiny, tmp_path), callbacks=[stopping]) as session:
        for _ in range(3):
            session.update(session.sample([text_row()]))
    assert session.step == 1 and (session.folder / "model").exists()


def test_a_stop_outlasts_a_kill_before_the_model_is_saved(run, monkeypatch):
    callbacks = [lambda session, metrics: "reward/mean" in metrics and session.stop()]
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        before_call(patch, steps_module, "validate", 2, interrupt)
        rlvlm.train(run, callbacks=callbacks)
    folder = rlvlm.train(run, callbacks=callbacks)
    assert metrics(folder)[-1]["step"] == 1 and (folder / "model").exists()


@pytest.mark.parametrize("ahead", [0, 1])
def test_weights_that_a_loop_sets_apply_to_the_same_rows_after_a_resume(tiny, tmp_path, ahead):
    def loop(name, dies):
        run = [*text_run(tiny, tmp_path), f"trainer.output_dir={tmp_path / name}"]
        run += ["data.train=null", "data.weights=[1,0]", "trainer.steps=3", "trainer.save_every=1"]
        with rlvlm.Session(run, train_data=[[text_row()] * 9, [text_row()] * 9]) as session:
            queue = [session.draw() for _ in range(ahead)]
            while not session.finished:
                queue.append(session.draw())
                session.log(session.update(session.sample(queue.pop(0))))
                if session.step == 1:
                    session.set_weights([0, 1])
                    if dies:
                        raise KeyboardInterrupt
        return [[line["row"] for line in rollouts(session.folder, step)] for step in (2, 3)]

    with pytest.raises(KeyboardInterrupt):
        loop("broken", dies=True)
    second, third = unbroken = loop("unbroken", dies=False)
    assert loop("broken", dies=False) == unbroken
    assert {row // 9 for row in second} == {1 - ahead} and {row // 9 for row in third} == {1}


async def later(session, metrics):
    pass


@pytest.mark.parametrize(
    ("callbacks", "message"),
    [
        ([later], "neither async nor a class"),
        ([lambda metrics: None], r"function of \(session, metrics\): too many"),
        ([3], "not a callable"),
        (["missing.py:f"], "trainer.callbacks: the file missing.py does not exist"),
        (remembering, "must be a list"),
    ],
)
def test_a_wrong_callback_is_refused_before_the_workers_start(run, capsys, callbacks, message):
    with pytest.raises(UserError, match=message):
        rlvlm.train(run, callbacks=callbacks)
    assert "Workers on" not in capsys.readouterr().out
