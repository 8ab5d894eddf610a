"""Writes a model in the form that the Hub uses, which both transformers and vLLM load."""

import copy
import json
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from transformers.dynamic_module_utils import custom_object_save

from rlvlm.compat.transformers import under_hub_names
from rlvlm.errors import TrainingError
from rlvlm.models.spec import ModelSpec
from rlvlm.weights import Weight, in_buckets

SHARD_BYTES = 4 * 2**30


def exported_weights(spec: ModelSpec, name: str, weight: torch.Tensor) -> dict[str, torch.Tensor]:
    """Converts one weight to its Hub name and layout. A fused weight may become several."""
    if not spec.adapter.is_exported(name):
        return {}
    reverted = under_hub_names(spec.skeleton, name, weight, spec.adapter.fused_experts)
    return {name: spec.adapter.export_weight(name, value) for name, value in reverted.items()}


def save_tensors(tensors: dict[str, torch.Tensor], path: Path) -> None:
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except SafetensorError as error:
        raise TrainingError(f"{path} can't be written: {error}") from error


def write_description(spec: ModelSpec, dtype: torch.dtype, folder: Path) -> None:
    """Writes a model's folder except the weights. The processor is saved with the run's options."""
    config = copy.deepcopy(spec.config)
    spec.adapter.export_config(config)
    for part in (config, *(getattr(config, name, None) for name in config.sub_configs)):
        if part is not None:
            part.dtype = dtype
    config.save_pretrained(folder)
    if spec.skeleton.is_remote_code():
        custom_object_save(spec.skeleton, folder)
    spec.generation_config.to_json_file(folder / "generation_config.json")
    spec.processor.save_pretrained(folder)


def write_model(
    spec: ModelSpec, weights: Iterable[Weight], dtype: torch.dtype, folder: Path
) -> None:
    """Writes a model's whole folder, holding one shard of weights in memory at a time."""
    write_description(spec, dtype, folder)
    files: dict[str, str] = {}
    size = 0
    on_host = (Weight(weight.names, weight.tensor.cpu()) for weight in weights)
    for index, shard in enumerate(in_buckets(on_host, SHARD_BYTES), 1):
        file = f"model-{index:05d}.safetensors"
        tensors = {
            name: value.contiguous()
            for weight in shard
            for name, value in exported_weights(spec, weight.names[0], weight.tensor).items()
        }
        save_tensors(tensors, folder / file)
        files |= dict.fromkeys(tensors, file)
        size += sum(tensor.nbytes for tensor in tensors.values())
    if len(set(files.values())) == 1:
        (folder / file).rename(folder / "model.safetensors")
    else:
        listing = {"metadata": {"total_size": size}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(listing, indent=2))
