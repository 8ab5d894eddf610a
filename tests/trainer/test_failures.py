"""A failure that the policy may have caused never pays."""

import math
from statistics import fmean

import pytest

import rlvlm
from rlvlm.episode import Episode, Record
from rlvlm.errors import UserError
from rlvlm.workers.rollout.client import RolloutClient
from tests.conftest import cases
from tests.episodes import call, follow
from tests.rows import image_row, read_jsonl, text_row
from tests.runs import metrics, rollouts, small_run, text_run

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("local")]
ONE_STEP = ["trainer.steps=1", "trainer.prompts_per_step=1", "rollout.max_tokens=200"]

#: A safe action pays 0.5. A risky one pays 1 three times in ten, and otherwise -1 and a failure.
GAME = """
import math, os, random, time

def fail():
    if HOW == "hang":
        time.sleep(600)
    if HOW == "die":
        os._exit(1)
    if HOW == "raise":
        raise RuntimeError("crashed")

class Game:
    def step(self, text):
        self.lost = text.isascii() and random.random() > 0.3
        return None, -1 if self.lost else 1 if text.isascii() else 0.5, True

    def get_reward(self):
        if self.lost:
            fail()

def game(completions: list[str], completion_ids, step, answer):
    draws = [random.Random(f"{step[0]} {answer[0]} {ids}").random() for ids in completion_ids]
    pairs = zip(completions, draws)
    return [0.5 if not text.isascii() else -1 if draw > 0.3 else 1 for text, draw in pairs]

def fragile(completions: list[str], completion_ids, step, answer):
    lost = [score < 0 for score in game(completions, completion_ids, step, answer)]
    if any(lost):
        fail()
    return [-math.inf if own else 0 for own in lost]
"""
GAMES = ["env none", "env raise", "env die", "env hang"]
GAMES += ["reward raise", "reward infinity", "reward die", "reward hang"]


@pytest.mark.parametrize("game", cases(GAMES, "reward raise"))
def test_the_policy_learns_the_safe_action(tiny, tmp_path, game):
    where, how = game.split()
    (tmp_path / "game.py").write_text(f"HOW = {how!r}\n{GAME}")
    run = [*text_run(tiny, tmp_path), "rollout.max_tokens=1", "rollout.n=8", "actor.lr=2e-2"]
    run += ["trainer.steps=12", "trainer.prompts_per_step=8"]
    run += ["rollout.val.temperature=1", "rollout.val.n=4"]
    if how == "hang":
        run += ["env.timeout_s=2", "reward.timeout_s=0.25", "reward.processes=4"]
    if where == "env":
        run += [f"env.factory={tmp_path}/game.py:Game", "reward.functions=[]"]
    else:
        run += [f"reward.functions=[{tmp_path}/game.py:game,{tmp_path}/game.py:fragile]"]
    rows = [text_row() | {"answer": number} for number in range(16)]
    folder = rlvlm.train(run, train_data=rows, val_data=rows)

    first, *_, last = metrics(folder)
    before, after = (read_jsonl(folder / f"validation/step_{s:06d}.jsonl") for s in (0, 12))
    safe = [fmean(not line["completion"].isascii() for line in own) for own in (before, after)]
    print(f"{game}: safe {safe}, val/reward {first['val/reward']} to {last['val/reward']}")
    assert safe[0] < 0.7 and safe[1] > 0.9
    assert first["val/reward"] == pytest.approx(fmean(line["reward"] for line in before))
    assert first["val/reward"] < 0.45 < last["val/reward"] < 0.55
    lost = fmean(line["reward"] <= 0 for line in before)
    assert lost > 0.2 and first["val/failed"] == (0 if how == "none" else lost)
    assert first["val/reward/env" if where == "env" else "val/reward/game"] == first["val/reward"]


class Ledger:
    """Pays each number that it is told, and fails when it is told anything else."""

    def step(self, text):
        return "Go on.", 0 if text == "Done." else float(text), text == "Done."


def played(patch, run, scripts, **given):
    follow(patch, lambda row, sample, turn: [*scripts[sample], "Done."][turn])
    folder = rlvlm.train([*run, *ONE_STEP, f"rollout.n={len(scripts)}"], **given)
    return rollouts(folder, 1), metrics(folder)[-1]


@pytest.mark.parametrize(
    ("rule", "rewards"),
    [
        ("lowest", [2, 3, 0, -2, 3, -2, 1, -4, -4]),
        ("-7.5", [2, 3, -7.5, -2, 3, -7.5, 1, -7.5, -7.5]),
        ("unscored", [2, 3, None, -2, 3, None, 1, None, None]),
    ],
    ids=["lowest", "number", "unscored"],
)
def test_a_failed_episode_gets_what_the_rule_says(tiny, tmp_path, monkeypatch, rule, rewards):
    groups = [["2", "3", "9 crash"], ["-2", "3", "crash"], ["1", "crash", "-4 crash"]]
    follow(monkeypatch, lambda row, sample, turn: [*groups[row][sample].split(), "Done."][turn])
    run = [*text_run(tiny, tmp_path), f"reward.on_failure={rule}", "trainer.steps=1"]
    run += ["data.shuffle=false", "trainer.max_unscored=1"]
    folder = rlvlm.train(run, environment_factory=Ledger, rewards=[])
    lines, (found,) = rollouts(folder, 1), metrics(folder)
    assert [line["reward"] for line in lines] == rewards
    crashed = ["crash" in script for group in groups for script in group]
    assert [line["failed"] is not None for line in lines] == crashed
    assert found["reward/failed"] == fmean(crashed)
    assert found["reward/mean"] == fmean(value for value in rewards if value is not None)
    assert lines[-1]["advantage"] == 0 if rule == "unscored" else lines[-1]["advantage"] < 0


