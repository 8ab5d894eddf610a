"""The `anls` reward: DocVQA's average normalised Levenshtein similarity."""

import re
from typing import Any

from rlvlm.rewards.graders.extraction import announced, label_texts, marked
from rlvlm.rewards.graders.turns import graded_turns, reply

_THRESHOLD = 0.5


def anls(
    completions: list[str],
    answer: list[Any],
    completion_prefix: list[str | None] | None = None,
    last_turn: list[str] | None = None,
    last_turn_prefix: list[str | None] | None = None,
    **columns: Any,
) -> list[float | None]:
    """1 minus the edit distance over the longer text's length, or 0 once that share reaches 0.5.

    Case and spacing are ignored. The nearest of a list of answers counts, and a row with none gets
    None. A completion that gives several answers earns the score of its worst.
    """
    scores: list[float | None] = []
    whole = graded_turns(completions, completion_prefix, last_turn, last_turn_prefix)
    for turn, label in zip(whole, answer, strict=True):
        if not (labels := [_normalised(text) for text in label_texts(label)]):
            scores.append(None)
            continue
        text = reply(turn)
        # The full stop of "The answer is Paris." belongs to the sentence.
        given = (
            marked(text) or [one.removesuffix(".").strip('"') for one in announced(text)] or [text]
        )
        scores.append(min(_nearest(_normalised(one), labels) for one in given))
    return scores


def _normalised(text: str) -> str:
    """Without the LaTeX and Markdown that a model puts around text, as in `\\text{5\\%}`."""
    text = re.sub(r"\\(?:text[a-z]*|mathrm)\{([^{}]*)\}", r"\1", text)
    text = re.sub(r"\\(?=[ %$&#_])|\*\*", "", text)
    return " ".join(text.lower().split())


def _nearest(given: str, labels: list[str]) -> float:
    best = 0.0
    for label in labels:
        longer = max(len(given), len(label))
        # The distance is at least the difference in length, so a long reply costs no time.
        if abs(len(given) - len(label)) < longer * _THRESHOLD:
            share = _edit_distance(given, label) / longer
            if share < _THRESHOLD:
                best = max(best, 1 - share)
    return best


def _edit_distance(a: str, b: str) -> int:
    previous = list(range(len(b) + 1))
    for i, left in enumerate(a, 1):
        row = [i]
        for j, right in enumerate(b, 1):
            row.append(min(previous[j] + 1, row[-1] + 1, previous[j - 1] + (left != right)))
        previous = row
    return previous[-1]
