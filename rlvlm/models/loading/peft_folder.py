"""Reads a peft adapter that a run starts from, and refuses what merging it would get wrong."""

import math
import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from peft import LoraConfig
from peft.utils.other import get_pattern_key

from rlvlm.models.loading.folder import ADAPTER_CONFIG, ModelFolder
from rlvlm.models.loading.stored import read_file, run_time_names

#: Options that are honoured, or whose whole effect shows in the saved tensors.
_UNDERSTOOD = re.compile(
    r"r|lora_(alpha|dropout)|(rank|alpha|layers)_pattern|use_rslora|(target|exclude)_modules"
    r"|layers_to_transform|modules_to_save|bias|fan_in_fan_out|ensure_weight_tying|eva_config"
    r"|(peft|task)_type|peft_version|base_model_name_or_path|revision|inference_mode|auto_mapping"
    r"|runtime_config|init_lora_weights|lorap_\w+|lora_dtype"
)
#: Other starts, such as PiSSA's, also change the base model's weights.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_MERGE = "rlvlm can't honour that. Merge it with peft's merge_and_unload, and give that model."
_FACTOR = re.compile(r"(.+)\.lora_([AB])(?:\.default)?\.weight")


@dataclass
class LowRank:
    #: (rank, in) and (out, rank).
    a: torch.Tensor
    b: torch.Tensor
    alpha: float


class PeftWeights:
    def __init__(self, folder: ModelFolder, skeleton: Any) -> None:
        self.folder, self._skeleton = folder, skeleton
        config = self._read_config()
        self.rank, self.alpha = config.get("r", 8), config.get("lora_alpha", 8)
        self.rank_stabilised = bool(config.get("use_rslora"))
        #: The adapted layers, by the model's names.
        self.layers: dict[str, LowRank] = {}

        factors: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
        whole = {}
        for key, tensor in self._read_tensors().items():
            key = key.removeprefix("base_model.model.")
            if match := _FACTOR.fullmatch(key):
                factors[f"{match[1]}.weight"][match[2]] = tensor.float()
            else:
                whole[key.replace(".base_layer.", ".")] = tensor
        names = run_time_names(skeleton, [*factors, *whole])
        alphas = config.get("alpha_pattern") or {}
        for key, pair in factors.items():
            if len(pair) != 2 or pair["A"].ndim != 2 or pair["A"].shape[:1] != pair["B"].shape[1:]:
                raise folder.error(f"has no matching pair of LoRA matrices for {key}.")
            alpha = alphas.get(get_pattern_key(alphas, key.removesuffix(".weight")), self.alpha)
            self.layers[names[key].removesuffix(".weight")] = LowRank(pair["A"], pair["B"], alpha)
        #: The weights that it replaces, such as its `modules_to_save`.
        self.whole = {names[key]: tensor for key, tensor in whole.items()}
        self._require_fit()

    def update(self, name: str) -> torch.Tensor | None:
        """What the adapter adds to the weight of that name, in fp32."""
        if not name.endswith(".weight") or not (pair := self.layers.get(name[: -len(".weight")])):
            return None
        rank = len(pair.a)
        update = pair.alpha / (math.sqrt(rank) if self.rank_stabilised else rank) * pair.b @ pair.a
        return update.T if self._is_transposed(name.removesuffix(".weight")) else update

    def _is_transposed(self, layer: str) -> bool:
        return type(self._skeleton.get_submodule(layer)).__name__ == "Conv1D"

    def _read_config(self) -> dict[str, Any]:
        config, defaults = self.folder.read_json(ADAPTER_CONFIG), vars(LoraConfig())
        if config.get("peft_type") != "LORA":
            raise self.folder.error(f"is a {config.get('peft_type')} adapter, not LoRA. {_MERGE}")
        for key, value in config.items():
            unknown = value and value != defaults.get(key) and not _UNDERSTOOD.fullmatch(key)
            if unknown or (key == "init_lora_weights" and value not in _PLAIN_STARTS):
                raise self.folder.error(f"has {key}={value} in {ADAPTER_CONFIG}. {_MERGE}")
        return config

    def _read_tensors(self) -> dict[str, torch.Tensor]:
        file = self.folder.file("adapter_model.safetensors") or self.folder.file(
            "adapter_model.bin"
        )
        if not (tensors := read_file(self.folder, file) if file else {}):
            raise self.folder.error("has no weights in an adapter_model.safetensors.")
        return tensors

    def _require_fit(self) -> None:
        expected = self._skeleton.state_dict(keep_vars=True)
        uses = Counter(map(id, expected.values()))
        shapes = [(name, tuple(tensor.shape)) for name, tensor in self.whole.items()]
        for layer, pair in self.layers.items():
            turned = f"{layer}.weight" in expected and self._is_transposed(layer)
            shapes.append(
                (f"{layer}.weight", (len(pair.b), pair.a.shape[1])[:: -1 if turned else 1])
            )
        for name, shape in shapes:
            if name not in expected or expected[name].shape != shape:
                raise self.folder.error(f"has {name}, which doesn't fit its base model. {_MERGE}")
            if uses[id(expected[name])] > 1:
                raise self.folder.error(
                    f"changes {name}, which is tied to another weight. {_MERGE}"
                )