@pytest.mark.parametrize("rule", ["highest", "nan", "true", "[1]"])
def test_another_rule_is_refused(rule):
    with pytest.raises(UserError, match="reward.on_failure=.*lowest, unscored or a finite number"):
        rlvlm.check(["model.path=any", f"reward.on_failure={rule}"])


def test_only_none_means_that_a_reward_does_not_apply(tiny, tmp_path):
    def cost(completions: list[str]):
        return [-2, -3, -math.inf, math.nan, math.inf, None]

    def flat(completions: list[str]):
        return [1] * len(completions)

    run = [*text_run(tiny, tmp_path), *ONE_STEP[:2], "rollout.n=6"]
    folder = rlvlm.train(run, rewards=[cost, flat])
    assert [line["reward"] for line in rollouts(folder, 1)] == [-1, -2, -2, -2, -2, 1]
    assert metrics(folder)[0]["reward/failed"] == 0.5


def test_a_reward_that_is_never_finite_stops_the_run(tiny, tmp_path):
    def broken(completions: list[str]):
        return [math.nan] * len(completions)

    with pytest.raises(UserError, match="broken.*failed on all 9 completions.*its score is nan"):
        rlvlm.train(text_run(tiny, tmp_path), rewards=[broken])


def test_a_failure_improves_no_part_and_is_never_correct(tiny, tmp_path, monkeypatch):
    def fine(completions: list[str]):
        return [2] * len(completions)

    follow(monkeypatch, lambda row, sample, turn: "crash" if row else "Done.")
    run = [*text_run(tiny, tmp_path), "rollout.max_tokens=9", "reward.weights=[1,-1]"]
    given = {"val_data": [text_row() | {"answer": "Done"}] * 2, "environment_factory": Ledger}
    found = rlvlm.evaluate([*run, "eval.threshold=0"], rewards=["accuracy", fine], **given)
    assert (found["overall"]["accuracy"]["value"], found["overall"]["failed"]) == (0.5, 1)
    lines = read_jsonl(tmp_path / "run/eval/completions.jsonl")
    assert [line["reward_parts"]["accuracy"] for line in lines] == [1, 0]


def test_a_short_last_step_that_fails_throughout_ends_the_run_well(tiny, tmp_path, monkeypatch):
    follow(monkeypatch, lambda row, sample, turn: "crash" if row == 2 else "Done.")
    run = [*text_run(tiny, tmp_path), "trainer.steps=null", "trainer.prompts_per_step=2"]
    folder = rlvlm.train([*run, "data.shuffle=false"], environment_factory=Ledger, rewards=[])
    assert [line["reward/failed"] for line in metrics(folder)] == [0, 1]
    assert (folder / "model").is_dir()


def test_a_failed_reset_is_not_the_policys_fault(tiny, tmp_path):
    class Flaky:
        def reset(self):
            marker = tmp_path / "failed once"
            if not marker.exists():
                marker.touch()
                raise ConnectionError

        def get_reward(self):
            return 1

    run = [*text_run(tiny, tmp_path), "trainer.steps=1", "env.concurrency=1"]
    (found,) = metrics(rlvlm.train(run, environment_factory=Flaky, rewards=[]))
    assert (found["reward/mean"], found["reward/unscored"], found["reward/failed"]) == (1, 1, 0)


def test_a_crop_that_the_processor_refuses_is_an_error_for_the_model(tiny, tmp_path, monkeypatch):
    thin, good = call("zoom", box=[0, 0, 3, 600]), call("zoom", box=[0, 0, 500, 500])
    run = [*small_run(tiny("mistral3"), tmp_path), "env.tools=[zoom]", "algorithm.kl_coef=0"]
    run += ["data.max_prompt_tokens=2000"]
    scripts = [[thin + good], []]
    lines, found = played(monkeypatch, run, scripts, train_data=[image_row(size=(1000, 1000))])
    error, image = (m["content"] for m in lines[0]["messages"] if m["role"] == "tool")
    assert error.startswith("Error: ") and image == [{"type": "image", "size": [500, 500]}]
    assert lines[0]["turns"] == 2 and lines[0]["reward"] is not None
    assert (found["env/errors"], found["reward/failed"]) == (1, 0)


def test_a_turn_that_the_engine_refuses_after_an_image_costs_one_episode(
    tiny, tmp_path, monkeypatch
):
    """As vLLM does when its processor rewrites ids that the policy sampled."""
    sample = RolloutClient.sample

    async def refusing(rollout, request):
        if request.earlier and request.episode.episode == 0:
            return [Episode([], record=Record(failure="the next turn: rewritten"))]
        return await sample(rollout, request)

    monkeypatch.setattr(RolloutClient, "sample", refusing)
    run = [*small_run(tiny("qwen3_vl"), tmp_path), "env.tools=[zoom]"]
    scripts = [[call("zoom", box=[0, 0, 500, 500])]] * 2
    lines, found = played(
        monkeypatch, [*run, "data.max_prompt_tokens=2000"], scripts, train_data=[image_row()]
    )
    assert [line["turns"] for line in lines] == [1, 2] and all(lines[0]["sampled"])
    assert lines[0]["reward"] == 0 and found["mismatch/mean_abs"] < 1e-4
