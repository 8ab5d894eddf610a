"""A group of workers that the driver calls like one object."""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

import ray
from ray import exceptions

from rlvlm.errors import TrainingError, UserError

E = TypeVar("E")
P = ParamSpec("P")
R = TypeVar("R")

#: Loading may have to download a model first.
START_TIMEOUT_S = 3 * 3600.0
# How long a rank's report of a broken connection waits for news of the peer that died.
CULPRIT_WAIT_S = 5
_PEER_GONE = re.compile(r"gloo|NCCL|Dist\w*Error|EngineDead|Executor failed|Worker.* died", re.I)
_GONE = (exceptions.RayActorError, exceptions.OutOfMemoryError, exceptions.ObjectLostError)


class WorkerLost(TrainingError):
    """A worker died or hung. Unlike other errors, this one may not happen again."""

    def __init__(self, group: str, message: str) -> None:
        super().__init__(message)
        self.group = group


@dataclass(frozen=True)
class Call(Generic[R]):
    """A call that one worker has been sent. `result` waits for it."""

    group: "WorkerGroup[Any]"
    worker: int
    ref: Any

    def result(self) -> R:
        return gather([self])[0]


class WorkerGroup(Generic[E]):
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

    def label(self, worker: int) -> str:
        try:
            return f"{self.name} worker {worker} ({ray.get(self._places[worker], timeout=0)})"
        except exceptions.RayError:
            return f"{self.name} worker {worker}"


def gather(calls: Sequence[Call[R]], timeout_s: float = 0) -> list[R]:
    results = {call.ref: result for call, result in as_completed(calls, timeout_s)}
    return [results[call.ref] for call in calls]


def as_completed(calls: Sequence[Call[R]], timeout_s: float = 0) -> Iterator[tuple[Call[R], R]]:
    """Raises as soon as one call fails, since the others may be waiting for it."""
    timeout_s = max([timeout_s, *(call.group.timeout_s for call in calls)])
    deadline, pending = time.monotonic() + timeout_s, {call.ref: call for call in calls}
    while pending:
        ready, _ = ray.wait(list(pending), timeout=max(deadline - time.monotonic(), 0))
        if not ready:
            late = ", ".join(call.group.label(call.worker) for call in pending.values())
            message = f"{late} gave no answer in {timeout_s:g} s (cluster.timeout_s)."
            raise WorkerLost(next(iter(pending.values())).group.name, message)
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
    except exceptions.RayTaskError as error:
        if isinstance(error.cause, UserError | TrainingError):
            raise error.cause from None
        cause = f"{type(error.cause).__name__}: {error.cause}".splitlines()[0]
        if "CUDA out of memory" in cause:
            raise TrainingError(
                f"{group.label(worker)} ran out of GPU memory. Lower actor.micro_batch_tokens or "
                f"rollout.gpu_memory_share, or add workers. {cause}"
            ) from error
        if isinstance(error.cause, _GONE) or _PEER_GONE.search(cause):
            raise WorkerLost(group.name, f"{group.label(worker)} lost a peer: {cause}") from error
        raise
    except _GONE as error:
        cause = str(error).strip().splitlines()[-1].partition(" There are some potential")[0]
        raise WorkerLost(group.name, f"{group.label(worker)} died: {cause}") from error
