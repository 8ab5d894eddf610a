"""What the transformers engine has computed of episodes that may go on."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor
from transformers import DynamicLayer

from rlvlm.tree import common_length

#: Beyond this, the oldest caches are dropped, and computed again if they are needed.
KEPT_BYTES = 2**31


@dataclass
class Computed:
    """What a forward pass leaves behind."""

    #: (sequences, words), after each one's last token.
    logits: Tensor
    cache: Any
    #: (sequences, tokens, MoE layers, k), of the pass's own tokens, if the engine keeps routes.
    experts: Tensor | None
    #: Of the weights under which the cache was begun.
    version: int
    #: The keyed ids of the cache's tokens, once it is kept for an episode's next turn.
    ids: np.ndarray | None = None

    def cut_back_to(self, ids: np.ndarray) -> bool:
        """Keeps only the start that it shares with those ids. False if its layers can't."""
        assert self.ids is not None
        same = common_length(self.ids, ids)
        if same == len(self.ids):
            return True
        # A recurrent layer or a sliding window has lost its earlier state.
        if not same or any(type(layer) is not DynamicLayer for layer in self.cache.layers):
            return False
        for layer in self.cache.layers:
            layer.keys, layer.values = layer.keys[:, :, :same], layer.values[:, :, :same]
        return True

    @property
    def nbytes(self) -> int:
        """A layer has keys and values, or dicts of recurrent states."""
        fields = [field for layer in self.cache.layers for field in vars(layer).values()]
        parts = [
            p for value in fields for p in (value.values() if isinstance(value, dict) else [value])
        ]
        return sum(part.nbytes for part in parts if isinstance(part, Tensor))


class Prefixes:
    """No message says that an episode has ended."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, tuple[Computed, int]] = {}

    def keep(self, key: Hashable, computed: Computed) -> None:
        self._kept[key] = computed, computed.nbytes
        # Two always stay: a prompt, and the episode that has just taken a turn.
        while len(self._kept) > 2 and sum(size for _, size in self._kept.values()) > KEPT_BYTES:
            del self._kept[next(iter(self._kept))]

    def take(self, key: Hashable) -> Computed | None:
        """None if it is not kept. It is removed, since going on changes it."""
        return self._kept.pop(key, (None, 0))[0]

    def clear(self) -> None:
        self._kept.clear()
