"""vLLM 0.32 keeps what its tower made of an image to itself, under a name that only the image
decides. It keeps only a step's worth, far less than the windows of many episodes."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlvlm.compat.torch import as_array


def prefix_media_names(llm: Any, prefix: str) -> None:
    """Later requests then find nothing in the encoder cache that earlier ones left there."""
    llm.llm_engine.input_processor._get_mm_identifier = lambda name, lora: prefix + name


def enlarge_encoder_cache(llm: Any, tokens: int) -> None:
    """Its workers must keep the outputs in host memory, since the GPU has no room set aside."""
    manager = llm.llm_engine.engine_core.engine_core.scheduler.encoder_cache_manager
    manager.cache_size = max(manager.cache_size, tokens)
    manager.reset()


class WatchedCache(dict[str, Tensor]):
    """An encoder cache that copies the wanted outputs, since any step may evict them."""

    def __init__(self, *given: Any) -> None:
        super().__init__(*given)
        self._wanted: Counter[str] = Counter()
        self._copies: dict[str, np.ndarray] = {}
        #: If it is set, outputs wait in host memory, and go to this device when they are read.
        self.reader: torch.device | None = None

    @classmethod
    def of(cls, runner: Any) -> "WatchedCache":
        """The newer runner has the dict inside an object."""
        holder, name = runner, "encoder_cache"
        if not isinstance(runner.encoder_cache, dict):
            holder, name = runner.encoder_cache, "encoder_outputs"
        if not isinstance(getattr(holder, name), cls):
            setattr(holder, name, cls(getattr(holder, name)))
        return getattr(holder, name)

    def __setitem__(self, name: str, output: Tensor) -> None:
        # A copy, or one image would keep the whole batch that it was encoded in.
        super().__setitem__(name, output.to("cpu", copy=True) if self.reader else output)
        if self._wanted[name] and name not in self._copies:
            self._copies[name] = as_array(output)

    def __getitem__(self, name: str) -> Tensor:
        output = super().__getitem__(name)
        return output.to(self.reader) if self.reader else output

    def get(self, name: str, default: Any = None) -> Any:
        if name not in self:
            return default
        return self[name]

    def update(self, pairs: Any = ()) -> None:  # type: ignore[override]
        for name, output in dict(pairs).items():
            self[name] = output

    def want(self, names: Iterable[str]) -> None:
        for name in names:
            self._wanted[name] += 1
            if name in self and name not in self._copies:
                self._copies[name] = as_array(super().__getitem__(name))

    def take(self, names: list[str]) -> list[np.ndarray | None]:
        """None where the prefix cache made the tower needless."""
        found = [self._copies.get(name) for name in names]
        self._wanted -= Counter(names)
        self._copies = {name: copied for name, copied in self._copies.items() if self._wanted[name]}
        return found
