"""The data workers, as the driver sees them. Some are beside it, and some on the run's nodes."""

import asyncio
import itertools
import math
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import ray
from xxhash import xxh3_128_digest

from rlvlm.chat.observations import Encoded
from rlvlm.data.rows import Row
from rlvlm.episode import Group, Segment
from rlvlm.errors import BadRow
from rlvlm.workers.data.engine import DataEngine, attach_later_media, attach_media, file_stamps
from rlvlm.workers.runtime.client import Call, Client
from rlvlm.workers.runtime.faults import WorkerLost
from rlvlm.workers.runtime.slots import even_share

ENGINE = "rlvlm.workers.data.engine:DataEngine"
DRIVERS_NODE = "driver"
ENCODINGS_PER_CALL = 16
_places = itertools.count()


def data_workers(cores: Sequence[int], total: int | None) -> list[int]:
    """How many each node gets, from its cores. The driver's is the first, and always gets one."""
    if total is None:
        return [min(8, max(1, count // 4)) for count in cores]
    return [even_share(total, len(cores), node) for node in range(len(cores))]


class Preparing(NamedTuple):
    """A row that has been sent to a data worker."""

    row: Row
    #: For each result of `DataEngine.prepare`.
    calls: list[Call[Any]]


class _Encoding(NamedTuple):
    method: str
    args: tuple
    answer: asyncio.Future[Encoded | BadRow | None]


class DataClient(Client[DataEngine]):
    """Media stays in Ray's object store. What the driver gets holds only references to it.

    The run outlives a node that has only environments. So the workers there prepare no rows, and
    the media that they make is copied to another node before anyone gets a reference to it.
    """

    def __init__(
        self, by_node: Mapping[str, Sequence[Any]], forms: Sequence[str], timeout_s: float
    ) -> None:
        """`by_node` has each node's workers, and the driver's node under DRIVERS_NODE."""
        super().__init__("data", [w for workers in by_node.values() for w in workers], timeout_s)
        self._forms = forms
        self._sent = itertools.count()
        numbers = itertools.count()
        #: The workers of each node and of each place. The key None lists the workers
        #: of every node that runs a model or the driver.
        self._on_node: dict[str | None, list[int]] = {
            node: [next(numbers) for _ in workers] for node, workers in by_node.items()
        }
        self._on_node[None] = list(range(len(self.workers)))
        self._idle = {node: deque(workers) for node, workers in self._on_node.items()}
        self._waiting = {node: deque[_Encoding]() for node in self._on_node}
        self._tasks: set[asyncio.Task[None]] = set()
        self._arrays = WeakValueDictionary[tuple, np.ndarray]()
        #: The workers that can read the data's files, as far as is known.
        self._readers = list(range(len(self.workers)))
        #: The node of each worker that is there only for environments' images.
        self._env_nodes: dict[int, str] = {}
        self._adding = defaultdict[str, asyncio.Lock](asyncio.Lock)

    async def add_place(self, node: str, start: Callable[[], Awaitable[Sequence[Any]]]) -> str:
        """A name to give as `node` for the files of a new host there. `start` gives new workers.

        Each host has its own name, and so its own queue, which its replacement doesn't inherit.
        """
        async with self._adding[node]:
            if not self._on_node.get(node):
                self._on_node[node] = self.extend(await start())
                self._env_nodes |= dict.fromkeys(self._on_node[node], node)
        place = f"{node}/{next(_places)}"
        self._on_node[place] = self._on_node[node]
        self._idle[place], self._waiting[place] = deque(self._on_node[node]), deque()
        return place

    def drop_node_of(self, lost: WorkerLost) -> str | None:
        """If that worker was there only for environments, ends its node's, and gives the node."""
        if lost.role != self.name or lost.worker not in self._env_nodes:
            return None
        node = self._env_nodes[lost.worker]
        for worker in self._on_node.pop(node):
            del self._env_nodes[worker]
            ray.kill(self.workers[worker])
        return node

    def submit_row(self, row: Row) -> Preparing:
        return self._send_row(row, self._next(self._readers))

    async def wait_for_row(self, preparing: Preparing) -> Group | BadRow:
        """Another node may lack the row's files, so the driver's node has the last word."""
        call, *media = preparing.calls
        result, drivers_workers = await call.result(), self._on_node[DRIVERS_NODE]
        if not isinstance(result, BadRow):
            if preparing.row.taught:
                attach_later_media(result, media.pop().ref)
            self._attach(result.prompt, media)
        elif call.worker not in drivers_workers:
            # In place, since a row's result may be asked for again.
            preparing.calls[:] = self._send_row(preparing.row, self._next(drivers_workers)).calls
            result = await self.wait_for_row(preparing)
            if not isinstance(result, BadRow) and call.worker in self._readers:
                self._readers.remove(call.worker)
        return result

    async def encode(
        self, node: str | None, method: Callable[..., tuple[Any, ...]], *args: Any
    ) -> Encoded | BadRow | None:
        """Calls one of the engine's methods that encode a part of an episode.

        `node` is the node or the place that has the files which it reads, or None if it reads none.
        """
        answer = asyncio.get_running_loop().create_future()
        self._waiting[node].append(_Encoding(method.__name__, args, answer))
        self._use_idle_workers(node)
        return await answer

    def worker_on(self, node: str | None) -> int:
        return self._next(self._on_node[node])

    def _use_idle_workers(self, node: str | None) -> None:
        """What has piled up goes in one call, since a call through Ray is costly for the driver."""
        waiting, idle = self._waiting[node], self._idle[node]
        while waiting and idle:
            count = min(math.ceil(len(waiting) / len(idle)), ENCODINGS_PER_CALL)
            taken = [waiting.popleft() for _ in range(count)]
            if wanted := [encoding for encoding in taken if not encoding.answer.cancelled()]:
                task = asyncio.create_task(self._encode_all(node, idle.popleft(), wanted))
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)

    async def _encode_all(self, node: str | None, worker: int, encodings: list[_Encoding]) -> None:
        calls, forms = [(item.method, item.args) for item in encodings], len(self._forms)
        try:
            try:
                call, *media = self.send_split(
                    worker, 1 + forms * len(calls), DataEngine.encode_many, calls
                )
                results = await call.result()
            finally:
                self._idle[node].append(worker)
                self._use_idle_workers(node)
            if worker not in self._on_node[None]:
                media = await self._copied_from(worker, media)
            for number, result in enumerate(results):
                # Only a prompt, or an observation with media, has positions.
                if isinstance(result, Encoded) and result.segment.positions is not None:
                    self._attach(result.segment, media[number * forms : (number + 1) * forms])
                    result.segment.ids = self._one_copy_of(result.segment.ids)
                    result.segment.positions = self._one_copy_of(result.segment.positions)
                if (answer := encodings[number].answer).done():
                    continue
                if isinstance(result, FileNotFoundError):
                    answer.set_exception(result)
                else:
                    answer.set_result(result)
        except Exception as error:
            for encoding in encodings:
                if not encoding.answer.done():
                    encoding.answer.set_exception(error)

    async def _copied_from(self, maker: int, media: Sequence[Call[Any]]) -> list[Call[Any]]:
        """The same media, once it is on a node that the run can't outlive."""
        worker = self.worker_on(None)
        copy_here = self.workers[worker].copy_here.options(num_returns=1 + len(media))
        refs = copy_here.remote(*(call.ref for call in media))
        done, *copies = (Call[Any](self, worker, ref) for ref in refs)
        try:
            await done.result()
        except WorkerLost as failed:
            # Either worker may be the lost one. If it is the copier, this raises.
            await Call[Any](self, worker, self.workers[worker].where.remote()).result()
            if failed.__cause__:  # Each result is that error, and Ray logs those left unread.
                await asyncio.gather(*refs, return_exceptions=True)
            lost = WorkerLost(self.name, f"The images of {self.label(maker)} went with its node.")
            lost.worker = maker
            raise lost from None
        return copies

    def _one_copy_of(self, array: np.ndarray) -> np.ndarray:
        """Screenshots of one size all have the same placeholder ids, and the same positions."""
        copy = array.copy()  # Ray's array would keep the call's whole answer in memory.
        copy.flags.writeable = False
        return self._arrays.setdefault((copy.dtype, copy.shape, xxh3_128_digest(copy.data)), copy)

    def _next(self, workers: Sequence[int]) -> int:
        return workers[next(self._sent) % len(workers)]

    def _send_row(self, row: Row, worker: int) -> Preparing:
        stamps = () if worker in self._on_node[DRIVERS_NODE] else (file_stamps(row),)
        results = 1 + len(self._forms) + (1 if row.taught else 0)
        return Preparing(row, self.send_split(worker, results, DataEngine.prepare, row, *stamps))

    def _attach(self, segment: Segment, calls: Sequence[Call[Any]]) -> None:
        attach_media(segment, dict(zip(self._forms, (call.ref for call in calls), strict=True)))
