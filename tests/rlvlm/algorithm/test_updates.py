import math

import numpy as np
import pytest
import torch

from rlvlm.algorithm import losses
from rlvlm.algorithm.advantages import ADVANTAGES
from rlvlm.algorithm.parts import try_parts
from rlvlm.algorithm.updates import (
    add_advantages,
    add_loss_weights,
    groups_to_compute,
    learning_rate,
    mini_batches,
)
from rlvlm.batch import collate
from rlvlm.episode import Episode, Group, Segment
from rlvlm.errors import TrainingError, UserError
from rlvlm.settings import ActorSettings
from rlvlm.settings.algorithm import AlgorithmSettings


def scored(rewards, lengths=None, failed=(), **settings):
    groups = [
        Group(0, Segment(np.zeros(1, int), positions=np.zeros((1, 1))), "", {}) for _ in rewards
    ]
    for group, values in zip(groups, rewards, strict=True):
        for reward, length in zip(values, lengths or [2] * len(values), strict=True):
            group.episodes.append(
                Episode([Segment(np.zeros(length, int), "", True)], length == 10, reward)
            )
        for index in failed:
            group.episodes[index].penalty_cause = "a crash"
    return add_advantages(collate(groups), AlgorithmSettings(**settings), max_tokens=10)


@pytest.mark.parametrize("advantage", ADVANTAGES)
@pytest.mark.parametrize("group", [[0.9] * 8, [0.1] * 3, [0.7, math.nan], [math.nan] * 2])
def test_a_constant_group_has_advantages_of_exactly_zero(advantage, group):
    assert scored([group], advantage=advantage)["episode_advantages"].tolist() == [
        [0.0] * len(group)
    ]


@pytest.mark.parametrize(
    ("advantage", "scale"), [("grpo", 1 / (1 + 1e-6)), ("centered", 1), ("rloo", 1.5)]
)
def test_an_unscored_completion_is_left_out_of_statistics_and_loss(advantage, scale):
    batch = scored([[1, math.nan, 2, 3]], [1, 2, 3, 4], advantage=advantage)
    assert batch["episode_advantages"][0].tolist() == pytest.approx(
        [-scale, 0, 0, scale], rel=1e-12
    )
    per_token = np.repeat([-scale, 0, 0, scale], [1, 2, 3, 4])
    assert batch["advantages"].values().tolist() == pytest.approx(per_token)
    assert batch["loss_mask"].values().tolist() == [True, False, False] + [True] * 7


@pytest.mark.parametrize(
    ("aggregation", "weights"),
    [
        ("token_mean", [1 / 5, 1 / 5, 0]),
        ("sequence_mean", [1 / 2, 1 / 8, 0]),
        ("constant", [1 / 20, 1 / 20, 0]),
    ],
)
def test_aggregations_with_a_truncated_completion_masked(aggregation, weights):
    batch = add_loss_weights(scored([[0, 1, 1]], [1, 4, 10], mask_truncated=True), aggregation, 10)
    assert batch["loss_weights"].values().tolist() == pytest.approx(np.repeat(weights, [1, 4, 10]))


def test_the_penalty_grows_linearly_near_the_length_limit():
    batch = scored([[1, 1, 1, 1]], [3, 6, 8, 10], advantage="centered", overlong_share=0.4)
    advantages = batch["episode_advantages"][0]
    assert (advantages - advantages[0]).tolist() == pytest.approx([0, 0, -0.5, -1])


def test_a_failure_does_not_escape_the_length_penalty_by_ending_early():
    batch = scored([[0, 0, 1]], [1, 8, 10], failed=[0], advantage="centered", overlong_share=0.4)
    failure, *answers = batch["episode_advantages"][0].tolist()
    assert failure < min(answers)


@pytest.mark.parametrize(
    ("rewards", "settings", "computed"),
    [
        ([[1, 1], [0, 1]], {}, [False, True]),
        ([[1, 1], [0, 0]], {}, [True, False]),
        ([[1, 1], [0, 1]], {"kl_coef": 0.1}, [True, True]),
        ([[1, 1], [0, 1]], {"entropy_coef": 0.1}, [True, True]),
        ([[1, 1], [0, 1]], {"loss": "mine.py:loss"}, [True, True]),
    ],
)
def test_only_groups_that_can_have_a_gradient_are_computed(rewards, settings, computed):
    settings = AlgorithmSettings(**{"kl_coef": 0} | settings)
    assert groups_to_compute(scored(rewards), settings, settings.loss) == set(
        np.flatnonzero(computed)
    )


