"""Works out what a formula means, so that two formulas can be compared with `==`.

math-verify parses only an expression's shape, with a placeholder for each number and letter. It
then has nothing to round, drop or multiply out. The numbers are put back with 1,600 digits.
"""

import functools
import itertools
import logging
import random
import re
import threading
import unicodedata
from collections import Counter
from collections.abc import Hashable
from fractions import Fraction
from typing import Any

from rlvlm.rewards.graders import budget
from rlvlm.rewards.graders.notation import FUNCTIONS

_SCALE = 10**800  # Values are compared to 800 places.
_NUMBER = r"(?:\d{1,700}+(?:\.\d{1,700}+)?|\.\d{1,700}+)(?:[eE][-+]?\d{1,3}+)?"
_GREEK = "|".join(unicodedata.name(chr(code)).split()[-1].lower() for code in range(0x3B1, 0x3CA))
_LETTER = rf"(?:[a-zA-Z]|\\(?:infty|lambda|(?i:(?:var)?(?:{_GREEK}))))(?:_\{{\w+\}})?"
_TOKEN = re.compile(
    rf"\\(?:log_|(?:(?:{FUNCTIONS})h?|sec|csc|frac|binom|times|div|[lgn]e"
    r"|[lr](?:floor|ceil))(?![a-z]))"
    rf"|({_NUMBER}(?! ?[\d.]|[eE][-+]?\d)|{_LETTER}(?! ?\d))|[-+*/^!|=<>(){{}}\[\] ]"
)
_MISPARSED = r"!!|\^\{[^{}]*\}\^|(?<![a-z])[fgh]\("  # The parser misreads 5!!, 2^3^2 and f(x).
# Ranges and scores (1.5-2.5, 1k-2k), dates (1/5/24, 01/02, 2019/20) and sizes (3 x 4).
_NOT_ARITHMETIC = re.compile(
    r"[(\[]?-?[\d./]+([a-zA-Z]*)(?:--?[\d./]+\1)+[)\]]?|\d+/\d+/\d+|0\d/\d+|\d+/0\d"
    r"|(?:19|20)\d\d/\d\d|[\d.]+(?:\\times[\d.]+)+"
)
_MPMATH_NAMES = {"Add": "fsum", "Mul": "fprod", "Pow": "power", "Abs": "fabs", "ceiling": "ceil"}
_LOCK = threading.Lock()  # The parser's tables and mpmath's precision are shared.


def plain(formula: str) -> Fraction | None:
    """The value of a formula that is just a number."""
    is_number = re.fullmatch(rf" ?[-+]? ?{_NUMBER} ?", formula)
    return Fraction(formula.replace(" ", "")) if is_number else None


def unspaced(formula: str) -> str:
    return re.sub(r"(?<!\d) | (?!\d)|^0(?=\d:)", "", formula)  # 03:30 is 3:30.


@functools.lru_cache(maxsize=4096)
def meaning(formula: str) -> Hashable:
    """A `Fraction` for a real number. What can't be worked out means only its own text."""
    formula, text = formula.strip(), unspaced(formula)
    if (number := plain(formula)) is not None or len(formula) > 300:
        return text if number is None else number
    if matrix := re.fullmatch(r"\\begin\{[pb]matrix\}(.*?)(?:\\\\ ?)?\\end\{[pb]matrix\}", formula):
        return tuple(tuple(map(meaning, row.split("&"))) for row in matrix[1].split(r"\\"))
    if len(items := _items(formula)) > 1:
        return "list", frozenset(Counter(map(meaning, items)).items())
    if r"\cup" in formula:
        return "union", frozenset(map(meaning, formula.split(r"\cup")))
    if formula.count(r"\pm") == 1:
        return meaning(",".join(formula.replace(r"\pm", sign) for sign in "+-"))
    if members := re.fullmatch(r"\\\{(.*)\\\}", formula):
        return meaning(members[1])
    if re.fullmatch(r"[(\[].*,.*[)\]]", formula) and len(items := _items(formula[1:-1])) > 1:
        return formula[0] + formula[-1] if len(items) == 2 else "()", *map(meaning, items)
    if _NOT_ARITHMETIC.fullmatch(text) or re.search(_MISPARSED, formula) or _TOKEN.sub("", formula):
        return text
    try:
        return _expression(re.sub(r"(?<![\d.])(\d+) ?(\\frac\{\d+\}\{\d+\})", r"(\1+\2)", formula))
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        return text


