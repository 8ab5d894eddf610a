"""Boxes of global tensors, and reading them in place from torch's distributed checkpoint format."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list


@dataclass(frozen=True)
class Box:
    #: The global tensor's name and shape.
    key: str
    whole: tuple[int, ...]
    offsets: tuple[int, ...]
    #: A view of the rank's own memory, with as many axes as the global tensor.
    data: Tensor
    #: How many of the first axes count layers or experts. No box spans two of those.
    stacked: int = 0

    @property
    def chunk(self) -> dcp.ChunkStorageMetadata:
        return dcp.ChunkStorageMetadata(torch.Size(self.offsets), self.data.shape)

    def cut(self, start: int, values: Tensor, largest: float = math.inf) -> Iterator["Box"]:
        """Boxes over `values`, which stand for this box's flat elements from `start` on."""
        shape = self.data.shape
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        while room := int(min(len(values), largest)):
            index = [start // stride % size for stride, size in zip(strides, shape, strict=True)]
            # The first axis of which a whole slice begins here, and fits.
            axis = next(a for a, step in enumerate(strides) if step <= room and not start % step)
            count = min(room // strides[axis], shape[axis] - index[axis])
            taken = count * strides[axis]
            data = values[:taken].view(*[1] * axis, count, *shape[axis + 1 :])
            offsets = tuple(map(sum, zip(self.offsets, index, strict=True)))
            yield replace(self, offsets=offsets, data=data)
            start, values = start + taken, values[taken:]


def read(boxes: Iterable[Box], folder: Path, renamed: Mapping[str, str]) -> None:
    """Fills the boxes, however the tensors were cut. `renamed` replaces parts of stored keys."""
    dcp.load({}, checkpoint_id=folder, planner=_Reading(list(boxes), renamed))


def respelt(key: str, renamed: Mapping[str, str]) -> str:
    for old, new in renamed.items():
        key = key.replace(old, new)
    return key


class _Reading(dcp.DefaultLoadPlanner):
    def __init__(self, boxes: list[Box], renamed: Mapping[str, str]) -> None:
        super().__init__()
        self.boxes, self.renamed = boxes, renamed

    def create_local_plan(self) -> dcp.LoadPlan:
        assert self.metadata
        stored = _tensors(self.metadata)
        keys = {respelt(key, self.renamed): key for key in stored}
        # Each box is compared only with the stored ones of its own layer and expert.
        near = defaultdict(list)
        for key, whole, stacked in {(box.key, box.whole, box.stacked) for box in self.boxes}:
            if key not in keys or stored[keys[key]].size != whole:
                raise ValueError(f"It has no {key} of shape {whole}.")
            for chunk in stored[keys[key]].chunks:
                near[key, *chunk.offsets[:stacked]].append(chunk)
        items = []
        for number, box in enumerate(self.boxes):
            key, target = keys[box.key], MetadataIndex(box.key, box.offsets, number)
            tensor = replace(stored[key], chunks=near[box.key, *box.offsets[: box.stacked]])
            found = create_read_items_for_chunk_list(key, tensor, [box.chunk])
            items += [replace(item, dest_index=target) for item in found]
        return dcp.LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        assert index.index is not None
        return self.boxes[index.index].data


def _tensors(metadata: dcp.Metadata) -> dict[str, dcp.TensorStorageMetadata]:
    entries = metadata.state_dict_metadata.items()
    return {key: entry for key, entry in entries if isinstance(entry, dcp.TensorStorageMetadata)}
