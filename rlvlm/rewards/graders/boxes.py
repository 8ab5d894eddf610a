"""The `iou` reward: how well a predicted box covers the labelled one."""

import math
import re
from typing import Any

from rlvlm.rewards.graders.extraction import marked
from rlvlm.rewards.graders.turns import graded_turns, reply

Box = tuple[float, ...]
Size = tuple[float, float]

_NUMBER = r"-?\d++(?:\.\d++)?"
# Matches [x1, y1, x2, y2], and Qwen2-VL's (x1,y1),(x2,y2).
_COORDINATES = re.compile(rf"{_NUMBER}(?:[\s)\]]*+,[\s(\[]*+{_NUMBER})*")
# Only words right beside a box deny it, since a name may hold others: "the man not in a hat".
_DENIED = re.compile(
    r"(?i)(?:not|n't)(?: (?:be|located|found|find|see|it|anything|at|in|inside|within))*[ (\[]*$"
)
_ASKED = re.compile(r"[)\]]*\?")
_GRIDS = {"unit": 1.0, "thousand": 1000.0}


def iou(
    completions: list[str],
    answer: list[Any],
    image_sizes: list[list[Size] | None] | None = None,
    model_image_sizes: list[list[Size] | None] | None = None,
    completion_prefix: list[str | None] | None = None,
    last_turn: list[str] | None = None,
    last_turn_prefix: list[str | None] | None = None,
    *,
    answer_space: str = "image",
    completion_space: str = "image",
    threshold: float | None = None,
    **columns: Any,
) -> list[float | None]:
    """Intersection over union of two `[x1, y1, x2, y2]` boxes, on the row's first image.

    A space is `image` (the file's pixels), `model` (pixels after the processor's resize), `unit`
    (0 to 1) or `thousand` (0 to 1000). With `threshold`, the score is 1 or 0.
    """
    for space in (answer_space, completion_space):
        if space not in ("image", "model", *_GRIDS):
            raise ValueError(f"'{space}' should be image, model, unit or thousand")
    scores: list[float | None] = []
    whole = graded_turns(completions, completion_prefix, last_turn, last_turn_prefix)
    for i, (turn, label) in enumerate(zip(whole, answer, strict=True)):
        if label is None:
            scores.append(None)
            continue
        labelled = _boxes(str(label.tolist() if hasattr(label, "tolist") else label))
        if len(labelled) != 1 or not _area(labelled[0]):
            raise ValueError(f"the answer {label!r:.80} is not one box [x1, y1, x2, y2]")
        predicted = _boxes(turn)
        if answer_space != completion_space:
            sizes = {
                "image": image_sizes[i] if image_sizes else None,
                "model": model_image_sizes[i] if model_image_sizes else None,
            }
            labelled = [_relative(box, answer_space, sizes) for box in labelled]
            predicted = [_relative(box, completion_space, sizes) for box in predicted]
        overlap = _overlap(labelled[0], predicted[0]) if len(predicted) == 1 else 0.0
        scores.append(overlap if threshold is None else float(overlap >= threshold))
    return scores


def _boxes(text: str) -> list[Box]:
    """The distinct boxes in the final answer."""
    text = reply(text)
    text = "; ".join(marked(text) or [text])
    boxes = set()
    for run in _COORDINATES.finditer(text):
        if _DENIED.search(text, max(0, run.start() - 60), run.start()):
            continue
        if _ASKED.match(text, run.end()):
            continue
        numbers = tuple(map(float, re.findall(_NUMBER, run[0])))
        if len(numbers) % 4 == 0 and all(map(math.isfinite, numbers)):
            boxes |= {numbers[i : i + 4] for i in range(0, len(numbers), 4)}
    return list(boxes)


def _relative(box: Box, space: str, sizes: dict[str, list[Size] | None]) -> Box:
    if space in _GRIDS:
        return tuple(value / _GRIDS[space] for value in box)
    known = sizes[space]
    if not known:
        cause = (
            "the model can't take its images whole" if sizes["image"] else "the row has no image"
        )
        raise ValueError(f"{cause}, so the size of the '{space}' space is unknown")
    return tuple(value / known[0][axis % 2] for axis, value in enumerate(box))


def _area(box: Box) -> float:
    return max(0.0, box[2] - box[0]) * max(0.0, box[3] - box[1])


def _overlap(a: Box, b: Box) -> float:
    shared = _area((max(a[0], b[0]), max(a[1], b[1]), min(a[2], b[2]), min(a[3], b[3])))
    return shared / (_area(a) + _area(b) - shared)
