"""Reads the numbers and formulas in prose, with their units."""

import re
import unicodedata
from dataclasses import dataclass
from fractions import Fraction

_SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_WORDS = {word: i for i, word in enumerate(_SMALL.split())}
_WORDS |= {word: 20 + 10 * i for i, word in enumerate(_TENS.split())}
_SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9}
_ONES, _SCALE = "|".join(_SMALL.split()[1:10]), "|".join(_SCALES)
_BELOW_100 = rf"(?:(?:{_TENS.replace(' ', '|')})(?:[ -](?:{_ONES}))?|{_SMALL.replace(' ', '|')})\b"
_SPELLED = re.compile(
    rf"\b(?:{_BELOW_100}|\d{{1,9}}(?:\.\d{{1,9}})?(?= (?:{_SCALE})\b))"
    rf"(?: (?:{_SCALE})\b(?: (?:and )?{_BELOW_100})?){{0,6}}",
    re.I,
)
# Digits and words that count nothing: "the first one", "one of them", "step 2", "1. Count".
_NOT_A_COUNT = re.compile(
    r"\b(?:the|this|that|each|every|which|no|another) (?:(?!is |are )\w+ )?one\b"
    r"(?= (?:is|has|on|in)\b|[,.]|$)"
    r"|\b(?:each|every) one\b|\bone (?:of|is|has|another)\b"
    r"|\b(?:step|figure) \d+\b|^\d{1,2}[.)] (?=[a-z]{2}.*\n)",
    re.I | re.M,
)
_UNITS = {
    "%": "%|percent|per cent",
    "degree": "°|degrees?|deg",
    "radian": "rad|radians?",
    "mm": "mm|millimet(?:er|re)s?",
    "cm": "cm|centimet(?:er|re)s?",
    "km": "km|kilomet(?:er|re)s?",
    "m": "m|met(?:er|re)s?",
    "inch": "inch(?:es)?",
    "ft": "ft|foot|feet",
    "mile": "mi|miles?",
    "kg": "kg|kilograms?",
    "g": "g|grams?",
    "ml": "ml|millilit(?:er|re)s?",
    "litre": "lit(?:er|re)s?",
    "second": "s|secs?|seconds?",
    "minute": "mins?|minutes?",
    "hour": "h|hrs?|hours?",
    "day": "days?",
    "dollar": "dollars?",
    "cent": "cents?",
    "am": "am",
    "pm": "pm",
}
_UNIT = rf"(?:square |cubic )?({'|'.join(_UNITS.values())})(?:\^\{{?[23]\}}?)?(?:/[a-z]+)?(?![a-z])"
_REWRITES = [
    (r"\\(?:text|textbf|mathrm|mathbf|mbox)\s?\{([^{}]*)\}", r" \1 "),
    (r"(?<=\d)(?:\{,\}|,\\!|\\,)(?=\d{3})", ","),
    (r"\^\s?\{?\\circ\}?|\\degree", "°"),
    (r"\\%", "%"),
    (r"<<[^<>]*>>", ""),  # GSM8K's calculator notes.
    (r"[-=]>|[→⇒]", "="),
    (r"(?<=\d)\*\*(?=\d)", "^"),
    (r"\\?[$€£]|(?<!\\)\\[()\[\]]|\*\*|`|\\(?:left|right|displaystyle)(?![a-z])", ""),
    (r"(?<!\\)\\[,;! ]|\\q?quad|<\|\w+\|>", " "),
    (r"\\[dt]frac", r"\\frac"),
    (r"√ ?(?:\(([^()]*)\)|\{([^{}]*)\}|(\d+(?:\.\d+)?|[a-z]))", r"\\sqrt{\1\2\3}"),
    (r"π|(?<![a-zA-Z\\])pi\b", r"\\pi "),
    (r"[−–]", "-"),
    (r"⁄", "/"),
    (r"×|·|(?<=\d )x(?= \d)", r"\\times "),
    (r"÷", "/"),
    (r"≈|\\approx", "="),
    (r"[^\S\n]+", " "),
    (r"(?m)^ ?[-*•] ", ""),
]
_DECIMAL = r"(?:[1-9]\d{0,2}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+"
_PLAIN = re.compile(rf"[-+]?(?:{_DECIMAL})(?:[eE][-+]?\d{{1,3}})?")
_RATIO = re.compile(
    r"(-?)(?:(\d+) (?=\d)|(\d+) ?(?=\\))?(?:(\d+) ?/ ?(\d+)|\\frac\{(\d+)\}\{(\d+)\})"
)
# A formula is terms joined by operators. A bare space ends it, so "1 2 3" is three values.
_ATOM = (
    r"(?:\d++(?:[.,:]\d++)*+|\.\d++|\\[a-zA-Z]++ ?"
    r"|(?<![a-zA-Z'])[a-zA-Z](?![a-zA-Z'])|[(){}\[\]^_]|\\[{}]|!(?=[/*)]))"
)
_TERM = rf"-?{_ATOM}++"
_JOINT = r"(?: ?[-+*/=] ?| (?=\\)| (?=\d+/\d)|(?<=[{(]) | (?=[})]))"
_FORMULA = re.compile(rf"(?<![\w.])({_TERM}(?:{_JOINT}{_TERM})*+)(?: ?{_UNIT})?")


@dataclass(frozen=True)
class Value:
    text: str
    #: The exact number, where no algebra is needed to read it.
    number: Fraction | None
    unit: str | None
    start: int
    end: int


def tidy(text: str) -> str:
    """Gives each symbol one spelling, and strips LaTeX and Markdown formatting."""
    text = re.sub(r"(?<=\d)(?=[¼-¾⅐-⅞])", " ", text).replace("²", "^2").replace("³", "^3")
    text = unicodedata.normalize("NFKC", text)
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text)
    return text.strip()


def with_digits(text: str) -> str:
    text = _SPELLED.sub(_digits, _NOT_A_COUNT.sub("it ", text))
    text = re.sub(r"\b(?:minus|negative) (?=\d)", "-", text, flags=re.I)
    return re.sub(rf"(?<=\d)(?={_UNIT}(?! ?[-+*/^=]))", " ", text)


def values(text: str) -> list[Value]:
    """The numbers and formulas in the text. An equation gives only its last side."""
    found = []
    for match in _FORMULA.finditer(text):
        formula = match[1].rpartition("=")[2].strip()
        if re.fullmatch(r"[(\[{]*[-\d.,/]+[)\]}]*", formula) and "," not in formula:
            formula = formula.strip("()[]{}")
        if re.search(r"\d|\\(?:pi|infty|frac|sqrt)|[a-z] ?[-+^]", formula):
            units = (u for u, names in _UNITS.items() if re.fullmatch(names, match[2] or ""))
            found.append(Value(formula, _number(formula), next(units, None), *match.span()))
    return found


def _digits(match: re.Match) -> str:
    total = current = Fraction(0)
    for word in re.split("[ -]", match[0].lower()):
        if word == "hundred":
            current *= 100
        elif word in _SCALES:
            total, current = total + current * _SCALES[word], Fraction(0)
        elif word != "and":
            current += _WORDS[word] if word in _WORDS else Fraction(word)
    return str(total + current)


def _number(text: str) -> Fraction | None:
    if len(text) > 1000:  # Python refuses to read very long integers.
        return None
    if _PLAIN.fullmatch(text):
        return Fraction(text.replace(",", ""))
    if match := _RATIO.fullmatch(text):
        *whole, top, bottom = (int(part) for part in match.groups()[1:] if part)
        if bottom:
            return (sum(whole) + Fraction(top, bottom)) * (-1 if match[1] else 1)
    return None
