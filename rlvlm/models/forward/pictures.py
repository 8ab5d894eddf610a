"""Cuts a prompt's or an observation's media into the parts that a tower can run apart."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from rlvlm.models.spec import ModelSpec

Media = Mapping[str, Tensor]
PIXELS = {"image": "pixel_values", "video": "pixel_values_videos"}


class Picture(NamedTuple):
    """An image, a tile, or the frames of one time step."""

    #: Where its placeholders are.
    places: Tensor
    media: Media


def pictures_in(ids: Tensor, media: Media, spec: ModelSpec, start: int) -> list[Picture]:
    """`ids` stand at `start` in their sequence. An untested family's media stays in one piece."""
    if not spec.adapter.tested:
        places = torch.isin(ids, torch.tensor(spec.media_ids)).nonzero()[:, 0] + start
        return [Picture(places, media)] if len(places) else []
    pictures: list[Picture] = []
    for kind in (kind for kind, name in PIXELS.items() if name in media):
        places = (ids == getattr(spec.config, f"{kind}_token_id")).nonzero()[:, 0] + start
        parts, areas = _parts(kind, media)
        # `split` refuses counts that were rounded, since they then fall short.
        counts = areas * len(places) // areas.sum()
        pictures += map(Picture, places.split(counts.tolist()), parts)
    return pictures


def _parts(kind: str, media: Media) -> tuple[list[Media], Tensor]:
    """Each part's inputs, and its area, to which its count of placeholders is proportional."""
    pixels, one = media[name := PIXELS[kind]], torch.ones(1, dtype=torch.long)
    if (grid := f"{kind}_grid_thw") in media:
        steps = media[grid].repeat_interleave(media[grid][:, 0], 0)
        steps[:, 0] = 1
        pairs = zip(pixels.split(steps.prod(1).tolist()), steps.split(1), strict=True)
        return [{name: of_step, grid: step} for of_step, step in pairs], steps.prod(1)
    axis = int(pixels.ndim == 5)  # A row of tiles.
    areas, beside = one.expand(pixels.shape[axis]), ["pixel_attention_mask"]
    if (places := f"{kind}_position_ids") in media:
        areas, beside = (media[places] >= 0).all(-1).sum(-1), [places]
    elif "image_sizes" in media:
        areas, beside = media["image_sizes"].prod(-1), ["image_sizes"]
    frames = {"num_frames_per_video": one} if kind == "video" else {}
    names = [key for key in (name, *beside) if key in media]
    rows = zip(*(media[key].split(1, axis) for key in names), strict=True)
    return [dict(zip(names, row, strict=True)) | frames for row in rows], areas
