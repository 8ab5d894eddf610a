"""Directs a weight sync. Buckets go from worker to worker; the driver never opens one."""

from typing import Any

from rlvlm.settings import RolloutSettings
from rlvlm.workers.runtime.group import Calls, WorkerGroup, WorkerLost, gather
from rlvlm.workers.runtime.rendezvous import Member


class WeightSync:
    def __init__(
        self,
        rollout: WorkerGroup,
        settings: RolloutSettings,
        route: str,
        neighbours: list[list[int]] | None,
    ) -> None:
        self.rollout, self.route, self.gpus_each = rollout, route, settings.tensor_parallel
        self.bucket_bytes = settings.bucket_mb * 2**20
        #: For each rollout worker, the actor ranks whose buckets it gets.
        self.sources = neighbours if route == "ipc" and neighbours else [[0]] * len(rollout.hosts)
        self._linked = route != "nccl"

    def run(self, actor: WorkerGroup) -> None:
        self.rollout.call("begin_sync")
        senders = {rank for ranks in self.sources for rank in ranks}
        actor.call("begin_export", self.bucket_bytes, self.route, senders)
        try:
            self._link(actor)
            self._stream(actor)
        except WorkerLost as lost:
            if self.route == "nccl":  # Rank 0 may be left waiting in a broadcast.
                lost.group = actor.name
            raise
        actor.call("end_export")
        self.rollout.call("finish_sync")

    def _link(self, actor: WorkerGroup) -> None:
        if self._linked:
            return
        address = actor.result(actor.hosts[0].listen.remote(), 0)
        ranks = 1 + len(self.rollout.hosts) * self.gpus_each
        members = [(actor, 0), *((self.rollout, i) for i in range(len(self.rollout.hosts)))]
        calls: Calls = {}
        for (group, worker), rank in zip(
            members, [0, *range(1, ranks, self.gpus_each)], strict=True
        ):
            member = Member(address, rank, ranks, 2 * actor.timeout_s)
            calls[group.hosts[worker].call.remote("connect", member)] = (group, worker)
        gather(calls)
        self._linked = True

    def _stream(self, actor: WorkerGroup) -> None:
        """One bucket is gathered while the one before is loaded."""
        loading: Calls = {}
        while True:
            pairs = [host.call.options(num_returns=2).remote("next_bucket") for host in actor.hosts]
            gathering = {more: (actor, rank) for rank, (_, more) in enumerate(pairs)}
            if not gather(gathering | loading)[0]:
                return
            loading = {
                self._load(worker, [pairs[rank][0] for rank in ranks]): (self.rollout, worker)
                for worker, ranks in enumerate(self.sources)
            }

    def _load(self, worker: int, buckets: list[Any]) -> Any:
        return self.rollout.hosts[worker].call.remote("load_bucket", *buckets)
