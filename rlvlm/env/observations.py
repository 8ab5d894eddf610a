"""Reads what a tool or an environment gives, so that no image is ever shown as text."""

import re
import sys
from collections import deque
from collections.abc import Collection, Iterator, Mapping, ValuesView
from dataclasses import fields, is_dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from PIL import Image

from rlvlm.data.media.references import payload, reference
from rlvlm.env.pictures import as_array, as_images, image_from
from rlvlm.redaction import redact_observation
from rlvlm.settings.data import DataSettings

#: Texts and RGB images, in order. No two texts are neighbours.
Observation = list[str | Image.Image]

#: The types of content parts, as TRL, OpenAI's two APIs, Anthropic and MCP write them.
_TEXT_PARTS = ("text", "input_text", "output_text")
_IMAGE_PARTS = ("image", "image_url", "input_image")
_MEDIA_PARTS = (*_IMAGE_PARTS, "video", "video_url", "audio", "audio_url", "input_audio")
_MEDIA_KEYS = (*_MEDIA_PARTS, "data", "source", "url", "path", "bytes", "base64")
_SURROGATE = re.compile("[\ud800-\udfff]")


class _Joined(str):
    """Text that follows the text before it with no line break."""


def as_observation(value: Any, settings: DataSettings) -> Observation:
    """A value with no image and no content part in it is shown as its `str`, as in TRL."""
    observation: Observation = []
    for piece in _pieces(value, settings):
        if isinstance(piece, Image.Image):
            observation.append(piece)
            continue
        text = _SURROGATE.sub("?", piece)  # Tokenizers crash on them.
        if observation and isinstance(observation[-1], str):
            observation[-1] += text if isinstance(piece, _Joined) else f"\n{text}"
        else:
            observation.append(text)
    return [redact_observation(item) if isinstance(item, str) else item for item in observation]


def without_info(value: Any) -> Any:
    """The observation in what `reset` gave, which in Gymnasium is `(observation, info)`."""
    is_pair = isinstance(value, tuple) and len(value) == 2
    if is_pair and isinstance(value[1], Mapping | None) and not _part_type(value[1]):
        return value[0]
    return value


def _pieces(value: Any, settings: DataSettings) -> Iterator[str | Image.Image]:
    if images := as_images(value, settings):
        yield from images
    elif isinstance(value, str):
        yield value
    elif isinstance(value, bytes | bytearray):
        yield value.decode(errors="replace")
    elif _is_sequence(value):
        yield from _from_list(value, settings)
    elif (named := _fields_of(value) or _attributes_around_an_image(value, settings)) is not None:
        yield from _from_fields(value, named, settings)
    else:
        yield _text(value)


def _is_sequence(value: Any) -> bool:
    """A stack of frames is often a deque, and frames of several sizes an array of objects."""
    if isinstance(value, np.ndarray):
        return value.dtype == object and value.ndim == 1 and value.size > 0
    return isinstance(value, list | tuple | deque | ValuesView) and not hasattr(value, "_fields")


def _from_list(items: Collection[Any], settings: DataSettings) -> list[str | Image.Image]:
    pieces = [piece for item in items for piece in _pieces(item, settings)]
    is_content = all(isinstance(item, str) or _part_type(_fields_of(item)) for item in items)
    return pieces if (len(items) and is_content) or _has_image(pieces) else [_text(items)]


def _from_fields(
    value: Any, named: Mapping[Any, Any], settings: DataSettings
) -> list[str | Image.Image]:
    """A content part is its content. Anything else that holds an image is a line for each key."""
    kind = _part_type(named)
    if kind in _TEXT_PARTS:
        return [_Joined(named["text"])]
    if kind in _IMAGE_PARTS:
        return [*_in_part(named, settings)]
    if kind:
        raise TypeError(f"it has a part of type {kind}, but can hold only text and images")
    pieces: list[str | Image.Image] = []
    for key, item in named.items():
        if len(named) > 1:
            pieces.append(f"{key}: ")
        for index, piece in enumerate(_pieces(item, settings)):
            pieces.append(_Joined(piece) if isinstance(piece, str) and not index else piece)
    return pieces if _has_image(pieces) else [_text(value)]


def _in_part(part: Mapping[str, Any], settings: DataSettings) -> list[Image.Image]:
    holder = part["source"] if isinstance(part.get("source"), Mapping) else part
    held = holder.get(part["type"], holder.get("data"))
    if images := as_images(held, settings):
        return images
    if isinstance(holder.get("data"), str):
        holder = {"base64": holder["data"]}
    if as_array(held) is not None or payload(dict(holder)) is None:
        raise TypeError(f"an image part holds no image: {part!r:.80}")
    return [image_from(reference(dict(holder), Path.cwd()), settings)]


def _part_type(named: Mapping[Any, Any] | None) -> str | None:
    kind = named.get("type") if named else None
    if not named or not isinstance(kind, str):
        return None
    is_text = kind in _TEXT_PARTS and isinstance(named.get("text"), str)
    is_media = kind in _MEDIA_PARTS and any(key in named for key in _MEDIA_KEYS)
    return kind if is_text or is_media else None


def _fields_of(value: Any) -> Mapping[Any, Any] | None:
    """Of a dict, a named tuple, a dataclass, a namespace or a pydantic model."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, type):
        return None
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True))
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, SimpleNamespace):
        return vars(value)
    return dict(value) if hasattr(value, "model_dump") else None


def _attributes_around_an_image(value: Any, settings: DataSettings) -> dict[str, Any] | None:
    """Of any other object that holds an image itself, unless it defines its own text."""
    if type(value).__str__ is not object.__str__ or not hasattr(value, "__dict__"):
        return None
    public = {name: item for name, item in vars(value).items() if not name.startswith("_")}
    return public if any(as_images(item, settings) for item in public.values()) else None


def _has_image(pieces: list[str | Image.Image]) -> bool:
    return any(isinstance(piece, Image.Image) for piece in pieces)


def _text(value: Any) -> str:
    """NumPy and torch would leave out the middle of a long array."""
    array = as_array(value)
    with np.printoptions(threshold=sys.maxsize):
        return str(array if array is not None and array.size > 1000 else value)
