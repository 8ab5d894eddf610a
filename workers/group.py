"""A group of workers that the driver calls like one object."""

from collections.abc import Sequence
from typing import Any

import ray

from rlvlm.errors import TrainingError, UserError


class WorkerGroup:
    def __init__(self, name: str, hosts: Sequence[Any]) -> None:
        self.name = name
        self.hosts = list(hosts)

    def call(self, method: str, *args: Any) -> list[Any]:
        """Calls the same engine method on every worker."""
        return self.results([host.call.remote(method, *args) for host in self.hosts])

    def stop(self) -> None:
        for host in self.hosts:
            ray.kill(host)

    def results(self, calls: Sequence[Any]) -> list[Any]:
        """Takes a call per worker. Raises as soon as one fails: the others may wait for it."""
        pending, done = list(calls), {}
        while pending:
            (call,), pending = ray.wait(pending)
            done[call] = self.result(call, calls.index(call))
        return [done[call] for call in calls]

    def result(self, call: Any, worker: int) -> Any:
        try:
            return ray.get(call)
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, UserError | TrainingError):
                raise error.cause from None
            raise
        except (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError) as error:
            raise TrainingError(f"{self.name} worker {worker} died: {error}") from error
