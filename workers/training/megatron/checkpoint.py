"""Megatron's distributed checkpoint, which loads under any other parallel sizes."""

from pathlib import Path
from typing import Any

import torch
from megatron.core import dist_checkpointing

# Optimizer state is stored in the shapes of the weights, and gathered on one data rank.
LAYOUT = {"distrib_optim_fully_reshardable_mem_efficient": True}


def save(stage: Any, optimizer: Any, folder: Path) -> None:
    dist_checkpointing.save(_state(stage, optimizer, loading=False), str(folder))


def load(stage: Any, optimizer: Any, folder: Path, updates: int) -> None:
    """Loads only the weights if `optimizer` is None."""
    state = dist_checkpointing.load(_state(stage, optimizer, loading=True), str(folder))
    stage.load_state_dict(state["model"])
    for index, part in enumerate(parts(optimizer)):
        part.load_parameter_state_from_fully_reshardable(state.get(f"optimizer{index}", {}))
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


def _state(stage: Any, optimizer: Any, loading: bool) -> dict[str, Any]:
    """Avoids the optimizer's `sharded_state_dict`, whose keys depend on the expert parallelism."""
    state = {"model": stage.sharded_state_dict()}
    for index, part in enumerate(parts(optimizer)):
        part.init_state_fn(part.optimizer, part.config)
        if isinstance(part.optimizer, torch.optim.Adam):
            for moments in part.optimizer.state.values():
                moments.setdefault("step", torch.tensor(0.0))
        if held := part.sharded_param_state_fully_reshardable(state["model"], loading, LAYOUT):
            state[f"optimizer{index}"] = held
    return state
