"""Tells whether files are still what they were."""

import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def checksums(folder: Path, names: Sequence[str]) -> dict[str, int]:
    """Each file's CRC-32."""
    with ThreadPoolExecutor(8) as threads:
        return dict(zip(names, threads.map(_crc, (folder / name for name in names)), strict=True))


def _crc(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while chunk := file.read(2**24):
            value = zlib.crc32(chunk, value)
    return value
