"""Decodes, or cheaply checks, all the images and video of a row."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from PIL import Image

from rlvlm.data.media.images import load_image, probe_image
from rlvlm.data.media.references import T, named
from rlvlm.data.media.video import Video, load_video, probe_video
from rlvlm.data.rows import Row
from rlvlm.data.settings import DataSettings


@dataclass(frozen=True)
class Media:
    #: RGB, as a viewer shows them on white.
    images: list[Image.Image]
    videos: list[Video]


def load_media(row: Row, settings: DataSettings) -> Media:
    """Raises BadRow, naming the file and the cause."""
    images = _each("image", row.images, load_image, settings)
    return Media(images, _each("video", row.videos, load_video, settings))


def probe_media(row: Row, settings: DataSettings) -> None:
    """Raises BadRow for media that is missing, unreadable, truncated or over a limit."""
    # Most files are not decoded here, so damage in the middle of one goes unnoticed.
    _each("image", row.images, probe_image, settings)
    _each("video", row.videos, probe_video, settings)


def _each(kind: str, items: list[Any], read: Callable[..., T], settings: DataSettings) -> list[T]:
    return [named(f"{kind} {number}", read, item, settings) for number, item in enumerate(items, 1)]
