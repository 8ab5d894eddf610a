"""How weights get into vLLM: it starts empty, and its transfer API opens our parcels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.distributed.weight_transfer.base import (
    WeightTransferEngine,
    WeightTransferInitInfo,
    WeightTransferUpdateInfo,
)
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.model_executor.model_loader.reload import (
    finalize_layerwise_reload,
    initialize_layerwise_reload,
)

from rlvlm.errors import TrainingError
from rlvlm.models.export import exported_weights
from rlvlm.models.spec import ModelSpec
from rlvlm.settings import ModelSettings
from rlvlm.workers.rendezvous import Seat
from rlvlm.workers.transfer import Parcel, Receiver

BACKEND = "rlvlm"
LOAD_FORMAT = "rlvlm_empty"


@register_model_loader(LOAD_FORMAT)
class EmptyLoader(DummyModelLoader):
    def load_weights(self, model: torch.nn.Module, model_config: object) -> None:
        # vLLM 0.32's dummy loader also scrambles buffers that no sync restores, such as the
        # mean and std with which Qwen's tower normalises pixels.
        buffers = {
            name: buffer.clone() for name, buffer in model.named_buffers() if not buffer.is_meta
        }
        super().load_weights(model, model_config)
        for name, buffer in model.named_buffers():
            if name in buffers:
                buffer.copy_(buffers[name])


@dataclass
class Start(WeightTransferInitInfo):
    """The model comes first; a seat may follow."""

    model: ModelSettings | None = None
    seat: Seat | None = None


@dataclass
class Update(WeightTransferUpdateInfo):
    parcels: Sequence[Parcel]


class ParcelTransfer(WeightTransferEngine):
    """One in each of a replica's tensor-parallel processes."""

    init_info_cls = Start
    update_info_cls = Update

    def init_transfer_engine(self, init_info: Start) -> None:
        self.rank = get_tensor_model_parallel_rank()
        if init_info.model:
            self.spec, self.receiver = ModelSpec(init_info.model), Receiver(self.device)
        if seat := init_info.seat:
            self.receiver.connect(replace(seat, rank=seat.rank + self.rank))

    def shutdown(self) -> None:
        """The connection ends with the process."""

    def start_weight_update(self) -> None:
        if self.device.type == "cpu":
            # vLLM 0.32 repacks CPU experts only if it has no kernel yet; else they are garbled.
            for module in self.model.modules():
                if hasattr(getattr(module, "quant_method", None), "moe_kernel"):
                    module.quant_method.moe_kernel = None
        initialize_layerwise_reload(self.model)
        self.unloaded = {name for name, _ in self.model.named_parameters()}

    def update_weights(self, update_info: dict[str, object]) -> None:
        # The base class ends by waiting for an accelerator, which a CPU doesn't have.
        self.receive_weights(self.parse_update_info(update_info))
        if self.device.type != "cpu":
            torch.accelerator.synchronize()

    def receive_weights(self, update_info: Update) -> None:
        parcel = update_info.parcels[self.rank % len(update_info.parcels)]
        loaded = self.model.load_weights(
            pair
            for weight in self.receiver.open(parcel)
            for name in weight.names
            for pair in exported_weights(self.spec, name, weight.tensor).items()
        )
        # A few of vLLM's models don't say what they loaded; the mismatch still guards those.
        self.unloaded = set() if loaded is None else self.unloaded - set(loaded)

    def finish_weight_update(self) -> None:
        finalize_layerwise_reload(self.model, self.model_config)
        # vLLM 0.32's Qwen3-VL needs these to be zeros, but its sleep doesn't keep them.
        for scratch in getattr(self.model, "deepstack_input_embeds", None) or ():
            scratch.zero_()
        if self.unloaded:
            raise TrainingError(f"The weight sync did not reach vLLM's {min(self.unloaded)}.")


class WorkerExtension:
    """Named to vLLM so that each of its worker processes imports this module."""


WeightTransferEngineFactory.register_engine(BACKEND, ParcelTransfer)
