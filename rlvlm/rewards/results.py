"""Reads what a reward function returns."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple


class Result(NamedTuple):
    """One completion's."""

    score: float | None
    #: The other numbers of a dict.
    parts: dict[str, float | None] = {}
    #: What TRL's `log_metric` got, if this is the first completion of its call, and `log_extra`.
    metrics: dict[str, list[float]] = {}
    extra: dict[str, Any] = {}


def one_per_completion(output: Any, count: int) -> list[Any]:
    output = output.tolist() if hasattr(output, "tolist") else output
    if not isinstance(output, list | tuple):
        raise TypeError(f"it returned {output!r:.60}, not a list with a score per completion")
    if len(output) != count:
        raise ValueError(f"it returned {len(output)} scores for {count} completions")
    return list(output)


def read_result(output: Any, convention: str) -> Result:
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
    return Result(None if output is None else _finite(output), extras)


def _is_number(value: Any) -> bool:
    """Python's numbers, and the scalars of numpy and torch."""
    scalar = hasattr(value, "__float__") and not getattr(value, "ndim", 0)
    return scalar and not isinstance(value, str)


def _finite(value: Any) -> float | None:
    return float(value) if math.isfinite(value) else None
