"""In a file of its own, so that a reward process imports nothing for it."""

from typing import Any


def checksum(
    completions: list[Any], completion_ids: list[list[int]], **columns: Any
) -> list[float]:
    """A reward that costs nothing, and differs within every group."""
    return [sum(ids) % 7 / 7 for ids in completion_ids]
