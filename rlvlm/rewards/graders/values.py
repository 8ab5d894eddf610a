"""Finds the numbers and formulas in tidied text, each one whole, and compares them."""

import re
from fractions import Fraction
from typing import NamedTuple

from rlvlm.rewards.graders.maths import meaning, plain, unspaced
from rlvlm.rewards.graders.notation import FUNCTIONS

# English words that are neither variables nor units.
_FILLER = (
    r"\b(?i:an|as|at|be|by|do|he|if|in|is|it|me|my|no|of|on|or|so|to|up|we|and|are|was|were|the"
    r"|there|for|from|with|that|which|each|left|remain|total|altogether)\b"
)
_MODIFIER = (  # These words change a number, so they belong to its formula.
    r"\b(?:(?:a )?half|halves|twice|dozen|squared|cubed|factorial|root|\w+illion|thousand|hundred"
    r"|third|quarter|(?:four|fif|six|seven|eigh|nin|ten|hundred)th|or (?:more|less|fewer|so))s?\b"
    r"(?: of\b)?|\b(?:plus|minus|times(?= [b-z]\b)|sinh|cosh|tanh|sec|csc)\b"
    r"|(?<=\d)[十百千万萬亿億](?![米克瓦])|[半多余]\b|以[上下]"
)
_TOKEN = (
    rf"(?:{_MODIFIER}|\.?\d++|\\(?:begin|end)\{{\w+\}}|\\[a-zA-Z]++|\\."
    r"|[-+*/^_=<>|%°‰&(){}\[\]∀-⋿⌈-⌋α-ω]"
    r"|(?<=[\d)}]):(?=\S)|'(?=\()|(?<![a-zA-Z]{2})!"  # The punctuation in 2:3, f'(x) and n!.
    r"|(?<=[\d/])[a-zA-Z]++|(?<![a-zA-ZÀ-ɏ'’])(?:[a-zA-Z]++(?=-?\d|[_^(\[/])"  # 3rd, H2O, erf(2).
    rf"|(?!{_FILLER}|[aAI][ ']\w)[a-zA-Z]{{1,2}}(?![a-zA-ZÀ-ɏ])))"  # Variables, but not "a cat".
)
#: A run of tokens, which a remark in parentheses ends, and then the noun that it counts.
VALUE = re.compile(
    rf"({_TOKEN}(?:(?:,? (?:and|or) | ?[,;] ?| (?!\((?:\d+\)|[^()\\]*[a-z]{{3}})))?{_TOKEN})*+)"
    rf"( (?!{_FILLER})[^\W\d_]{{3,}}| ?[一-鿿]+)?"
)
_UNIT_WORD = (
    r"(?:[%°] ?[CF]?|(?<=[ /])(?:[kKMGcmn]?(?:[mgsALNJWV]|Hz|Pa|eV)|[kKMGd]B|[hK]|ft|lb|m[il]|oz"
    r"|d[mL]|yd|px|[ap]m|[a-z]{3,}))(?![a-zA-Z])"
)
_UNIT = rf"(?<=[\d}})i]) ?((?:[ /]*+(?!{_MODIFIER}){_UNIT_WORD}(?:\^\{{-?\d\}})?){{1,4}})"
_INEQUALITY = r"[<>]|\\[lg]e"
# What may stand for a result: "x =", "f(1) =" or "|AB| =", but not "2x =" or "x - y =".
_NAME = re.compile(
    rf"(?:\|[A-Z]+\||m? ?\\angle ?\d|(?:(?!\\(?:{FUNCTIONS}))[^-+*/^|<>=\d_])*"
    r"(?:_\{[^{}]*\})?(?:\(\w+\))?) ?="
)


class Value(NamedTuple):
    """For "x = 1 + 2 = 3 cm", the name is "x=", the formula is "3" and the unit is "cm"."""

    text: str
    name: str
    formula: str
    unit: str


