"""torch 2.13 writes a distributed checkpoint's index only inside a save in which all ranks meet."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.storage import WriteResult

INDEX = ".metadata"


class Stored(NamedTuple):
    """A box of a global tensor, and where in which file `torch.save` has put it."""

    key: str
    whole: tuple[int, ...]
    offsets: tuple[int, ...]
    shape: tuple[int, ...]
    dtype: torch.dtype
    file: str
    start: int
    length: int


def write_index(boxes: Iterable[Stored], folder: Path) -> None:
    """Raises ValueError unless the boxes together have as many values as each tensor."""
    tensors: dict[str, dcp.TensorStorageMetadata] = {}
    results = []
    for box in boxes:
        empty = dcp.TensorStorageMetadata(TensorProperties(box.dtype), torch.Size(box.whole), [])
        chunks = tensors.setdefault(box.key, empty).chunks
        index = MetadataIndex(box.key, box.offsets, len(chunks))
        chunks.append(dcp.ChunkStorageMetadata(torch.Size(box.offsets), torch.Size(box.shape)))
        results.append(
            WriteResult(index, box.length, _StorageInfo(box.file, box.start, box.length))
        )
    for key, tensor in tensors.items():
        if sum(chunk.sizes.numel() for chunk in tensor.chunks) != tensor.size.numel():
            raise ValueError(f"The ranks' parts of {key} don't add up to it.")
    dcp.FileSystemWriter(folder).finish(dcp.Metadata({**tensors}), [results])
