"""Separates what a model says from its reasoning and its special tokens, for every reward."""

import re

SPECIAL_TOKEN = re.compile(r"<[|｜][^<>]+[|｜]>|</?(?:[a-z]+_\w+|s|bos|eos|pad|unk|unused\d+)>")
#: What gpt-oss, Gemma 4, Mistral, Kimi and Seed write in place of `<think>` and `</think>`.
OPENING = r"<\|channel\|>analysis<\|message\|>|<\|channel>thought|\[THINK]|◁think▷|<seed:think>"
_CLOSING = r"(?:<\|end\|><\|start\|>assistant)?<\|channel\|>final<\|message\|>"
_CLOSING += r"|<channel\|>|\[/THINK]|◁/think▷|</seed:think>"


def turns(completions: list[str], prefixes: list[str | None] | None) -> list[str]:
    """The assistant's whole turns, which the chat template or a prefill may have begun."""
    pairs = zip(prefixes or [None] * len(completions), completions, strict=True)
    whole = ((prefix or "") + completion for prefix, completion in pairs)
    return [re.sub(_CLOSING, "</think>", re.sub(OPENING, "<think>", turn)) for turn in whole]


def without_special_tokens(text: str) -> str:
    r"""The text with GLM's box marks as `\boxed{...}`, and a space for each other special token."""
    text = text.replace("<|begin_of_box|>", r"\boxed{").replace("<|end_of_box|>", "}")
    return SPECIAL_TOKEN.sub(" ", text)


def reply(turn: str) -> str:
    """The turn without its reasoning, finished or cut off, since reasoning tries out answers."""
    return without_special_tokens(turn.rpartition("</think>")[2].partition("<think>")[0])