def _items(formula: str) -> list[str]:
    """Splits at the commas that are outside all brackets."""
    depths = itertools.accumulate((c in "([{") - (c in ")]}") for c in formula)
    cuts = [i for i, depth in enumerate(depths) if formula[i] == "," and not depth]
    return [formula[a + 1 : b] for a, b in itertools.pairwise([-1, *cuts, len(formula)])]


def _expression(formula: str) -> Hashable:
    atoms = {f"n{i}": atom for i, atom in enumerate(filter(None, _TOKEN.findall(formula)))}
    names = iter(atoms)
    shape = _TOKEN.sub(lambda m: rf"\variable{{{next(names)}}}" if m[1] else m[0].strip(), formula)
    with _LOCK:
        parse, mp = _libraries()
        mp.dps = 1600
        with budget.spending():
            # The "0+" spares the parser the slow work of trying each bracket as a tuple.
            tree = parse(f"$0+{shape}$")[0]
            return _describe(tree, _points(atoms, "!" in shape or "binom" in shape, mp), mp)


@functools.cache
def _libraries() -> tuple[Any, Any]:
    """Loaded on first use, since sympy is slow to import and most answers never need it."""
    import mpmath
    from math_verify import LatexExtractionConfig, parse

    logging.getLogger("math_verify").setLevel(logging.ERROR)  # It warns that it has no timeout.
    latex = [LatexExtractionConfig(boxed_match_priority=-1)]
    parser = functools.partial(parse, extraction_config=latex, parsing_timeout=None)
    parser(r"$0+\variable{n0}$")  # The first call is slow, and must not spend a budget.
    return functools.lru_cache(maxsize=4096)(parser), mpmath.MPContext()


def _points(atoms: dict[str, str], whole: bool, mp: Any) -> list[dict[str, Any]]:
    """The placeholders' values. Variables are tried at 10 points, all `whole` for factorials."""
    known = {r"\pi": +mp.pi, "e": +mp.e, "i": mp.j, r"\infty": mp.inf}
    known |= {atom: mp.mpf(atom) for atom in atoms.values() if plain(atom) is not None}

    def value(atom: str, point: int) -> Any:
        draw = random.Random(f"{atom} at {point}").randrange(-9999, 9999)
        return known.get(atom, mp.mpf(draw % 97 + 2 if whole else draw / 317))

    count = 1 if known.keys() >= set(atoms.values()) else 10
    return [{name: value(atom, point) for name, atom in atoms.items()} for point in range(count)]


def _describe(node: Any, points: list[dict[str, Any]], mp: Any) -> Hashable:
    if type(node).__name__ == "And":  # 1 < x < 3
        return frozenset(_describe(part, points, mp) for part in node.args)
    if not node.is_Relational:
        return _rounded([_evaluate(node, point, mp) for point in points], mp)
    # A relation stays the same when its terms are moved or scaled.
    node = node.reversed if ">" in node.rel_op else node
    gaps = [_evaluate(node.lhs, point, mp) - _evaluate(node.rhs, point, mp) for point in points]
    scale = abs(gaps[0]) if "<" in node.rel_op else gaps[0]
    if not isinstance(shape := _rounded([gap / scale for gap in gaps], mp), tuple):
        raise ValueError("the relation has no variable")
    return node.rel_op, shape


def _evaluate(node: Any, point: dict[str, Any], mp: Any) -> Any:
    """Refuses exponents above 10,000 and values beyond 10^±700, so that every step is quick."""
    if node.is_Atom:
        return point[node.name] if node.is_Symbol else mp.mpf(node.evalf(mp.dps))
    kind, parts = type(node).__name__, [_evaluate(part, point, mp) for part in node.args]
    if kind in ("Pow", "exp", "factorial", "binomial") and not abs(parts[-1]) <= 10**4:
        raise OverflowError
    function = getattr(mp, _MPMATH_NAMES.get(kind, kind))
    value = function(parts) if kind in ("Add", "Mul") else function(*parts)
    if kind not in ("Mul", "Pow", "exp") and abs(value) * _SCALE < min(1, max(map(abs, parts))):
        return mp.zero  # Terms that cancel leave rounding noise.
    if value and not mp.isinf(value) and not abs(mp.mag(value)) < 700 * 3.33:
        raise OverflowError
    return value


def _rounded(samples: list[Any], mp: Any) -> Hashable:
    if mp.isinf(samples[0]):
        return str(samples[0])
    pairs = [(int(mp.nint(z.real * _SCALE)), int(mp.nint(z.imag * _SCALE))) for z in samples]
    is_real_constant = set(pairs) == {(pairs[0][0], 0)}
    return Fraction(pairs[0][0], _SCALE) if is_real_constant else tuple(dict.fromkeys(pairs))
