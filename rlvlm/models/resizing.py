"""Applies a row's own limits on the size of a picture, as qwen-vl-utils does."""

import math
from dataclasses import replace

import numpy as np
from PIL import Image
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

from rlvlm.data.media.images import check_size
from rlvlm.data.media.video import Video
from rlvlm.data.rows import Options
from rlvlm.data.settings import LimitSettings
from rlvlm.errors import BadRow


def resized_image(
    image: Image.Image, options: Options, side: int, limits: LimitSettings
) -> Image.Image:
    """`side` is the model's token in pixels. The result is whole tokens, so it isn't rounded up."""
    size = _size(*image.size, options, side, limits)
    return image if size == image.size else image.resize(size, Image.Resampling.BICUBIC)


def resized_video(video: Video, options: Options, side: int, limits: LimitSettings) -> Video:
    count, height, width, _ = video.frames.shape
    if "total_pixels" in options:  # Frames are encoded in pairs, and a pair counts once.
        share = options["total_pixels"] / count * 2
        options = options | {"max_pixels": min(share, options.get("max_pixels", share))}
    if (size := _size(width, height, options, side, limits)) == (width, height):
        return video
    frames = [
        Image.fromarray(frame).resize(size, Image.Resampling.BICUBIC) for frame in video.frames
    ]
    return replace(video, frames=np.stack([np.asarray(frame) for frame in frames]))


def _size(
    width: int, height: int, options: Options, side: int, limits: LimitSettings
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
        raise BadRow(f"a picture, at the size that the row asks for, {error}") from None
    return width, height
