"""How weights get into vLLM: it starts empty, and its transfer API opens our buckets."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from vllm.distributed import get_tensor_model_parallel_rank, get_tp_group
from vllm.distributed.weight_transfer import base
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory

import rlvlm.compat.vllm_experts  # noqa: F401
from rlvlm.compat.vllm import Reload, clear_deepstack_buffers, prepare_qwen4_for_sleep
from rlvlm.compat.vllm_features import WatchedCache
from rlvlm.errors import TrainingError
from rlvlm.models.saving.export import exported_weights
from rlvlm.models.spec import ModelSpec
from rlvlm.settings import ModelSettings
from rlvlm.weights import Weight
from rlvlm.workers.runtime.rendezvous import Member
from rlvlm.workers.sync.buckets import Bucket, Receiver
from rlvlm.workers.sync.kept import KeptWeights, Sharing

BACKEND = "rlvlm"


@dataclass
class Start(base.WeightTransferInitInfo):
    """Sent with `model` at start-up, `kept` before a first sync, and `member` to join NCCL."""

    model: ModelSettings | None = None
    kept: Collection[str] | None = None
    member: Member | None = None


@dataclass
class Update(base.WeightTransferUpdateInfo):
    buckets: Sequence[Bucket]


class BucketTransfer(base.WeightTransferEngine):
    """One in each of a replica's tensor-parallel processes."""

    init_info_cls = Start
    update_info_cls = Update
    #: The layers that even a whole sync doesn't fill, with how many values they get.
    #: None until the first sync has shown that.
    padded: dict[str, int] | None

    def init_transfer_engine(self, init_info: Start) -> None:
        self.rank = get_tensor_model_parallel_rank()
        if init_info.model:
            self.spec, self.receiver = ModelSpec(init_info.model), Receiver(self.device)
        if init_info.kept is not None:
            group = get_tp_group()
            sharing = Sharing(self.rank, group.world_size, partial(group.all_gather, dim=0))
            self.kept, self.padded = KeptWeights(init_info.kept, self.device, sharing), None
        if member := init_info.member:
            self.receiver.connect(replace(member, rank=member.rank + self.rank))

    def shutdown(self) -> None:
        """The connection ends with the process."""

    def start_weight_update(self) -> None:
        self.reload = Reload(self.model, self.device.type == "cpu")
        self.unloaded = {name for name, _ in self.model.named_parameters()}

    def update_weights(self, update_info: dict[str, object]) -> None:
        # The base class ends by waiting for an accelerator, which a CPU doesn't have.
        self.receive_weights(self.parse_update_info(update_info))
        if self.device.type != "cpu":
            torch.accelerator.synchronize()

    def receive_weights(self, update_info: Update) -> None:
        bucket = update_info.buckets[self.rank % len(update_info.buckets)]
        self._load(self.kept.take(self.receiver.open(bucket)))

    def _load(self, weights: Iterable[Weight]) -> None:
        loaded = self.model.load_weights(
            pair
            for weight in weights
            for name in weight.names
            for pair in exported_weights(self.spec, name, weight.tensor).items()
        )
        # A few of vLLM's models don't say what they loaded; the mismatch still guards those.
        self.unloaded = set() if loaded is None else self.unloaded - set(loaded)

    def finish_weight_update(self) -> None:
        self._load(self.kept.restored())
        unfilled = self.reload.finish(self.model_config)
        clear_deepstack_buffers(self.model)
        if self.padded is None:
            self.padded = unfilled
        else:  # A layer that got a part of its weights has lost the others.
            self.unloaded = {name for name in unfilled if unfilled[name] != self.padded.get(name)}
        if self.unloaded:
            raise TrainingError(f"The weight sync did not reach vLLM's {min(self.unloaded)}.")


class WorkerExtension:
    """Its methods join those of each of vLLM's workers, which so imports this module."""

    def prepare_for_sleep(self: Any) -> None:
        prepare_qwen4_for_sleep(self.model_runner, self.get_model())

    def keep_features_on_host(self: Any) -> None:
        WatchedCache.of(self.model_runner).reader = self.model_runner.device

    def want_features(self: Any, names: list[str]) -> None:
        if self.rank == 0:
            WatchedCache.of(self.model_runner).want(names)

    def take_features(self: Any, names: list[str]) -> list[Any]:
        return WatchedCache.of(self.model_runner).take(names) if self.rank == 0 else []


WeightTransferEngineFactory.register_engine(BACKEND, BucketTransfer)
