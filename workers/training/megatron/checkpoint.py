"""Checkpoints in which each rank writes the master weights and moments that it holds.

Tensors have the names and global shapes of Megatron's own checkpoints, so they load under any other
parallel sizes. Format 1 has the same tensors, cut differently, so one reader serves both formats.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from megatron.core.dist_checkpointing import mapping
from torch import Tensor

from rlvlm.workers.training import boxes
from rlvlm.workers.training.boxes import Box

KINDS = ("param", "exp_avg", "exp_avg_sq")
# Megatron names the norm before experts one way with Transformer Engine, and another without.
RENAMED = {".pre_mlp_layernorm.": ".mlp.linear_fc1.layer_norm_"}


def to_save(stage: Any, optimizer: Any) -> Iterator[Box]:
    """Frozen weights are left out, and so are the others, which are their masters rounded."""
    # Another tensor-parallel rank or stage may hold the same values. The first of them writes.
    first = [(weight, shards) for weight, shards in _trained(stage) if _is_first(shards[0])]
    return _optimizer_boxes(dict(first), optimizer)


def load(stage: Any, optimizer: Any, folder: Path, updates: int) -> None:
    """Loads only the weights if `optimizer` is None."""
    trained = dict(_trained(stage))
    wanted = list(_optimizer_boxes(trained, optimizer))
    for weight, shards in trained.items():
        wanted += _boxes(shards, "param", 0, weight)
    boxes.read(wanted, folder, RENAMED)
    for part in parts(optimizer):
        # PyTorch's Adam keeps a step count per weight, and Transformer Engine's one per group.
        for group in part.optimizer.param_groups:
            group["step"] = updates
            for weight in group["params"]:
                if isinstance(part.optimizer, torch.optim.Adam):
                    part.optimizer.state[weight]["step"] = torch.tensor(float(updates))


def parts(optimizer: Any) -> list[Any]:
    """The dense weights' optimizer, and the experts' if they are split."""
    chained = optimizer.chained_optimizers if optimizer else []
    return [part for part in chained if not part.is_stub_optimizer]


def make_moments(optimizer: Any) -> None:
    """Adam itself would make them only at its first step."""
    for part in parts(optimizer):
        part.init_state_fn(part.optimizer, part.config)
        if isinstance(part.optimizer, torch.optim.Adam):
            for moments in part.optimizer.state.values():
                moments.setdefault("step", torch.tensor(0.0))


def _trained(stage: Any) -> Iterator[tuple[Tensor, list[Any]]]:
    """Each trained weight with its ShardedTensors, in the order in which they lie in it."""
    entries = {
        mapping.get_checkpoint_parameter_id(entry.data): entry
        for entry in stage.sharded_state_dict().values()
    }
    for weight in stage.parameters():
        if weight.requires_grad:
            entry = entries[id(weight)]
            # A gated MLP's first weight is two shards, the gate's rows and then the others.
            is_fused = isinstance(entry, mapping.ShardedTensorFactory)
            yield weight, entry.build() if is_fused else [entry]


def _is_first(shard: Any) -> bool:
    stage, tensor_rank, _ = shard.replica_id  # Data ranks each hold another part of the state.
    return stage == tensor_rank == 0


def _optimizer_boxes(weights: dict[Tensor, list[Any]], optimizer: Any) -> Iterator[Box]:
    """The distributed optimizer gives a rank one flat range of a weight's state, or none."""
    make_moments(optimizer)
    for part in parts(optimizer):
        for weight in filter(weights.__contains__, part.model_param_gbuf_map):
            start = part._get_model_param_range_map(weight)["param"].start
            held = part._get_main_param_and_optimizer_states(weight)
            for kind in KINDS:
                yield from _boxes(weights[weight], kind, start, held[kind])


def _boxes(shards: list[Any], kind: str, start: int, values: Tensor) -> Iterator[Box]:
    """Places `values`, which stand for a weight's flat elements from `start` on."""
    values = values.detach().view(-1)
    for shard in shards:
        key = boxes.respelt(f"optimizer.state.{kind}.{shard.key}", RENAMED)
        stacked, size = shard.prepend_axis_num, shard.data.numel()
        data = shard.data.detach()[(None,) * stacked]
        box = Box(key, tuple(shard.global_shape), shard.global_offset, data, stacked)
        inside = max(size - start, 0)
        yield from box.cut(start, values[:inside])
        start, values = max(start - size, 0), values[inside:]
