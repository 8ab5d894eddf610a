"""LoRA on Megatron's layers, with the matrices that peft makes for the transformers model.

Each tensor-parallel rank holds its stage's adapters whole, and computes with its own part of them.
So they have the same names and shapes under any parallel sizes.
"""

import copy
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state as state
from megatron.core import tensor_parallel
from torch import Tensor, nn
from torch.nn.functional import linear

from rlvlm.models.forward.lora import Lora, adapted_linear, factors
from rlvlm.models.spec import ModelSpec
from rlvlm.workers.training.megatron.weights import Place, ShardedWeights


class MegatronLora(Lora):
    """Freezes `stage`, gives it its adapters as `stage.lora`, and adds them to its layers."""

    def __init__(self, stage: Any, sharded: ShardedWeights, device: torch.device) -> None:
        spec, setup = sharded.spec, stage.setup
        super().__init__(_hollow_model(spec, setup.dtype), spec, setup.seed)
        self.device = device
        #: The pipeline stage of each adapter. Another stage's stay on the host, for their shapes.
        self._stages: dict[str, int] = {}
        stage.requires_grad_(False)
        stage.lora = nn.ModuleDict({"tower": nn.ModuleDict(), "language": nn.ModuleDict()})
        for place in sharded.places:
            names = [part.removesuffix(".weight") for part in place.parts]
            adapted = [name for name in names if name in self.layers]
            self._stages |= dict.fromkeys(adapted, place.stage)
            if adapted and place.stage == sharded.stage:
                for name in adapted:
                    self._hand_over(name, stage, place.in_tower)
                (weight,) = sharded.names(place)
                update = _Update([self.layers.get(name) for name in names], place, sharded, device)
                update.attach(stage.get_submodule(weight.removesuffix(".weight")))
        assert self._stages.keys() == self.layers.keys()
        self.remember_start()

    def _hand_over(self, name: str, stage: Any, in_tower: bool) -> None:
        layer = self.layers[name]
        pair = nn.ModuleDict({"A": layer.lora_A["default"], "B": layer.lora_B["default"]})
        stage.lora["tower" if in_tower else "language"][name.replace(".", "/")] = pair
        matrix: Any
        for matrix in pair.to(self.device).parameters():
            # Every rank runs the whole tower, but only its own tokens or rows of the other layers.
            matrix.average_gradients_across_tp_domain = in_tower
            matrix.sum_gradients_across_tp_domain = not in_tower

    def _whole_factors(self, name: str) -> list[Tensor]:
        matrices = [matrix.detach().to(self.device) for matrix in factors(self.layers[name])]
        if (stages := state.get_pipeline_model_parallel_group()).size() > 1:
            for matrix in matrices:
                dist.broadcast(matrix, group=stages, group_src=self._stages[name])
        return matrices


class _Update:
    """A frozen linear layer's product, with the adapters of all the layers fused in it."""

    def __init__(
        self, layers: list[Any], place: Place, sharded: ShardedWeights, device: torch.device
    ) -> None:
        #: peft's layer for each part of the weight, or None if that part has no adapter.
        self.layers, self.group = layers, sharded.tensor_group
        self.axis = place.rule.axis
        self.heights = [sharded.shapes[part][0] for part in place.parts]
        if self.axis == 0:
            numbered = torch.arange(sum(self.heights)).split(self.heights)
            self.own_rows = sharded.shard(place.rule, numbered).to(device)

    def attach(self, module: Any) -> None:
        if self.axis is None:
            module.forward = lambda inputs: self._product(inputs, module.weight, module.bias)
        else:  # Megatron's layer still sums the ranks' parts of a row-parallel product.
            module._forward_impl = self._product

    def _product(self, input: Tensor, weight: Tensor, bias: Tensor | None, **_: Any) -> Tensor:
        a, b = (matrix.to(input.dtype) for matrix in self._joined())
        if self.axis == 1:
            a = a.chunk(self.group.size(), 1)[self.group.rank()]
        low = linear(input, a)  # Before the gather, so that only this rank's tokens are kept.
        if self.axis == 0:
            b = b[self.own_rows]
            if self.group.size() > 1:
                gather = tensor_parallel.gather_from_sequence_parallel_region
                input, low = gather(input), gather(low)
        return adapted_linear(input, weight, bias, linear(low, b))

    def _joined(self) -> tuple[Tensor, Tensor]:
        """A and B of one adapter that equals all the parts' own, with their rows end to end."""
        a = torch.cat([factors(layer)[0] for layer in self.layers if layer is not None])
        blocks = [
            a.new_zeros(height, 0)
            if layer is None
            else layer.scaling["default"] * factors(layer)[1]
            for layer, height in zip(self.layers, self.heights, strict=True)
        ]
        return a, torch.block_diag(*blocks)


def _hollow_model(spec: ModelSpec, dtype: torch.dtype) -> Any:
    """Its weights take no memory. They are not on the meta device, where peft would put its own."""
    with torch.device("meta"):
        model = spec.model_class.from_config(copy.deepcopy(spec.config))
    for module in model.modules():
        if isinstance(module, nn.Linear):
            module.weight = nn.Parameter(torch.zeros((), dtype=dtype).expand(module.weight.shape))
    return model
