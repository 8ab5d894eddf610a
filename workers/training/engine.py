"""What every training engine does, as the actor or as the reference. One instance is one rank."""

import json
import math
import resource
import sys
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from tensordict import TensorDict
from torch.distributed.checkpoint.api import CheckpointException

from rlvlm import packing
from rlvlm.algorithm.objective import SUMS, Objective
from rlvlm.algorithm.parts import Loss
from rlvlm.batch import TOKEN_FIELDS, Leaves, collate, cut, from_rows, merge_tokens, set_tokens
from rlvlm.checksums import checksums
from rlvlm.episode import Episode, Group, Segment
from rlvlm.errors import TrainingError, UserError
from rlvlm.models.ends import SharedEnds
from rlvlm.models.files import WeightFiles
from rlvlm.models.forward.feature_cache import FeatureCache
from rlvlm.models.forward.made_up import ConfigSpec, RandomWeights
from rlvlm.models.forward.sharing.recurrent import missing_kernels
from rlvlm.models.saving.export import write_adapter_description, write_model
from rlvlm.models.spec import ModelSpec
from rlvlm.models.structure import audio_parameters, frozen_names, vision_parameters
from rlvlm.packing import Packing, tokens_fed
from rlvlm.plugins import files
from rlvlm.plugins.sources import Sources
from rlvlm.seeds import derive_seed
from rlvlm.settings import NO_TRUNCATION, ActorSettings, ModelSettings, Truncation
from rlvlm.settings.algorithm import AlgorithmSettings
from rlvlm.weights import Weight, in_buckets
from rlvlm.workers.runtime.allocator import tune_allocator
from rlvlm.workers.runtime.hardware import local_device
from rlvlm.workers.runtime.offload import Offload, local
from rlvlm.workers.runtime.rendezvous import Member
from rlvlm.workers.sync.buckets import Bucket, Sender
from rlvlm.workers.sync.kept import ADAPTER, EVERYTHING, SyncPlan
from rlvlm.workers.training.boxes import Box
from rlvlm.workers.training.checkpoint_files import UPDATES, RankFile, Writer, share_to_check

if TYPE_CHECKING:
    from rlvlm.models.forward.lora import Lora

#: The micro-batch of each leaf, as in `packing.schedule`. With None, an engine packs for itself.
Schedule = list[list[int]] | None


class Rates(NamedTuple):
    language: float
    vision: float

    def apply(self, optimizer: Any) -> None:
        for group in optimizer.param_groups:
            group["lr"] = self.vision if group.get("is_vision") else self.language


@dataclass
class TrainingSetup:
    model: ModelSettings
    actor: ActorSettings
    algorithm: AlgorithmSettings
    dtype: torch.dtype
    temperature: float
    #: The most tokens in a prompt and a completion together.
    longest: int
    #: The longest completion in training.
    max_tokens: int = 1
    seed: int = 0
    #: False for the reference, which has no optimizer and no master weights.
    trains: bool = True
    #: Makes up the weights, and needs only the model's config.
    made_up: bool = False
    truncation: Truncation = NO_TRUNCATION
    #: The strings of `rollout.stop`, for the saved model's generation config.
    stop: Sequence[str] = ()
    #: For a teacher that may end a turn with another token than its student.
    ends: SharedEnds | None = None
    #: The files of a user's own loss, as the run found them.
    sources: Sources = field(default_factory=dict)

    @property
    def adapts(self) -> bool:
        """Whether it trains LoRA's adapters, in place of the model's own weights."""
        return self.trains and self.model.lora.rank > 0

    def banned_ids(self, spec: ModelSpec) -> list[int]:
        """Supervised training follows no sampler, so its softmax is over every word."""
        return [] if self.algorithm.supervised else spec.banned_ids


