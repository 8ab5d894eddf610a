"""vLLM 0.32 loads a layer's experts one at a time, and a reload runs each of those calls twice.

Its loader also takes all the experts of a projection at once. So the calls are joined.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

_load_each = RoutedExperts.load_weights


def _load_together(layer: Any, weights: Iterable[tuple[str, Tensor]]) -> Iterator[str]:
    calls: dict[str, list[dict[str, Any]]] = defaultdict(list)

    def collect(**call: Any) -> bool:
        calls[call["shard_id"]].append(call)
        return True

    first, second = layer.w13_weight, layer.w2_weight
    loaders = first.weight_loader, second.weight_loader
    first.weight_loader = second.weight_loader = collect
    try:
        names = [*_load_each(layer, weights)]
    finally:
        first.weight_loader, second.weight_loader = loaders
    for each in calls.values():
        each.sort(key=lambda call: call["expert_id"])
        # With expert parallelism, a rank has only some, under other numbers.
        numbers, held = [call["expert_id"] for call in each], len(each[0]["param"])
        if held == layer.global_num_experts and numbers == [*range(held)]:
            each = [each[0] | {"loaded_weight": _stacked([call["loaded_weight"] for call in each])}]
        for call in each:
            call["param"].weight_loader(**call)
    yield from dict.fromkeys(names)


def _stacked(experts: list[Tensor]) -> Tensor:
    """With no copy, if they are evenly spaced views of one tensor."""
    first, offsets = experts[0], [expert.storage_offset() for expert in experts]
    step = (offsets[-1] - offsets[0]) // max(len(experts) - 1, 1)
    forms = {(expert.untyped_storage().data_ptr(), expert.stride()) for expert in experts}
    if len(forms) == 1 and step > 0 and offsets == [*range(offsets[0], offsets[-1] + 1, step)]:
        return first.as_strided((len(experts), *first.shape), (step, *first.stride()))
    return torch.stack(experts)


RoutedExperts.load_weights = _load_together
