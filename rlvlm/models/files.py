"""Reads single weights from a model's safetensors files, by their names in the running model."""

from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors import safe_open
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from rlvlm.errors import UserError
from rlvlm.models.spec import ModelSpec


class WeightFiles:
    def __init__(self, spec: ModelSpec) -> None:
        self.path, model = spec.path, spec.skeleton
        folder = Path(spec.path)
        if not folder.is_dir():
            folder = Path(snapshot_download(spec.path, allow_patterns="model*.safetensors"))
        self.expected = model.state_dict(keep_vars=True)
        renamings = [
            c for c in get_model_conversion_mapping(model) if isinstance(c, WeightRenaming)
        ]
        # By tensor rather than by name, since a file holds only one name of a tied pair.
        self.stored: dict[int, tuple[Path, str]] = {}
        for file in sorted(folder.glob("model*.safetensors")):
            with safe_open(file, "pt") as opened:
                for key in opened.keys():  # noqa: SIM118
                    prefix = model.base_model_prefix
                    name, _ = rename_source_key(key, renamings, [], prefix, self.expected)
                    if name in self.expected or (name := key) in self.expected:
                        self.stored[id(self.expected[name])] = (file, key)

    def read(self, name: str, expert: int | None = None) -> torch.Tensor:
        """The weight, or one expert's part of it."""
        expected = self.expected[name]
        if id(expected) not in self.stored:
            raise UserError(f"model.path={self.path} lacks {name} in its safetensors files.")
        file, key = self.stored[id(expected)]
        with safe_open(file, "pt") as opened:
            if expert is None:
                return opened.get_tensor(key)
            value = opened.get_slice(key)[expert]
        # The Hub stores experts as [in, out]. Like transformers, tell that from the shape.
        return value if value.shape == expected.shape[1:] else value.T
