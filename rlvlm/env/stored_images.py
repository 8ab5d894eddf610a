"""Carries an observation's pixels from an environment's process to a data worker, in a file.

The driver handles only a `StoredImage`, which is a few dozen bytes.
"""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from PIL import Image
from xxhash import xxh3_128_digest

from rlvlm.data.media.images import decode_again
from rlvlm.env.observations import Observation
from rlvlm.errors import TrainingError

_RAW = ".rgb"


@dataclass(frozen=True)
class StoredImage:
    #: A file on the environment's node: of raw RGB pixels, or as an agent sent it.
    path: str = field(repr=False)
    size: tuple[int, int]
    #: Of its pixels.
    digest: bytes


#: An observation as the driver has it.
StoredObservation = list[str | StoredImage]


def store(observation: Observation, folder: Path) -> StoredObservation:
    return [item if isinstance(item, str) else _store(item, folder) for item in observation]


def load(observation: Sequence[Any]) -> list[Any]:
    """With each `StoredImage` as its image."""
    return [_load(item) if isinstance(item, StoredImage) else item for item in observation]


def images_in(observation: Sequence[Any]) -> list[StoredImage]:
    return [item for item in observation if isinstance(item, StoredImage)]


def compressed(image: StoredImage, original: bytes) -> StoredImage:
    """The same image in the file that it was decoded from, which is far smaller to keep."""
    return replace(image, path=_write(original, Path(image.path).with_suffix(".sent")))


def _load(image: StoredImage) -> Image.Image:
    content = Path(image.path).read_bytes()
    is_raw = image.path.endswith(_RAW)
    return Image.frombytes("RGB", image.size, content) if is_raw else decode_again(content)


def _store(image: Image.Image, folder: Path) -> StoredImage:
    path = _write(pixels := image.tobytes(), folder / f"{uuid.uuid4().hex}{_RAW}")
    return StoredImage(path, image.size, xxh3_128_digest(pixels))


def _write(content: bytes, path: Path) -> str:
    try:
        # In a long run, the system may have cleared it.
        path.parent.mkdir(mode=0o700, exist_ok=True)
        path.write_bytes(content)
    except OSError as error:  # The policy is not to blame, so this must not fail the episode.
        raise TrainingError(
            f"An observation's image can't be written to {path.parent}: {error.strerror}. "
            "Make room there, or set TMPDIR to another folder."
        ) from None
    return str(path)
