"""The `accuracy` reward: whether a completion's final answer is the right one."""

import math
import re
from collections.abc import Mapping
from decimal import Decimal
from string import ascii_uppercase
from typing import Any

from rlvlm.rewards import budget, prose
from rlvlm.rewards.extraction import announced, marked
from rlvlm.rewards.notation import tidy
from rlvlm.rewards.turns import reply, turns
from rlvlm.rewards.values import FILLER, VALUE, Value, read, same_value

_MAX_CHARACTERS = 4000  # Only this much is read, from the ends of the answers.
_MAX_ANSWERS = 8  # A completion with more different answers than this is guessing.
# 007 and 02134 are codes, but 042 is a number, padded as AIME's answers are.
_NAME_OR_CODE = re.compile(r"00\d*|0\d{3,}|[A-Z][a-zA-Z]*-?\d\w*|\d+(?:[DKG]|st|nd|rd|th)")
_OPTION = re.compile(r"\(?([A-Z]|(?<=\()[a-z](?=\)))(?:[.):]\.?(?: (.*))?)?", re.DOTALL)


def accuracy(
    completions: list[str],
    answer: list[Any],
    choices: list[Any] | None = None,
    completion_prefix: list[str | None] | None = None,
    **columns: Any,
) -> list[float | None]:
    """1 for the right final answer and 0 for a wrong, missing or hedged one.

    A row with no answer gets None. An answer that is a list of strings accepts any of them.
    """
    scores: list[float | None] = []
    whole = turns(completions, completion_prefix)
    for i, (turn, label) in enumerate(zip(whole, answer, strict=True)):
        accepted = _accepted(label)
        options = _options(choices[i] if choices is not None else None)
        scores.append(float(_is_right(turn, accepted, options)) if accepted else None)
    return scores


def _accepted(label: Any) -> list[str]:
    """The final answers in a label, which may be a whole worked solution."""
    label = label.tolist() if hasattr(label, "tolist") else label
    if label is None or (isinstance(label, float) and math.isnan(label)):
        return []
    if isinstance(label, Mapping):
        raise TypeError(f"accuracy can't grade against {label!r:.80}; write a function for it")
    if isinstance(label, list | tuple) and (
        len(label) < 2 or all(isinstance(x, str) for x in label)
    ):
        return [text for one in label for text in _accepted(one)]
    if isinstance(label, float):  # The rounding noise in 0.1 + 0.2 is not part of the answer.
        noisy = math.isclose(label, round(label, 12), rel_tol=1e-15)
        label = f"{Decimal(repr(round(label, 12) if noisy else label)):f}"
    text = reply(str(label)).strip() or str(label)
    text = tidy((marked(text) or [text])[-1])
    text = (announced(text) or [text])[-1]
    return [text] if text else []


def _options(choices: Any) -> dict[str, str]:
    choices = choices.tolist() if hasattr(choices, "tolist") else choices
    if isinstance(choices, Mapping):
        return {str(key).upper(): tidy(str(text)) for key, text in choices.items()}
    if not isinstance(choices, list | tuple):
        return {}
    texts = dict(zip(ascii_uppercase, map(str, choices), strict=False))
    bare = {key: re.sub(rf"^\(?{key}[.):] ", "", text) for key, text in texts.items()}
    lettered = all(bare[key] != texts[key] for key in texts)  # Unlike the C in "C. elegans".
    return {key: tidy(text) for key, text in (bare if lettered else texts).items()}


def _is_right(turn: str, accepted: list[str], options: dict[str, str]) -> bool:
    text = re.sub(r"[^\S\n]+", " ", reply(turn))
    places = (marked(text) or [text])[: _MAX_ANSWERS + 1]
    share = _MAX_CHARACTERS // len(places)
    places = [tidy(place[-share:])[-share:] for place in places]  # Tidying may lengthen a text.
    given = [one for place in places for one in _statements(place, accepted[0])]
    budget.seconds_left.set(budget.SECONDS)
    try:
        return len(given) <= _MAX_ANSWERS and any(
            all(_agrees(one, expected, options) for one in given) for expected in accepted
        )
    except budget.OutOfTime:
        return False


def _statements(text: str, expected: str) -> list[str]:
    """The announced answers, or else the text. "Answer: let me count." announces no number."""
    needs_candidate = prose.has_candidate(expected.lower())
    found = [one for one in announced(text) if not needs_candidate or prose.has_candidate(one)]
    return found or [text]


def _agrees(given: str, expected: str, options: dict[str, str]) -> bool:
    letter, wanted = _choice(expected, options)
    if not letter:
        return _same(given, expected)
    picked = {key for key in prose.letters(given) if key in options or not options}
    if not picked or (len(given) > 1 and given.rstrip(".") in options.values()):
        return bool(wanted) and _same(given, wanted)
    # A few words after the letter must be that option's text, and more are an explanation.
    text = (match[2] or "") if (match := _OPTION.fullmatch(given)) else ""
    copies = 0 < len(text.split()) <= max(3, len(wanted.split())) or text in options.values()
    return picked == {letter} and not (wanted and copies and not _same(text, wanted))


def _choice(expected: str, options: dict[str, str]) -> tuple[str, str]:
    """The letter and the text of the option that a label names, as far as they are known."""
    if expected.upper() in options:
        return expected.upper(), options[expected.upper()]
    if (match := _OPTION.fullmatch(expected)) and expected not in options.values():
        letter, text = match[1].upper(), match[2] or ""
        # Only `choices` can show that "E. coli" is an option, and not a name with an initial.
        has_initial = re.fullmatch(r".\. (?:[A-Z]\..*|[^\W\d]\S*)", expected)
        if not has_initial or text == options.get(letter):
            return letter, options.get(letter, text)
    exact_first = sorted(options.items(), key=lambda option: option[1] != expected)
    return next((option for option in exact_first if _same(option[1], expected)), ("", ""))


def _same(given: str, expected: str) -> bool:
    if given.rstrip(".") == expected.rstrip("."):
        return True
    # Against "No, there are 3.", a bare "No" is right, but other words must be the label's.
    verdict = re.fullmatch(r"(?i)(yes|no|true|false)(?:[.!]?|[.,!] (\D.* .*))", expected)
    if verdict and (not verdict[2] or " " not in given):
        return prose.verdicts(given) == prose.verdicts(verdict[1])
    if wanted := _expected_value(expected, given):
        found = prose.stated_values(given)
        return bool(found) and all(same_value(value, wanted) for value in found)
    return prose.words(expected) in prose.phrases(given)


def _expected_value(expected: str, given: str) -> Value | None:
    """The value in "x = 7", "7 cm" or "7 apples", but not in "007", "H2O", "3D" or "7 Samurai"."""
    if match := VALUE.fullmatch(expected.rstrip(".")):
        is_name = _NAME_OR_CODE.fullmatch(match[1])
        is_counted = re.fullmatch(r"(?: [a-z]+s| inch| min| rad| ?[一-鿿]+)?", match[2] or "")
        return read(match) if is_counted and not is_name else None
    is_sentence = len(expected.split()) >= 4 and expected.endswith(".")
    stated = prose.stated_values(expected) if is_sentence else []
    if len({value.formula for value in stated}) != 1:
        return None
    # A sentence's value is enough by itself, but any other words must include the sentence's.
    needed = set(re.findall(r"[^\W\d]{3,}", re.sub(FILLER, "", expected.casefold())))
    enough = VALUE.fullmatch(given.rstrip(".")) or needed <= set(prose.words(given).split())
    return stated[0] if enough else None
