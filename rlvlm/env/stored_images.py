"""Carries an image from an environment's process or from the endpoint to a data worker, in a file.

The driver handles only a `StoredImage`, which is a few dozen bytes.
"""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from PIL import Image
from xxhash import xxh3_128_digest

from rlvlm.data.media.images import load_image, probe_image
from rlvlm.data.media.references import named
from rlvlm.env.observations import Observation
from rlvlm.errors import TrainingError
from rlvlm.settings.data import DataSettings

_RAW = ".rgb"


@dataclass(frozen=True)
class StoredImage:
    #: A file on the environment's node: of raw RGB pixels, or as an agent sent it.
    path: str = field(repr=False)
    size: tuple[int, int]
    #: Of that file's content.
    digest: bytes


#: An observation as the driver has it.
StoredObservation = list[str | StoredImage]


def store(observation: Observation, folder: Path) -> StoredObservation:
    return [item if isinstance(item, str) else _store(item, folder) for item in observation]


def load(observation: Sequence[Any], settings: DataSettings) -> list[Any]:
    """With each `StoredImage` as its image."""
    return [
        _load(item, settings) if isinstance(item, StoredImage) else item for item in observation
    ]


def images_in(observation: Sequence[Any]) -> list[StoredImage]:
    return [item for item in observation if isinstance(item, StoredImage)]


def store_file(content: bytes, settings: DataSettings, folder: Path) -> StoredImage:
    """An image file's content, which only a data worker will decode. Raises BadRow."""
    size = probe_image(content, settings)
    return StoredImage(
        _write(content, folder / f"{uuid.uuid4().hex}.sent"), size, xxh3_128_digest(content)
    )


def _load(image: StoredImage, settings: DataSettings) -> Image.Image:
    content = Path(image.path).read_bytes()
    if image.path.endswith(_RAW):
        return Image.frombytes("RGB", image.size, content)
    return named("an image", load_image, content, settings)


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
