"""Cuts a sampled turn into reasoning, content and tool calls. No word of it is left out."""

from typing import Any

from rlvlm.agents.calls import ChatCall, Reply, is_too_deep
from rlvlm.chat.calls import take_calls
from rlvlm.chat.reasoning import MARKS


def before_stop(text: str, stop: tuple[str, ...]) -> str:
    """As in OpenAI's API, a reply doesn't hold the stop string that ended it."""
    return text[: min((text.find(string) for string in stop if string in text), default=None)]


def read_reply(
    text: str, prefix: str, end: str, truncated: bool, call: ChatCall, tokenizer: Any
) -> Reply:
    """The template wrote `prefix` before the turn's `text`, and `end` is its end token."""
    tool_calls: list[dict[str, Any]] = []
    if not truncated and call.most_tool_calls != 0:
        tools = call.template_options["tools"]
        rest, found = take_calls(text, prefix, tools, tokenizer, end, call.most_tool_calls)
        if not is_too_deep(found):
            text, tool_calls = rest, found
    reasoning, content = _split_reasoning(prefix + text)
    return Reply(content.strip() if tool_calls else content, reasoning, tool_calls, truncated)


def _split_reasoning(turn: str) -> tuple[str, str]:
    marks = next((marks for marks in MARKS if turn.lstrip().startswith(marks.opening)), None)
    if not marks:
        return "", turn
    reasoning, _, content = turn.lstrip().removeprefix(marks.opening).partition(marks.closing)
    return reasoning.strip(), content.removeprefix(marks.gap).lstrip()
