"""The driver's side of a set of Ray workers: it sends them calls, and awaits their answers."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

import ray
from ray import exceptions

from rlvlm.workers.runtime.event_loop import cancel
from rlvlm.workers.runtime.faults import GONE, WorkerLost, explain
from rlvlm.workers.runtime.logs import WorkerLog
from rlvlm.workers.runtime.worker import Process

E = TypeVar("E")
P = ParamSpec("P")
R = TypeVar("R")

# How long a rank's report of a broken connection waits for news of the peer that died.
CULPRIT_WAIT_S = 5


@dataclass(frozen=True)
class Call(Generic[R]):
    """A call that has been sent to one worker."""

    client: "Client[Any]"
    worker: int
    ref: Any
    #: While the run starts, what the user is told that it waits for the worker to do.
    purpose: str = "load"

    async def result(self) -> R:
        """Raises WorkerLost if the worker dies, or takes over `cluster.timeout_s`."""
        deadline = asyncio.timeout(self.client.timeout_s)
        try:
            async with deadline:
                return await self.result_however_late()
        except TimeoutError:
            if deadline.expired():
                await give_up([self])
            raise

    async def result_however_late(self) -> R:
        client, worker = self.client, self.worker
        try:
            return await self.ref
        except (exceptions.RayTaskError, *GONE) as error:
            fault = explain(error, client.name, client.label(worker), client.log(worker))
            if fault is error:
                raise
            if isinstance(fault, WorkerLost):
                fault.worker = worker
            raise fault from (None if fault is getattr(error, "cause", None) else error)


class Client(Generic[E]):
    """Its workers each run an engine of type E. Calls name a method of E, so mypy checks them.

    A worker runs its calls one at a time, in the order in which they were sent.
    """

    def __init__(self, name: str, workers: Sequence[Any], timeout_s: float) -> None:
        self.name, self.timeout_s = name, timeout_s
        self.attach(workers)

    def attach(self, workers: Sequence[Any]) -> None:
        self.workers: list[Any] = []
        self._places: list[Any] = []
        self.extend(workers)

    def extend(self, workers: Sequence[Any]) -> list[int]:
        """Adds workers, and gives their numbers."""
        self.workers += workers
        self._places += [worker.where.remote() for worker in workers]
        return list(range(len(self.workers) - len(workers), len(self.workers)))

    def send(
        self, worker: int, method: Callable[Concatenate[E, P], R], *args: P.args, **named: P.kwargs
    ) -> Call[R]:
        return Call(self, worker, self.workers[worker].call.remote(method.__name__, *args, **named))

    def send_split(self, worker: int, count: int, method: Callable[..., Any], *args: Any) -> Any:
        """For a method that gives `count` results: a Call for each, to fetch or to pass on."""
        refs = self.workers[worker].call.options(num_returns=count).remote(method.__name__, *args)
        return [Call(self, worker, ref) for ref in refs]

    async def call(
        self, method: Callable[Concatenate[E, P], R], *args: P.args, **named: P.kwargs
    ) -> list[R]:
        """Runs the method on every worker."""
        workers = range(len(self.workers))
        return await gather([self.send(worker, method, *args, **named) for worker in workers])

    def each(self, send: Callable[[Any], Any]) -> list[Call[Any]]:
        """For the methods of `Worker` itself. `send` gets each worker's Ray handle."""
        return [Call(self, index, send(worker)) for index, worker in enumerate(self.workers)]

    def process(self, worker: int) -> Process | None:
        """None if it never came up."""
        try:
            return ray.get(self._places[worker], timeout=0)
        except exceptions.RayError:
            return None

    def label(self, worker: int) -> str:
        process = self.process(worker)
        return f"{self.name} worker {worker}" + (f" ({process})" if process else "")

    def log(self, worker: int) -> WorkerLog | None:
        return None


async def give_up(late: Sequence[Call[Any]]) -> None:
    names, client = ", ".join(call.client.label(call.worker) for call in late), late[0].client
    message = f"{names} gave no answer in {client.timeout_s:g} s (cluster.timeout_s)."
    lost = WorkerLost(client.name, message)
    lost.worker = late[0].worker
    raise lost


async def gather(
    calls: Sequence[Call[R]],
    timeout_s: float | None = None,
    on_timeout: Callable[[Sequence[Call[R]]], Awaitable[None]] = give_up,
) -> list[R]:
    """Raises as soon as one call fails, since the other workers may be waiting for that one.

    `on_timeout` gets the unanswered calls. If it returns, they get `timeout_s` again.
    """
    timeout_s = timeout_s or max((call.client.timeout_s for call in calls), default=0)
    tasks = {asyncio.create_task(call.result_however_late()): call for call in calls}
    pending = set(tasks)
    try:
        while pending:
            _, pending = await asyncio.wait(
                pending, timeout=timeout_s, return_when=asyncio.FIRST_EXCEPTION
            )
            if _errors(tasks):
                raise await _root_cause(tasks, pending)
            if pending:
                await on_timeout([call for task, call in tasks.items() if task in pending])
    except BaseException:
        await cancel(tasks)
        raise
    return [task.result() for task in tasks]


async def _root_cause(
    tasks: Collection[asyncio.Task[Any]], pending: Collection[asyncio.Task[Any]]
) -> BaseException:
    """A worker that only lost a peer is not to blame, if news comes of the peer's own fault."""
    if pending and all(map(_is_a_lost_peer, _errors(tasks))):
        await asyncio.wait(pending, timeout=CULPRIT_WAIT_S)
    return min(_errors(tasks), key=_is_a_lost_peer)


def _errors(tasks: Collection[asyncio.Task[Any]]) -> list[BaseException]:
    return [error for task in tasks if task.done() and (error := task.exception())]


def _is_a_lost_peer(error: BaseException) -> bool:
    return isinstance(error, WorkerLost) and isinstance(error.__cause__, exceptions.RayTaskError)
