"""A run stops for a reward function that is broken, not for one that the policy makes fail."""

import pytest

import rlvlm
from tests.conftest import extra
from tests.episodes import follow
from tests.rows import text_row
from tests.runs import before_step, metrics, text_run

pytestmark = pytest.mark.usefixtures("local")

GAME = """
import pathlib, time

def game(solution_str):
    if solution_str == "risky" or pathlib.Path(__file__).with_name("down").exists():
        time.sleep(SECONDS)
        raise RuntimeError("lost")
    return 0.5

class OneMove:
    def step(self, text):
        return None, None, True
"""


def game_run(tiny, tmp_path, hangs):
    (tmp_path / "game.py").write_text(f"SECONDS = {999 if hangs else 0}\n{GAME}")
    run = [*text_run(tiny, tmp_path), f"reward.functions=[{tmp_path}/game.py:game]"]
    run += ["rollout.n=2", "trainer.prompts_per_step=4", "trainer.steps=3", "rollout.max_tokens=9"]
    return [*run, "reward.timeout_s=0.3"] if hangs else run


@pytest.mark.parametrize("hangs", [False, extra(True)])
def test_a_validation_and_a_step_in_which_every_action_fails_stop_nothing(
    tiny, tmp_path, monkeypatch, hangs
):
    """Before the first step, the function has never worked."""
    actions = ["risky"]
    follow(monkeypatch, lambda row, sample, turn: actions[sample % len(actions)])
    for step, chosen in enumerate([["risky", "safe"], ["risky"], ["safe"]], 1):
        before_step(monkeypatch, step, lambda new=chosen: actions.__setitem__(slice(None), new))
    rows = [text_row()] * 4
    run = [*game_run(tiny, tmp_path, hangs), f"env.factory={tmp_path}/game.py:OneMove"]
    lines = metrics(rlvlm.train(run, train_data=rows, val_data=rows))
    assert [line["step"] for line in lines] == [0, 1, 2, 3]
    assert lines[2]["reward/mean"] in (None, 0) and lines[3]["val/reward"] == 0.5


@pytest.mark.parametrize("hangs", [extra(False), extra(True)])
def test_a_function_that_now_fails_on_what_it_scored_stops_the_run(
    tiny, tmp_path, monkeypatch, hangs
):
    before_step(monkeypatch, 2, (tmp_path / "down").touch)
    with pytest.raises(rlvlm.UserError, match="game has stopped answering"):
        rlvlm.train(game_run(tiny, tmp_path, hangs))
    assert (tmp_path / "run/checkpoints/step_000001").is_dir()


def test_a_function_that_breaks_during_a_validation_is_not_the_models_fault(tiny, tmp_path):
    def graded(completions: list[str], answer):
        if answer[0] == "validation":
            (tmp_path / "down").touch()
        if (tmp_path / "down").exists():
            raise ConnectionError
        return [1] * len(completions)

    rows = [text_row()] * 16 + [text_row() | {"answer": "validation"}] * 16
    run = [*text_run(tiny, tmp_path), "rollout.max_tokens=1", "reward.processes=1"]
    with pytest.raises(rlvlm.UserError, match="graded has stopped answering.*ConnectionError"):
        rlvlm.evaluate(run, val_data=rows, rewards=[graded])