def read(match: re.Match) -> Value | None:
    """The value in a match of `VALUE`, unless that is only letters or words."""
    text = match[1]
    is_formula = re.search(r"[\d\\]|[a-zA-Z] ?[-+*/^=<>] ?[a-zA-Z]|^[-|] ?[a-z]", text)
    if not is_formula or text.startswith("+ "):  # The end of "cost + 3".
        return None
    if not re.search(_INEQUALITY, text):  # "x > 1 and x < 3" is no list.
        text = re.sub(",? and ", ", ", text)
    name, formula = _result(re.sub(",? or ", ", ", text))
    unit = re.search(f"{_UNIT}$", formula)
    if unit and not _has_variables(formula[: unit.start()]):
        return Value(text, name, formula[: unit.start()], unit[1].replace(" ", ""))
    return Value(text, name, formula, (match[2] or "").strip())


def same_value(given: Value, expected: Value, tolerance: float = 0) -> bool:
    if given.unit and expected.unit and given.unit != expected.unit:
        return False
    if given.name != expected.name and "=" in given.text and "=" in expected.text:
        # An equation may be rearranged, but "2x = 6" has not solved for the x in "x = 3".
        return plain(expected.formula) is None and _equal(given.text, expected.text)
    # Against a bare number, "50%" is either 50 or 0.5.
    scale = {("%", ""): "/100", ("", "%"): "*100"}.get((given.unit, expected.unit))
    if scale and _equal(f"({given.formula}){scale}", expected.formula, tolerance):
        return True
    return _equal(given.formula, expected.formula, tolerance) or any(
        ("," in a.text and any(_equal(form % a.text, b.text) for form in ("(%s)", "[%s]")))
        or b.formula == a.formula + {"am": "AM", "pm": "PM"}.get(a.unit, a.unit)  # "5m" or "5PM"
        or _rounds(a.formula, b.formula)
        or _solves(a.formula, b.formula)
        for a, b in ((given, expected), (expected, given))
    )


def _result(text: str) -> tuple[str, str]:
    """The name and result in "x = 3", "1 + 2 = 3" or "x = 1, x = 2". An equation stays whole."""
    name = match[0] if (match := _NAME.match(text)) else ""
    *steps, last = text.removeprefix(name).replace(f", {name}", ", ").split("=")
    for step in steps:
        is_guess = "," in step or plain(step) not in (None, plain(last))  # "4 = 3"
        if is_guess or (not name and _has_variables(step)):
            return "", text
    return re.sub(r"m ?(?=\\angle)| ", "", name), last.strip()


def _has_variables(formula: str) -> bool:
    rest = re.sub(rf"\\(?:frac|sqrt|times|div|pi)|{_UNIT}", "", formula)
    return bool(re.search("[a-zA-Z]", rest))


def _equal(given: str, expected: str, tolerance: float = 0) -> bool:
    if unspaced(given) == unspaced(expected):
        return True
    value, target = meaning(given), meaning(expected)
    if isinstance(value, Fraction) and isinstance(target, Fraction):
        return abs(value - target) <= abs(target) * Fraction(str(tolerance))
    return value == target


def _solves(interval: str, inequality: str) -> bool:
    """Whether an interval such as "[1, 2)" says the same as an inequality in one variable."""
    ends = re.fullmatch(r"([(\[])([^,]*),([^,]*)([)\]])", interval)
    variable = re.search(r"(?<![a-z\\])[a-z]\b", inequality)
    if not ends or not variable or not re.search(_INEQUALITY, inequality):
        return False
    low, high = (r"\le " if bracket in "[]" else "<" for bracket in (ends[1], ends[4]))
    chain = f"{ends[2]}{low}{variable[0]}{high}{ends[3]}"
    return _equal(re.sub(r"^- ?\\infty ?<|< ?\+?\\infty ?$", "", chain), inequality)


def _rounds(decimal: str, exact: str) -> bool:
    """Whether `decimal` is a fraction or formula rounded to two places or more, and within 2%."""
    places = re.fullmatch(r"-?\d*\.(\d{2,99})", unspaced(decimal))
    if not places or plain(exact) is not None or not isinstance(target := meaning(exact), Fraction):
        return False
    error = abs(Fraction(places[0]) - target)
    return error <= abs(target) / 50 and error * 10 ** len(places[1]) <= 0.5
