"""Decodes, or cheaply checks, all the images and video of a row."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from PIL import Image

from rlvlm.data.media.images import load_image, probe_image
from rlvlm.data.media.references import T, named
from rlvlm.data.media.video import Fit, Video, fitted_videos, probe_video, unchanged
from rlvlm.data.rows import Row
from rlvlm.settings.data import DataSettings


@dataclass(frozen=True)
class Media:
    #: RGB, as a viewer shows them on white.
    images: list[Image.Image]
    videos: list[Video]


def load_media(row: Row, settings: DataSettings) -> Media:
    """Raises BadRow, naming the file and the cause."""
    return fitted_media(row, settings, [unchanged])[0]


def images_one_by_one(row: Row, settings: DataSettings) -> Iterator[Image.Image]:
    for number, item in enumerate(row.images, 1):
        yield named(f"image {number}", load_image, item, settings)


def fitted_media(row: Row, settings: DataSettings, fits: Sequence[Fit]) -> list[Media]:
    """One for each way to fit a video's frames. They share the images, at their own size."""
    images = [*images_one_by_one(row, settings)]
    videos = _each("video", row.videos, partial(fitted_videos, fits=fits), settings)
    return [Media(images, [by_fit[index] for by_fit in videos]) for index in range(len(fits))]


def probe_media(row: Row, settings: DataSettings) -> None:
    """Raises BadRow for media that is missing, unreadable, truncated or over a limit."""
    # Most files are not decoded here, so damage in the middle of one goes unnoticed.
    _each("image", row.images, probe_image, settings)
    _each("video", row.videos, probe_video, settings)


def _each(kind: str, items: list[Any], read: Callable[..., T], settings: DataSettings) -> list[T]:
    return [named(f"{kind} {number}", read, item, settings) for number, item in enumerate(items, 1)]
