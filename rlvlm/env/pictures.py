"""Recognises the forms in which a tool or an environment may give an image."""

import io
import re
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from rlvlm.data.media.images import load_image
from rlvlm.data.media.references import reference
from rlvlm.data.rows import Reference
from rlvlm.errors import BadRow
from rlvlm.settings.data import DataSettings

_DATA_URL = re.compile(r"data:image/[\w.+-]+;base64,[\w+/=\s]+")
#: How a PNG, a JPEG, a GIF and a WebP begin in base 64.
_BASE_64 = re.compile(r"(?:iVBORw0KGgo|/9j/|R0lGOD|UklGR.{6}XRUJQ)[\w+/=\r\n]{40,}")
#: An array with fewer values, or with small whole numbers only, is more likely a board.
_MOST_CELLS, _MOST_KINDS = 1000, 32
_LEAST_SIDE = 8


def as_images(value: Any, settings: DataSettings) -> list[Image.Image]:
    """The image that the value is, or the frames of a stack. Empty if it is something else."""
    if isinstance(value, io.BytesIO):
        value = value.getvalue()
    if isinstance(value, str) and _BASE_64.fullmatch(value):
        value = f"data:image/any;base64,{value}"
    if isinstance(value, str) and _DATA_URL.fullmatch(value):
        return [image_from(reference(value, Path()), settings)]
    if isinstance(value, bytes | bytearray | memoryview) and _is_binary_file(bytes(value)):
        return [image_from(bytes(value), settings)]
    if isinstance(value, Image.Image):
        return [image_from(value, settings)]
    if (array := as_array(value)) is None:
        return []
    return [image_from(_from_pixels(frame), settings) for frame in _frames(array)]


def image_from(source: Reference, settings: DataSettings) -> Image.Image:
    try:
        return load_image(source, settings)
    except BadRow as error:
        raise ValueError(f"the image {error}") from None


def as_array(value: Any) -> np.ndarray | None:
    """For NumPy's, torch's and JAX's arrays. A table, such as a DataFrame, is none."""
    if hasattr(value, "detach") and hasattr(value, "is_floating_point"):
        value = value.detach().cpu()
        return (value.float() if value.is_floating_point() else value).numpy()
    is_array = hasattr(value, "__array__") and hasattr(value, "dtype")
    return np.asarray(value) if is_array else None


def _is_binary_file(content: bytes) -> bool:
    """Text, such as a program's output, has no zero byte, and a hash is shorter than any image."""
    return b"\0" in content and len(content) > 32


def _frames(array: np.ndarray) -> list[np.ndarray]:
    """Each is (height, width) or (height, width, channels)."""
    if array.dtype.kind not in "uif" or not array.size:
        return []
    if array.ndim == 4:
        return [frame for item in array for frame in _frames(item)]
    if array.ndim == 2:
        return [array] if _is_grey_image(array) else []
    if array.ndim != 3:
        return []
    if array.shape[2] not in (1, 3, 4):
        if array.shape[0] != 3:  # A stack of grey frames, as Atari's wrappers give.
            return [*array] if _is_grey_image(array[0]) else []
        array = array.transpose(1, 2, 0)
    if array.dtype != np.uint8 and min(array.shape[:2]) < _LEAST_SIDE:
        return []
    return [array[..., 0] if array.shape[2] == 1 else array]


def _is_grey_image(array: np.ndarray) -> bool:
    if min(array.shape) < _LEAST_SIDE:
        return False
    if array.dtype == np.uint8:
        return array.size > _MOST_CELLS or array.max() >= _MOST_KINDS
    is_brightness = array.dtype.kind == "f" and array.min() >= 0 and array.max() <= 1
    return array.size > _MOST_CELLS and (is_brightness or array.dtype == np.uint16)


def _from_pixels(array: np.ndarray) -> Image.Image:
    if array.dtype == np.uint16:
        array = array >> 8
    elif array.dtype.kind == "f" and array.max() <= 1:
        array = array * 255
    if not (array.min() >= 0 and array.max() <= 255):
        raise ValueError(
            f"the image array {array.shape} must have values from 0 to 255, or floats from 0 to 1"
        )
    return Image.fromarray(np.rint(array).astype(np.uint8) if array.dtype != np.uint8 else array)