class TrainingEngine(ABC):
    """Needs an initialised `torch.distributed`. All ranks make the same calls, in step."""

    #: Whether it runs trees, in place of a sequence for each leaf.
    shares_prompts: bool
    #: What the user should know about how this model runs.
    notes: list[str]
    #: Ranks with the same number get the same rows.
    data_rank: int
    lora: "Lora | None" = None

    def __init__(self, setup: TrainingSetup) -> None:
        self.setup = setup
        self.spec = (ConfigSpec if setup.made_up else ModelSpec)(setup.model)
        if setup.trains and not setup.made_up and dist.get_rank() == 0:
            _ = self.spec.starting_files  # Read now, since the folder may change before a save.
        self.device = local_device()
        tune_allocator(self.device)
        if setup.sources:
            files.keep(setup.sources)
        self.objective = Objective(setup.algorithm) if setup.trains else None
        #: The calls of `forward_backward` since `optim_step`, and whether each loss was finite.
        self._passes, self._is_loss_finite = 0, True
        #: The optimizer steps taken, which Adam's bias correction needs.
        self.optimizer_steps = 0
        self._sender = Sender(self.device)
        self._writer: Writer | None = None
        self._buckets: Iterator[Bucket] = iter(())
        parts = {"weights": self._weights_on_device, "optimizer": self._optimizer_state}
        self.offload = Offload(self.device, parts)

    @cached_property
    def packing(self) -> Packing:
        """The cost model by which micro-batches are planned.

        In a layer, a token costs about 12 × width² multiply-adds, and 2 × width more for each token
        that it attends to.
        """
        spec, text = self.spec, self.spec.config.get_text_config()
        seeing = vision_parameters(spec.skeleton) - audio_parameters(spec.skeleton)
        tower = sum(parameter.numel() for parameter in seeing) * spec.adapter.patches_per_token
        media = tower / (12 * text.hidden_size**2 * text.num_hidden_layers)
        if self.setup.trains and self.setup.model.freeze_vision:
            media /= 4  # It has no backward pass.
        budget = self.setup.actor.micro_batch_tokens * self.setup.actor.context_parallel
        pair = 1 / (6 * text.hidden_size)
        return Packing(budget, self.shares_prompts, pair, media)

    def describe(self) -> tuple[int, Packing, list[str]]:
        missing = missing_kernels(self.spec.skeleton, self.device, self.setup.dtype)
        return self.data_rank, self.packing, self.notes + missing

    @torch.no_grad()
    def log_probs(
        self,
        batch: TensorDict | None,
        frozen: bool = False,
        schedule: Schedule = None,
        with_entropy: bool = False,
    ) -> torch.Tensor | None:
        """Flat, a value per episode token. None on a rank with no rows, or in an early stage.

        `with_entropy` makes it (tokens, 2), with each token's entropy second.
        """
        masks, micros = self._micro_batches(batch, schedule)
        if frozen and self.lora:
            self._let_writer_go()
        with self.lora.as_at_start() if frozen and self.lora else nullcontext():
            cache = FeatureCache(micros, self.device, trains=False)
            scores = self._forward(micros, cache)
        values = [(pair.T if with_entropy else pair[0]).float().cpu() for pair in scores]
        if batch is None or not values:
            return None
        return merge_tokens(batch, list(zip(masks, values, strict=False)))

    def forward_backward(
        self, batch: TensorDict | None, schedule: Schedule = None, loss: Loss | None = None
    ) -> dict[str, float]:
        """Adds the batch's gradients to those so far. Every rank gives the same totals.

        `loss` replaces that of the settings. If a user's loss raises, all gradients are dropped.
        """
        # A user's loss may draw random numbers, and a resumed run must draw the same ones.
        seed_parts = [self.optimizer_steps, self.data_rank]
        if self._passes:  # A step's later passes draw other numbers than its first.
            seed_parts.append(self._passes)
        torch.manual_seed(derive_seed(self.setup.seed, "update", *seed_parts))
        objective = self.objective if loss is None else Objective(self.setup.algorithm, loss)
        assert objective
        masks, micros = self._micro_batches(batch, schedule)
        self._passes += 1
        sums = torch.zeros(len(SUMS), dtype=torch.float64, device=self.device)
        cache = FeatureCache(micros, self.device, self._trains_tower())
        forward_tokens, sums_by_micro = 0, self._backward(micros, objective, cache)
        for micro, micro_sums in zip(micros[: len(masks)], sums_by_micro, strict=False):
            sums += micro_sums
            forward_tokens += tokens_fed(micro, self.shares_prompts)
        error = objective.take_error()
        rerouted, replayed = self._routing_counts().to(sums)
        counts = {"forward_tokens": sums.new_tensor(forward_tokens), "rerouted": rerouted}
        counts |= {"replayed": replayed, "loss_errors": sums.new_tensor(1 if error else 0)}
        counts["images"] = sums.new_tensor(self._images_computed(cache))
        sums = torch.cat([sums, torch.stack([*counts.values()])])
        dist.all_reduce(sums)
        totals = dict(zip((*SUMS, *counts), sums.tolist(), strict=True))
        if totals.pop("loss_errors"):
            self.discard_gradients()
            dist.all_gather_object(errors := [None] * dist.get_world_size(), error)
            cause: str = next(filter(None, errors))
            raise UserError(f"{cause}\nAll gradients since the last step are dropped.")
        self._is_loss_finite &= math.isfinite(totals["loss"])
        return totals

    def optim_step(self, rates: Rates | None) -> dict[str, float]:
        """Clips the gradients and applies them, unless `rates` is None or they aren't finite."""
        self._reduce_gradients()
        norm = self._clip_gradients()
        is_finite = math.isfinite(norm) and self._is_loss_finite
        if rates and is_finite:
            self._let_writer_go()
            self._apply_gradients(rates)
            self.optimizer_steps += 1
        self.discard_gradients()
        return {"grad_norm": norm, "skipped": not is_finite, "memory": self._peak_memory()}

    def update(
        self, batch: TensorDict | None, lr: float, schedule: Schedule = None
    ) -> dict[str, float]:
        """Both of those, for an engine that runs without a driver."""
        return self.forward_backward(batch, schedule) | self.optim_step(Rates(lr, lr))

    def discard_gradients(self) -> None:
        self._zero_gradients()
        self._passes, self._is_loss_finite = 0, True

    def hold(self, parts: Collection[str]) -> None:
        """Keeps these of `weights` and `optimizer` on the GPU, and the rest in host memory."""
        self._let_writer_go()
        self.offload.hold(parts)

    def gradient_bytes(self) -> int:
        """Gradients are summed in fp32."""
        trained = (p for p in self._parameters() if p.requires_grad and self.setup.trains)
        return sum(4 * local(parameter).numel() for parameter in trained)

    def connect(self, member: Member) -> None:
        self._sender.connect(member)

    def sync_plan(self) -> SyncPlan:
        # vLLM may fuse an untested family's layers in unknown ways.
        if not (self.spec.adapter.tested and self.setup.trains):
            return EVERYTHING
        adapted = (
            frozenset(f"{name}.weight" for name in self.lora.layers) if self.lora else frozenset()
        )
        return SyncPlan(frozen_names(self.spec.skeleton, self.setup.model), adapted)

    def weights(self, plan: SyncPlan = EVERYTHING) -> Iterator[Weight]:
        """Each whole weight in turn, in the compute dtype. Gathering one takes all ranks."""
        for weight in self._own_weights(plan.skipped):
            if self.lora and not plan.adapted:
                weight.tensor = self.lora.merged(weight.names[0], weight.tensor)
            yield weight
        if self.lora:
            for name in sorted(plan.adapted):
                yield Weight((name + ADAPTER,), self.lora.joined_factors(name))

    def begin_export(
        self,
        bucket_bytes: int,
        route: str = "host",
        senders: Collection[int] = (0,),
        plan: SyncPlan = EVERYTHING,
    ) -> None:
        buckets = in_buckets(self.weights(plan), bucket_bytes)
        self._buckets = self._sender.pack(buckets, route, dist.get_rank() in senders)

    def next_bucket(self) -> tuple[Bucket | None, bool]:
        """The bucket, and whether there was one, which is all that the driver fetches."""
        bucket = next(self._buckets, None)
        return bucket, bucket is not None

    def end_export(self) -> None:
        self._sender.lent.clear()

    def begin_checkpoint(self, folder: Path) -> None:
        """Of the state as it is now. Training may go on while this rank's file is written."""
        self._let_writer_go()
        self._writer = Writer(self._boxes(), folder, dist.get_rank(), self.optimizer_steps)

    def checkpoint_file(self) -> RankFile | None:
        """None until it is on the disk."""
        assert self._writer
        return self._writer.file.result() if self._writer.file.done() else None

    def checksums(self, folder: Path, names: Collection[str]) -> dict[str, int]:
        """Of this rank's share of those files."""
        return checksums(folder, share_to_check(names, dist.get_rank(), dist.get_world_size()))

    def load_checkpoint(self, folder: Path, optimizer: bool = True) -> None:
        self._let_writer_go()
        self.optimizer_steps = json.loads((folder / UPDATES).read_text())
        try:
            self._load(folder, optimizer)
        except CheckpointException as error:
            cause = next(iter(error.failures.values()))[0]
            raise TrainingError(f"The checkpoint {folder} can't be loaded: {cause}") from error

    def save_model(self, folder: Path) -> None:
        if dist.get_rank() == 0:
            write_model(self.spec, self.weights(), self.setup.dtype, folder, self.setup.stop)
        else:
            for _ in self.weights():
                pass

    def save_adapter(self, folder: Path) -> None:
        assert self.lora
        if dist.get_rank() == 0:
            self.lora.save(folder)
            write_adapter_description(self.spec, folder, self.setup.stop)
        else:
            self.lora.save(None)

    @abstractmethod
    def _own_weights(self, skipped: Collection[str]) -> Iterator[Weight]:
        """The same as `weights`, without any adapter."""

    @abstractmethod
    def layers(self) -> list[torch.nn.Module]:
        """This rank's repeated layers, of the tower and of the language model."""

    @abstractmethod
    def _parameters(self) -> Iterator[torch.Tensor]:
        """This rank's part of the model."""

    @abstractmethod
    def _optimizer_state(self) -> Iterator[torch.Tensor]:
        """This rank's optimizer tensors and unapplied gradients, but not `_parameters`."""

    @abstractmethod
    def _boxes(self) -> Iterable[Box]:
        """This rank's share of the trained weights and Adam's moments. No two ranks' overlap."""

    @abstractmethod
    def _load(self, folder: Path, optimizer: bool) -> None: ...

    @abstractmethod
    def _forward(self, micros: list[TensorDict], cache: FeatureCache) -> list[torch.Tensor]:
        """Each micro-batch's log-probs and entropy (2, tokens). Nothing before the last stage."""

    @abstractmethod
    def _backward(
        self, micros: list[TensorDict], objective: Objective, cache: FeatureCache
    ) -> list[torch.Tensor]:
        """Adds up the gradients of all micro-batches. Gives each micro-batch's SUMS.

        Of ranks that share a `data_rank`, one reports them and the others give nothing.
        """

    @abstractmethod
    def _trains_tower(self) -> bool: ...

    @abstractmethod
    def _images_computed(self, cache: FeatureCache) -> int:
        """In the last `_backward`. Ranks that run the tower on the same images count them once."""

    @abstractmethod
    def _reduce_gradients(self) -> None:
        """Sums the gradients over the ranks, unless `_backward` has."""

    @abstractmethod
    def _clip_gradients(self) -> float:
        """Gives the norm before clipping."""

    @abstractmethod
    def _apply_gradients(self, rates: Rates) -> None: ...

    @abstractmethod
    def _zero_gradients(self) -> None: ...

    def _routing_counts(self) -> torch.Tensor:
        """Of the last update: (replayed tokens whose router chose other experts, replayed tokens).

        Ranks that have the same tokens count them once between them.
        """
        return torch.zeros(2)

    def _weights_on_device(self) -> Iterator[torch.Tensor]:
        """With any copies of them."""
        return self._parameters()

    def _let_writer_go(self) -> None:
        if self._writer:
            self._writer.let_go()

    def _starting_weights(self) -> WeightFiles:
        merged_in = None if self.setup.adapts else self.setup.dtype
        return (RandomWeights if self.setup.made_up else WeightFiles)(self.spec, merged_in)

    def _micro_batches(
        self, batch: TensorDict | None, schedule: Schedule
    ) -> tuple[list[Leaves], list[TensorDict]]:
        """The leaves of each real micro-batch, and the micro-batches, with any fillers last.

        Ranks gather weights together, so one with fewer micro-batches also runs fillers.
        """
        masks = []
        if batch is not None:
            if schedule is None:
                numbers = packing.schedule(batch, 1, self.packing)[0]
            else:
                numbers = np.array(schedule)
            masks = [numbers == number for number in range(1, int(numbers.max()) + 1)]
        most = torch.tensor(len(masks), device=self.device)
        dist.all_reduce(most, dist.ReduceOp.MAX)
        micros = [from_rows(part) for part in cut(batch, masks)] if masks else []
        return masks, micros + [self._filler() for _ in range(max(int(most), 1) - len(masks))]

    def _filler(self) -> TensorDict:
        ids = torch.full((2,), self.spec.filler_id)
        positions = self.spec.adapter.prompt_positions(self.spec.skeleton, ids, {}).numpy()
        prompt, turn = Segment(ids.numpy(), positions=positions), Segment(ids.numpy(), sampled=True)
        # Its loss weight is 0, but its mask is true: a user's loss may divide by the mask's sum.
        filler = collate([Group(0, prompt, "", {}, episodes=[Episode([turn])])])
        for name, token_field in TOKEN_FIELDS.items():
            # Zeros would not be the policy's old log-probs.
            if name not in filler and name != "old_log_probs":
                set_tokens(filler, name, torch.zeros(2, *token_field.shape))
        return filler

    def _peak_memory(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated()
        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
