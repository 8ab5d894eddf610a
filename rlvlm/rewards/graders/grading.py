"""The `accuracy` reward: whether a completion's final answer is the right one."""

import re
from collections.abc import Mapping
from string import ascii_uppercase
from typing import Any

from rlvlm.rewards.graders import budget
from rlvlm.rewards.graders.comparison import picks, same
from rlvlm.rewards.graders.extraction import announced, label_texts, marked
from rlvlm.rewards.graders.notation import tidy
from rlvlm.rewards.graders.turns import graded_turns, reply

_MAX_CHARACTERS = 4000  # Only this much is read, from the end of an answer.
# Without choices, a label such as "B" or "(B) 40" is still an option, but "E. coli" is not.
_OPTION = re.compile(r"(?!.\. (?:[A-Z]\.|[^\W\d]\S*$))\(?([A-Z]|(?<=\()[a-z])(?:[.):]+(?: (.*))?)?")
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
    if not isinstance(tolerance, int | float) or not 0 <= tolerance < 1:
        setting = f"reward.kwargs.accuracy.tolerance={tolerance!r}"
        raise ValueError(f"{setting} must be at least 0 and below 1. For 5%, give 0.05.")
    scores: list[float | None] = []
    whole = graded_turns(completions, completion_prefix, last_turn, last_turn_prefix)
    for i, (turn, label) in enumerate(zip(whole, answer, strict=True)):
        labels, given = label_texts(label), _final_answers(reply(turn))
        options = _options(choices[i] if choices is not None else None)
        budget.seconds_left.set(budget.SECONDS)
        try:
            is_right = any(_is_right(given, one, options, tolerance) for one in labels)
        except budget.OutOfTime:
            is_right = False
        scores.append(float(is_right) if labels else None)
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
    places = [tidy(place[-_MAX_CHARACTERS:]) for place in marked(text) or [text]]
    return [one for place in places for one in announced(place) or [place]]


def _is_right(given: list[str], label: str, options: dict[str, str], tolerance: float) -> bool:
    expected = tidy(label)
    expected = (announced(expected) or [expected])[-1]
    if not options and (option := _OPTION.fullmatch(expected)):
        options = dict.fromkeys(ascii_uppercase, "") | {option[1].upper(): option[2] or ""}
    if right := picks(expected, options):
        return all(picks(one, options) & right for one in given)
    if options and label in map(str, range(len(options) + 1)):
        raise ValueError(f"the answer {label} is none of its choices; give a letter, not an index")
    tolerance = 0 if _YEAR.search(label) else tolerance
    return all(one and same(one, expected, tolerance) for one in given)
