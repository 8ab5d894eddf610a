"""The `accuracy` reward: whether a completion's final answer is the right one."""

import re
from collections.abc import Mapping
from string import ascii_uppercase
from typing import Any

from rlvlm.rewards import budget
from rlvlm.rewards.comparison import implied_options, picks, same
from rlvlm.rewards.extraction import announced, label_texts, marked
from rlvlm.rewards.notation import tidy
from rlvlm.rewards.turns import graded_turns, reply

_MAX_CHARACTERS = 4000  # Only this much is read, from the ends of the answers.
_MAX_ANSWERS = 8  # A completion with more different answers than this is guessing.
_YEAR = re.compile(r"(?<![\d.$])(?:1(?!000)\d|2[01])\d\d(?:\.0)?(?!\.?\d)")


def accuracy(
    completions: list[str],
    answer: list[Any],
    choices: list[Any] | None = None,
    completion_prefix: list[str | None] | None = None,
    last_turn: list[str] | None = None,
    last_turn_prefix: list[str | None] | None = None,
    *,
    tolerance: float = 0,
    **columns: Any,
) -> list[float | None]:
    """1 for the right final answer and 0 for a wrong, missing or hedged one.

    A row with no answer gets None. An answer that is a list of strings accepts any of them. With
    `tolerance`, a number within that share of the answer is right, unless the answer is a year.
    """
    if type(tolerance) is bool or not isinstance(tolerance, int | float) or not 0 <= tolerance < 1:
        raise ValueError(
            f"reward.kwargs.accuracy.tolerance={tolerance!r} is not allowed: it must be a share of "
            "the answer, at least 0 and below 1. For 5%, give 0.05."
        )
    scores: list[float | None] = []
    whole = graded_turns(completions, completion_prefix, last_turn, last_turn_prefix)
    for i, (turn, label) in enumerate(zip(whole, answer, strict=True)):
        if not (labels := label_texts(label)):
            scores.append(None)
            continue
        given = _final_answers(reply(turn))
        options = _options(choices[i] if choices is not None else None)
        budget.seconds_left.set(budget.SECONDS)
        try:
            scores.append(float(any(_is_right(given, one, options, tolerance) for one in labels)))
        except budget.OutOfTime:
            scores.append(0.0)
    return scores


def _options(choices: Any) -> dict[str, str]:
    """Each option's text by its letter."""
    choices = choices.tolist() if hasattr(choices, "tolist") else choices
    if isinstance(choices, Mapping):
        return {str(key).upper(): tidy(str(text)) for key, text in choices.items()}
    if not isinstance(choices, list | tuple):
        return {}
    texts = dict(zip(ascii_uppercase, map(str, choices), strict=False))
    bare = {key: re.sub(rf"^\(?{key}[.):] ", "", text) for key, text in texts.items()}
    lettered = all(bare[key] != texts[key] for key in texts)  # Unlike the C in "C. elegans".
    return {key: tidy(text) for key, text in (bare if lettered else texts).items()}


def _final_answers(text: str) -> list[str]:
    """The marked answers, or else the announced ones, or else the whole text. All are tidied."""
    text = re.sub(r"[^\S\n]+", " ", text)
    places = (marked(text) or [text])[: _MAX_ANSWERS + 1]
    share = _MAX_CHARACTERS // len(places)
    places = [tidy(place[-share:])[-share:] for place in places]  # Tidying may lengthen a text.
    return [one for place in places for one in announced(place) or [place]]


def _is_right(given: list[str], label: str, options: dict[str, str], tolerance: float) -> bool:
    if len(given) > _MAX_ANSWERS or not all(given):
        return False
    expected = tidy(label)
    expected = (announced(expected) or [expected])[-1]
    options = options or implied_options(expected)
    if right := picks(expected, options):
        return all(picks(one, options) & right for one in given)
    if _YEAR.search(label):
        tolerance = 0
    return all(same(one, expected, tolerance) for one in given)
