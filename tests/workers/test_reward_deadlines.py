"""Slow functions, and judges that stop answering."""

import random
import time

import pytest

from rlvlm import console
from rlvlm.errors import UserError
from rlvlm.rewards import health
from rlvlm.settings.reward import RewardSettings
from tests.scoring import RewardRequest, Scorer


def group(*completions, row=0):
    return RewardRequest(row, "?", list(completions), [[0]] * len(completions), {})


def test_the_limit_is_per_completion(capsys):
    def slow(completions):
        print(len(completions))
        time.sleep(sum(map(float, completions)))
        return [1] * len(completions)

    with Scorer(RewardSettings(timeout_s=0.4, processes=1), [slow]) as scorer:
        scores = scorer.score([group("0", "0"), group(*["0.08"] * 8), group("0")])
    assert scores.total == [[1] * 2, [1] * 8, [1]]
    assert capsys.readouterr().out.split() == ["2", "8", "1"]


@pytest.mark.parametrize("is_validation", [False, True])
def test_a_judge_that_stops_is_reported_and_ends_the_run(tmp_path, monkeypatch, is_validation):
    """In validation here it fails slowly, as a client with a limit of its own does."""

    def judge(completions):
        with (tmp_path / "calls").open("a") as calls:
            calls.write("x")
        if (tmp_path / "down").exists():
            time.sleep(0.2 if is_validation else 999)
            raise ConnectionError("no reply")
        return [1] * len(completions)

    monkeypatch.setattr(console, "warn", (warnings := []).append)
    monkeypatch.setattr(health, "_PATIENCE_S", 0)
    groups = [group(*"abcdefgh", row=row) for row in range(500)]
    with Scorer(RewardSettings(timeout_s=0.3, processes=1), [judge]) as scorer:
        assert scorer.score(groups[:1]).total == [[1] * 8]
        (tmp_path / "down").touch()
        cause = "no reply" if is_validation else "reward.timeout_s"
        with pytest.raises(UserError, match=f"judge has stopped answering.*{cause}"):
            scorer.score(groups, is_validation)
    assert len(warnings) == 1 and "judge has given no score" in warnings[0]
    assert len((tmp_path / "calls").read_text()) < 12


def test_silence_is_reported_long_before_the_limit(tmp_path, monkeypatch):
    def judge(solution_str):
        while not (tmp_path / "warned").exists():
            time.sleep(0.01)
        return 1

    monkeypatch.setattr(console, "warn", lambda _: (tmp_path / "warned").touch())
    monkeypatch.setattr(health, "_QUIET_S", 0)
    with Scorer(RewardSettings(processes=1), [judge]) as scorer:
        assert scorer.score([group("a")]).total == [[1]]


def test_rows_that_fail_for_long_cost_only_their_own_scores():
    def reward(solution_str):
        if solution_str == "bad":
            time.sleep(0.2)
            raise OSError
        return 1

    with Scorer(RewardSettings(timeout_s=0.3, processes=1), [reward]) as scorer:
        scores = scorer.score([group("ok"), group(*["bad"] * 4), group("ok")])
    assert scores.total == [[1], [None] * 4, [1]]


def test_a_function_that_fails_by_chance_costs_the_other_completions_nothing():
    chance = random.Random(0)  # Not the generator that each call seeds, so a repeat may differ.

    def game(completions: list[str]):
        if any(text == "risky" and chance.random() < 0.7 for text in completions):
            raise RuntimeError("lost")
        return [1 if text == "risky" else 0.5 for text in completions]

    groups = [group("safe", *["risky"] * 7, row=row) for row in range(4)]
    with Scorer(RewardSettings(processes=1), [game]) as scorer:
        for _ in range(20):
            assert [scores[0] for scores in scorer.score(groups).parts["game"]] == [0.5] * 4


def test_an_outage_is_noticed_behind_completions_that_need_no_server(tmp_path):
    def reward(solution_str):
        if solution_str == "malformed":
            return 0
        if (tmp_path / "down").exists():
            raise ConnectionError
        time.sleep(0.2)
        return 1

    groups = [group("a", "malformed", "b")]
    with Scorer(RewardSettings(processes=1), [reward]) as scorer:
        assert scorer.score(groups).total == [[1, 0, 1]]
        (tmp_path / "down").touch()
        with pytest.raises(UserError, match="stopped answering.*ConnectionError"):
            scorer.score(groups)
