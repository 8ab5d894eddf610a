"""The built-in rewards judge a whole turn: its prefix, its completion and its special tokens."""

import asyncio

import pytest

from rlvlm.rewards import accuracy, format, iou
from rlvlm.rewards.conventions import Caller, RewardRequest

OPENED = "<think>\n"
BOX = [0, 0, 10, 10]


@pytest.mark.parametrize(
    ("prefix", "completion", "right", "well_formed"),
    [
        (OPENED, "Maybe 4.\n</think>\n\n<answer>3</answer>", 1, 1),
        (OPENED, r"It is \boxed{4}?</think> So \boxed{3}.", 1, 1),
        (OPENED, "Counting.</think> There are 3.", 1, 0),
        (OPENED, "<think>a</think><answer>3</answer>", 1, 0),
        (OPENED, "</think><answer>3</answer>", 1, 0),
        (OPENED, "There are 3", 0, 0),
        (OPENED, r"So \boxed{3}. Let me check", 0, 0),
        (OPENED, "<answer>3</answer>", 0, 0),
        (None, r"<think>So \boxed{3}. Let me check", 0, 0),
        (None, r"<think>a</think><think>So \boxed{3}", 0, 0),
        (None, "a</think><answer>3</answer>", 1, 0),
        ("<think>Let me look", "</think><answer>3</answer>", 1, 1),
        ("<think>Let me look", r": \boxed{3}", 0, 0),
        ("<answer>", "3</answer> Those are 2 rows.", 1, 0),
        ("<think>a</think>\\boxed{", "3} and 4 squares", 1, 1),
        ("\\boxed{1", "3}", 0, 0),
        (OPENED, "a</think>Of 5, <|begin_of_box|>3<|end_of_box|> are in 2 rows.", 1, 1),
        (OPENED, "a</think><answer><|begin_of_box|>3<|end_of_box|></answer>", 1, 1),
        (OPENED, "a</think><|begin_of_box|>4<|end_of_box|><|begin_of_box|>3<|end_of_box|>", 0, 0),
        (OPENED, "a</think><answer>3</answer><end_of_utterance>", 1, 1),
        (OPENED, "a</think><answer><|im_start|></answer>", 0, 0),
        (None, "3<|reserved_200001|><unused12><｜end▁of▁sentence｜>", 1, 0),
    ],
)
def test_accuracy_and_format(prefix, completion, right, well_formed):
    assert accuracy([completion], [3], completion_prefix=[prefix]) == [right]
    assert format([completion], completion_prefix=[prefix]) == [well_formed]


def test_special_tokens_are_not_words():
    completions = ["red<end_of_utterance>", "<|object_ref_start|>red<|object_ref_end|>"]
    assert accuracy(completions, ["red"] * 2) == [1, 1]


def test_a_pattern_matches_with_or_without_the_prefix_and_special_tokens():
    completions = ["a</think>3", "a</think>3<end_of_utterance>", "a</think>three"]
    for pattern in (r"\w</think>\d", r"<think>\s\w</think>\d"):
        assert format(completions, [OPENED] * 3, pattern=pattern) == [1, 1, 0]
    assert format(["<|box_start|>1", "1"], pattern=r"<\|box_start\|>\d") == [1, 0]


@pytest.mark.parametrize(
    ("prefix", "completion", "expected"),
    [
        (OPENED, "[1, 1, 2, 2]</think>[0, 0, 10, 10]", 1),
        (OPENED, "Perhaps [0, 0, 10, 10]", 0),
        (OPENED, "<answer>[0, 0, 10, 10]</answer>", 0),
        ("<answer>[0, 0,", " 10, 5]</answer>", 0.5),
        (
            None,
            "<|object_ref_start|>car 2<|object_ref_end|><|box_start|>(0,0),(10,5)<|box_end|>",
            0.5,
        ),
        (None, "Not [1, 1, 2, 2] but <|begin_of_box|>[[0,0,10,10]]<|end_of_box|>", 1),
    ],
)
def test_iou(prefix, completion, expected):
    assert iou([completion], [BOX], completion_prefix=[prefix]) == [expected]


@pytest.mark.parametrize(
    ("reward", "answer", "completion"),
    [(accuracy, 3, "3"), (iou, BOX, str(BOX)), (format, 3, r"<think>a</think>\boxed{3}")],
)
def test_the_prefix_reaches_each_reward_as_a_column(reward, answer, completion):
    loop = asyncio.new_event_loop()
    scores = [
        Caller(reward, {}).call("native", RewardRequest(0, "", [completion], [[1]], columns), loop)[
            0
        ][0]
        for columns in ({"answer": answer}, {"answer": answer, "completion_prefix": OPENED})
    ]
    loop.close()
    assert scores == [1, 0]


@pytest.mark.parametrize(
    ("opening", "closing"),
    [
        ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
        ("<|channel>thought\n", "<channel|>"),
        ("[THINK]", "[/THINK]"),
        ("◁think▷", "◁/think▷"),
    ],
)
def test_other_families_marks_for_reasoning(opening, closing):
    texts = [rf"{opening}Maybe \boxed{{4}}", rf"{opening}\boxed{{5}}{closing}\boxed{{4}}"]
    assert accuracy(texts, [4, 4]) == format(texts) == [0, 1]
