"""What each turn of an episode saw, for `rollouts/`, the report and `rlvlm check`."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from rlvlm.episode import NO_IDS, Episode, Group, Segment, shared_segments
from rlvlm.tree import common_length

#: A long episode's contexts are much alike, so only its first and last so many are shown whole.
CONTEXTS = 2


def image_numbers(group: Group, episode: Episode) -> dict[bytes, int]:
    """By each image's digest, in the order in which the episode's turns first saw them."""
    numbers: dict[bytes, int] = {}
    for context, places in episode.branches(group.prompt):
        for segment in (*context, *episode.segments[places.start : places.stop]):
            for digest in segment.image_digests:
                numbers.setdefault(digest, len(numbers))
    return numbers


def call_fields(group: Group, episode: Episode) -> Iterator[dict[str, Any]]:
    """An item of `calls` for each turn. `kept` ends where the ids or the pixels first differ."""
    numbers, before = image_numbers(group, episode), list[Segment]()
    for context, turn in episode.calls(group.prompt):
        same = shared_segments(before, context)
        rest = np.concatenate([NO_IDS, *(s.ids for s in context[same:])], dtype=np.int32)
        also_kept = common_length(_keyed(before[same:]), _keyed(context[same:]))
        yield {
            "kept": sum(len(segment.ids) for segment in context[:same]) + also_kept,
            "context_ids": rest[also_kept:],
            "images": [numbers[digest] for segment in context for digest in segment.image_digests],
            "completion_ids": np.ascontiguousarray(turn.ids, np.int32),
        }
        before = [*context, turn]


def views(group: Group, episode: Episode) -> list[dict[str, Any]]:
    """For each turn: its `tokens` and `images`, and for a few of those that forgot, its `text`."""
    numbers = image_numbers(group, episode)
    forgot = sorted(episode.contexts)
    with_text = {*forgot[:CONTEXTS], *forgot[-CONTEXTS:]}
    turns = (place for place, segment in enumerate(episode.segments) if segment.sampled)
    return [
        {
            "tokens": sum(len(segment.ids) for segment in context),
            "images": [numbers[digest] for segment in context for digest in segment.image_digests],
            "text": "".join(s.text for s in context) if place in with_text else None,
        }
        for place, (context, _) in zip(turns, episode.calls(group.prompt), strict=True)
    ]


def tokens_fed_again(group: Group, episode: Episode) -> Iterator[int]:
    """For each call: those before its newest observation that no earlier call had in that place."""
    earlier: list[np.ndarray] = []
    for context, turn in episode.calls(group.prompt):
        old = _keyed(context[:-1] or context)
        yield len(old) - max((common_length(old, ids) for ids in earlier), default=len(old))
        earlier.append(_keyed([*context, turn]))


def _keyed(segments: list[Segment]) -> np.ndarray:
    return np.concatenate([NO_IDS, *(segment.keyed_ids() for segment in segments)])
