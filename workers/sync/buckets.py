"""How a bucket of weights gets from the actor to a rollout engine.

The actor packs weights into a `Bucket`, and the engine opens it. Only the payload differs:

| Route  | Payload                                                                     |
|--------|-----------------------------------------------------------------------------|
| `host` | The weights themselves, which Ray carries in its object store               |
| `ipc`  | A handle to one buffer, from the actor rank on the engine's own GPU         |
| `nccl` | None: rank 0 broadcasts the buffer to every engine, over gloo if on the CPU |
"""

import ctypes
import math
import os
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, BinaryIO

import torch
from torch.multiprocessing.reductions import reduce_tensor

from rlvlm.compat.torch import open_cuda_handle, shareable_buffer
from rlvlm.weights import Weight
from rlvlm.workers.runtime.rendezvous import Member

ALIGNMENT = 256
# From Linux's memfd.h.
MFD_CLOEXEC = 1


@dataclass
class Bucket:
    route: str
    #: Each weight's names, dtype and shape.
    labels: list[tuple[tuple[str, ...], torch.dtype, tuple[int, ...]]]
    payload: Any = None

    @property
    def size(self) -> int:
        return self._offsets()[-1]

    def within(self, buffer: torch.Tensor) -> list[Weight]:
        """The weights, as views of a buffer of `size` bytes."""
        return [
            Weight(names, buffer[start:].view(dtype)[: math.prod(shape)].view(shape))
            for (names, dtype, shape), start in zip(self.labels, self._offsets(), strict=False)
        ]

    def _offsets(self) -> list[int]:
        sizes = (math.prod(shape) * dtype.itemsize for _, dtype, shape in self.labels)
        return [0, *accumulate(size + -size % ALIGNMENT for size in sizes)]


class Endpoint:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._link: Any = None

    def connect(self, member: Member) -> None:
        """Joins the group of the `nccl` route, whose rank 0 sends."""
        self._link = member.join_apart(self.device)

    def _broadcast(self, buffer: torch.Tensor) -> None:
        self._link.broadcast(buffer, 0).wait()
        if self.device.type == "cuda":  # Two NCCL groups at work on one GPU can deadlock.
            torch.cuda.synchronize(self.device)

    def _buffer(self, bucket: Bucket) -> torch.Tensor:
        return torch.empty(bucket.size, dtype=torch.uint8, device=self.device)


class Sender(Endpoint):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        #: One buffer is still being read while the next is filled.
        self.lent: deque[Any] = deque(maxlen=2)

    def pack(self, lists: Iterable[list[Weight]], route: str, sends: bool) -> Iterator[Bucket]:
        """A rank that only helps to gather gives buckets with no payload."""
        for weights in lists:
            bucket = Bucket(route, [(w.names, w.tensor.dtype, (*w.tensor.shape,)) for w in weights])
            if not sends:
                yield bucket
            elif route == "host":
                yield Bucket(route, bucket.labels, weights)
            elif route == "ipc":
                self.lent.append(self._lend(bucket, weights))
                yield bucket
            else:
                buffer = _filled(self._buffer(bucket), bucket, weights)
                yield bucket
                self._broadcast(buffer)  # Only now do the engines have the bucket, and listen.

    def _lend(self, bucket: Bucket, weights: list[Weight]) -> Any:
        """Gives what must be kept while the bucket's handle is in use."""
        if self.device.type == "cuda":
            buffer = _filled(shareable_buffer(bucket.size, self.device), bucket, weights)
            bucket.payload = reduce_tensor(buffer)[1]
            return buffer
        file = _memory_file()
        bucket.payload = f"/proc/{os.getpid()}/fd/{file.fileno()}"
        _filled(_mapped(bucket), bucket, weights)
        return file


class Receiver(Endpoint):
    def open(self, bucket: Bucket) -> list[Weight]:
        """Gives weights that outlive the sender's buffer, since vLLM may keep them a while."""
        if bucket.route == "host":
            return bucket.payload
        buffer = self._buffer(bucket)
        if bucket.route == "nccl":
            self._broadcast(buffer)
        elif self.device.type == "cuda":
            buffer.copy_(lent := open_cuda_handle(bucket.payload, self.device))
            torch.cuda.synchronize(lent.device)
        else:
            buffer.copy_(_mapped(bucket))
        return bucket.within(buffer)


def _filled(buffer: torch.Tensor, bucket: Bucket, weights: list[Weight]) -> torch.Tensor:
    for place, weight in zip(bucket.within(buffer), weights, strict=True):
        place.tensor.copy_(weight.tensor)
    return buffer


def _memory_file() -> BinaryIO:
    """A file that is freed with its process. conda-forge's Python lacks `os.memfd_create`."""
    number = ctypes.CDLL(None, use_errno=True).memfd_create(b"weights", MFD_CLOEXEC)
    if number < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return os.fdopen(number, "rb")


def _mapped(bucket: Bucket) -> torch.Tensor:
    return torch.from_file(bucket.payload, shared=True, size=bucket.size, dtype=torch.uint8)
