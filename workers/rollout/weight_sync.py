"""Directs a weight sync. Buckets go from worker to worker, and the driver never opens one."""

from dataclasses import replace
from typing import Any

from rlvlm.errors import UserError
from rlvlm.workers.rollout.engine import RolloutEngine, RolloutSetup
from rlvlm.workers.runtime.client import Call, WorkerLost, gather
from rlvlm.workers.runtime.placement import Placement
from rlvlm.workers.runtime.rendezvous import Member
from rlvlm.workers.runtime.starting import gather_starting
from rlvlm.workers.runtime.supervisor import RoleClient
from rlvlm.workers.sync.kept import SyncPlan
from rlvlm.workers.training.engine import TrainingEngine

#: On a CPU larger buckets are no faster, and Ray's store keeps the memory that they took.
CPU_BUCKET_MB = 32


def choose_route(placement: Placement, receiver: str, sender: str) -> str:
    cluster, side_by_side = placement.settings, placement.neighbours(receiver, sender)
    if cluster.sync == "ipc" and not side_by_side:
        raise UserError(
            "cluster.sync=ipc needs an actor rank on each of the rollout's GPUs. "
            "Raise actor.workers, or use cluster.sync=host."
        )
    if cluster.sync != "auto":
        return cluster.sync
    if placement.device != "cuda":
        return "host"
    return "nccl" if cluster.placement == "split" else "ipc" if side_by_side else "host"


class WeightSync:
    def __init__(
        self, actor: RoleClient[TrainingEngine], rollout: RoleClient[RolloutEngine]
    ) -> None:
        setup: RolloutSetup = rollout.role.setup
        settings, placement = setup.rollout, rollout.supervisor.placement
        self.actor, self.rollout, self.gpus_each = actor, rollout, settings.tensor_parallel
        self.route = choose_route(placement, rollout.name, actor.name)
        megabytes = min(settings.bucket_mb, CPU_BUCKET_MB if placement.device == "cpu" else 2**31)
        self.bucket_bytes = megabytes * 2**20
        neighbours = self.route == "ipc" and placement.neighbours(rollout.name, actor.name)
        #: For each rollout worker, the actor ranks whose buckets it gets.
        self.sources = neighbours or [[0]] * len(rollout.workers)
        self._linked = self.route != "nccl"
        #: The next sync's, once the actor has been asked.
        self.plan: SyncPlan | None = None

    async def run(self, version: int) -> None:
        plan = self.plan or await self.actor.send(0, TrainingEngine.sync_plan).result()
        await self.rollout.call(RolloutEngine.begin_sync, version, plan)
        senders = {rank for ranks in self.sources for rank in ranks}
        await self.actor.call(
            TrainingEngine.begin_export, self.bucket_bytes, self.route, senders, plan
        )
        try:
            if not self._linked:
                await self._link()
            await self._stream()
        except WorkerLost as lost:
            if self.route == "nccl":  # The actor's rank 0 may be left waiting in a broadcast.
                lost.role = self.actor.name
            raise
        await self.actor.call(TrainingEngine.end_export)
        await self.rollout.call(RolloutEngine.finish_sync)
        self.plan = replace(plan, is_first=False)

    async def _link(self) -> None:
        """Puts the actor's rank 0 and every rollout GPU in one broadcast group."""
        actor, ranks = self.actor, 1 + len(self.rollout.workers) * self.gpus_each
        address: Any = await Call(actor, 0, actor.workers[0].listen.remote()).result()
        first, *others = (Member(address, i, ranks, 2 * actor.timeout_s) for i in range(ranks))
        calls = [actor.send(0, TrainingEngine.connect, first)]
        for worker, member in enumerate(others[:: self.gpus_each]):
            calls.append(self.rollout.send(worker, RolloutEngine.connect, member))
        limit_s = actor.supervisor.placement.settings.start_timeout_s
        await gather_starting(
            [replace(call, purpose="connect for the sync") for call in calls], limit_s
        )
        self._linked = True

    async def _stream(self) -> None:
        """One bucket is gathered while the one before is loaded."""
        ranks = range(len(self.actor.workers))
        loading: list[Call[None]] = []
        while True:
            pairs = [self.actor.send_split(rank, 2, TrainingEngine.next_bucket) for rank in ranks]
            if not (await gather([more for _, more in pairs] + loading))[0]:
                return
            shares = enumerate([pairs[rank][0].ref for rank in senders] for senders in self.sources)
            loading = [self.rollout.send(i, RolloutEngine.load_bucket, *refs) for i, refs in shares]
