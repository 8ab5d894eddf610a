from itertools import combinations
from statistics import fmean

import pytest

from rlvlm.trainer.commands.evaluate import pass_at, summarise, wilson_interval


@pytest.mark.parametrize("k", [1, 2, 4])
def test_pass_at_k_is_the_share_of_draws_with_a_correct_completion(k):
    outcomes = [True, True, False, False, False]
    assert pass_at(k, 5, 2) == pytest.approx(fmean(map(any, combinations(outcomes, k))))


def test_wilson_intervals():
    assert wilson_interval(0.5, 100) == pytest.approx((0.4038, 0.5962), abs=1e-4)
    assert wilson_interval(0.0, 10) == pytest.approx((0.0, 0.2775), abs=1e-4)


def test_a_summary_grades_by_one_part_and_counts_the_unscored_as_wrong():
    lines = [
        {"row": row, "reward": 0.5, "reward_parts": {"accuracy": score}}
        | {"sampled": [1], "truncated": False}
        for row, score in [(0, 1.0), (0, 0.0), (1, 0.9), (1, None)]
    ]
    result = summarise(lines, "accuracy", 1.0)
    assert (result["prompts"], result["unscored"], result["accuracy"]["value"]) == (2, 1, 0.25)
    assert result["pass@k"][2]["value"] == 0.5
