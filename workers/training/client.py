"""The ranks of a model that is trained or that gives log-probs, as the driver sees them."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDict

from rlvlm.algorithm.objective import needs_whole_episodes, summarise
from rlvlm.algorithm.parts import Loss
from rlvlm.algorithm.updates import add_loss_weights, groups_to_compute, mini_batches
from rlvlm.batch import (
    BatchRow,
    by_episode,
    collate,
    cut,
    from_rows,
    merge_tokens,
    model_inputs,
    over_tokens,
    rows_of,
    set_tokens,
)
from rlvlm.episode import Group
from rlvlm.errors import TrainingError
from rlvlm.packing import Schedule, schedule, schedule_isolated, splits_an_episode
from rlvlm.seeds import derive_seed
from rlvlm.settings import ModelSettings
from rlvlm.workers.data.media import fetch_media
from rlvlm.workers.runtime.client import Call, gather, give_up
from rlvlm.workers.runtime.supervisor import RoleClient
from rlvlm.workers.runtime.worker import Parcel
from rlvlm.workers.training.checkpoint_files import RankFile
from rlvlm.workers.training.engine import Rates, TrainingEngine, TrainingSetup

ENGINES = {
    "fsdp": "rlvlm.workers.training.fsdp:FsdpEngine",
    "megatron": "rlvlm.workers.training.megatron.engine:MegatronEngine",
}
#: The most groups, for each data rank, that a frozen model takes at once while others are sampled.
GROUPS_PER_RANK = 2
WEIGHTS, WEIGHTS_AND_OPTIMIZER = ("weights",), ("weights", "optimizer")

#: Takes the mean difference between the rollout's and the actor's log-probs, and gives whether the
#: update may reach the weights.
AcceptsMismatch = Callable[[float], Awaitable[bool]]


@dataclass
class RankRows(Parcel):
    """One rank's part of a batch. NumPy arrays are far cheaper to send than a TensorDict."""

    rows: list[BatchRow]

    def unpack(self, kept: dict[Any, Any]) -> TensorDict | None:
        fetch_media(row["multi_modal_inputs"] for row in self.rows)
        return from_rows(self.rows) if self.rows else None


class RankWork(NamedTuple):
    #: `RankRows`, which arrive as a TensorDict.
    rows: Any
    #: For each of those groups, the micro-batch of each leaf that it has left, and then zeros.
    schedule: list[list[int]]


