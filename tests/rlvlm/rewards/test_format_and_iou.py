import pytest

from rlvlm.rewards import format, iou


def test_format_wants_reasoning_and_then_one_answer():
    right = [
        "<think>a\nb</think>\n<answer>3</answer>\n",
        r"<think>a</think> So \boxed{\frac{1}{2}}.",
    ]
    wrong = [
        "3",
        "<answer>3</answer>",
        "<think>a</think> 3",
        "<think></think><answer>3</answer>",
        "<think>a</think><answer> </answer>",
        "<think>a</think><answer>3</answer><answer>4</answer>",
        "<think>a</think><answer>3</answer> or 4",
        r"<think>a</think>\boxed{3}\boxed{4}",
    ]
    assert format(right + wrong) == [1.0] * len(right) + [0.0] * len(wrong)


def test_format_takes_a_pattern():
    assert format([" 3\n", "3 cats"], pattern=r"\d+") == [1.0, 0.0]


@pytest.mark.parametrize(
    ("completion", "expected"),
    [
        ("[0, 0, 10, 10]", 1),
        ("The box is 0, 0, 10, 10.", 1),
        ("Box: 0, 0, 10, 10", 1),
        ("[5, 0, 15.0, 10]", 1 / 3),
        ('[{"bbox_2d": [\n  0,\n  0,\n  10,\n  5\n], "label": "cat"}]', 0.5),
        ("<|box_start|>(0,0),(10,5)<|box_end|>", 0.5),
        ("<think>[1, 1, 2, 2]</think><answer>[0, 0, 10, 10]</answer>", 1),
        ("[20, 20, 30, 30]", 0),
        ("[10, 10, 0, 0]", 0),
        ("[0, 0, 10, 10] or [0, 0, 5, 5]", 0),
        ("[0, 0, 10, 10, 4]", 0),
        ("[4, 0, 0, 10, 10]", 0),
        ("no box", 0),
    ],
)
def test_iou(completion, expected):
    assert (
        iou([completion] * 2, [[0, 0, 10, 10], "[0, 0, 10, 10]"]) == [pytest.approx(expected)] * 2
    )


@pytest.mark.parametrize(
    ("space", "box"),
    [
        ("image", "[100, 50, 200, 100]"),
        ("model", "[56, 14, 112, 28]"),
        ("unit", "[0.25, 0.25, 0.5, 0.5]"),
        ("thousand", "[250, 250, 500, 500]"),
    ],
)
def test_iou_on_an_image_that_the_processor_resizes(space, box):
    sizes = {"image_sizes": [[(400, 200)]], "model_image_sizes": [[(224, 56)]]}
    assert iou([box], [[100, 50, 200, 100]], **sizes, completion_space=space) == [1.0]


def test_iou_threshold_and_missing_answer():
    completions = ["[0, 0, 10, 5]", "[0, 0, 10, 4]", "[0, 0, 1, 1]"]
    assert iou(completions, [[0, 0, 10, 10]] * 2 + [None], threshold=0.5) == [1.0, 0.0, None]


def test_iou_refuses_what_it_cannot_score():
    with pytest.raises(ValueError, match="not one box"):
        iou(["[0, 0, 1, 1]"], ["cat"])
    with pytest.raises(ValueError, match="no image"):
        iou(["[0, 0, 1, 1]"], [[0, 0, 1, 1]], completion_space="model")
    with pytest.raises(ValueError, match="can't take its images whole"):
        iou(["[0, 0, 1, 1]"], [[0, 0, 1, 1]], image_sizes=[[(9, 9)]], completion_space="model")
    with pytest.raises(ValueError, match="'pixels' should be"):
        iou(["[0, 0, 1, 1]"], [[0, 0, 1, 1]], answer_space="pixels")
