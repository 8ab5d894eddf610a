"""LoRA through peft: adding adapters, returning to their start, and merging them out of place."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import MethodType
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers.pytorch_utils import Conv1D

from rlvlm.errors import UserError
from rlvlm.models.saving.export import save_tensors
from rlvlm.models.spec import ModelSpec
from rlvlm.models.structure import frozen_parameters
from rlvlm.settings import ModelSettings
from rlvlm.weights import whole, with_update


def lora_targets(model: Any, settings: ModelSettings) -> list[str]:
    """Names of the linear layers to adapt. The head is left alone, since it may be tied."""
    skipped = set(model.get_output_embeddings().parameters())
    skipped |= frozen_parameters(model, settings)
    names = [
        name
        for name, module in model.named_modules()
        if isinstance(module, (nn.Linear, Conv1D)) and module.weight not in skipped
    ]
    wanted = settings.lora.targets
    for target in wanted or ():
        if not any(name.endswith(f".{target}") for name in names):
            known = ", ".join(_kinds(names))
            raise UserError(f"model.lora.targets has '{target}', but the layers are: {known}.")
    return [name for name in names if not wanted or name.endswith(tuple(f".{t}" for t in wanted))]


def lora_config(model: Any, spec: ModelSpec) -> LoraConfig:
    """New adapters, or those that `model.path` holds. Raises UserError if the settings disagree."""
    lora, start, base = spec.settings.lora, spec.peft, spec.source.base
    if start is None:
        targets, alpha = lora_targets(model, spec.settings), lora.alpha or 2 * lora.rank
        config = LoraConfig(r=lora.rank, lora_alpha=alpha, target_modules=targets)
    else:
        _require_continuable(model, spec)
        layers = start.layers.items()
        config = LoraConfig(
            r=start.rank,
            lora_alpha=start.alpha,
            target_modules=list(start.layers),
            use_rslora=start.rank_stabilised,
            rank_pattern={name: len(pair.a) for name, pair in layers if len(pair.a) != start.rank},
            alpha_pattern={name: pair.alpha for name, pair in layers if pair.alpha != start.alpha},
        )
    config.revision = base.revision
    return config


def _require_continuable(model: Any, spec: ModelSpec) -> None:
    lora, start = spec.settings.lora, spec.peft
    unfrozen = replace(spec.settings, freeze_vision=False)
    if start.whole:
        cause = f"also replaces {min(start.whole)}, which LoRA can't go on training"
    elif lora.rank != start.rank:
        cause = f"has rank {start.rank}, not model.lora.rank={lora.rank}"
    elif lora.alpha not in (None, start.alpha):
        cause = f"has alpha {start.alpha}, not model.lora.alpha={lora.alpha:g}"
    elif lora.targets and _kinds(lora_targets(model, unfrozen)) != _kinds(start.layers):
        cause = f"adapts {', '.join(_kinds(start.layers))}, not model.lora.targets={lora.targets}"
    else:
        return
    raise start.folder.error(f"is an adapter that {cause}. model.lora.rank=0 merges it instead.")


def _kinds(layers: Iterable[str]) -> list[str]:
    return sorted({name.rpartition(".")[2] for name in layers})


def factors(layer: Any) -> tuple[Tensor, Tensor]:
    """A (rank, in) and B (out, rank) of one of peft's layers."""
    return layer.lora_A["default"].weight, layer.lora_B["default"].weight


def adapted_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None, update: Tensor) -> Tensor:
    """A linear layer, with its adapter's output, `update`, added before the product is rounded.

    Added to an output that is already in bf16, as peft does it, a small update is rounded away.
    """
    rows, update = inputs.reshape(-1, weight.shape[1]), update.reshape(-1, len(weight))
    output = torch.addmm(update, rows, weight.T).view(*inputs.shape[:-1], len(weight))
    return output if bias is None else output + bias


def _forward(layer: Any, inputs: Tensor) -> Tensor:
    base, (a, b) = layer.base_layer, (matrix.to(inputs.dtype) for matrix in factors(layer))
    update = linear(layer.scaling["default"] * linear(inputs, a), b)
    weight = base.weight.T if layer.fan_in_fan_out else base.weight
    return adapted_linear(inputs, weight, base.bias, update)


class Lora:
    """Adds fp32 adapters to `model` in place, and freezes the rest."""

    def __init__(self, model: Any, spec: ModelSpec, seed: int) -> None:
        self.spec, self.config = spec, lora_config(model, spec)
        torch.manual_seed(seed)
        get_peft_model(model, self.config)
        self.layers = {n: m for n, m in model.named_modules() if isinstance(m, LoraLayer)}
        for layer in self.layers.values():
            # A subclass with its own `forward` may compute more than the product.
            if type(layer.get_base_layer()).forward in (nn.Linear.forward, Conv1D.forward):
                # With a partial, torch.compile would compile each layer anew.
                layer.forward = MethodType(_forward, layer)
        #: Each trained matrix of a continued adapter, with the values that it started from.
        self._starts: list[tuple[Tensor, Tensor]] = []
        if spec.peft:
            for name, pair in spec.peft.layers.items():
                for matrix, start in zip(factors(self.layers[name]), (pair.a, pair.b), strict=True):
                    matrix.data.copy_(start)
            for parameter in frozen_parameters(model, spec.settings):
                parameter.requires_grad_(False)

    def remember_start(self) -> None:
        """Call it once the model is sharded, and before a checkpoint is loaded."""
        if self.spec.peft:
            trained = [p for m in self.layers.values() for p in m.parameters() if p.requires_grad]
            self._starts = [(matrix, matrix.detach().clone()) for matrix in trained]

    @contextmanager
    def as_at_start(self) -> Iterator[None]:
        """The model as the run began, which is the reference."""
        self._exchange(scale=1 if self.spec.peft else 0)
        try:
            yield
        finally:
            self._exchange(scale=1)

    @torch.no_grad()
    def _exchange(self, scale: int) -> None:
        for layer in self.layers.values():
            layer.set_scale("default", scale)  # peft's own switch changes `requires_grad`.
        for matrix, other in self._starts:
            current = matrix.clone()
            matrix.copy_(other)
            other.copy_(current)

    def merged(self, name: str, weight: Tensor) -> Tensor:
        """The whole `weight` called `name`, plus its adapter if it has one."""
        if (layer := self.layers.get(name.removesuffix(".weight"))) is None:
            return weight
        a, b = self._whole_factors(name.removesuffix(".weight"))
        update = layer.scaling["default"] * b @ a
        return with_update(name, weight, update.T if layer.fan_in_fan_out else update)

    def joined_factors(self, name: str) -> Tensor:
        """Of the weight called `name`: A and the scaled B's transpose, as (rank, in + out)."""
        a, b = self._whole_factors(layer := name.removesuffix(".weight"))
        return torch.cat([a, self.layers[layer].scaling["default"] * b.T], 1)

    def save(self, folder: Path | None) -> None:
        """Writes what `PeftModel.from_pretrained` reads. Ranks with no folder only gather."""
        weights = {
            f"base_model.model.{name}.lora_{part}.weight": matrix.cpu()
            for name in self.layers
            for part, matrix in zip("AB", self._whole_factors(name), strict=True)
        }
        if folder:
            base = self.spec.source.base
            path = str(Path(base.path).absolute()) if base.is_local else base.path
            self.config.base_model_name_or_path = path
            self.config.save_pretrained(str(folder))
            save_tensors(weights, folder / "adapter_model.safetensors")

    def _whole_factors(self, name: str) -> list[Tensor]:
        """Takes all ranks."""
        return [whole(matrix) for matrix in factors(self.layers[name])]
