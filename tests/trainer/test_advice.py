import pytest

from rlvlm.settings import Settings
from rlvlm.trainer.logs.advice import Advisor

HEALTHY = {"groups/constant": 0.3, "length/truncated": 0.1, "entropy": 1, "mismatch/mean_abs": 0.02}


def warnings(steps):
    advisor = Advisor(Settings())
    lines = [{"step": 0}, *({"step": i} | HEALTHY | own for i, own in enumerate(steps, 1))]
    return [text for line in lines for text in advisor.observe(line)]


@pytest.mark.parametrize(
    ("trouble", "setting"),
    [
        ({"groups/constant": 0.95}, "rollout.n"),
        ({"length/truncated": 0.8}, "rollout.max_tokens"),
        ({"entropy": 0.05}, "algorithm.entropy_coef"),
        ({"mismatch/mean_abs": 0.1}, "actor.lr"),
    ],
)
def test_lasting_trouble_is_said_once_with_its_setting_and_one_odd_step_is_not(trouble, setting):
    (text,) = warnings([{}] * 5 + [trouble] * 20)
    assert setting in text
    assert warnings([{}] * 5 + [trouble] + [{}] * 20) == []
