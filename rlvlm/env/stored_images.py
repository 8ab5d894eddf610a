"""Carries an observation's pixels from an environment's process to a data worker, in a file.

The driver handles only a `StoredImage`, which is a few dozen bytes.
"""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image
from xxhash import xxh3_128_digest

from rlvlm.env.observations import Observation
from rlvlm.errors import TrainingError


@dataclass(frozen=True)
class StoredImage:
    #: A file of raw RGB pixels, on the environment's node.
    path: str
    size: tuple[int, int]
    digest: bytes


#: An observation as the driver has it.
StoredObservation = list[str | StoredImage]


def store(observation: Observation, folder: Path) -> StoredObservation:
    return [item if isinstance(item, str) else _store(item, folder) for item in observation]


def load(observation: Sequence[Any]) -> list[Any]:
    """With each `StoredImage` as its image."""
    return [
        Image.frombytes("RGB", item.size, Path(item.path).read_bytes())
        if isinstance(item, StoredImage)
        else item
        for item in observation
    ]


def images_in(observation: Sequence[Any]) -> list[StoredImage]:
    return [item for item in observation if isinstance(item, StoredImage)]


def _store(image: Image.Image, folder: Path) -> StoredImage:
    pixels, path = image.tobytes(), folder / f"{uuid.uuid4().hex}.rgb"
    try:
        folder.mkdir(mode=0o700, exist_ok=True)  # In a long run, the system may have cleared it.
        path.write_bytes(pixels)
    except OSError as error:  # The policy is not to blame, so this must not fail the episode.
        raise TrainingError(
            f"An observation's image can't be written to {folder}: {error.strerror}. "
            "Make room there, or set TMPDIR to another folder."
        ) from None
    return StoredImage(str(path), image.size, xxh3_128_digest(pixels))
