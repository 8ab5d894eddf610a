"""Gives FSDP a model whose weights arrive a block at a time, so that no rank ever holds all."""

import copy

import torch
from torch import nn
from transformers.initialization import no_init_weights

from rlvlm.models.files import WeightFiles
from rlvlm.models.spec import ModelSpec


class LazyModel:
    """Memory that has never been written takes up none, so the empty model is free."""

    def __init__(self, spec: ModelSpec, dtype: torch.dtype, lazy: bool) -> None:
        # Another family's files may need conversions that only `from_pretrained` knows.
        self.files = WeightFiles(spec) if lazy and spec.adapter.tested else None
        self._unread: dict[torch.Tensor, str] = {}
        if self.files is None or not self.files.complete():
            self.model = spec.load_model(dtype)
            return
        with no_init_weights():
            self.model = spec.model_class.from_config(copy.deepcopy(spec.config), dtype=dtype)
        self.model.tie_weights()
        spec.adapter.correct(self.model.eval())
        self._unread = {
            value: name for name, value in self.model.state_dict(keep_vars=True).items()
        }

    @property
    def is_lazy(self) -> bool:
        return bool(self._unread)

    @torch.no_grad()
    def fill(self, module: nn.Module) -> None:
        """Reads what is still missing under `module`."""
        for tensor in (*module.parameters(), *module.buffers()):
            if self.files and (name := self._unread.pop(tensor, None)):
                tensor.copy_(self.files.read(name))
