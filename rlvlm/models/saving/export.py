"""Writes a model in the form that the Hub uses, which both transformers and vLLM load."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from rlvlm.compat.transformers import tokenizer_follows_name, under_hub_names
from rlvlm.errors import TrainingError, UserError
from rlvlm.models.loading.starting_files import write_files
from rlvlm.models.loading.stored import StoredTensors, run_time_names
from rlvlm.models.saving.configs import update_config, update_generation_config
from rlvlm.models.saving.processors import (
    state_processor_class,
    state_tokenizer_class,
    update_processor,
)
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


def write_description(
    spec: ModelSpec, dtype: torch.dtype, folder: Path, stop: Sequence[str] = ()
) -> None:
    """Writes a model's folder except the weights. `stop` is `rollout.stop`."""
    files = dict(spec.starting_files)
    update_config(files, spec, dtype)
    update_generation_config(files, spec, stop)
    update_processor(files, spec)
    if spec.source.peft or tokenizer_follows_name(spec.config):
        state_tokenizer_class(files, spec.tokenizer)
    write_files(files, folder)


def write_adapter_description(spec: ModelSpec, folder: Path, stop: Sequence[str]) -> None:
    """Without `config.json`, with which transformers would take the folder for a whole model."""
    files = dict(spec.starting_files)
    del files["config.json"]
    update_generation_config(files, spec, stop)
    update_processor(files, spec)
    state_tokenizer_class(files, spec.tokenizer)
    if spec.processor is not spec.tokenizer:
        state_processor_class(files, spec.processor)
    write_files(files, folder)


def write_model(
    spec: ModelSpec,
    weights: Iterable[Weight],
    dtype: torch.dtype,
    folder: Path,
    stop: Sequence[str] = (),
) -> None:
    """Writes a model's whole folder, holding one shard of weights in memory at a time."""
    write_description(spec, dtype, folder, stop)
    files: dict[str, str] = {}
    size = 0
    on_host = (Weight(weight.names, weight.tensor.cpu()) for weight in weights)
    exported = (
        Weight((name,), value.contiguous())
        for weight in on_host
        for name, value in exported_weights(spec, weight.names[0], weight.tensor).items()
    )
    every = chain(exported, _unused_weights(spec, dtype))
    for index, shard in enumerate(in_buckets(every, SHARD_BYTES), 1):
        file = f"model-{index:05d}.safetensors"
        tensors = {weight.names[0]: weight.tensor for weight in shard}
        save_tensors(tensors, folder / file)
        files |= dict.fromkeys(tensors, file)
        size += sum(tensor.nbytes for tensor in tensors.values())
    if len(set(files.values())) == 1:
        (folder / file).rename(folder / "model.safetensors")
    else:
        listing = {"metadata": {"total_size": size}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(listing, indent=2))


def _unused_weights(spec: ModelSpec, dtype: torch.dtype) -> Iterator[Weight]:
    """The start's tensors that transformers leaves to other programs, such as a draft head."""
    patterns = spec.skeleton._keys_to_ignore_on_load_unexpected
    if not patterns:
        return
    try:
        stored = StoredTensors(spec.source.base, spec.config, spec.quantisation)
    except UserError:  # The start was removed during the run, whose result matters more.
        return
    used = spec.skeleton.state_dict()
    for key, name in run_time_names(spec.skeleton, stored.meta).items():
        if name not in used and any(re.search(pattern, key) for pattern in patterns):
            tensor = stored.read(key)
            yield Weight((key,), tensor.to(dtype) if tensor.is_floating_point() else tensor)