@pytest.mark.parametrize("size", [1e150, 1e200, 5e307])
def test_huge_rewards_get_the_right_advantages_or_an_error(size):
    rewards = [[size, math.nan, 2 * size, 3 * size], [3, 2, 1, math.nan]]
    found = scored(rewards)["episode_advantages"].flatten().tolist()
    assert found == pytest.approx([-1, 0, 0, 1, 1, 0, -1, 0], abs=2e-6)
    with pytest.raises(TrainingError, match="non-finite value in float32"):
        scored(rewards, advantage="centered")


def test_each_epoch_of_mini_batches_holds_every_group_once():
    rows = list(mini_batches(5, AlgorithmSettings(mini_batches=2, epochs=2), 0))
    assert [len(part) for part in rows] == [3, 2, 3, 2]
    assert sorted(rows[0] + rows[1]) == sorted(rows[2] + rows[3]) == list(range(5))


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("constant", [0.5, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 2 / 3, 1 / 3]),
        ("cosine", [0.5, 1, 1, 0.75, 0.25]),
    ],
)
def test_learning_rate_schedules(schedule, rates):
    settings = ActorSettings(lr=1.0, warmup_steps=2, lr_schedule=schedule)
    assert [learning_rate(settings, step, 5) for step in range(1, 6)] == pytest.approx(rates)


def test_the_dual_clip_caps_only_negative_advantages():
    log_probs = torch.tensor([[5.0, 2.0], [5.0, 2.0]]).log()
    advantages, mask = torch.tensor([[-1.0], [1.0]]), torch.ones(2, 2, dtype=torch.bool)
    loss, clipped = losses.LOSSES["clip"](
        log_probs, 0 * log_probs, advantages, mask, 0.2, 0.28, 3.0
    )
    torch.testing.assert_close(loss, torch.tensor([[3.0, 2.0], [-1.28, -1.28]]))
    assert clipped.tolist() == [[True, False], [True, True]]


def test_kl_estimators():
    found = [
        losses.kl_estimate(k, torch.tensor(-1.0), torch.tensor(-3.0)) for k in ["k1", "k2", "k3"]
    ]
    assert found == pytest.approx([2, 2, math.exp(-2) + 1])


def test_rollout_weights_cap_tokens_and_drop_sequences():
    log_ratio = torch.tensor([[3.0, 0.5, 9.0], [3.0, 1.0, 9.0], [0.4, 1.0, 9.0]]).log()
    mask = torch.tensor([[True, True, False]] * 3)
    assert losses.rollout_weights("token", log_ratio, mask, 2)[0, :2].tolist() == [2, 0.5]
    by_sequence = losses.rollout_weights("sequence", log_ratio, mask, 2)
    assert by_sequence.flatten().tolist() == pytest.approx([1.5, 0, 0])


def test_a_users_advantage_gets_its_options(tmp_path):
    (tmp_path / "mine.py").write_text("def shifted(rewards, mask, by): return rewards - by")
    batch = scored([[1, 3]], advantage=f"{tmp_path}/mine.py:shifted", kwargs={"by": 2})
    assert batch["episode_advantages"].tolist() == [[-1, 1]]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loss": "ppo"}, "algorithm.loss=ppo is not allowed"),
        ({"loss": "{}:scalar"}, "shaped like the first"),
        ({"advantage": "{}:scalar"}, "raised TypeError"),
        ({"advantage": "{}:absent"}, "It defines: scalar"),
        ({"kwargs": {"tau": 1}}, "algorithm.kwargs has tau"),
    ],
)
def test_a_mistake_in_a_part_is_named_before_the_run(tmp_path, settings, message):
    file = tmp_path / "mine.py"
    file.write_text("def scalar(log_probs, old, advantages, mask): return log_probs.sum()")
    settings = {k: v.format(file) if isinstance(v, str) else v for k, v in settings.items()}
    with pytest.raises(UserError, match=message):
        try_parts(AlgorithmSettings(**settings), has_teacher=False)
