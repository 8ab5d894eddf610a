"""The `accuracy` reward: whether a completion's final answer is the right one."""

import math
import re
from collections.abc import Mapping
from decimal import Decimal
from string import ascii_uppercase
from typing import Any

from rlvlm.rewards import maths, prose
from rlvlm.rewards.extraction import announced, marked, sentences, without_reasoning
from rlvlm.rewards.values import Value, tidy, values, with_digits

_MAX_CHARACTERS = 4000  # Only this much of the end of a long answer is read.
_MAX_ANSWERS = 20  # A completion with more answers than this is guessing, and scores 0.
_OPTION = re.compile(r"\(?([A-Z])(?:[.):](?: .*)?)?|\(([a-z])\)", re.DOTALL)
# Times, dates, ranges and phone numbers are compared as text, not evaluated as arithmetic.
_TIME_OR_DATE = re.compile(r"\d+(?::\d\d)+|\d+(?:-\d+)+|\d+/\d+/\d+")


def accuracy(
    completions: list[str], answer: list[Any], choices: list[Any] | None = None, **columns: Any
) -> list[float | None]:
    """1 for the right final answer and 0 for a wrong, missing or hedged one.

    A row with no answer gets None. An answer that is a list of strings accepts any of them.
    """
    scores: list[float | None] = []
    for i, (completion, label) in enumerate(zip(completions, answer, strict=True)):
        accepted = _accepted(label)
        options = _options(choices[i] if choices is not None else None)
        right = any(_is_right(completion, expected, options) for expected in accepted)
        scores.append(float(right) if accepted else None)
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
    text = f"{Decimal(repr(label)):f}" if isinstance(label, float) else str(label)
    text = tidy((marked(text) or [text.rpartition("</think>")[2]])[-1])
    text = (announced(text) or [text])[-1]
    return [text] if text else []


def _options(choices: Any) -> dict[str, str]:
    choices = choices.tolist() if hasattr(choices, "tolist") else choices
    if isinstance(choices, Mapping):
        return {str(key).upper(): tidy(str(text)) for key, text in choices.items()}
    if not isinstance(choices, list | tuple):
        return {}
    return {
        letter: tidy(re.sub(rf"^\(?{letter}[.):] ", "", str(text)))
        for letter, text in zip(ascii_uppercase, choices, strict=False)
    }


def _is_right(completion: str, expected: str, options: dict[str, str]) -> bool:
    text = without_reasoning(completion)
    places = list(dict.fromkeys(marked(text))) or [text]
    if len(places) > _MAX_ANSWERS:
        return False
    for place in places:
        place = tidy(place[-_MAX_CHARACTERS:])
        statements = list(dict.fromkeys(announced(place)))
        # Ignore a statement with no candidate, such as "Answer: let me count." before "Answer: 4".
        statements = [s for s in statements if _has_candidate(s)] or statements[-1:]
        if len(statements) == 1 and not _has_candidate(statements[0]) and _has_candidate(expected):
            statements = []
        if len(statements) > _MAX_ANSWERS:
            return False
        if not all(_agrees(given, expected, options) for given in statements or [place]):
            return False
    return True


def _has_candidate(text: str) -> bool:
    return bool(values(with_digits(text)) or prose.letters(text) or prose.verdicts(text))


def _agrees(given: str, expected: str, options: dict[str, str]) -> bool:
    if match := _OPTION.fullmatch(expected):
        letter = (match[1] or match[2]).upper()
    elif expected.upper() in options:
        letter = expected.upper()
    else:
        letter = next((key for key, text in options.items() if _same(text, expected)), "")
    if not letter:
        return _same(given, expected)
    picked = prose.letters(given)
    if options:
        picked &= options.keys()
    if picked:
        # "D. 40" is wrong when 40 is the text of option B, because it then names two options.
        rest = given.partition(" ")[2].rstrip(".") if _OPTION.fullmatch(given) else None
        return picked == {letter} and (rest == options.get(letter) or rest not in options.values())
    return _same(given, options.get(letter, expected))


