"""A group of workers that the driver calls like one object."""

import re
import time
from collections.abc import Collection, Sequence
from typing import Any

import ray
from ray import exceptions

from rlvlm.errors import TrainingError, UserError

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


class WorkerGroup:
    def __init__(self, name: str, hosts: Sequence[Any], timeout_s: float = START_TIMEOUT_S) -> None:
        self.name, self.hosts, self.timeout_s = name, list(hosts), timeout_s
        self._places = [host.where.remote() for host in hosts]
        #: Which parts of the engine are on the GPU, if that is known.
        self.held: frozenset[str] | None = None

    def call(self, method: str, *args: Any) -> list[Any]:
        """Calls the same engine method on every worker."""
        return self.results([host.call.remote(method, *args) for host in self.hosts])

    def hold(self, parts: Collection[str]) -> None:
        if self.held != (wanted := frozenset(parts)):
            self.held = None
            self.call("hold", wanted)
            self.held = wanted

    def stop(self) -> None:
        for host in self.hosts:
            ray.kill(host)

    def results(self, calls: Sequence[Any], timeout_s: float = 0) -> list[Any]:
        """Takes a call per worker, from the first."""
        return gather({call: (self, worker) for worker, call in enumerate(calls)}, timeout_s)

    def result(self, call: Any, worker: int) -> Any:
        return gather({call: (self, worker)})[0]

    def label(self, worker: int) -> str:
        try:
            return f"{self.name} worker {worker} ({ray.get(self._places[worker], timeout=0)})"
        except exceptions.RayError:
            return f"{self.name} worker {worker}"


Calls = dict[Any, tuple[WorkerGroup, int]]


def gather(calls: Calls, timeout_s: float = 0) -> list[Any]:
    """Raises as soon as one call fails, since the others may be waiting for it."""
    timeout_s = max([timeout_s, *(group.timeout_s for group, _ in calls.values())])
    deadline, pending, done = time.monotonic() + timeout_s, list(calls), {}
    while pending:
        ready, pending = ray.wait(pending, timeout=max(deadline - time.monotonic(), 0))
        if not ready:
            late = ", ".join(calls[call][0].label(calls[call][1]) for call in pending)
            message = f"{late} gave no answer in {timeout_s:g} s (cluster.timeout_s)."
            raise WorkerLost(calls[pending[0]][0].name, message)
        try:
            done[ready[0]] = _fetch(ready[0], *calls[ready[0]])
        except WorkerLost as lost:
            if pending and isinstance(lost.__cause__, exceptions.RayTaskError):
                _raise_for_the_dead({call: calls[call] for call in pending})
            raise
    return [done[call] for call in calls]


def _raise_for_the_dead(calls: Calls) -> None:
    for call in ray.wait(list(calls), num_returns=len(calls), timeout=CULPRIT_WAIT_S)[0]:
        try:
            _fetch(call, *calls[call])
        except WorkerLost as lost:
            if not isinstance(lost.__cause__, exceptions.RayTaskError):
                raise


def _fetch(call: Any, group: WorkerGroup, worker: int) -> Any:
    try:
        return ray.get(call)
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
