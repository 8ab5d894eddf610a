"""The ranks of a model that is trained or that gives log-probs, as the driver sees them."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict

from rlvlm.algorithm.objective import summarise
from rlvlm.algorithm.updates import groups_to_compute, mini_batches, with_loss_weights
from rlvlm.batch import (
    ROUTE_FIELDS,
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
from rlvlm.packing import schedule, schedule_apart
from rlvlm.seeds import derive_seed
from rlvlm.settings import ModelSettings
from rlvlm.workers.runtime.client import Call, R
from rlvlm.workers.runtime.supervisor import RoleClient
from rlvlm.workers.training.engine import Rates, TrainingEngine, TrainingSetup

ENGINES = {
    "fsdp": "rlvlm.workers.training.fsdp:FsdpEngine",
    "megatron": "rlvlm.workers.training.megatron.engine:MegatronEngine",
}


class LogProbs(NamedTuple):
    """Those that the ranks are still computing."""

    calls: list[Call[Any]]
    #: From the calls' results to a value for each token.
    merge: Callable[[list[Any]], torch.Tensor]


class TrainingClient(RoleClient[TrainingEngine]):
    #: The steps that have trained its weights.
    version = 0
    skipped_in_a_row = most_skipped_in_a_row = 0
    #: The updates that have reached its weights since it started, or that may have.
    applied = 0
    #: Whether the last rollout was not trained on, because of its mismatch.
    refused = False

    @property
    def setup(self) -> TrainingSetup:
        return self.role.setup

    def load(self) -> list[Call[Any]]:
        address, ranks = self.workers[0].listen.remote(), len(self.workers)
        # torch's deadline is far off, since one node may download the model while others wait.
        joining: list[Call[Any]] = [
            Call(self, i, w.join.remote(address, i, ranks, self.timeout_s + 24 * 3600), "connect")
            for i, w in enumerate(self.workers)
        ]
        return joining + self.each(lambda w: w.start.remote(ENGINES[self.role.engine], self.setup))

    def loaded(self) -> list[str]:
        described = self.call(TrainingEngine.describe)
        self.data_ranks = [data_rank for data_rank, _, _ in described]
        _, self.packing, notes = described[0]
        return notes

    def log_probs(self, batch: TensorDict, frozen: bool = False) -> torch.Tensor:
        """Flat, a value per token of the episodes. `frozen` gives adapters their first values."""
        return self._with({"weights"}, lambda: self.result(self._start(batch, frozen)))

    def frozen_log_probs(self, batch: TensorDict, groups: Sequence[Group]) -> torch.Tensor:
        """What a role that `fills` a field gives. `batch` is those `groups`, collated."""
        return self._with({"weights"}, lambda: self.result(self.start_frozen(batch, groups)))

    def start_frozen(
        self, batch: TensorDict, groups: Sequence[Group], apart: bool = False
    ) -> LogProbs:
        """The same, without waiting. Groups that run `apart` share no micro-batch."""
        return self._start(batch, True, apart=apart)

    def takes_features_of(self, model: ModelSettings) -> bool:
        """Whether its batches may hold the features of that model's tower, in place of media."""
        return self.packing.shared and self.setup.model == model

    def result(self, pending: LogProbs) -> torch.Tensor:
        return pending.merge(self.supervisor.side_work.gather(pending.calls))

    def update(
        self,
        batch: TensorDict,
        lr: float,
        vision_lr: float | None = None,
        max_mismatch: float | None = None,
    ) -> dict[str, float]:
        """All the optimizer steps of one rollout, or none if it is over `max_mismatch`."""
        if self.setup.actor.replay_routing and "routes" not in batch:
            raise TrainingError("actor.replay_routing is set, but the episodes have no routes.")
        rates = Rates(lr, lr if vision_lr is None else vision_lr, max_mismatch)
        with self.supervisor.timer.phase("update"):
            return self._with({"weights", "optimizer"}, lambda: self._update(batch.copy(), rates))

    def save_checkpoint(self, folder: Path) -> dict[str, int]:
        """Gives each file's checksum."""
        save = TrainingEngine.save_checkpoint
        shares = self._with({"weights", "optimizer"}, lambda: self.call(save, folder))
        return {name: crc for share in shares for name, crc in share.items()}

    def load_checkpoint(self, folder: Path, version: int) -> None:
        load = TrainingEngine.load_checkpoint
        self._with({"weights", "optimizer"}, lambda: self.call(load, folder))
        self.version = version

    def save_model(self, folder: Path, adapter_only: bool = False) -> None:
        save = TrainingEngine.save_adapter if adapter_only else TrainingEngine.save_model
        self._with({"weights"}, lambda: self.call(save, folder))

    def _with(self, parts: set[str], work: Callable[[], R]) -> R:
        return self.supervisor.run(work, {self.name: parts})

    def _update(self, batch: TensorDict, rates: Rates) -> dict[str, float]:
        self.version += 1
        algorithm, totals = self.setup.algorithm, []
        computed = groups_to_compute(batch, algorithm)
        if algorithm.mini_batches * algorithm.epochs > 1:
            set_tokens(batch, "old_log_probs", self.result(self._start(batch, False, computed)))
            if rates.max_mismatch is not None:  # The whole rollout decides: all updates, or none.
                is_over = _mismatch(batch, computed) > rates.max_mismatch
                rates = rates._replace(max_mismatch=-math.inf if is_over else None)
        seed, rows = derive_seed(self.setup.seed, "mini-batches", self.version), rows_of(batch)
        for chosen in mini_batches(len(batch), algorithm, seed):
            mini = batch if len(chosen) == len(batch) else from_rows([rows[i] for i in chosen])
            mini = with_loss_weights(mini, algorithm.aggregation, self.setup.max_tokens)
            own = {index for index, row in enumerate(chosen) if row in computed}
            self.applied += 1
            _, calls = self._spread(mini, own, TrainingEngine.update, rates)
            totals.append(self.supervisor.side_work.gather(calls)[0])
            if totals[-1]["skipped"] or totals[-1]["refused"]:
                self.applied -= 1
            self.skipped_in_a_row = self.skipped_in_a_row + 1 if totals[-1]["skipped"] else 0
            self.most_skipped_in_a_row = max(self.most_skipped_in_a_row, self.skipped_in_a_row)
        self.refused = any(update["refused"] for update in totals)
        if self.refused:
            self.version -= 1
        metrics = summarise(totals, taught="teacher_log_probs" in batch)
        return metrics | {"groups/not_computed": 1 - len(computed) / len(batch)}

    def _start(
        self, batch: TensorDict, frozen: bool, rows: set[int] | None = None, apart: bool = False
    ) -> LogProbs:
        """Rows outside `rows` get zeros."""
        inputs = model_inputs(batch)
        inputs = inputs.exclude(*ROUTE_FIELDS) if frozen else inputs  # Its routers are its own.
        shares, calls = self._spread(inputs, rows, TrainingEngine.log_probs, frozen, apart)

        def merge(results: list[Any]) -> torch.Tensor:
            pairs = zip(self.data_ranks, results, strict=True)
            found = {rank: torch.tensor(values) for rank, values in pairs if values is not None}
            return merge_tokens(batch, [(s, found[r]) for r, s in enumerate(shares) if s.any()])

        return LogProbs(calls, merge)

    def _spread(
        self,
        batch: TensorDict,
        rows: set[int] | None,
        method: Callable[..., R],
        argument: Any,
        apart: bool = False,
    ) -> tuple[list[torch.Tensor], list[Call[R]]]:
        """Gives each data rank's episodes, as a mask, and each worker's call."""
        given = batch, max(self.data_ranks) + 1, self.packing
        turns = schedule_apart(*given) if apart else schedule(*given, rows)
        parts = cut(batch, shares := [own > 0 for own in turns])
        kept = [own[own.any(1)].tolist() for own in turns]
        ranks = enumerate(self.data_ranks)
        return shares, [self.send(i, method, parts[r], argument, kept[r]) for i, r in ranks]


def _mismatch(batch: TensorDict, rows: set[int]) -> float:
    """Of the actor's `old_log_probs`, in those rows. Demonstrations have none."""
    if "rollout_log_probs" not in batch:
        return 0.0
    chosen = torch.zeros_like(batch["completion_lengths"], dtype=torch.bool)
    chosen[sorted(rows)] = True
    counted = batch["sampled"].values() & torch.from_numpy(over_tokens(batch, chosen))
    gaps = batch["old_log_probs"].values() - batch["rollout_log_probs"].values()
    return float(gaps[counted].abs().mean())
