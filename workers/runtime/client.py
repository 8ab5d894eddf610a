"""A group of workers that the driver calls like one object."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

import ray
from ray import exceptions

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
    """A call that one worker has been sent. `result` waits for it."""

    group: "Client[Any]"
    worker: int
    ref: Any
    #: What the worker is awaited for at the start, after "to".
    purpose: str = "load"

    def result(self) -> R:
        return gather([self])[0]


class Client(Generic[E]):
    """Its workers each run an engine of type E. Calls name a method of E, so mypy checks them."""

    def __init__(self, name: str, workers: Sequence[Any], timeout_s: float) -> None:
        self.name, self.timeout_s = name, timeout_s
        self.attach(workers)

    def attach(self, workers: Sequence[Any]) -> None:
        self.workers = list(workers)
        self._places = [worker.where.remote() for worker in workers]

    def send(
        self, worker: int, method: Callable[Concatenate[E, P], R], *args: P.args, **named: P.kwargs
    ) -> Call[R]:
        return Call(self, worker, self.workers[worker].call.remote(method.__name__, *args, **named))

    def send_split(self, worker: int, count: int, method: Callable[..., Any], *args: Any) -> Any:
        """For a method that gives `count` results: a Call for each, to fetch or to pass on."""
        refs = self.workers[worker].call.options(num_returns=count).remote(method.__name__, *args)
        return [Call(self, worker, ref) for ref in refs]

    def call(
        self, method: Callable[Concatenate[E, P], R], *args: P.args, **named: P.kwargs
    ) -> list[R]:
        """Runs the method on every worker, and waits."""
        return gather([self.send(i, method, *args, **named) for i in range(len(self.workers))])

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


def gather(calls: Sequence[Call[R]]) -> list[R]:
    results = {call.ref: result for call, result in as_completed(calls)}
    return [results[call.ref] for call in calls]


def answered(calls: Sequence[Call[R]], wait_s: float = 0) -> list[Call[R]]:
    """Those whose `result` is ready, after waiting so long for the first."""
    by_ref = {call.ref: call for call in calls}
    if not by_ref or not ray.wait(list(by_ref), timeout=wait_s)[0]:
        return []
    return [by_ref[ref] for ref in ray.wait(list(by_ref), num_returns=len(by_ref), timeout=0)[0]]


def give_up(late: Sequence[Call[Any]]) -> None:
    names, group = ", ".join(call.group.label(call.worker) for call in late), late[0].group
    message = f"{names} gave no answer in {group.timeout_s:g} s (cluster.timeout_s)."
    raise WorkerLost(group.name, message)


def as_completed(
    calls: Sequence[Call[R]],
    timeout_s: float | None = None,
    on_timeout: Callable[[Sequence[Call[R]]], None] = give_up,
) -> Iterator[tuple[Call[R], R]]:
    """Raises as soon as one call fails, since the others may be waiting for it.

    `on_timeout` gets the unanswered calls. If it returns, they get `timeout_s` again.
    """
    timeout_s = timeout_s or max((call.group.timeout_s for call in calls), default=0)
    deadline, pending = time.monotonic() + timeout_s, {call.ref: call for call in calls}
    while pending:
        ready, _ = ray.wait(list(pending), timeout=max(deadline - time.monotonic(), 0))
        if not ready:
            on_timeout(list(pending.values()))
            deadline = time.monotonic() + timeout_s
            continue
        call = pending.pop(ready[0])
        try:
            result = _fetch(call)
        except WorkerLost as lost:
            if pending and isinstance(lost.__cause__, exceptions.RayTaskError):
                _raise_for_the_dead(pending)
            raise
        yield call, result


def _raise_for_the_dead(calls: dict[Any, Call[Any]]) -> None:
    """One worker has lost a peer. Blames the worker that died, if news of one arrives."""
    for ref in ray.wait(list(calls), num_returns=len(calls), timeout=CULPRIT_WAIT_S)[0]:
        try:
            _fetch(calls[ref])
        except WorkerLost as lost:
            if not isinstance(lost.__cause__, exceptions.RayTaskError):
                raise


def _fetch(call: Call[R]) -> R:
    group, worker = call.group, call.worker
    try:
        return ray.get(call.ref)
    except (exceptions.RayTaskError, *GONE) as error:
        fault = explain(error, group.name, group.label(worker), group.log(worker))
        if fault is error:
            raise
        raise fault from (None if fault is getattr(error, "cause", None) else error)
