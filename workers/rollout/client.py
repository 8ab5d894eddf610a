"""The rollout workers, as the driver sees them: `await sample(request)` gives its episodes."""

import asyncio
import heapq
import itertools
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, cast

from rlvlm.episode import Episode
from rlvlm.workers.rollout.engine import EpisodeKey, Request, RolloutEngine
from rlvlm.workers.rollout.replica import OpenRequest, Replica, work_of
from rlvlm.workers.rollout.weight_sync import WeightSync
from rlvlm.workers.runtime.client import Call
from rlvlm.workers.runtime.event_loop import cancel
from rlvlm.workers.runtime.faults import WorkerLost
from rlvlm.workers.runtime.supervisor import RoleClient
from rlvlm.workers.training.client import TrainingClient

ENGINES = {
    "vllm": "rlvlm.workers.rollout.vllm_engine:VllmEngine",
    "transformers": "rlvlm.workers.rollout.transformers_engine:TransformersEngine",
}


class RolloutClient(RoleClient[RolloutEngine]):
    """While any request is open, one task holds the workers' lock and keeps their engines going."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        #: Whether training may use the features that the rollout's frozen tower has made.
        self.passes_features: bool = self.role.setup.keeps_features
        self._replicas = [Replica(self, worker) for worker in range(len(self.workers))]
        self._open: dict[int, OpenRequest] = {}
        self._unassigned: list[OpenRequest] = []
        #: The `id` of each segment whose features an open request will bring.
        self._features_coming: set[int] = set()
        self._stream_numbers = itertools.count()
        self._has_weights = False
        self._serving: asyncio.Task[None] | None = None
        #: Makes that task let go of the workers: nothing is left to sample, or new weights wait.
        self._pause = asyncio.Event()

    def media_limit(self, kind: str) -> int | None:
        """The most images or videos in one sequence that vLLM was started for."""
        if self.role.engine != "vllm":
            return None
        setup = self.role.setup
        limits = setup.rollout.engine_kwargs.get("limit_mm_per_prompt", setup.media_limits)
        limit = limits.get(kind)  # A number, or a dict that may also hold sizes.
        return limit.get("count") if isinstance(limit, dict) else limit

    async def load(self) -> list[Call[Any]]:
        self._actor = cast(TrainingClient, self.supervisor.clients[str(self.role.weights_from)])
        self.sync, self._has_weights = WeightSync(self._actor, self), False
        for replica in self._replicas:
            replica.restart()
        return self.each(lambda w: w.start.remote(ENGINES[self.role.engine], self.role.setup))

    @property
    def is_sampling(self) -> bool:
        return bool(self._open)

    async def sample(self, request: Request, replica_fraction: float = 0.0) -> list[Episode]:
        """Cancelling it aborts the request. `replica_fraction` is for validation and `eval`."""
        loop = asyncio.get_running_loop()
        pending = self._open[request.id] = OpenRequest(
            request, loop.create_future(), replica_fraction
        )
        self._ask_for_features(request)
        if replica_fraction:
            request.replica = next(self._stream_numbers)
        if request.replica is not None:
            self._replica(request.replica).add(pending)
        else:
            if not self._unassigned:
                loop.call_soon(self._assign)  # By then, the rest of its batch has come too.
            self._unassigned.append(pending)
        if self._serving is None or self._serving.done():
            self._serving = asyncio.create_task(self._serve())
        try:
            return await pending.answer
        finally:
            self._close(request)

    def end_episode(self, key: EpisodeKey) -> None:
        """Lets its replica drop its context."""
        self._replica(key.group).end_episode(key)

    @contextmanager
    def stream(self) -> Iterator[None]:
        """Inside, the caller keeps sending requests that have a `replica_fraction`.

        They go round the replicas. Each runs as many as it has room for, and takes its next when
        one ends.
        """
        self._stream_numbers = itertools.count()
        for replica in self._replicas:
            replica.expect_more(True)
        try:
            yield
        finally:
            for replica in self._replicas:
                replica.expect_more(False)

    def mark_weights_outdated(self) -> None:
        """The actor's weights have changed. They are synced before another token is sampled."""
        self._has_weights = False
        self._pause.set()

    async def load_weights(self) -> None:
        """Syncs the actor's weights now. Open requests go on with them, from their next token."""
        self.mark_weights_outdated()
        await self.run(self._sync_if_outdated)

    async def hold(self, parts: Collection[str]) -> None:
        if self.held is None or self.held - set(parts):
            self._has_weights = False
        await super().hold(parts)

    async def stop(self) -> None:
        """Before the workers are ended."""
        if self._serving:
            await cancel([self._serving])

    async def _serve(self) -> None:
        try:
            while self._open:
                await self.run(self._step_engines)
        except Exception as error:
            for pending in [*self._open.values()]:
                if not pending.answer.done():
                    pending.answer.set_exception(error)
                self._close(pending.request)

    async def _step_engines(self) -> None:
        await self._sync_if_outdated()
        await self.supervisor.make_room({self.name: {"weights", "cache"}})
        if not (self._open and self._has_weights):
            return
        self._pause.clear()
        loop, deadline = asyncio.get_running_loop(), asyncio.timeout(self.timeout_s)

        def on_progress() -> None:
            if not deadline.expired():
                deadline.reschedule(loop.time() + self.timeout_s)

        tasks: list[asyncio.Task[Any]] = [asyncio.create_task(self._pause.wait())]
        tasks += [asyncio.create_task(replica.drive(on_progress)) for replica in self._replicas]
        try:
            async with deadline:
                try:
                    done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                finally:
                    await cancel(tasks)
        except TimeoutError:
            late = f"{self.name} ended no request in {self.timeout_s:g} s (cluster.timeout_s)."
            raise WorkerLost(self.name, late) from None
        for task in done:
            task.result()  # A replica's task ends only with an error.

    async def _sync_if_outdated(self) -> None:
        if self._has_weights:
            return
        async with nullcontext() if self._actor.lock is self.lock else self._actor.lock:
            await self.supervisor.make_room({self._actor.name: {"weights"}, self.name: {"weights"}})
            await self.sync.run(self._actor.version)
            self._has_weights = True

    def _assign(self) -> None:
        """Spreads a batch evenly. A replica gets its whole part at once, in the batch's order."""
        batch = [pending for pending in self._unassigned if pending.request.id in self._open]
        self._unassigned = []
        loads = [(replica.work, replica.worker) for replica in self._replicas]
        heapq.heapify(loads)
        for pending in sorted(batch, key=lambda pending: -work_of(pending.request)):
            load, worker = loads[0]
            pending.request.replica = worker
            heapq.heapreplace(loads, (load + work_of(pending.request), worker))
        for pending in batch:
            self._replica(pending.request.replica or 0).add(pending)

    def _close(self, request: Request) -> None:
        if not self._open.pop(request.id, None):
            return
        if request.replica is not None:
            self._replica(request.replica).abort(request)
        self._features_coming -= {id(request.context[place]) for place in request.features_of}
        if not self._open:
            self._pause.set()

    def _replica(self, number: int) -> Replica:
        return self._replicas[number % len(self._replicas)]

    def _ask_for_features(self, request: Request) -> None:
        if request.for_training and self._can_pass_features_now():
            context = request.context
            request.features_of = tuple(
                place
                for place, segment in enumerate(context)
                if segment.pictures
                and not segment.features
                and id(segment) not in self._features_coming
            )
            self._features_coming |= {id(context[place]) for place in request.features_of}

    def _can_pass_features_now(self) -> bool:
        """False for the first two steps, so that the mismatch also checks the actor's own tower."""
        if not (self.passes_features and self._actor.version > 1):
            return False
        readers = [c for c in self.supervisor.clients.values() if isinstance(c, TrainingClient)]
        return all(reader.takes_features_of(self.role.setup.model) for reader in readers)
