"""Reads single weights from a model's files by their run-time names, and fingerprints the files."""

import hashlib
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
        conversions = get_model_conversion_mapping(model)
        renamings = [c for c in conversions if isinstance(c, WeightRenaming)]
        # Keyed by the tensor's id, not its name, since a file holds only one name of a tied pair.
        self.stored: dict[int, tuple[Path, str]] = {}
        for file in sorted(folder.glob("model*.safetensors")):
            with safe_open(file, "pt") as opened:
                for key in opened.keys():  # noqa: SIM118
                    prefix = model.base_model_prefix
                    name, _ = rename_source_key(key, renamings, [], prefix, self.expected)
                    if name in self.expected or (name := key) in self.expected:
                        self.stored[id(self.expected[name])] = (file, key)

    def complete(self) -> bool:
        return all(id(tensor) in self.stored for tensor in self.expected.values())

    def read(self, name: str, expert: int | None = None) -> torch.Tensor:
        """The weight, or one expert's part of it."""
        expected = self.expected[name]
        if id(expected) not in self.stored:
            raise UserError(f"model.path={self.path} lacks {name} in its safetensors files.")
        file, key = self.stored[id(expected)]
        with safe_open(file, "pt") as opened:
            value = opened.get_tensor(key) if expert is None else opened.get_slice(key)[expert]
        shape = expected.shape if expert is None else expected.shape[1:]
        # The Hub stores experts transposed, as [in, out]. Like transformers, detect it by shape.
        if value.shape != shape and ".experts." in name:
            value = value.mT
        if value.shape != shape:
            raise UserError(f"model.path={self.path} has a {name} that doesn't fit its config.")
        return value


def fingerprint(path: str) -> str:
    """Identifies a model by its Hub id or, since a folder may move, a hash of weight samples."""
    folder = Path(path).expanduser()
    if not folder.is_dir():
        return path
    digest = hashlib.sha256()
    for file in sorted([*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")]):
        with file.open("rb") as opened:
            for sample in range(64):
                opened.seek(file.stat().st_size * sample // 64)
                digest.update(opened.read(2**16))
    return digest.hexdigest()
