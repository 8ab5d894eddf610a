"""How weights get into vLLM: it starts empty, and its transfer API reads from host memory."""

from dataclasses import dataclass

import torch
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

BACKEND = "rlvlm_host"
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
class HostUpdate(WeightTransferUpdateInfo):
    weights: list[tuple[str, torch.Tensor]]


class HostTransfer(WeightTransferEngine):
    init_info_cls = WeightTransferInitInfo
    update_info_cls = HostUpdate

    def init_transfer_engine(self, init_info: WeightTransferInitInfo) -> None:
        """Host memory needs no connection."""

    def shutdown(self) -> None:
        """Nor is there one to close."""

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

    def receive_weights(self, update_info: HostUpdate) -> None:
        loaded = self.model.load_weights(update_info.weights)
        # A few of vLLM's models don't say what they loaded; the mismatch still guards those.
        self.unloaded = set() if loaded is None else self.unloaded - set(loaded)

    def finish_weight_update(self) -> None:
        finalize_layerwise_reload(self.model, self.model_config)
        if self.unloaded:
            raise TrainingError(f"The weight sync did not reach vLLM's {min(self.unloaded)}.")


class WorkerExtension:
    """Named to vLLM so that each of its worker processes imports this module."""


WeightTransferEngineFactory.register_engine(BACKEND, HostTransfer)
