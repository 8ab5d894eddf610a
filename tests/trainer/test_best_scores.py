"""Which groups have nothing left to learn. A group is given as its episodes' reward parts."""

import numpy as np
import pytest

from rlvlm.episode import Episode, Group, Segment
from rlvlm.settings import EvalSettings
from rlvlm.trainer.sources.best_scores import BestScores


def episode(weights, parts):
    if parts == "failed":
        return Episode(
            [], reward=0.0, reward_parts=dict.fromkeys(weights, 0.0), penalty_cause="a crash"
        )
    parts = dict(zip(weights, parts if isinstance(parts, tuple) else [parts], strict=True))
    known = [weights[name] * value for name, value in parts.items() if value is not None]
    return Episode([], reward=sum(known) if known else None, reward_parts=parts)


TWO = {"accuracy": 1, "format": 0.1}


@pytest.mark.parametrize(
    ("weights", "grading", "groups", "solved"),
    [
        ({"accuracy": 1}, {}, [[1, 1], [0, 1], [0, 0], [1, None]], [0]),
        ({"accuracy": 1}, {}, [[0, 0]], []),
        ({"accuracy": 1}, {}, [[9, 9], [1, 1], [5, 9]], [0]),
        ({"stars": 1}, {}, [[5, 5], [5, 5]], []),
        ({"env": 1}, {}, [[3, 3], [2, 2], [3, 0.1 * 30]], [0, 2]),
        (TWO, {}, [[(1, 1), (1, 1)], [(1, 0), (1, 1)], [(1, 0), (1, 0)]], [0]),
        (TWO, {}, [[(1, 1), (1, 1)], [(1, None), (1, None)]], [0, 1]),
        (TWO, {"part": "accuracy"}, [[(1, 0), (1, 1)], [(0, 1), (1, 1)]], [0]),
        ({"a": 1, "b": 1}, {}, [[(1, 1), (1, 1)], [(0, 1), (0, 1)], [(1, 0), (0, 1)]], [0]),
        ({"accuracy": 1, "length": 0}, {}, [[(1, 7), (1, 9)]], [0]),
        ({"accuracy": 1, "rude": -1}, {}, [[(1, 0), (1, 0)], [(1, 1), (1, 1)]], [0]),
        ({"stars": 1}, {"part": "stars"}, [[9, 9], [2, 2]], [0]),
        ({"stars": 1}, {"threshold": 8}, [[8, 9], [7, 9]], [0]),
        ({"cost": 1}, {}, [[-1, -1], [-5, -5]], []),
        ({"cost": 1}, {"threshold": 0}, [[0, 0], [-1, -1], [0, "failed"]], [0]),
    ],
)
def test_which_groups_are_solved(weights, grading, groups, solved):
    made = [Group(row, Segment(np.zeros(1)), "", {}) for row in range(len(groups))]
    for group, values in zip(made, groups, strict=True):
        group.episodes = [episode(weights, parts) for parts in values]
    scores = BestScores(EvalSettings(**grading), weights)
    scores.observe(made)
    assert [group.row for group in made if scores.is_solved(group)] == solved
