"""The `format` reward: whether a completion is laid out as asked."""

import re
from typing import Any

from rlvlm.rewards.extraction import boxed

_PART = r"((?:(?!</?(?:think|answer)>).)*)"
_LAYOUT = re.compile(rf"<think>{_PART}</think>(?:\s*<answer>{_PART}</answer>|{_PART})", re.DOTALL)


def format(
    completions: list[str], *, pattern: str | None = None, **columns: Any
) -> list[float | None]:
    r"""1 for `<think>...</think>` and then one `<answer>...</answer>` or one `\boxed{...}`.

    `pattern` replaces that with a regular expression for the whole, stripped completion.
    """
    if pattern is not None:
        return [float(bool(re.fullmatch(pattern, c.strip(), re.DOTALL))) for c in completions]
    return [float(_well_formed(completion.strip())) for completion in completions]


def _well_formed(text: str) -> bool:
    match = _LAYOUT.fullmatch(text)
    if not match or not match[1].strip():
        return False
    answers = boxed(match[3]) if match[2] is None else [match[2]]
    return len(answers) == 1 and bool(answers[0].strip())
