"""Picks a few groups to show, and gives each its pictures in small."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, TypeVar

from PIL import Image

from rlvlm.data.media.images import thumbnail
from rlvlm.data.media.loading import load_media
from rlvlm.data.rows import Row
from rlvlm.errors import BadRow
from rlvlm.settings.data import DataSettings
from rlvlm.trainer.inputs.datasets import Dataset

T = TypeVar("T")
Line = dict[str, Any]

VALIDATION_GROUPS = 8
COMPLETIONS = 16
IMAGES = 4
#: Of an episode's images, so many of the first are shown, and as many of the last.
EPISODE_IMAGES = 4
VIDEOS, FRAMES, FRAME_SIDE = 2, 6, 160
CHARACTERS = 4000


def training_samples(
    lines: Iterable[Line], rows: Sequence[Row], settings: DataSettings
) -> list[Line]:
    """The best, the middle and the worst group: hacks show at the top, bad rows at the bottom.

    `rows` has each group's row.
    """
    groups = zip(_groups(lines), rows, strict=True)
    ranked = sorted(groups, key=lambda pair: -fmean(line["reward"] or 0 for line in pair[0]))
    return [_sample(group, _media(row, settings)) for group, row in _spread(ranked, 3)]


def validation_samples(lines: Iterable[Line], data: Dataset) -> list[Line]:
    """The same rows each time."""
    groups = itertools.islice(_groups(lines), VALIDATION_GROUPS)
    return [_sample(group, _media(data.rows[group[0]["row"]], data.settings)) for group in groups]


def _groups(lines: Iterable[Line]) -> Iterator[list[Line]]:
    """Splits the lines by `sample`, since neighbouring groups may have the same row."""
    grouped = itertools.groupby(enumerate(lines), lambda pair: pair[0] - pair[1]["sample"])
    return ([line for _, line in pairs] for _, pairs in grouped)


def _sample(group: list[Line], media: list[list[str]]) -> Line:
    ranked = sorted(group, key=lambda line: (line["reward"] is None, -(line["reward"] or 0)))
    fields = ("reward", "reward_parts", "advantage", "truncated")
    return {
        "row": group[0]["row"],
        "prompt": _shortened(next((line["prompt"] for line in group if line["prompt"]), "")),
        "answer": None if group[0]["answer"] is None else _shortened(str(group[0]["answer"])),
        "media": media,
        "completions": [
            {"text": _shortened(line["completion"])}
            | {name: line.get(name) for name in fields}
            | {"failure": line.get("failed")}
            | _episode(line)
            for line in _spread(ranked, COMPLETIONS)
        ],
    }


def _episode(line: Line) -> Line:
    """The turns that follow the prompt, after anything of its own that `reset` gave."""
    if "env" not in line:
        return {}
    messages, thumbnails = line["messages"], [*line.get("thumbnails", [])]
    thumbnails[EPISODE_IMAGES:-EPISODE_IMAGES] = [None] * (len(thumbnails) - 2 * EPISODE_IMAGES)
    pictures, numbers = iter(thumbnails), iter(line.get("image_numbers", []))
    views = [*line.get("views", [])]
    rewards, advantages = iter(line.get("turn_rewards", [])), iter(line.get("turn_advantages", []))
    replies = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
    first = replies[-line["turns"]] if line["turns"] else len(messages)
    opening = line["env"]["opening"]
    turns = [{"role": "reset", "content": opening}] if opening else []
    shown = []
    for turn in turns + messages[first:]:
        content = turn["content"]
        parts = [
            {"text": _shortened(part["text"])}
            if "text" in part
            else {
                "image": next(pictures, None),
                "size": part["size"],
                "number": next(numbers, None),
            }
            for part in ([{"text": content}] if isinstance(content, str) else content)
        ]
        shown.append({"role": turn["role"], "name": turn.get("name"), "parts": parts})
        if turn["role"] == "assistant":
            shown[-1] |= {"reward": next(rewards, None), "advantage": next(advantages, None)}
            if views:
                view = views.pop(0)
                shown[-1]["saw"] = view | {"text": view["text"] and _shortened(view["text"])}
    return {
        "conversation": shown,
        "failure": line["env"]["failure"] or line.get("failed"),
        "trained": line.get("trained"),
    }


def _media(row: Row, settings: DataSettings) -> list[list[str]]:
    """For each image its one picture, and for each video some of its frames."""
    try:
        media = load_media(
            replace(row, images=row.images[:IMAGES], videos=row.videos[:VIDEOS]), settings
        )
    except BadRow:  # The file has gone since the step read it.
        return []
    return [[thumbnail(image)] for image in media.images] + [
        [thumbnail(Image.fromarray(frame), FRAME_SIDE) for frame in _spread([*v.frames], FRAMES)]
        for v in media.videos
    ]


def _shortened(text: str) -> str:
    """From the middle, since the answer is at the end."""
    if len(text) <= CHARACTERS:
        return text
    half = CHARACTERS // 2
    return f"{text[:half]}\n[{len(text) - CHARACTERS} characters left out]\n{text[-half:]}"


def _spread(items: Sequence[T], count: int) -> list[T]:
    """At most `count`, evenly spaced from the first to the last."""
    count = min(count, len(items))
    return [items[round(index * (len(items) - 1) / max(count - 1, 1))] for index in range(count)]
