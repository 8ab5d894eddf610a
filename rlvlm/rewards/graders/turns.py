"""Separates what a model says from its reasoning and its special tokens, for every reward."""

import re

SPECIAL_TOKEN = re.compile(r"<[|｜][^<>]+[|｜]>|</?(?:[a-z]+_\w+|s|bos|eos|pad|unk|unused\d+)>")
#: What gpt-oss, Gemma 4, Mistral, Kimi and Seed write in place of `<think>` and `</think>`.
OPENING = r"<\|channel\|>analysis<\|message\|>|<\|channel>thought|\[THINK]|◁think▷|<seed:think>"
_CLOSING = r"(?:<\|end\|><\|start\|>assistant)?<\|channel\|>final<\|message\|>"
_CLOSING += r"|<channel\|>|\[/THINK]|◁/think▷|</seed:think>"
# How Qwen and GLM, Gemma 4, Seed and Mistral open a tool call, and how the first three close it.
_CALL = r"<\|?(?:seed:)?tool_call>|\[TOOL_CALLS]"
_CALL_END = r"</(?:seed:)?tool_call>|<tool_call\|>"
# Reasoning is matched first, since it makes no calls. An argument may hold the closing tag.
_REASONING_OR_CALL = re.compile(
    rf"(<think>.*?(?:</think>|\Z))|(?:{_CALL})(?:(?:(?!{_CALL}).)*(?:{_CALL_END})|.*)", re.DOTALL
)


def turns(completions: list[str], prefixes: list[str | None] | None) -> list[str]:
    """The assistant's whole turns, which the chat template or a prefill may have begun."""
    pairs = zip(prefixes or [None] * len(completions), completions, strict=True)
    whole = ((prefix or "") + completion for prefix, completion in pairs)
    return [re.sub(_CLOSING, "</think>", re.sub(OPENING, "<think>", turn)) for turn in whole]


def graded_turns(
    completions: list[str],
    completion_prefix: list[str | None] | None,
    last_turn: list[str] | None,
    last_turn_prefix: list[str | None] | None,
) -> list[str]:
    """What the built-in rewards grade: each completion's last turn, without its tool calls."""
    if last_turn is not None:
        completions, completion_prefix = last_turn, last_turn_prefix
    whole = turns(completions, completion_prefix)
    return [_REASONING_OR_CALL.sub(lambda match: match[1] or "\n", turn) for turn in whole]


def without_special_tokens(text: str) -> str:
    r"""The text with GLM's box marks as `\boxed{...}`, and a space for each other special token."""
    text = text.replace("<|begin_of_box|>", r"\boxed{").replace("<|end_of_box|>", "}")
    return SPECIAL_TOKEN.sub(" ", text)


def reply(turn: str) -> str:
    """The turn without its reasoning, finished or cut off, since reasoning tries out answers."""
    return without_special_tokens(turn.rpartition("</think>")[2].partition("<think>")[0])
