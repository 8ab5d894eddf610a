"""Loads a model a block at a time as FSDP shards it, so that no rank holds all of its weights."""

import copy

import torch
from torch import nn
from transformers.initialization import no_init_weights

from rlvlm.models.files import WeightFiles
from rlvlm.models.spec import ModelSpec


class LazyModel:
    """An uninitialised model, which uses no RAM until `fill` writes to its pages."""

    def __init__(self, spec: ModelSpec, dtype: torch.dtype, lazy: bool) -> None:
        # An untested family is loaded whole: it may need conversions that only from_pretrained has.
        self.files = WeightFiles(spec) if lazy and spec.adapter.tested else None
        self.unread: dict[torch.Tensor, str] = {}
        if self.files is None or not self.files.complete():
            self.model = spec.load_model(dtype)
            return
        with no_init_weights():
            self.model = spec.model_class.from_config(copy.deepcopy(spec.config), dtype=dtype)
        self.model.tie_weights()
        spec.adapter.correct(self.model.eval())
        tensors = self.model.state_dict(keep_vars=True)
        self.unread = {tensor: name for name, tensor in tensors.items()}

    @torch.no_grad()
    def fill(self, module: nn.Module) -> None:
        """Reads the weights and buffers under `module` that have not been read yet."""
        for tensor in (*module.parameters(), *module.buffers()):
            if self.files and (name := self.unread.pop(tensor, None)):
                tensor.copy_(self.files.read(name))
