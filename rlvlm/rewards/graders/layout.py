"""The `format` reward: whether a completion is laid out as asked."""

import re
from typing import Any

from rlvlm.rewards.graders.extraction import boxed
from rlvlm.rewards.graders.turns import SPECIAL_TOKEN, graded_turns, turns, without_special_tokens

_PART = r"((?:(?!</?(?:think|answer)>).)*)"
_LAYOUT = re.compile(rf"<think>{_PART}</think>(?:\s*<answer>{_PART}</answer>|{_PART})", re.DOTALL)


def format(
    completions: list[str],
    completion_prefix: list[str | None] | None = None,
    last_turn: list[str] | None = None,
    last_turn_prefix: list[str | None] | None = None,
    *,
    pattern: str | None = None,
    **columns: Any,
) -> list[float | None]:
    r"""1 for `<think>...</think>` and then one `<answer>...</answer>` or one `\boxed{...}`.

    `pattern` replaces that with a regular expression for the whole, stripped completion, which
    may match with or without the completion's prefix. Of an episode, only the last turn counts.
    """
    if pattern is None:
        whole = graded_turns(completions, completion_prefix, last_turn, last_turn_prefix)
        return [float(_well_formed(without_special_tokens(turn).strip())) for turn in whole]
    if last_turn is not None:
        completions, completion_prefix = last_turn, last_turn_prefix
    whole = turns(completions, completion_prefix)
    return [
        float(_matches(pattern, completion) or _matches(pattern, turn))
        for completion, turn in zip(completions, whole, strict=True)
    ]


def _matches(pattern: str, text: str) -> bool:
    """A pattern may spell out the text's special tokens, or leave them all out."""
    forms = (text, SPECIAL_TOKEN.sub("", text))
    return any(re.fullmatch(pattern, form.strip(), re.DOTALL) for form in forms)


def _well_formed(text: str) -> bool:
    match = _LAYOUT.fullmatch(text)
    if not match or not match[1].strip():
        return False
    answers = [match[2]] if match[3] is None else [match[3][a:b] for a, b in boxed(match[3])]
    return len(answers) == 1 and bool(answers[0].strip())
