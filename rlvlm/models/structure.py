"""Finds the parts of a transformers model, and prepares them for training."""

import math
from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.fx.experimental import _config as fx_config
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from rlvlm.settings import ModelSettings

INDEXER = ".self_attn.indexer."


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


def feature_width(config: Any) -> int:
    """The values that a tower makes for each placeholder. Qwen3-VL's feeds several layers."""
    deep = getattr(getattr(config, "vision_config", None), "deepstack_visual_indexes", ())
    return (1 + len(deep)) * config.get_text_config().hidden_size


def audio_parameters(model: Any) -> set[nn.Parameter]:
    """The part of `vision_parameters` that takes sound, and so never runs."""
    parts = (part for name, part in model.base_model.named_children() if "audio" in name)
    return {parameter for part in parts for parameter in part.parameters()}


def ngram_tables(model: Any) -> dict[str, Any]:
    """Qwen4's embeddings of n-grams, by the names of their weights."""
    return {f"{n}.weight": m for n, m in model.named_modules() if n.endswith(".ngram_embedding")}


def table_parts(name: str, rows: int, config: Any) -> dict[str, range]:
    """An n-gram table's parts as its files and vLLM have them, with the rows of each."""
    size = math.ceil(rows / config.get_text_config().split_ngram_parts)
    return {
        f"{name.removesuffix('weight')}shard_{number}.weight": range(start, min(start + size, rows))
        for number, start in enumerate(range(0, rows, size))
    }


def frozen_parameters(model: Any, settings: ModelSettings) -> set[nn.Parameter]:
    """An audio tower or an indexer gets no gradient, so training could only let it decay."""
    frozen = vision_parameters(model) if settings.freeze_vision else audio_parameters(model)
    frozen |= {weight for name, weight in model.named_parameters() if INDEXER in name}
    if settings.freeze_ngrams:
        frozen |= {table.weight for table in ngram_tables(model).values()}
    return frozen


def frozen_names(model: Any, settings: ModelSettings) -> frozenset[str]:
    """The parameters that training leaves alone, which with LoRA are all."""
    frozen = set(model.parameters()) if settings.lora.rank else frozen_parameters(model, settings)
    named = model.named_parameters(remove_duplicate=False)
    return frozenset(name for name, parameter in named if parameter in frozen)


def beside_changing(model: Any, frozen: Collection[str], adapted: Collection[str]) -> set[str]:
    """The `frozen` parameters of the linear layers that are adapted, or beside one that changes.

    vLLM fuses linear layers that lie side by side, and loads them only together.
    """
    linear = [name for name, layer in model.named_modules() if isinstance(layer, nn.Linear)]
    weights = {name: f"{name}.weight" for name in linear}
    parents = {_parent(n) for n, w in weights.items() if w in adapted or w not in frozen}
    layers = {name for name in linear if _parent(name) in parents}
    return {name for name in frozen if name.rpartition(".")[0] in layers}


def _parent(layer: str) -> str:
    """An indexer's projection lies beside those of its attention."""
    return layer.replace(INDEXER, ".self_attn.").rpartition(".")[0]


def key_width(layer: Any, split: int = 1) -> int:
    """A token's keys on one of `split` ranks, from a layer's config. Gemma 4's layers differ."""
    heads = getattr(layer, "num_key_value_heads", None) or layer.num_attention_heads
    width = getattr(layer, "head_dim", None) or layer.hidden_size // layer.num_attention_heads
    return math.ceil(heads / split) * width


def checkpoint_blocks(layers: list[nn.Module], **options: Any) -> None:
    """Turns on gradient checkpointing. transformers' switch needs train mode, and so dropout."""
    for block in layers:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False, **options)


def compile_blocks(layers: list[nn.Module]) -> None:
    """Layers of one kind share their compiled code, which takes any number of tokens."""
    # The tower's and the decoder's layers, with gradients and without, all count towards one limit.
    torch._dynamo.config.recompile_limit = 32
    fx_config.use_duck_shape = False  # Sizes that happen to be equal at first may differ later.
    for block in layers:
        block.forward = torch.compile(block.forward, dynamic=True)
