"""Reads what a reward function returns."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Result(NamedTuple):
    """One completion's."""

    score: float | None
    #: The other numbers of a dict.
    parts: dict[str, float | None] = {}
    #: What TRL's `log_metric` got, if this is the first completion of its call, and `log_extra`.
    metrics: dict[str, list[float]] = {}
    extra: dict[str, Any] = {}


@dataclass(frozen=True)
class Failure:
    cause: str
    timed_out: bool = False
    #: Whether it is only a judge's reply with no score.
    answered: bool = False
    #: A judge's failures leave a completion unscored, unless this says that the completion was
    #: the cause. Every other function's failures count against the completion.
    blames_completion: bool = False
    #: What the function had logged for the completion's line, such as a judge's reply.
    extra: dict[str, Any] = field(default_factory=dict)
    #: Through the user's code, if that raised.
    traceback: str = ""

    @property
    def place(self) -> str:
        return self.cause.partition(": ")[0]


def one_per_completion(output: Any, count: int) -> list[Any]:
    output = output.tolist() if hasattr(output, "tolist") else output
    if not isinstance(output, list | tuple):
        raise TypeError(f"it returned {output!r:.60}, not a list with a score per completion")
    if len(output) != count:
        raise ValueError(f"it returned {len(output)} scores for {count} completions")
    return list(output)


def read_result(output: Any, convention: str) -> Result | Failure:
    extras = {}
    if convention.startswith("verl") and isinstance(output, tuple | list) and output:
        output = output[0]  # The rest explains the score.
    if isinstance(output, Mapping):
        main_keys = ("overall", "score") if "easyr1" in convention else ("score", "overall")
        main = next((key for key in main_keys if key in output), None)
        if main is None:
            raise ValueError(f"it returned the keys {list(output)}, without '{main_keys[0]}'")
        extras = {str(k): _finite(v) for k, v in output.items() if k != main and _is_number(v)}
        output = output[main]
    if output is not None and not _is_number(output):
        raise TypeError(f"it returned {output!r:.60} as a score, not a number or None")
    if output is not None and not math.isfinite(output):
        return Failure(f"its score is {float(output)}: give None where it doesn't apply")
    return Result(None if output is None else float(output), extras)


def _is_number(value: Any) -> bool:
    """Python's numbers, and the scalars of numpy and torch."""
    scalar = hasattr(value, "__float__") and not getattr(value, "ndim", 0)
    return scalar and not isinstance(value, str)


def _finite(value: Any) -> float | None:
    return float(value) if math.isfinite(value) else None
