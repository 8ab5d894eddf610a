"""LoRA through peft: adding adapters, switching them off, and merging them out of place."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer
from safetensors.torch import save_file
from torch import nn

from rlvlm.errors import UserError
from rlvlm.models.structure import vision_parameters
from rlvlm.settings import ModelSettings
from rlvlm.weights import whole


def lora_targets(model: Any, settings: ModelSettings) -> list[str]:
    """Names of the linear layers to adapt. The head is left alone, since it may be tied."""
    skipped = set(model.get_output_embeddings().parameters())
    if settings.freeze_vision:
        skipped |= vision_parameters(model)
    names = [
        name
        for name, module in model.named_modules()
        if (isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D")
        and module.weight not in skipped
    ]
    wanted = settings.lora.targets
    for target in wanted or ():
        if not any(name.endswith(f".{target}") for name in names):
            known = ", ".join(sorted({name.rpartition(".")[2] for name in names}))
            raise UserError(f"model.lora.targets has '{target}', but the layers are: {known}.")
    return [name for name in names if not wanted or name.endswith(tuple(f".{t}" for t in wanted))]


class Lora:
    """Adds fp32 adapters to `model` in place, and freezes the rest."""

    def __init__(self, model: Any, settings: ModelSettings, seed: int) -> None:
        rank = settings.lora.rank
        self.config = LoraConfig(
            r=rank,
            lora_alpha=settings.lora.alpha or 2 * rank,
            target_modules=lora_targets(model, settings),
        )
        torch.manual_seed(seed)
        get_peft_model(model, self.config)
        self.layers = {n: m for n, m in model.named_modules() if isinstance(m, LoraLayer)}

    @contextmanager
    def switched_off(self) -> Iterator[None]:
        """Scales them to 0. peft's own switch changes `requires_grad`, which FSDP relies on."""
        try:
            for layer in self.layers.values():
                layer.set_scale("default", 0)
            yield
        finally:
            for layer in self.layers.values():
                layer.set_scale("default", 1)

    def merged(self, name: str, weight: torch.Tensor) -> torch.Tensor:
        """The whole `weight` called `name`, plus its adapter if it has one, in fp32."""
        layer = self.layers.get(name.removesuffix(".base_layer.weight"))
        if layer is None:
            return weight
        delta = whole(layer.lora_B["default"].weight) @ whole(layer.lora_A["default"].weight)
        delta = delta.T if layer.fan_in_fan_out else delta
        return weight.float() + layer.scaling["default"] * delta

    def save(self, folder: Path | None) -> None:
        """Writes what `PeftModel.from_pretrained` reads. Ranks with no folder only gather."""
        weights = {
            f"base_model.model.{name}.lora_{part}.weight": whole(linear["default"].weight).cpu()
            for name, layer in self.layers.items()
            for part, linear in (("A", layer.lora_A), ("B", layer.lora_B))
        }
        if folder:
            self.config.save_pretrained(str(folder))
            save_file(weights, folder / "adapter_model.safetensors", metadata={"format": "pt"})
