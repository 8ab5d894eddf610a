"""The arguments that a tool gets from a call, and the text that is left without the calls."""

from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal

import pytest
from transformers.utils import get_json_schema
from trl import chat_template_utils as published

from rlvlm.chat import calls
from rlvlm.chat.calls import ToolCall, read_calls
from tests.episodes import call

REFUSED = object()


def tool_taking(hint):
    def find(x):
        """Finds.

        Args:
            x: What to find.
        """

    find.__annotations__["x"] = hint
    return [get_json_schema(find)]


def xml(text):
    parameter = f"<parameter=x>\n{text}\n</parameter>"
    return f"<tool_call>\n<function=find>\n{parameter}\n</function>\n</tool_call>"


def glm(text):
    return f"<tool_call>find\n<arg_key>x</arg_key>\n<arg_value>{text}</arg_value>\n</tool_call>"


def describing(response_template):
    return SimpleNamespace(response_template=response_template)


BARE_VALUES = [
    (int | None, "None", None),
    (str | None, "None", None),
    (str | None, "null", None),
    (str | None, "none", "none"),
    (str, "None", "None"),
    (str, '"quoted"', '"quoted"'),
    (bool, "FALSE", False),
    (bool, "1", True),
    (bool, "maybe", REFUSED),
    (bool | str, "1", "1"),
    (list[str], "['a']", ["a"]),
    (list[str], "a", REFUSED),
    (list[int], '["1", 2]', [1, 2]),
    (list[int], "[1.5]", REFUSED),
    (list[list[bool | None]], "[[True, None], []]", [[True, None], []]),
    (tuple[int, str], "(1, 'a')", [1, "a"]),
    (tuple[int, str], "[1]", REFUSED),
    (dict[str, bool], "{'a': False}", {"a": False}),
    (str | int, "1.10", "1.10"),
    (str | int, "007", "007"),
    (str | int, "7", 7),
    (str | float, "1.10", "1.10"),
    (str | list[str], "['a']", ["a"]),
    (str | list[str], "[1]", "[1]"),
    (int, "007", 7),
    (int, "2.0", 2),
    (int, "2.5", REFUSED),
    (int, "True", REFUSED),
    (int, "None", REFUSED),
    (float, "1.10", 1.1),
    (float, "NaN", REFUSED),
    (Literal["1", "None"] | None, "None", "None"),
    (Literal["a", 1], "1", 1),
    (Literal["a", "b"], "c", REFUSED),
    (Path, "a.txt", "a.txt"),
    (Any, "[1]", [1]),
    (Any, "so", "so"),
]


@pytest.mark.parametrize(
    ("written", "tokenizer"),
    [
        (xml, None),
        (xml, describing(published.qwen3_5_template)),
        (glm, describing(published.glm4moe_template)),
    ],
    ids=["qwen3_5", "qwen3_5 described", "glm described"],
)
def test_bare_arguments_follow_the_schema_or_the_model_is_told(written, tokenizer):
    for hint, text, expected in BARE_VALUES:
        (found,) = read_calls(written(text), "", tool_taking(hint), tokenizer)
        if expected is REFUSED:
            assert f"the argument x is {text!r}" in str(found.error), (hint, text)
        else:
            assert repr(found) == repr(ToolCall("find", {"x": expected})), (hint, text)


@pytest.mark.parametrize(
    ("hint", "given", "expected"),
    [
        (bool, "false", False),
        (list[int], "[1, 2]", [1, 2]),
        (list[bool], ["False"], [False]),
        (str | int, "7", "7"),
        (list[int], [1.5], [1.5]),
    ],
)
def test_in_json_only_text_in_the_place_of_another_type_is_read_again(hint, given, expected):
    (found,) = read_calls(call("find", x=given), "", tool_taking(hint), None)
    assert repr(found.arguments) == repr({"x": expected})


@pytest.mark.parametrize("text", ["  indented\n", "[THINK]a[/THINK]", "</tool_call>"])
def test_a_text_argument_arrives_as_it_was_written(text):
    for written in (xml(text), call("find", x=text)):
        assert read_calls(written, "", tool_taking(str), None) == [ToolCall("find", {"x": text})]


@pytest.mark.parametrize("body", ['{"x": 1}', "<parameter=x>1</parameter>" * 2])
def test_no_argument_is_silently_lost(body):
    text = f"<tool_call><function=find>{body}</function></tool_call>"
    assert "malformed" in str(read_calls(text, "", tool_taking(int), None)[0].error)


@pytest.mark.parametrize("given", ['"args": {"x": 1}', '"x": 1'])
def test_arguments_under_another_key_are_an_error_and_no_call_without_them(given):
    text = f'<tool_call>{{"name": "find", {given}}}</tool_call>'
    assert '"arguments"' in str(read_calls(text, "", tool_taking(int), None)[0].error)


def test_reasoning_after_a_call_makes_no_calls():
    text = call("find", x=1) + "<think>" + call("find", x=2) + "</think>"
    assert read_calls(text, "", tool_taking(int), None) == [ToolCall("find", {"x": 1})]


CALL, GEMMA = call("find", x="</tool_call><think>"), '<|tool_call>call:find{x:<|"|>7<|"|>}'


@pytest.mark.parametrize(
    ("form", "prefix", "text", "expected"),
    [
        (None, "", " No call. ", " No call. "),
        (None, "", f"A {CALL} B\n{xml(7)}C", "A  B\nC"),
        (None, "", "A<tool_call>{7</tool_call>B", "AB"),
        (None, "", 'A<tool_call>{"name": "find", "arguments": {"x": [1, 2', "A"),
        (None, "", "A" + xml(7)[:-20], "A"),
        (None, "<think>", f"{xml(7)}</think>{CALL}B", f"{xml(7)}</think>B"),
        (None, "", f"[THINK]a[/THINK]{CALL}", "[THINK]a[/THINK]"),
        (None, "So <tool_call>", CALL.removeprefix("<tool_call>") + "B", "B"),
        ("qwen3", "", f"A\n{CALL}\nB", "A\n\nB"),
        ("glm4moe", "", f"A {glm(7)} B", "A  B"),
        ("gemma4", "<|channel>thought\n", f"a<channel|>{GEMMA}<tool_call|> B", "a<channel|> B"),
        ("gemma4", "", f"A{GEMMA[:-6]}", "A"),
        ("llama3", "", '{"name": "find", "parameters": {"x": "7"}}', ""),
    ],
    ids=range(13),
)
def test_without_its_calls_a_turn_is_as_written(form, prefix, text, expected):
    tokenizer = form and describing(getattr(published, f"{form}_template"))
    end = "<|eot_id|>" if form == "llama3" else ""
    assert calls.without_calls(text, prefix, tool_taking(str), tokenizer, end) == expected
    assert calls.without_calls(text, prefix, [], tokenizer, end) == text
