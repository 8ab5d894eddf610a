"""Compares two formulas through math-verify, refusing those that would take too long."""

import functools
import logging
import math
import re
import threading
from typing import Any

_MAX_LENGTH = 300
_MAX_DEPTH = 8
# Towers of powers, huge exponents and huge factorials, which sympy would try to work out.
_EXPLOSIVE = re.compile(r"\^ ?[{(][^})]*[\^!]|\^ ?\w+ ?\^|\^[ {(]*\d{4}|\d{4}[)}]*!|![)}]*!")


def equivalent(expected: str, given: str) -> bool:
    if expected.replace(" ", "") == given.replace(" ", ""):
        return True
    if _too_hard(given):
        return False
    from math_verify import verify

    return verify(_parse(expected), _parse(given), float_rounding=12, timeout_seconds=_timeout_s())


def approximate(formula: str) -> float | None:
    """The formula's value, if it is a real number."""
    parsed = [] if _too_hard(formula) else _parse(formula)
    try:
        number = float(parsed[0])
    except (IndexError, TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None


def _too_hard(formula: str) -> bool:
    depth = deepest = 0
    for character in formula[:_MAX_LENGTH]:
        depth += (character in "({[") - (character in ")}]")
        deepest = max(deepest, depth)
    return len(formula) > _MAX_LENGTH or deepest > _MAX_DEPTH or bool(_EXPLOSIVE.search(formula))


@functools.lru_cache(maxsize=4096)
def _parse(formula: str) -> list[Any]:
    # Imported here because sympy takes a second, and most answers never need it.
    from math_verify import LatexExtractionConfig, parse

    logging.getLogger("math_verify").setLevel(logging.ERROR)
    return parse(
        rf"\boxed{{{formula}}}",
        [LatexExtractionConfig()],
        fallback_mode="no_fallback",
        extraction_mode="first_match",
        parsing_timeout=_timeout_s(),
    )


def _timeout_s() -> int | None:
    """math-verify times out through a signal, which works only on the main thread."""
    return 5 if threading.current_thread() is threading.main_thread() else None
