"""Fetches, in a worker, the media that the driver holds only references to."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import ray

from rlvlm.compat.torch import as_tensor
from rlvlm.episode import VisionFeatures
from rlvlm.models.forward.features import FEATURES


class MediaInList(NamedTuple):
    """A segment's media, in one Ray object with that of its demonstration's other segments."""

    ref: Any
    number: int


def fetch_media(holders: Iterable[dict[str, Any]]) -> None:
    """Replaces each reference among the dicts' values with what it refers to.

    Each is fetched once, though all the episodes of a group hold their prompt's.
    """
    places = [
        (holder, name, value)
        for holder in holders
        for name, value in holder.items()
        if isinstance(value, (ray.ObjectRef, VisionFeatures, MediaInList))
    ]
    refs = list({_ref_of(value) for *_, value in places})
    fetched = dict(zip(refs, ray.get(refs), strict=True))
    for holder, name, value in places:
        found = fetched[_ref_of(value)]
        if isinstance(value, VisionFeatures):
            found = {FEATURES: as_tensor(found[value.key])}
        elif isinstance(value, MediaInList):
            found = found[value.number]
        holder[name] = found


def _ref_of(value: Any) -> Any:
    if isinstance(value, VisionFeatures):
        return value.arrays
    return value.ref if isinstance(value, MediaInList) else value
