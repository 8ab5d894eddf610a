"""Fetches, in a worker, the media that the driver holds only references to."""

from collections.abc import Iterable
from typing import Any

import ray

from rlvlm.compat.torch import as_tensor
from rlvlm.episode import VisionFeatures
from rlvlm.models.forward.features import FEATURES


def fetch_media(holders: Iterable[dict[str, Any]]) -> None:
    """Replaces each reference among the dicts' values with what it refers to.

    Each is fetched once, though all the episodes of a group hold their prompt's.
    """
    places = [
        (holder, name, value)
        for holder in holders
        for name, value in holder.items()
        if isinstance(value, (ray.ObjectRef, VisionFeatures))
    ]
    refs = list(
        {value.arrays if isinstance(value, VisionFeatures) else value for *_, value in places}
    )
    fetched = dict(zip(refs, ray.get(refs), strict=True))
    for holder, name, value in places:
        if isinstance(value, VisionFeatures):
            holder[name] = {FEATURES: as_tensor(fetched[value.arrays][value.key])}
        else:
            holder[name] = fetched[value]
