"""The built-in rewards. Each is `f(completions, **columns) -> list[float | None]`."""

from rlvlm.rewards.graders.boxes import iou
from rlvlm.rewards.graders.grading import accuracy
from rlvlm.rewards.graders.layout import format
from rlvlm.rewards.graders.similarity import anls

__all__ = ["accuracy", "format", "iou", "anls"]
