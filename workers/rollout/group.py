"""The rollout workers, as the driver sees them: requests go in, and episodes come out."""

import time
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, cast

from rlvlm.episode import Episode
from rlvlm.packing import balance
from rlvlm.workers.rollout.engine import Finished, Request, RolloutEngine
from rlvlm.workers.runtime.group import Call, WorkerLost, answered, as_completed
from rlvlm.workers.runtime.supervisor import RoleGroup
from rlvlm.workers.sync.stream import WeightSync
from rlvlm.workers.training.group import TrainingGroup

ENGINES = {
    "vllm": "rlvlm.workers.rollout.vllm_engine:VllmEngine",
    "transformers": "rlvlm.workers.rollout.transformers_engine:TransformersEngine",
}


class RolloutGroup(RoleGroup[RolloutEngine]):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        #: The requests that have not ended, and the episodes that nobody has taken yet.
        self._open: dict[int, Request] = {}
        self._finished: Finished = {}
        self._quiet_s = 0.0

    def load(self) -> list[Call[Any]]:
        """New workers have no weights yet, and get the open requests again."""
        self._source = cast(TrainingGroup, self.supervisor.groups[str(self.role.weights_from)])
        self.sync = WeightSync(self._source, self)
        self._has_weights, self._unsent, self._quiet_s = False, set(self._open), 0
        #: For each worker, the ids of its requests, and its unanswered calls in order.
        self._sent: list[set[int]] = [set() for _ in self.workers]
        self._calls: list[deque[Call[Finished]]] = [deque() for _ in self.workers]
        return self.each(lambda w: w.start.remote(ENGINES[self.role.engine], self.role.setup))

    def submit(self, requests: Sequence[Request], unattended: bool = False) -> None:
        """`unattended` requests run to their end even while the driver is busy elsewhere."""
        self._open |= {request.id: request for request in requests}
        self._unsent |= {request.id for request in requests}
        with self.supervisor.timer.phase(self.name):
            self.supervisor.run(lambda: self._send(unattended))

    def as_finished(self, requests: Sequence[Request]) -> Iterator[tuple[int, list[Episode]]]:
        """Each request's index and episodes, as it ends. Leaving early aborts the rest."""
        waiting = {request.id: index for index, request in enumerate(requests)}
        try:
            while waiting:
                if not (ended := waiting.keys() & self._finished.keys()):
                    self._wait()
                yield from ((waiting.pop(key), self._finished.pop(key)) for key in sorted(ended))
        finally:
            self.abort(set(waiting))

    def exchange(self, new: Sequence[Request], ids: Collection[int], wait_s: float) -> Finished:
        """For turns, which come one by one: takes `new`, and gives those of `ids` that ended."""
        self._open |= {request.id: request for request in new}
        self._unsent |= {request.id for request in new}
        if self._open:
            self.supervisor.run(lambda: self._glance(wait_s))
        return {key: self._finished.pop(key) for key in sorted(self._finished) if key in ids}

    def abort(self, ids: set[int]) -> None:
        self._finished = {key: own for key, own in self._finished.items() if key not in ids}
        self._open = {key: request for key, request in self._open.items() if key not in ids}
        self._unsent -= ids
        for worker, sent in enumerate(self._sent):
            if own := sent & ids:
                self.send(worker, RolloutEngine.abort, own)
                sent -= own

    def load_weights(self) -> None:
        """Syncs the actor's weights. Open requests end first, so that none sees two versions."""
        self.drain()
        with self.supervisor.timer.phase("sync"):
            self.supervisor.run(self._sync)

    def outdate(self) -> None:
        """The actor's weights have changed. They are synced when they are next needed."""
        self._has_weights = False

    def drain(self) -> None:
        """Waits for the open requests. `as_finished` still gives their episodes."""
        while self._open:
            self._wait()

    def wake(self) -> None:
        """Makes the engines ready to sample."""
        if not self._has_weights:
            self._sync()
        self.supervisor.turn({self.name: {"weights", "cache"}})

    def trimmed(self, request: Request) -> Request:
        """Without the form of its media that this engine doesn't read."""
        if self.role.engine != "vllm":
            return request
        prompt, *earlier = (replace(segment, media=None) for segment in request.context)
        return replace(request, prompt=prompt, earlier=earlier)

    def hung(self) -> WorkerLost:
        late = f"{self.name} ended no request in {self.timeout_s:g} s (cluster.timeout_s)."
        return WorkerLost(self.name, late)

    def hold(self, parts: Collection[str]) -> None:
        if self.held is None or self.held - set(parts):
            self._has_weights = False  # vLLM drops its weights when any part of it sleeps.
        super().hold(parts)

    def _sync(self) -> None:
        self.supervisor.turn({self._source.name: {"weights"}, self.name: {"weights"}})
        self.sync.run(self._source.version)
        self._has_weights = True

    def _send(self, to_the_end: bool = False, may_wait: bool = False) -> None:
        """A worker gets its whole share in one call, so that timing can't change its batches.

        With `may_wait`, a busy worker's share stays here to grow, not behind its other calls.
        """
        if not self._unsent:
            return
        self.wake()
        for worker, own in enumerate(self._shares([self._open[k] for k in sorted(self._unsent)])):
            if own and not (may_wait and len(self._calls[worker]) > 1):
                trimmed = [self.trimmed(request) for request in own]
                call = self.send(worker, RolloutEngine.advance, trimmed, to_the_end)
                self._calls[worker].append(call)
                self._sent[worker] |= (ids := {request.id for request in own})
                self._unsent -= ids

    def _shares(self, requests: list[Request]) -> list[list[Request]]:
        count, free = len(self.workers), [request for request in requests if not request.lineage]
        costs = [len(r.prompt.ids) + r.sampling.n * (r.sampling.max_tokens or 0) for r in free]
        shares = [[free[index] for index in share] for share in balance(costs, count)]
        for request in requests:
            if request.lineage:
                shares[request.lineage[0] % count].append(request)
        return shares

    def _glance(self, wait_s: float) -> None:
        """Only time spent here counts towards a hang, since the driver has other work too."""
        start = time.monotonic()
        self._send(may_wait=True)
        for call in answered(self._oldest_calls(), wait_s):
            self._keep(finished := self._settle(call, call.result()))
            self._quiet_s *= not finished
        self._quiet_s += time.monotonic() - start
        if self._quiet_s > self.timeout_s:
            raise self.hung()

    def _wait(self) -> None:
        with self.supervisor.timer.phase(self.name):
            self.supervisor.run(self._receive)

    def _receive(self) -> None:
        """Returns once a request has ended. An engine that answers but ends none is hung too."""
        self._send()
        deadline = time.monotonic() + self.timeout_s
        while not (finished := self._poll()):
            if time.monotonic() > deadline:
                raise self.hung()
        self._keep(finished)

    def _keep(self, finished: Finished) -> None:
        self._finished |= {key: finished[key] for key in finished if self._open.pop(key, None)}

    def _poll(self) -> Finished:
        return self._settle(*next(as_completed(self._oldest_calls())))

    def _oldest_calls(self) -> list[Call[Finished]]:
        for worker, calls in enumerate(self._calls):
            # A second call waits in line, so that the engine never waits for the driver.
            while self._sent[worker] and len(calls) < 2:
                calls.append(self.send(worker, RolloutEngine.advance))
        return [calls[0] for calls in self._calls if calls]

    def _settle(self, call: Call[Finished], finished: Finished) -> Finished:
        self._calls[call.worker].popleft()
        self._sent[call.worker] -= finished.keys()
        return finished
