"""Separates what a model says from its reasoning and its special tokens, for every reward."""

import re

SPECIAL_TOKEN = re.compile(r"<[|｜][^<>]+[|｜]>|</?(?:[a-z]+_\w+|s|bos|eos|pad|unk|unused\d+)>")


def turns(completions: list[str], prefixes: list[str | None] | None) -> list[str]:
    """The assistant's whole turns, which the chat template or a prefill may have begun."""
    pairs = zip(prefixes or [None] * len(completions), completions, strict=True)
    return [(prefix or "") + completion for prefix, completion in pairs]


def without_special_tokens(text: str) -> str:
    r"""The text with GLM's box marks as `\boxed{...}`, and a space for each other special token."""
    text = text.replace("<|begin_of_box|>", r"\boxed{").replace("<|end_of_box|>", "}")
    return SPECIAL_TOKEN.sub(" ", text)


def reply(turn: str) -> str:
    """The turn without its reasoning, finished or cut off, since reasoning tries out answers."""
    return without_special_tokens(turn.rpartition("</think>")[2].partition("<think>")[0])
