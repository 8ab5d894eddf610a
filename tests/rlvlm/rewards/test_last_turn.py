"""The built-in rewards grade an episode's last turn, and never the text of a tool call."""

import pytest

from rlvlm.rewards import accuracy, format, iou

BOX = [0, 0, 10, 10]
OPENED = "<think>\n"
ZOOM = '<tool_call>{"name": "zoom", "arguments": {"box": [0, 0, 10, 10]}}</tool_call>'


def episode(*turns, prefix=""):
    return {
        "completions": ["\n".join(turns)],
        "completion_prefix": [prefix],
        "last_turn": [turns[-1]],
        "last_turn_prefix": [prefix],
    }


def test_a_zoom_on_the_target_is_not_an_answer():
    assert iou(**episode(ZOOM, "I see nothing."), answer=[BOX]) == [0]
    assert iou(**episode(ZOOM, "[0, 0, 10, 5]"), answer=[BOX]) == [0.5]


def test_a_later_turn_replaces_an_earlier_answer():
    turns = episode(r"\boxed{5}", r"\boxed{7}")
    assert accuracy(**turns, answer=[7]) + accuracy(**turns, answer=[5]) == [1, 0]
    assert format(**turns, pattern=r"\\boxed\{\d\}") == [1]


def test_a_last_turn_that_is_cut_off_in_its_reasoning_earns_nothing():
    cut = episode("Look.</think>", r"It is \boxed{7}, and", prefix=OPENED)
    assert accuracy(**cut, answer=[7]) + format(**cut) == [0, 0]
    whole = episode("Look.</think>", r"Seven.</think>\boxed{7}", prefix=OPENED)
    assert accuracy(**whole, answer=[7]) + format(**whole) == [1, 1]


def test_an_empty_last_turn_earns_nothing():
    assert accuracy(**episode(r"\boxed{7}", ""), answer=[7]) == [0]


@pytest.mark.parametrize(
    "call",
    [
        "<tool_call>@</tool_call>",
        "<tool_call>@",
        '<tool_call>{"text": "</tool_call> @"}</tool_call>',
        '<tool_call>{"text": "</think> @"}</tool_call>',
        "<tool_call>a</tool_call><tool_call>@",
        "<|tool_call>call:note{@}<tool_call|>",
        "[TOOL_CALLS]note[ARGS]@",
    ],
)
def test_the_text_of_a_call_is_never_graded(call):
    answering = "<think>a</think>" + call.replace("@", r"\boxed{7}")
    assert accuracy([answering], [7]) + format([answering]) == [0, 0]
    assert iou([call.replace("@", str(BOX))], [BOX]) == [0]


def test_text_beside_a_call_is_graded():
    completions = [
        r"<tool_call>\boxed{5}</tool_call>\boxed{7}",
        r"\boxed{7}<tool_call>\boxed{5}",
        r"<think>I need no <tool_call> here.</think>\boxed{7}",
    ]
    assert accuracy(completions, [7] * 3) == [1, 1, 1]


def test_a_pattern_may_ask_for_a_call():
    assert format([ZOOM, "zoom"], pattern="<tool_call>.*</tool_call>") == [1, 0]