class TrainingClient(RoleClient[TrainingEngine]):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        #: The steps that have trained its weights.
        self.version = 0
        #: The optimizer steps that have reached its weights since it started, or that may have.
        self.optimizer_steps = 0
        self.skipped_in_a_row = self.most_skipped_in_a_row = 0
        #: Whether the last step was kept from the weights, because of its mismatch.
        self.refused = False
        #: The sums of `forward_backward`'s calls since the last optimizer step.
        self._sums = defaultdict[str, float](float)
        #: By their `id`, the groups that wait for `add_frozen_log_probs`.
        self._to_fill: dict[int, Group] = {}
        self._filling = asyncio.Lock()

    @property
    def setup(self) -> TrainingSetup:
        return self.role.setup

    async def load(self) -> list[Call[Any]]:
        address, ranks = self.workers[0].listen.remote(), len(self.workers)
        # torch's deadline is far off, since one node may download the model while others wait.
        joining: list[Call[Any]] = [
            Call(self, i, w.join.remote(address, i, ranks, self.timeout_s + 24 * 3600), "connect")
            for i, w in enumerate(self.workers)
        ]
        return joining + self.each(lambda w: w.start.remote(ENGINES[self.role.engine], self.setup))

    async def loaded(self) -> list[str]:
        described = await self.call(TrainingEngine.describe)
        self.data_ranks = [data_rank for data_rank, _, _ in described]
        _, self.packing, notes = described[0]
        return notes

    def takes_features_of(self, model: ModelSettings) -> bool:
        """Whether its batches may hold the features of that model's tower, in place of media."""
        return self.packing.shared and self.setup.model == model

    async def log_probs(
        self,
        batch: TensorDict,
        frozen: bool = False,
        group_indices: set[int] | None = None,
        isolate_groups: bool = False,
        with_entropy: bool = False,
    ) -> torch.Tensor:
        """Flat, a value per token of the episodes. Other groups than `group_indices` get zeros.

        With `frozen`, LoRA has its starting weights, so this is the reference policy.
        With `isolate_groups`, no two groups share a micro-batch.
        `with_entropy` makes it (tokens, 2), with each token's entropy second.
        """
        inputs = model_inputs(batch)
        if frozen:
            inputs = inputs.exclude("routes")  # A frozen model chooses its own experts.
        schedules = self._schedules(inputs, group_indices, isolate_groups)

        def send(worker: int, work: RankWork) -> Call[Any]:
            arguments = work.rows, frozen, work.schedule, with_entropy
            return self.send(worker, TrainingEngine.log_probs, *arguments)

        results = await self.run(lambda: self._on_each_rank(inputs, schedules, send), WEIGHTS)
        masks = [micro_batch_of > 0 for micro_batch_of in schedules]
        by_rank = {
            rank: torch.tensor(values)
            for rank, values in zip(self.data_ranks, results, strict=True)
            if values is not None
        }
        return merge_tokens(
            batch, [(mask, by_rank[r]) for r, mask in enumerate(masks) if mask.any()]
        )

    async def frozen_log_probs(
        self, batch: TensorDict, groups: Sequence[Group], isolate_groups: bool = False
    ) -> torch.Tensor:
        """What a role that `fills` a field gives. `batch` is those `groups`, collated."""
        return await self.log_probs(batch, frozen=True, isolate_groups=isolate_groups)

    async def add_frozen_log_probs(self, group: Group) -> None:
        """Gives its episodes their frozen log-probs, along with other groups that are waiting.

        Each group runs in micro-batches of its own, so timing can't change its values.
        """
        if not any(episode.segments for episode in group.episodes):
            return  # They all failed before their first turn.
        self._to_fill[id(group)] = group
        try:
            async with self._filling:
                # Unless an earlier holder has filled this group, it heads `_to_fill` now, since the
                # lock is FIFO. So it is among those that are filled below.
                if id(group) in self._to_fill:
                    most = GROUPS_PER_RANK * (max(self.data_ranks) + 1)
                    await self._fill([*self._to_fill.values()][:most])
        finally:
            self._to_fill.pop(id(group), None)

    async def forward_backward(
        self,
        batch: TensorDict,
        loss: Loss | None = None,
        aggregation: str | None = None,
        group_indices: set[int] | None = None,
    ) -> dict[str, float]:
        """Adds the gradients of a batch that has its advantages. Gives this call's sums.

        Only `group_indices` are computed, or else all that can have a gradient.
        """
        algorithm = self.setup.algorithm
        if self.setup.actor.replay_routing and "routes" not in batch:
            raise TrainingError("actor.replay_routing is set, but the episodes have no routes.")
        loss_name = loss.name if loss else algorithm.loss
        if group_indices is None:
            group_indices = groups_to_compute(batch, algorithm, loss_name)
        aggregation = aggregation or algorithm.aggregation
        batch = add_loss_weights(batch.copy(), aggregation, self.setup.max_tokens)
        schedules = self._schedules(batch, group_indices)
        if needs_whole_episodes(algorithm, loss_name) and splits_an_episode(batch, schedules):
            current = await self.log_probs(batch, group_indices=group_indices, with_entropy=True)
            set_tokens(batch, "current_log_probs", current[:, 0].contiguous())
            set_tokens(batch, "current_entropy", current[:, 1].contiguous())

        def send(worker: int, work: RankWork) -> Call[dict[str, float]]:
            return self.send(worker, TrainingEngine.forward_backward, *work, loss)

        sums, *_ = await self.run(
            lambda: self._on_each_rank(batch, schedules, send), WEIGHTS_AND_OPTIMIZER
        )
        counts: dict[str, float] = {"groups": len(batch), "groups_computed": len(group_indices)}
        # Demonstrations have no rollout that the actor could differ from.
        counts["mismatch_tokens"] = sums["tokens"] if "rollout_log_probs" in batch else 0
        counts["distill_tokens"] = sums["tokens"] if "teacher_log_probs" in batch else 0
        for name, value in (sums | counts).items():
            self._sums[name] += value
        return sums

    async def optim_step(
        self,
        lr: float,
        vision_lr: float | None = None,
        accepts_mismatch: AcceptsMismatch | None = None,
    ) -> dict[str, float]:
        """Applies the gradients so far as one step, and gives its metrics."""
        mismatch = self._sums["mismatch"] / max(self._sums["mismatch_tokens"], 1)
        is_accepted = accepts_mismatch is None or await accepts_mismatch(mismatch)
        sums = await self._apply(_rates(lr, vision_lr) if is_accepted else None)
        return self._end_step([sums], is_accepted, mismatch)

    async def update(
        self,
        batch: TensorDict,
        lr: float,
        vision_lr: float | None = None,
        accepts_mismatch: AcceptsMismatch | None = None,
    ) -> dict[str, float]:
        """One step on a batch, in `algorithm.mini_batches` × `algorithm.epochs` optimizer steps."""
        algorithm = self.setup.algorithm
        if algorithm.mini_batches * algorithm.epochs == 1:
            await self.forward_backward(batch)
            return await self.optim_step(lr, vision_lr, accepts_mismatch)
        batch, computed = batch.copy(), groups_to_compute(batch, algorithm, algorithm.loss)
        set_tokens(batch, "old_log_probs", await self.log_probs(batch, group_indices=computed))
        mismatch = _mismatch(batch, computed)  # The whole batch decides: all updates, or none.
        is_accepted = accepts_mismatch is None or await accepts_mismatch(mismatch)
        seed = derive_seed(self.setup.seed, "mini-batches", self.version + 1)
        rows, sums_by_update = rows_of(batch), []
        for chosen in mini_batches(len(batch), algorithm, seed):
            mini_batch = (
                batch if len(chosen) == len(batch) else from_rows([rows[i] for i in chosen])
            )
            computed_here = {index for index, in_batch in enumerate(chosen) if in_batch in computed}
            await self.forward_backward(mini_batch, group_indices=computed_here)
            sums_by_update.append(await self._apply(_rates(lr, vision_lr) if is_accepted else None))
        return self._end_step(sums_by_update, is_accepted, mismatch)

    async def discard_gradients(self) -> None:
        await self.run(lambda: self.call(TrainingEngine.discard_gradients), WEIGHTS_AND_OPTIMIZER)
        self._sums.clear()

    async def begin_checkpoint(self, folder: Path) -> None:
        begin = TrainingEngine.begin_checkpoint
        await self.run(lambda: self.call(begin, folder), WEIGHTS_AND_OPTIMIZER)

    async def checkpoint_files(self) -> list[RankFile]:
        """Waits until each rank has written its own. It takes no lock, so training goes on."""
        began, files = time.monotonic(), dict[int, RankFile]()
        while writing := [rank for rank in range(len(self.workers)) if rank not in files]:
            await asyncio.sleep(min((waited := time.monotonic() - began) / 20, 1))
            calls = [self.send(rank, TrainingEngine.checkpoint_file) for rank in writing]
            files |= {r: file for r, file in zip(writing, await gather(calls), strict=True) if file}
            if waited > self.timeout_s and (late := [c for c in calls if c.worker not in files]):
                await give_up(late)
        return [files[rank] for rank in sorted(files)]

    async def checksums(self, folder: Path, names: list[str]) -> dict[str, int]:
        by_rank = await self.run(lambda: self.call(TrainingEngine.checksums, folder, names))
        return {name: checksum for files in by_rank for name, checksum in files.items()}

    async def load_checkpoint(self, folder: Path, version: int) -> None:
        load = TrainingEngine.load_checkpoint
        await self.run(lambda: self.call(load, folder), WEIGHTS_AND_OPTIMIZER)
        self.version = version

    async def save_model(self, folder: Path, adapter_only: bool = False) -> None:
        save = TrainingEngine.save_adapter if adapter_only else TrainingEngine.save_model
        await self.run(lambda: self.call(save, folder), WEIGHTS)

    async def _fill(self, groups: list[Group]) -> None:
        assert self.role.fills
        field, batch = self.role.fills[0], collate(groups)
        set_tokens(batch, field, await self.frozen_log_probs(batch, groups, isolate_groups=True))
        for group, by_episodes in zip(groups, by_episode(batch, field), strict=True):
            for episode, values in zip(group.episodes, by_episodes, strict=False):
                episode.frozen_log_probs[field] = values.numpy()
            self._to_fill.pop(id(group), None)

    async def _apply(self, rates: Rates | None) -> dict[str, float]:
        """One optimizer step. With `rates` None, it only measures the gradients, and drops them."""
        if rates:
            # Beforehand, since an error would leave the weights in doubt.
            self.optimizer_steps += 1
        step = TrainingEngine.optim_step
        figures = (await self.run(lambda: self.call(step, rates), WEIGHTS_AND_OPTIMIZER))[0]
        if rates and figures["skipped"]:
            self.optimizer_steps -= 1
        self.skipped_in_a_row = self.skipped_in_a_row + 1 if figures["skipped"] else 0
        self.most_skipped_in_a_row = max(self.most_skipped_in_a_row, self.skipped_in_a_row)
        sums, self._sums = self._sums, defaultdict(float)
        return {**sums, **figures}

    def _end_step(
        self, sums_by_update: list[dict[str, float]], is_accepted: bool, mismatch: float
    ) -> dict[str, float]:
        # A mismatch of NaN comes with an update that isn't finite, which has its own rule.
        is_not_finite = math.isnan(mismatch) and all(sums["skipped"] for sums in sums_by_update)
        self.refused = not (is_accepted or is_not_finite)
        if not self.refused:
            self.version += 1
        return summarise(sums_by_update)

    def _schedules(
        self, batch: TensorDict, group_indices: set[int] | None, isolate_groups: bool = False
    ) -> list[Schedule]:
        """One for each data rank."""
        given = batch, max(self.data_ranks) + 1, self.packing
        return schedule_isolated(*given) if isolate_groups else schedule(*given, group_indices)

    async def _on_each_rank(
        self,
        batch: TensorDict,
        schedules: list[Schedule],
        send: Callable[[int, RankWork], Call[Any]],
    ) -> list[Any]:
        """Sends each worker its data rank's part, cut only then, so the driver never holds all."""
        workers_of, calls = defaultdict(list), {}
        for worker, rank in enumerate(self.data_ranks):
            workers_of[rank].append(worker)
        parts = cut(batch, [micro_batch_of > 0 for micro_batch_of in schedules])
        for rank, (rows, micro_batch_of) in enumerate(zip(parts, schedules, strict=True)):
            work = RankWork(RankRows(rows), _of_own_leaves(micro_batch_of))
            for worker in workers_of[rank]:
                calls[worker] = send(worker, work)
        return await gather([calls[worker] for worker in sorted(calls)])


def _of_own_leaves(numbers: Schedule) -> list[list[int]]:
    """A rank's trees have only its own leaves, so the others' zeros move to the end."""
    rows = numbers[numbers.any(1)]
    return np.take_along_axis(rows, np.argsort(rows == 0, kind="stable"), 1).tolist()


def _rates(lr: float, vision_lr: float | None) -> Rates:
    return Rates(lr, lr if vision_lr is None else vision_lr)


def _mismatch(batch: TensorDict, group_indices: set[int]) -> float:
    """Of the actor's `old_log_probs`, in those groups. Demonstrations have none."""
    if "rollout_log_probs" not in batch:
        return 0.0
    chosen = torch.zeros_like(batch["completion_lengths"], dtype=torch.bool)
    chosen[sorted(group_indices)] = True
    counted = batch["sampled"].values() & torch.from_numpy(over_tokens(batch, chosen))
    counted &= batch["old_log_probs"].values().isfinite()  # Their mini-batch will be skipped.
    gaps = batch["old_log_probs"].values() - batch["rollout_log_probs"].values()
    return float(gaps[counted].abs().mean())
