"""vLLM 0.32 keeps what its tower made of an image to itself, under a name that only the image
decides."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import Tensor

from rlvlm.compat.torch import as_array


def prefix_media_names(llm: Any, prefix: str) -> None:
    """Later requests then find nothing in the encoder cache that earlier ones left there."""
    llm.llm_engine.input_processor._get_mm_identifier = lambda name, lora: prefix + name


class WatchedCache(dict[str, Tensor]):
    """An encoder cache that copies the wanted outputs, since any step may evict them."""

    def __init__(self, *given: Any) -> None:
        super().__init__(*given)
        self._wanted: Counter[str] = Counter()
        self._copies: dict[str, np.ndarray] = {}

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
        super().__setitem__(name, output)
        if self._wanted[name] and name not in self._copies:
            self._copies[name] = as_array(output)

    def update(self, pairs: Any = ()) -> None:  # type: ignore[override]
        for name, output in dict(pairs).items():
            self[name] = output

    def want(self, names: Iterable[str]) -> None:
        for name in names:
            self._wanted[name] += 1
            if name in self:
                self[name] = self[name]

    def take(self, names: list[str]) -> list[np.ndarray | None]:
        """None where the prefix cache made the tower needless."""
        found = [self._copies.get(name) for name in names]
        self._wanted -= Counter(names)
        self._copies = {name: copied for name, copied in self._copies.items() if self._wanted[name]}
        return found
