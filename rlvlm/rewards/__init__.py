"""The built-in rewards. Each is `f(completions, **columns) -> list[float | None]`."""

from rlvlm.rewards.boxes import iou
from rlvlm.rewards.grading import accuracy
from rlvlm.rewards.layout import format
from rlvlm.rewards.similarity import anls

__all__ = ["accuracy", "format", "iou", "anls"]
