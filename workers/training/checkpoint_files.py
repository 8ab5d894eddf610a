"""Writes a checkpoint's files while training goes on, in torch's distributed format.

Each rank writes one file on a thread of its own, and meets no other rank. It leaves a receipt
beside the file, since by then it may be too busy to be asked, or lost. The driver then adds the
index of them all.
"""

import io
import json
import os
import pickle
import shutil
import sys
import threading
import zlib
from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO, NamedTuple

import torch

from rlvlm.compat.checkpoints import INDEX, Stored, write_index
from rlvlm.errors import TrainingError
from rlvlm.workers.training.boxes import Box

#: The most values in a stored box. One passes whole through host memory, to be written or read.
LARGEST = 2**22
#: About the most of a file that is in the page cache at once.
FLUSH_BYTES = 2**27
UPDATES, RECEIPT = "updates.json", ".receipt"


class RankFile(NamedTuple):
    name: str
    checksum: int
    boxes: list[Stored]
    optimizer_steps: int


class Writer:
    """It reads the rank's own tensors until `let_go`, so on a CPU there is seldom much to copy."""

    def __init__(self, boxes: Iterable[Box], folder: Path, rank: int, optimizer_steps: int) -> None:
        self._left = deque(part for box in boxes for part in _small(box))
        self._lock, self._has_copies = threading.Lock(), False
        if any(not box.data.is_cpu for box in self._left):  # The thread must leave a GPU alone.
            self.let_go()
        threads = ThreadPoolExecutor(1, "checkpoint")
        self.file = threads.submit(self._write, folder / f"__{rank}_0.distcp", optimizer_steps)
        threads.shutdown(wait=False)

    def let_go(self) -> None:
        """Copies what it has yet to write. Call it before the tensors change."""
        with self._lock:
            if not self._has_copies:
                self._left, self._has_copies = deque(map(_copied, self._left)), True

    def _take_box(self, buffer: io.BytesIO) -> Box | None:
        """Puts its bytes at the start of the buffer, which keeps its pages from box to box."""
        with self._lock:
            if not self._left:
                return None
            buffer.seek(0)
            torch.save(_without_neighbours((box := self._left.popleft()).data), buffer)
            return box

    def _write(self, path: Path, optimizer_steps: int) -> RankFile:
        stored, checksum, flushed, buffer = [], 0, 0, io.BytesIO()
        try:
            with path.open("wb") as file:
                while box := self._take_box(buffer):
                    with buffer.getbuffer()[: buffer.tell()] as saved:
                        place = path.name, file.tell(), file.write(saved)
                        checksum = zlib.crc32(saved, checksum)
                    about = box.key, box.whole, box.offsets, tuple(box.data.shape), box.data.dtype
                    stored.append(Stored(*about, *place))
                    if file.tell() - flushed >= FLUSH_BYTES:
                        flushed = _flush(file)
                _flush(file)
            written = RankFile(path.name, checksum, stored, optimizer_steps)
            (draft := path.with_suffix(".draft")).write_bytes(pickle.dumps(written))
            draft.rename(path.with_suffix(RECEIPT))
        except OSError as error:
            raise _unwritable(path.parent, error) from error
        finally:
            with self._lock:
                self._left.clear()
        return written


def receipts(folder: Path, ranks: int) -> list[RankFile] | None:
    """None until every rank has left one."""
    if len(found := [*folder.glob(f"*{RECEIPT}")]) < ranks:
        return None
    return [pickle.loads(path.read_bytes()) for path in sorted(found)]


def complete(folder: Path, files: Sequence[RankFile]) -> dict[str, int]:
    """Adds what the ranks' files need to be loaded. Gives every file's checksum."""
    try:
        for file in files:
            (folder / file.name).with_suffix(RECEIPT).unlink(missing_ok=True)
        write_index((box for file in files for box in file.boxes), folder)
        (folder / UPDATES).write_text(json.dumps(files[0].optimizer_steps))
    except OSError as error:
        raise _unwritable(folder, error) from error
    # On no other thread, since none can start if Python is exiting meanwhile.
    small = {name: zlib.crc32((folder / name).read_bytes()) for name in (INDEX, UPDATES)}
    return small | {file.name: file.checksum for file in files}


def share_to_check(names: Iterable[str], rank: int, ranks: int) -> list[str]:
    """Mostly the file that this rank is about to load, which is then in its node's memory."""
    numbers = {name: name.lstrip("_").partition("_")[0] for name in names}
    return [name for name, n in numbers.items() if (int(n) if n.isdigit() else 0) % ranks == rank]


def _small(box: Box) -> Iterable[Box]:
    if box.data.numel() <= LARGEST:
        return [box] if box.data.numel() else []
    return box.cut(0, box.data.flatten(), LARGEST)


def _copied(box: Box) -> Box:
    return replace(box, data=box.data.to("cpu", copy=True, memory_format=torch.contiguous_format))


def _without_neighbours(data: torch.Tensor) -> torch.Tensor:
    """torch would save all of a view's storage. A copy would take threads from the step."""
    data = data.detach().contiguous()
    start = int(data.storage_offset()) * data.itemsize
    own = data.untyped_storage()[start : start + data.nbytes]
    return data.new_empty(0).set_(own).view(data.shape)


def _flush(file: BinaryIO) -> int:
    """Gives its size. Its pages are freed for the next ones, since fresh pages are slow to get."""
    file.flush()
    os.fsync(file.fileno())
    if sys.platform == "linux":
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return file.tell()


def _unwritable(folder: Path, error: OSError) -> TrainingError:
    free = f" It has {shutil.disk_usage(folder).free / 1e9:.1f} GB free." if folder.exists() else ""
    return TrainingError(
        f"A checkpoint can't be written to {folder}. Is the disk full, or over its quota?"
        f"{free} {error}"
    )
