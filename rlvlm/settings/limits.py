"""What a setting may be, stated in its annotation: `Annotated[int, at_least(1)]`."""

import math
from collections.abc import Callable
from dataclasses import is_dataclass
from typing import Annotated, Any, NamedTuple, get_type_hints

from rlvlm.errors import require


class Limit(NamedTuple):
    holds: Callable[[Any], bool]
    #: Completes "it must be ...".
    expected: str


def at_least(least: float, reason: str = "") -> Limit:
    return Limit(lambda value: value >= least, f"{least} or more{reason}")


def one_of(*choices: Any) -> Limit:
    return Limit(choices.__contains__, f"one of {', '.join(choices)}")


FINITE = Limit(math.isfinite, "finite")
POSITIVE = Limit(lambda value: 0 < value < math.inf, "a number above 0")
SHARE = Limit(lambda value: 0 < value <= 1, "above 0 and at most 1")
FRACTION = Limit(lambda value: 0 <= value <= 1, "from 0 to 1")
Count = Annotated[int, at_least(1)]
OptionalCount = Annotated[int | None, at_least(1)]
Natural = Annotated[int, at_least(0)]
NonNegative = Annotated[float, at_least(0)]


def check_limits(group: Any, prefix: str = "") -> None:
    """Also checks the groups inside this one, and each item of a list. Null always passes."""
    for name, hint in get_type_hints(type(group), include_extras=True).items():
        if is_dataclass(value := getattr(group, name)):
            check_limits(value, f"{prefix}{name}.")
        for limit in getattr(hint, "__metadata__", ()):
            for item in value if isinstance(value, list) else [value]:
                require(prefix + name, item, item is None or limit.holds(item), limit.expected)
