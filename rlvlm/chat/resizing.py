"""Applies a row's own limits on the size of a picture, as qwen-vl-utils does."""

import math

import numpy as np
from PIL import Image
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

from rlvlm.data.media.images import check_size
from rlvlm.data.rows import Options
from rlvlm.errors import BadRow
from rlvlm.settings.data import LimitSettings


def resized_image(
    image: Image.Image, options: Options, side: int, limits: LimitSettings
) -> Image.Image:
    """`side` is the model's token in pixels. The result is whole tokens, so it isn't rounded up."""
    size = _size(*image.size, options, side, limits, "a picture")
    return image if size == image.size else image.resize(size, Image.Resampling.BICUBIC)


def resized_frame(
    frame: np.ndarray, count: int, options: Options, side: int, limits: LimitSettings
) -> np.ndarray:
    """One of a video's `count` frames, as (H, W, 3)."""
    height, width, _ = frame.shape
    if "total_pixels" in options:  # Frames are encoded in pairs, and a pair counts once.
        share = options["total_pixels"] / count * 2
        options = options | {"max_pixels": min(share, options.get("max_pixels", share))}
    size = _size(width, height, options, side, limits, "has a frame that")
    if size == (width, height):
        return frame
    return np.asarray(Image.fromarray(frame).resize(size, Image.Resampling.BICUBIC))


def _size(
    width: int, height: int, options: Options, side: int, limits: LimitSettings, subject: str
) -> tuple[int, int]:
    least, most = options.get("min_pixels", 1), options.get("max_pixels", math.inf)
    if "resized_width" in options:
        width, height = int(options["resized_width"]), int(options["resized_height"])
    elif options.keys() & {"min_pixels", "max_pixels"}:
        bounded = smart_resize(height, width, side, min(least, most), most)
        if bounded != smart_resize(height, width, side, 1, math.inf):
            height, width = bounded
    try:
        check_size(width, height, limits)
    except BadRow as error:
        raise BadRow(f"{subject}, at the size that the row asks for, {error}") from None
    return width, height
