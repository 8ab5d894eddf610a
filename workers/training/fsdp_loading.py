"""Loads a model a block at a time as FSDP shards it, so that no rank holds all of its weights."""

import copy

import torch
from torch import nn
from transformers.initialization import no_init_weights

from rlvlm.models.files import WeightFiles
from rlvlm.models.structure import ngram_tables


class LazyModel:
    """An uninitialised model, which uses no RAM until `fill` writes to its pages."""

    def __init__(self, files: WeightFiles, dtype: torch.dtype, lazy: bool) -> None:
        self.files, spec = files, files.spec
        self.unread: dict[torch.Tensor, str] = {}
        self._tables = ngram_tables(spec.skeleton)
        # An untested family is loaded whole: it may need conversions that only from_pretrained has.
        if not (lazy and spec.adapter.tested and files.complete()):
            self.model = files.load_model(dtype)
            return
        with no_init_weights():
            self.model = spec.model_class.from_config(copy.deepcopy(spec.config), dtype=dtype)
        self.model.tie_weights()
        spec.adapter.correct(self.model.eval())
        tensors = self.model.state_dict(keep_vars=True)
        self.unread = {tensor: name for name, tensor in tensors.items() if name in files.expected}

    def cast(self, weight: torch.Tensor, dtype: torch.dtype) -> None:
        """One that is unread still takes no memory afterwards."""
        is_unread = weight in self.unread
        weight.data = torch.empty_like(weight, dtype=dtype) if is_unread else weight.data.to(dtype)

    @torch.no_grad()
    def fill_rows(self, table: torch.Tensor, first: int, into: torch.Tensor) -> None:
        """Reads a rank's part of an n-gram table."""
        if name := self.unread.pop(table, None):
            self.files.read_rows(name, first, into)
        else:
            into.copy_(table[first : first + len(into)])

    @torch.no_grad()
    def fill(self, module: nn.Module) -> None:
        """Reads the weights and buffers under `module` that have not been read yet."""
        for tensor in (*module.parameters(), *module.buffers()):
            if (name := self.unread.pop(tensor, "")) in self._tables:
                self.files.read_rows(name, 0, tensor)
            elif name:
                tensor.copy_(self.files.read(name))
