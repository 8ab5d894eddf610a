"""Finds the parts of a transformers model, and prepares them for training."""

from functools import partial
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer


def blocks(module: Any) -> list[nn.Module]:
    """The outermost repeated layers under `module`."""
    named = getattr(module, "_no_split_modules", None) or ()

    def search(parent: nn.Module) -> list[nn.Module]:
        if isinstance(parent, GradientCheckpointingLayer) or type(parent).__name__ in named:
            return [parent]
        return [block for child in parent.children() for block in search(child)]

    return search(module)


def vision_parameters(model: Any) -> set[nn.Parameter]:
    """The tower and its projectors: all that is not the language model or its head."""
    language = {*model.get_decoder().parameters(), *model.get_output_embeddings().parameters()}
    return set(model.parameters()) - language


def checkpoint_blocks(layers: list[nn.Module]) -> None:
    """Turns on gradient checkpointing. transformers' switch needs train mode, and so dropout."""
    for block in layers:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
