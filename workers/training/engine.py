"""What every training engine does, as the actor or as the reference. One instance is one rank."""

import math
import resource
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from tensordict import TensorDict

from rlvlm.algorithm.objective import SUMS, Objective
from rlvlm.algorithm.settings import AlgorithmSettings
from rlvlm.batch import collate, keep_completions, merge_tokens
from rlvlm.models.export import write_model
from rlvlm.models.spec import ModelSpec
from rlvlm.packing import micro_batches
from rlvlm.settings import ActorSettings, ModelSettings
from rlvlm.weights import Weight, in_buckets
from rlvlm.workers.hardware import local_device


@dataclass
class TrainingSetup:
    model: ModelSettings
    actor: ActorSettings
    algorithm: AlgorithmSettings
    dtype: torch.dtype
    temperature: float
    #: The most tokens in a prompt and a completion together.
    longest: int
    seed: int = 0
    #: False for the reference, which has no optimizer and no master weights.
    trains: bool = True


class TrainingEngine(ABC):
    """Needs an initialised `torch.distributed`. All ranks make the same calls, in step."""

    #: Whether groups share their prefix.
    shared: bool
    #: What the user should know about how this model runs.
    notes: list[str]
    #: Ranks with the same number get the same rows.
    data_rank: int

    def __init__(self, setup: TrainingSetup) -> None:
        self.setup = setup
        self.spec = ModelSpec(setup.model)
        self.device = local_device()
        self.objective = Objective(setup.algorithm) if setup.trains else None
        self._buckets: Iterator[list[Weight]] = iter(())

    def describe(self) -> tuple[int, list[str]]:
        return self.data_rank, self.notes

    @torch.no_grad()
    def log_probs(self, batch: TensorDict | None) -> torch.Tensor | None:
        """Flat, a value per completion token. None on a rank with no rows, or an early stage."""
        masks, micros = self._cut(batch)
        values = [value.float().cpu() for value in self._forward(micros)]
        if batch is None or not values:
            return None
        return merge_tokens(batch, list(zip(masks, values, strict=False)))

    def update(self, batch: TensorDict | None, lr: float) -> dict[str, float]:
        """One optimizer step. Every rank gives the same totals."""
        masks, micros = self._cut(batch)
        sums = torch.zeros(len(SUMS), dtype=torch.float64, device=self.device)
        for micro_sums in self._backward(micros)[: len(masks)]:
            sums += micro_sums
        dist.all_reduce(sums)
        totals = dict(zip(SUMS, sums.tolist(), strict=True))
        norm = self._clip_gradients()
        finite = math.isfinite(norm) and math.isfinite(totals["loss"])
        self._step(lr if finite else None)
        return totals | {"grad_norm": norm, "skipped": not finite, "memory": self._peak_memory()}

    def begin_export(self, bucket_bytes: int) -> None:
        self._buckets = in_buckets(self.weights(), bucket_bytes)

    def next_bucket(self) -> tuple[list[Weight], bool]:
        """The bucket on rank 0, and whether there was one."""
        bucket = next(self._buckets, [])
        return bucket if dist.get_rank() == 0 else [], bool(bucket)

    def save_model(self, folder: Path) -> None:
        if dist.get_rank() == 0:
            write_model(self.spec, self.weights(), self.setup.dtype, folder)
        else:
            for _ in self.weights():
                pass

    @abstractmethod
    def weights(self) -> Iterator[Weight]:
        """Each whole weight in turn, in the compute dtype. Gathering one takes all ranks."""

    @abstractmethod
    def _forward(self, micros: list[TensorDict]) -> list[torch.Tensor]:
        """Each micro-batch's log-probs, or nothing on a pipeline stage before the last."""

    @abstractmethod
    def _backward(self, micros: list[TensorDict]) -> list[torch.Tensor]:
        """Sums the gradients of all micro-batches and ranks. Gives each micro-batch's SUMS.

        Of ranks that share a `data_rank`, one reports them and the others give nothing.
        """

    @abstractmethod
    def _clip_gradients(self) -> float:
        """Gives the norm before clipping."""

    @abstractmethod
    def _step(self, lr: float | None) -> None:
        """Applies the gradients, unless `lr` is None, and clears them."""

    def _cut(self, batch: TensorDict | None) -> tuple[list[torch.Tensor], list[TensorDict]]:
        """Ranks gather weights together, so one with fewer micro-batches runs fillers."""
        budget = self.setup.actor.micro_batch_tokens
        masks = [] if batch is None else micro_batches(batch, budget, self.shared)
        most = torch.tensor(len(masks), device=self.device)
        dist.all_reduce(most, dist.ReduceOp.MAX)
        micros = [keep_completions(batch, mask) for mask in masks]
        return masks, micros + [self._filler() for _ in range(max(int(most), 1) - len(masks))]

    def _filler(self) -> TensorDict:
        ids = torch.full((2,), self.spec.filler_id)
        row = {
            "prompt_ids": ids,
            "position_ids": self.spec.adapter.prompt_positions(self.spec.skeleton, ids, {}),
            "multi_modal_inputs": {},
            "completion_ids": ids,
            "completion_lengths": torch.tensor([2]),
            "loss_mask": torch.ones(2, dtype=torch.bool),
        }
        row |= dict.fromkeys(("rollout_log_probs", "ref_log_probs"), torch.zeros(2))
        return collate([row | dict.fromkeys(("advantages", "loss_weights"), torch.zeros(1))])

    def _peak_memory(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated()
        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