def _same(given: str, expected: str) -> bool:
    if given.rstrip(".") == expected.rstrip("."):
        return True
    if re.match(r"(?:yes|no|true|false)(?:$|[.,!])", expected, re.I):
        return prose.verdicts(given) == prose.verdicts(expected[:5].partition(",")[0])
    if wanted := _expected_value(expected):
        found = prose.value(given)
        return found is not None and _same_value(found, wanted)
    if _is_formula(expected):
        # An equation, tuple, set or interval is the last sentence, after its first "is", "so", etc.
        last = (sentences(given) or [""])[-1].rstrip(".")
        formula = re.split(r"(?<![\\{a-zA-Z])(?:is|are|be|get|[Ss]o)\b:?", last, maxsplit=1)[-1]
        formula = re.sub(r",? and ", ", ", formula.strip())
        if " or " in formula and "," not in expected:
            return False
        formula = formula.replace(" or ", ", ")
        return _is_formula(formula) and maths.equivalent(expected.rstrip("."), formula)
    return prose.words(expected) in prose.phrases(given)


def _expected_value(expected: str) -> Value | None:
    """The value in "7", "x = 7", "7 cm", "7 apples" or a sentence, but not in "Boeing 747"."""
    if re.fullmatch(r"0\d+", expected):  # A code such as 007 is text, not a number.
        return None
    text = with_digits(expected)
    found = values(text)
    alone = len(found) == 1 and found[0].start == 0
    if alone and re.fullmatch(r"(?: [a-z]+s)?\.?", text[found[0].end :]):
        # A label with variables is compared as a formula, where both sides of an equation matter.
        has_variables = found[0].number is None and re.search(r"(?<![a-z\\])[a-z]", found[0].text)
        return None if has_variables else found[0]
    if len(text.split()) >= 4 and text.endswith(".") and found and not _is_formula(text):
        return prose.value(expected)
    return None


def _is_formula(text: str) -> bool:
    bare = re.sub(r"\\(?:begin|end)\{\w+\}|\\[a-zA-Z]+|sqrt|sin|cos|tan|log|ln", "#", text)
    return bool(re.search(r"[\d#=+^]", bare)) and not re.search(r"[^\W\d_]{3}|^0\d+$|\+\+", bare)


def _same_value(given: Value, expected: Value) -> bool:
    if given.unit and expected.unit and given.unit != expected.unit:
        return False
    if _TIME_OR_DATE.fullmatch(given.text) or _TIME_OR_DATE.fullmatch(expected.text):
        return given.text.lstrip("0") == expected.text.lstrip("0")
    if given.number is not None and expected.number is not None:
        if given.number == expected.number:
            return True
        if given.unit != expected.unit and "%" in (given.unit, expected.unit):
            percent, plain = (given.number, expected.number)[:: 1 if given.unit == "%" else -1]
            return percent == 100 * plain
    elif maths.equivalent(expected.text, given.text):
        return True
    return _rounds(given, expected) or _rounds(expected, given)


def _rounds(decimal: Value, exact: Value) -> bool:
    """Whether `decimal` rounds `exact`: to 2+ places for a fraction or formula, otherwise 10+."""
    places = len(decimal.text.partition(".")[2])
    if decimal.number is None or places < 2 or max(len(decimal.text), len(exact.text)) > 100:
        return False
    try:
        target = maths.approximate(exact.text) if exact.number is None else float(exact.number)
        if target is None:
            return False
        error = abs(float(decimal.number) - target)
    except OverflowError:
        return False
    if re.fullmatch(r"[-+\d.,eE]+", exact.text):
        return places >= 10 and error <= abs(target) / 10**12
    return error <= max(0.5 * 10**-places, abs(target) / 10**12) and error <= abs(target) / 50
