"""`data.drop_solved_after` drops only the rows that have nothing left to learn."""

import json

import pytest

import rlvlm
from tests.runs import metrics, rollouts, stop_before, text_run

pytestmark = pytest.mark.slow

#: A row's answer holds the rewards of its two completions, and may hold others for later steps.
REWARD = """
def stars(completions: list[str], answer, step):
    rewards = answer[0].split()
    return [float(digit) for digit in rewards[0 if step[0] < 3 else -1]]
"""


@pytest.fixture
def run(tiny, local, tmp_path):
    (tmp_path / "stars.py").write_text(REWARD)
    own = [f"reward.functions=[{tmp_path}/stars.py:stars]", "data.drop_solved_after=1"]
    own += ["rollout.n=2", "rollout.max_tokens=1", "data.shuffle=false", "trainer.save_every=1"]
    return [*text_run(tiny, tmp_path), *own, "trainer.prompts_per_step=2"]


def write_rows(folder, *answers):
    lines = [json.dumps({"prompt": "Go.", "answer": answer}) + "\n" for answer in answers]
    (folder / "rows.jsonl").write_text("".join(lines))


def drawn(folder):
    return [[line["row"] for line in rollouts(folder, m["step"])[::2]] for m in metrics(folder)]


def dropped(folder):
    return [line["data/dropped_rows"] for line in metrics(folder)]


def test_of_rewards_from_1_to_9_only_a_row_of_nines_is_dropped(run, tmp_path):
    write_rows(tmp_path, "19", "11", "99", "55", "89", "23")
    folder = rlvlm.train([*run, "trainer.steps=5"])
    assert drawn(folder)[3:] == [[0, 1], [3, 4]] and dropped(folder) == [0, 1, 1, 1, 1]


def test_a_better_reward_brings_dropped_rows_back_and_a_resume_is_exact(run, tmp_path):
    write_rows(tmp_path, "55", "15 19", "55", "15")
    run += ["trainer.steps=5"]
    whole = rlvlm.train([*run, f"trainer.output_dir={tmp_path}/whole"])
    assert drawn(whole) == [[0, 1], [2, 3], [1, 3], [0, 1], [2, 3]]
    assert dropped(whole) == [1, 2, 0, 0, 0]
    stop_before(3, run)
    folder = rlvlm.train(run)
    assert (drawn(folder), dropped(folder)) == (drawn(whole), dropped(whole))


@pytest.mark.extra
@pytest.mark.parametrize(
    ("answers", "change", "left"),
    [
        (["11", "11", "01", "01"], [], 2),
        (["55", "55", "15", "19"], [], 0),
        (["55", "55", "15", "15"], ["eval.threshold=9"], 0),
    ],
)
def test_rows_that_an_earlier_release_dropped_stay_so_only_if_solved(
    run, tmp_path, answers, change, left
):
    write_rows(tmp_path, *answers)
    stop_before(2, run)
    file = tmp_path / "run/checkpoints/step_000001/state.json"
    state = json.loads(file.read_text())
    digest = json.loads(state["source_state"])["solved"]["rows"]
    earlier = {"solved": {"rows": digest, "streaks": [], "dropped": [0, 1]}}
    file.write_text(json.dumps(state | {"source_state": json.dumps(earlier)}))
    assert dropped(rlvlm.train([*run, *change]))[-1] == left
