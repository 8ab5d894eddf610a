"""Reads what a tool or an environment gives."""

from typing import Any

from PIL import Image

from rlvlm.data.media.images import check_size, on_white
from rlvlm.data.settings import LimitSettings
from rlvlm.errors import BadRow

#: Texts and RGB images, in order. No two texts are neighbours.
Observation = list[str | Image.Image]


def as_observation(value: Any, limits: LimitSettings) -> Observation:
    """Any other value than text, an image or a list of those is shown as its `str`, as in TRL."""
    items = value if isinstance(value, list | tuple) and value else [value]
    pieces = [_piece(item) for item in items]
    if any(piece is None for piece in pieces):
        if any(isinstance(piece, Image.Image) for piece in pieces):
            pieces = [str(i) if p is None else p for i, p in zip(items, pieces, strict=True)]
        else:
            items, pieces = [value], [str(value)]
    observation: Observation = []
    for item, piece in zip(items, pieces, strict=True):
        if isinstance(piece, Image.Image):
            observation.append(_usable(piece, limits))
            continue
        # Tokenizers crash on lone surrogates.
        text = str(piece).encode(errors="replace").decode()
        if observation and isinstance(observation[-1], str):
            observation[-1] += text if isinstance(item, dict) else f"\n{text}"
        else:
            observation.append(text)
    return observation


def _piece(item: Any) -> str | Image.Image | None:
    if isinstance(item, dict) and item.get("type") in ("text", "image"):  # TRL's content blocks.
        piece = item.get(item["type"])
        if item["type"] == "image" and not isinstance(piece, Image.Image):
            raise TypeError(f"an image block holds {piece!r:.60}, not a PIL image")
        item = piece
    return item if isinstance(item, str | Image.Image) else None


def _usable(image: Image.Image, limits: LimitSettings) -> Image.Image:
    try:
        check_size(*image.size, limits)
    except BadRow as error:
        raise ValueError(f"the image {error}") from None
    return on_white(image)
