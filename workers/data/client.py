"""The data workers, as the driver sees them. Some are beside it, and some on the run's nodes."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rlvlm.data.rows import Row
from rlvlm.episode import Group
from rlvlm.errors import BadRow
from rlvlm.workers.data.engine import RESULTS, DataEngine, attach_media, file_stamps
from rlvlm.workers.runtime.client import Call, Client

ENGINE = "rlvlm.workers.data.engine:DataEngine"


def data_workers(cores: Sequence[int], total: int | None) -> list[int]:
    """How many each node gets, from its cores. The driver's is the first, and always gets one."""
    if total is None:
        return [min(8, max(1, own // 4)) for own in cores]
    return [len(range(node, total, len(cores))) for node in range(len(cores))]


class Preparing(NamedTuple):
    row: Row
    calls: list[Call[Any]]


class DataClient(Client[DataEngine]):
    """Another node may lack the rows' files, so the driver's node has the last word on a row."""

    def __init__(self, near: Sequence[Any], far: Sequence[Any], timeout_s: float) -> None:
        super().__init__("data", [*near, *far], timeout_s)
        self._near, self._turns = range(len(near)), itertools.count()
        #: The workers that have not yet failed on a row that was good.
        self._readers = list(range(len(self.workers)))

    def prepare(self, row: Row) -> Preparing:
        return self._send(row, self._next(self._readers))

    def result(self, preparing: Preparing) -> Group | BadRow:
        """Waits for it. A group's media stays in Ray's store."""
        made, *media = preparing.calls
        if not isinstance(result := made.result(), BadRow):
            attach_media(result.prompt, [call.ref for call in media])
        elif made.worker not in self._near:
            # In place, since a row's result may be asked for again.
            preparing.calls[:] = self._send(preparing.row, self._next(self._near)).calls
            result = self.result(preparing)
            if not isinstance(result, BadRow) and made.worker in self._readers:
                self._readers.remove(made.worker)
        return result

    def observe(self, reads_files: bool, method: Callable[..., Any], *args: Any) -> list[Call[Any]]:
        worker = self._next(self._near if reads_files else range(len(self.workers)))
        return self.send_split(worker, RESULTS, DataEngine.observe, method, *args)

    def _next(self, workers: Sequence[int]) -> int:
        return workers[next(self._turns) % len(workers)]

    def _send(self, row: Row, worker: int) -> Preparing:
        stamps = () if worker in self._near else (file_stamps(row),)
        return Preparing(row, self.send_split(worker, RESULTS, DataEngine.prepare, row, *stamps))
