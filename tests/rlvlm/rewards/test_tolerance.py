"""`reward.kwargs.accuracy.tolerance`, ChartQA's relaxed accuracy."""

from pathlib import Path

import pytest
import yaml

from rlvlm.rewards import accuracy


def test_the_chartqa_recipe_pays_a_rounded_answer():
    recipe = Path(__file__).parents[3] / "configs/recipe/zoom_tool_qwen3_vl_8b.yaml"
    reward = yaml.safe_load(recipe.read_text()).get("reward", {})
    options = reward.get("kwargs", {}).get("accuracy", {})
    assert accuracy([r"\boxed{1.67}", r"\boxed{1.8}"], [["1.666666667"]] * 2, **options) == [1, 0]


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        (100, ["95", "105", "It is about 103."], ["94.99", "105.01", "-100", "98 or 99", "98-99"]),
        (-20, ["-19", "-21"], ["20", "-18.9"]),
        (0, ["0.0"], ["0.0001", "-0.0001"]),
        ("50%", ["51%", "51", "0.51"], ["53%", "0.51%"]),
        (0.5, ["51%", "0.52"], ["51", "53%"]),
        ("1/3", ["0.34"], ["0.36"]),
        ("20 kg", ["20.5 kg"], ["20.5 g"]),
        ("2019", ["2019"], ["2018", "2020", "2019.5"]),
        (2019.0, ["2019"], ["2020"]),
        ("It peaked in 1850.", ["1850"], ["1851"]),
        ("2019/2020", [], ["2018/2019"]),
        ("2,019", ["2020"], ["2200"]),
        (2019.5, ["2020"], []),
        (1000, ["1040"], []),
        ("10-20", [], ["10-20.1"]),
        ("10:30", [], ["10:31"]),
        ("02134", [], ["02135"]),
    ],
)
def test_a_number_within_the_share_is_right(answer, right, wrong):
    scores = accuracy(right + wrong, [answer] * len(right + wrong), tolerance=0.05)
    assert scores == [1] * len(right) + [0] * len(wrong)


def test_a_nearby_option_is_still_wrong():
    assert accuracy(["100", "101"], ["100"] * 2, [["100", "101"]] * 2, tolerance=0.05) == [1, 0]


@pytest.mark.parametrize("tolerance", [-0.1, 1, 5, "5%", True, float("nan"), [0.05]])
def test_a_bad_tolerance_is_named(tolerance):
    with pytest.raises(ValueError, match=r"reward\.kwargs\.accuracy\.tolerance=.*give 0\.05"):
        accuracy(["1"], [1], tolerance=tolerance)
