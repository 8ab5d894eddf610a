"""What a frozen tower made of a segment's media: taken from one model, and given to another.

Features are (placeholders, width). The width is the hidden size, and that again for each layer
that adds features of its own, as Qwen3-VL's first do.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

#: The one key of a segment's media, once features have taken its place.
FEATURES = "features"
_DEEP, _DEEP_PLACES = "deepstack_visual_embeds", "visual_pos_masks"


class Features(NamedTuple):
    """Those of one sequence."""

    #: (tokens,), ascending.
    places: Tensor
    values: Tensor


@contextmanager
def catching(decoder: Any, placeholders: Tensor) -> Iterator[list[Tensor]]:
    """Gives a list that gets each pass's features. `placeholders` (1, tokens) marks them."""
    caught = []

    def catch(_: Any, args: Any, named: dict[str, Any]) -> None:
        main = named["inputs_embeds"][placeholders.to(named["inputs_embeds"].device)]
        caught.append(torch.cat([main, *(named.get(_DEEP) or ())], 1))

    with decoder.register_forward_pre_hook(catch, with_kwargs=True):
        yield caught


@contextmanager
def placing(decoder: Any, features: Features | None) -> Iterator[None]:
    """Inside, the language model gets them, beside whatever the tower made of other media."""

    def place(_: Any, args: Any, named: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return args, named | (_with_features(named, features) if features else {})

    with decoder.register_forward_pre_hook(place, with_kwargs=True):
        yield


def _with_features(named: dict[str, Any], features: Features) -> dict[str, Any]:
    embeddings = named["inputs_embeds"]
    main, *deep = features.values.to(embeddings.dtype).split(embeddings.shape[-1], 1)
    changed = {"inputs_embeds": embeddings.index_copy(1, features.places, main[None])}
    if deep:
        places = features.places
        if others := named.get(_DEEP):
            places, order = torch.cat([places, named[_DEEP_PLACES][0].nonzero()[:, 0]]).sort()
            deep = [torch.cat(pair)[order] for pair in zip(deep, others, strict=True)]
        marked = torch.zeros_like(embeddings[..., 0], dtype=torch.bool).index_fill_(1, places, True)
        changed |= {_DEEP: deep, _DEEP_PLACES: marked}
    return changed
