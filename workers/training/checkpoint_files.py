"""Writes a checkpoint's files while training goes on, in torch's distributed format.

Each rank writes one file on a thread of its own, and meets no other rank. The driver then adds
the index of them all.
"""

import io
import json
import os
import shutil
import threading
import zlib
from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from rlvlm.checksums import checksums
from rlvlm.compat.checkpoints import INDEX, Stored, write_index
from rlvlm.errors import TrainingError
from rlvlm.workers.training.boxes import Box

#: The most values in a stored box. One passes whole through host memory, to be written or read.
LARGEST = 2**22
UPDATES = "updates.json"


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

    def _next(self) -> Box | None:
        with self._lock:
            if not self._left:
                return None
            box = self._left.popleft()
            return box if self._has_copies else _copied(box)

    def _write(self, path: Path, optimizer_steps: int) -> RankFile:
        stored, checksum = [], 0
        try:
            with path.open("wb") as file:
                while box := self._next():
                    torch.save(box.data, buffer := io.BytesIO())
                    place = path.name, file.tell(), file.write(buffer.getbuffer())
                    checksum = zlib.crc32(buffer.getbuffer(), checksum)
                    about = box.key, box.whole, box.offsets, tuple(box.data.shape), box.data.dtype
                    stored.append(Stored(*about, *place))
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise _unwritable(path.parent, error) from error
        finally:
            with self._lock:
                self._left.clear()
        return RankFile(path.name, checksum, stored, optimizer_steps)


def complete(folder: Path, files: Sequence[RankFile]) -> dict[str, int]:
    """Adds what the ranks' files need to be loaded. Gives every file's checksum."""
    try:
        write_index((box for file in files for box in file.boxes), folder)
        (folder / UPDATES).write_text(json.dumps(files[0].optimizer_steps))
    except OSError as error:
        raise _unwritable(folder, error) from error
    return checksums(folder, [INDEX, UPDATES]) | {file.name: file.checksum for file in files}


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


def _unwritable(folder: Path, error: OSError) -> TrainingError:
    free = f" It has {shutil.disk_usage(folder).free / 1e9:.1f} GB free." if folder.exists() else ""
    return TrainingError(
        f"A checkpoint can't be written to {folder}. Is the disk full, or over its quota?"
        f"{free} {error}"
    )
