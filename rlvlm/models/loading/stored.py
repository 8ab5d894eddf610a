"""The tensors in a folder's files, under the names that they were saved with."""

import pickle
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from rlvlm.models.loading.folder import ModelFolder

QUANTISATION_KEYS = ("quantization_config", "compression_config", "quantization")
#: vLLM reads from this that an n-gram table is in FP8.
TABLE_DTYPE_KEY = "ple_embedding_dtype"
_SCALE = "_scale_inv"
_TABLE = "ngram_embedding."


def read_file(folder: ModelFolder, file: Path) -> dict[str, torch.Tensor]:
    """The tensors are mapped, so each takes memory only once it is read."""
    try:
        if file.suffix == ".safetensors":
            return load_file(file)
        tensors = torch.load(file, "cpu", weights_only=True, mmap=is_zipfile(file))
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError) as error:
        cause = str(error).split("\n")[0]
        raise folder.error(f"has a damaged {file.name}: {cause}") from error
    if not (isinstance(tensors, dict) and all(map(torch.is_tensor, tensors.values()))):
        raise folder.error(f"has a {file.name} that holds more than named tensors.")
    return tensors


def stores_a_head(folder: ModelFolder) -> bool:
    """An index tells without a download of the shards."""
    names = folder.read_json("model.safetensors.index.json").get("weight_map")
    names = names or [name for file in folder.weight_files()[0] for name in read_file(folder, file)]
    return any(name.endswith("lm_head.weight") for name in names)


def run_time_names(skeleton: Any, keys: Iterable[str]) -> dict[str, str]:
    """Each key's name in the model, which may have been laid out anew since it was saved."""
    expected, prefix = skeleton.state_dict(), skeleton.base_model_prefix
    renamings = [c for c in get_model_conversion_mapping(skeleton) if isinstance(c, WeightRenaming)]
    names = {key: rename_source_key(key, renamings, [], prefix, expected)[0] for key in keys}
    return {k: k if k in expected and name not in expected else name for k, name in names.items()}


def take_quantisation(folder: ModelFolder, config: Any) -> dict[str, Any]:
    """Removes it from the config, since FP8 is dequantised as it is read. Refuses other kinds."""
    found: dict[str, Any] = {}
    for part in (config, config.get_text_config()):
        for key in QUANTISATION_KEYS:
            found = vars(part).pop(key, None) or found
    if found and (method := found.get("quant_method")) != "fp8":
        raise folder.error(
            f"is quantised ({method or found}), and only the method fp8 can be dequantised for "
            "training. Give the model that it was made from."
        )
    return found


class StoredTensors:
    def __init__(self, folder: ModelFolder, config: Any, quantisation: Mapping[str, Any]) -> None:
        self.folder, self._block = folder, quantisation.get("weight_block_size", (128, 128))
        files, places = folder.weight_files(getattr(config, "transformers_weights", None))
        if not files:
            raise folder.error("has no weights: no model.safetensors, and no shards with an index.")
        self._files: dict[str, Path] = {}
        self._opened: dict[Path, dict[str, torch.Tensor]] = {}
        #: Each tensor's shape and dtype, on the meta device. Scales are left out.
        self.meta: dict[str, torch.Tensor] = {}
        for file in files:
            for key, tensor in read_file(folder, file).items():
                if key not in self._files or places.get(key) == file:
                    self._files[key], self.meta[key] = file, tensor.to("meta")
        for key, tensor in list(self.meta.items()):
            is_scale = key.endswith((_SCALE, "activation_scale", "input_scale")) and quantisation
            if is_scale or key.endswith(f"{_TABLE}weight_scale"):
                del self.meta[key]
            elif key.endswith(_SCALE):
                raise folder.error(f"is quantised ({key}), but has no quantization_config.")
            elif (
                "float8" in str(tensor.dtype)
                and not self._scale_of(key)
                and (quantisation or _TABLE in key)
            ):
                raise folder.error(f"is quantised to FP8, but lacks {key}{_SCALE}.")

    def read_all(self, dtype: torch.dtype) -> dict[str, torch.Tensor]:
        """What is dequantised is cast to `dtype` at once, and the rest is only mapped."""
        self._opened = {file: read_file(self.folder, file) for file in set(self._files.values())}
        tensors = {
            key: self.read(key).to(dtype) if self._scale_of(key) else self._raw(key)
            for key in self.meta
        }
        self._opened = {}
        return tensors

    def read(self, key: str, index: Any = ...) -> torch.Tensor:
        """The tensor, or a part of it along its first axis. FP8 comes back in fp32."""
        if not (scale_key := self._scale_of(key)):
            return self._raw(key)[index]
        if index is not ... and self.meta[key].ndim == 2:  # A block of scales spans several rows.
            return self.read(key)[index]
        value, scale = self._raw(key)[index], self._raw(scale_key)[index]
        if scale.numel() == 1 and scale.is_floating_point() and value.is_floating_point():
            return value.float() * scale.float().reshape(())
        blocks = self._block or value.shape[-2:]
        grid = [-(-size // block) for size, block in zip(value.shape[-2:], blocks, strict=True)]
        fits = list(scale.shape[-2:]) == grid
        if not (fits and scale.is_floating_point() and value.is_floating_point()):
            raise self.folder.error(f"has a {key}{_SCALE} that doesn't fit its FP8 block size.")
        scale = scale.float().repeat_interleave(blocks[0], -2).repeat_interleave(blocks[1], -1)
        return value.float() * scale[..., : value.shape[-2], : value.shape[-1]]

    def _scale_of(self, key: str) -> str | None:
        """All parts of an n-gram table may share one."""
        before, is_table, _ = key.rpartition(_TABLE)
        keys = [key + _SCALE, *([f"{before}{_TABLE}weight_scale"] if is_table else [])]
        return next((name for name in keys if name in self._files), None)

    def _raw(self, key: str) -> torch.Tensor:
        if (file := self._files[key]).suffix != ".safetensors" and file not in self._opened:
            self._opened = {file: read_file(self.folder, file)}
        if file in self._opened:
            return self._opened[file][key]
        with safe_open(file, "pt") as opened:  # Mapped anew, so its pages go with the tensor.
            return opened.get_tensor(key)
