"""The rollout workers, as the driver sees them: requests go in, and episodes come out."""

import time
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, cast

from rlvlm.episode import VisionFeatures
from rlvlm.packing import balance
from rlvlm.workers.rollout.engine import Finished, Request, RolloutEngine
from rlvlm.workers.rollout.weight_sync import WeightSync
from rlvlm.workers.runtime.client import Call, WorkerLost, answered, as_completed
from rlvlm.workers.runtime.supervisor import RoleClient
from rlvlm.workers.training.client import TrainingClient

ENGINES = {
    "vllm": "rlvlm.workers.rollout.vllm_engine:VllmEngine",
    "transformers": "rlvlm.workers.rollout.transformers_engine:TransformersEngine",
}


class RolloutClient(RoleClient[RolloutEngine]):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        #: The requests that have not ended, and the episodes that nobody has taken yet.
        self._open: dict[int, Request] = {}
        self._finished: Finished = {}
        self._quiet_s = 0.0
        self.passes_features: bool = self.role.setup.keeps_features
        #: The `id` of each segment whose features an open request will bring.
        self._wanted: set[int] = set()

    def load(self) -> list[Call[Any]]:
        """New workers have no weights yet, and get the open requests again."""
        self._source = cast(TrainingClient, self.supervisor.groups[str(self.role.weights_from)])
        self.sync = WeightSync(self._source, self)
        self._has_weights, self._unsent, self._quiet_s = False, set(self._open), 0
        #: For each worker, the ids of its requests, and its unanswered calls in order.
        self._sent: list[set[int]] = [set() for _ in self.workers]
        self._calls: list[deque[Call[Any]]] = [deque() for _ in self.workers]
        #: For each of those calls, the reference to the features that come with its answer.
        self._features: dict[Any, Any] = {}
        return self.each(lambda w: w.start.remote(ENGINES[self.role.engine], self.role.setup))

    def submit(self, requests: Sequence[Request]) -> None:
        self._admit(requests)
        with self.supervisor.timer.phase(self.name):
            self.supervisor.run(self._send)

    def wait(self) -> None:
        """Until another request has ended."""
        with self.supervisor.timer.phase(self.name):
            self.supervisor.run(self._receive)

    def take(self, ids: Collection[int]) -> Finished:
        """Those of `ids` that are known to have ended."""
        return {key: self._finished.pop(key) for key in sorted(self._finished) if key in ids}

    def exchange(self, new: Sequence[Request], ids: Collection[int], wait_s: float) -> Finished:
        """Takes `new`, waits for news no longer than `wait_s`, and gives what `take` does."""
        self._admit(new)
        if self._open:
            self.supervisor.run(lambda: self._glance(wait_s))
        return self.take(ids)

    def abort(self, ids: set[int]) -> None:
        self._finished = {key: own for key, own in self._finished.items() if key not in ids}
        for key in ids:
            self._close(key)
        self._unsent -= ids
        for worker, sent in enumerate(self._sent):
            if own := sent & ids:
                self.send(worker, RolloutEngine.abort, own)
                sent -= own

    def load_weights(self) -> None:
        """Syncs the actor's weights. Open requests go on with them, from their next token."""
        with self.supervisor.timer.phase("sync"):
            self.supervisor.run(self._sync)

    def outdate(self) -> None:
        """The actor's weights have changed. They are synced when they are next needed."""
        self._has_weights = False

    def drain(self) -> None:
        """Waits for the open requests. `take` still gives their episodes."""
        while self._open:
            self.wait()

    def wake(self) -> None:
        """Makes the engines ready to sample."""
        if not self._has_weights:
            self._sync()
        self.supervisor.turn({self.name: {"weights", "cache"}})

    def trimmed(self, request: Request) -> Request:
        """Without the forms of its media that this engine doesn't read."""
        unread: dict[str, Any] = {"media": None} if self.role.engine == "vllm" else {}
        prompt, *earlier = (
            replace(segment, features=None, **unread) for segment in request.context
        )
        return replace(request, prompt=prompt, earlier=earlier)

    def hung(self) -> WorkerLost:
        late = f"{self.name} ended no request in {self.timeout_s:g} s (cluster.timeout_s)."
        return WorkerLost(self.name, late)

    def hold(self, parts: Collection[str]) -> None:
        if self.held is None or self.held - set(parts):
            self._has_weights = False
            if self.role.engine == "vllm":  # It drops its weights when any part of it sleeps.
                self.sync.has_sent_all = False
        super().hold(parts)

    def _admit(self, requests: Sequence[Request]) -> None:
        self._open |= {request.id: request for request in requests}
        self._unsent |= {request.id for request in requests}
        for request in requests if requests and self._passes_features() else ():
            if request.routes_from is not None:  # It will be trained on.
                request.features_of = tuple(
                    place
                    for place, own in enumerate(request.context)
                    if own.positions is not None
                    and not own.features
                    and id(own) not in self._wanted
                )
                self._wanted |= {id(request.context[place]) for place in request.features_of}

    def _passes_features(self) -> bool:
        """Not at first, so that the mismatch compares the towers, before a sync and after one."""
        setup, groups = self.role.setup, self.supervisor.groups.values()
        readers = (group for group in groups if isinstance(group, TrainingClient))
        can_take = (group.takes_features_of(setup.model) for group in readers)
        return self.passes_features and self._source.version > 1 and all(can_take)

    def _close(self, key: int) -> bool:
        if request := self._open.pop(key, None):
            self._wanted -= {id(request.context[place]) for place in request.features_of}
        return request is not None

    def _sync(self) -> None:
        self.supervisor.turn({self._source.name: {"weights"}, self.name: {"weights"}})
        self.sync.run(self._source.version)
        self._has_weights = True

    def _send(self, may_wait: bool = False) -> None:
        """A worker gets its whole share in one call, so that timing can't change its batches.

        With `may_wait`, a busy worker's share stays here to grow, not behind its other calls.
        """
        if not self._unsent:
            return
        self.wake()
        for worker, own in enumerate(self._shares([self._open[k] for k in sorted(self._unsent)])):
            if own and not (may_wait and len(self._calls[worker]) > 1):
                self._advance(worker, [self.trimmed(request) for request in own])
                self._sent[worker] |= (ids := {request.id for request in own})
                self._unsent -= ids

    def _advance(self, worker: int, new: Sequence[Request] = ()) -> None:
        if self.role.setup.keeps_features:
            call, features = self.send_split(worker, 2, RolloutEngine.advance_with_features, new)
            self._features[call.ref] = features.ref
        else:
            call = self.send(worker, RolloutEngine.advance, new)
        self._calls[worker].append(call)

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

    def _receive(self) -> None:
        """Returns once a request has ended. An engine that answers but ends none is hung too."""
        self._send()
        deadline = time.monotonic() + self.timeout_s
        while not (finished := self._poll()):
            if time.monotonic() > deadline:
                raise self.hung()
        self._keep(finished)

    def _keep(self, finished: Finished) -> None:
        self._finished |= {key: finished[key] for key in finished if self._close(key)}

    def _poll(self) -> Finished:
        return self._settle(*next(as_completed(self._oldest_calls())))

    def _oldest_calls(self) -> list[Call[Any]]:
        for worker, calls in enumerate(self._calls):
            # A second call waits in line, so that the engine never waits for the driver.
            while self._sent[worker] and len(calls) < 2:
                self._advance(worker)
        return [calls[0] for calls in self._calls if calls]

    def _settle(self, call: Call[Any], finished: Any) -> Finished:
        self._calls[call.worker].popleft()
        if arrays := self._features.pop(call.ref, None):
            finished, keys = finished
            for key, place in (own for own in keys if own[0] in self._open):
                self._open[key].context[place].features = VisionFeatures(arrays, (key, place))
        self._sent[call.worker] -= finished.keys()
        return finished
