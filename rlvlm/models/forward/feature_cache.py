"""Keeps a picture's features from the first of a rank's micro-batches that has it to the last.

They wait in host memory, so a GPU holds only one micro-batch's, however long the episodes are.
A trained tower's backward pass runs once for each picture, in the last of those micro-batches, on
the sum of the gradients from them all. That one recomputes the features, as a checkpoint would.
A picture that only one micro-batch has is just part of that one's graph.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
from tensordict import TensorDict
from torch import Tensor

from rlvlm.batch import column
from rlvlm.models.forward.features import FEATURES, Features, PlacedPicture
from rlvlm.to_device import to_device

Tower = Callable[[Sequence[PlacedPicture]], Sequence[Tensor]]


class FeatureCache:
    """For one pass over the micro-batches. Their backward passes must run in the same order."""

    def __init__(self, micros: Iterable[TensorDict], device: torch.device, trains: bool) -> None:
        """`trains` is whether the tower gets gradients in this pass."""
        self._device, self._trains = device, trains
        self._uses_left = Counter(key for micro in micros for key in _keys(micro))
        self._features: dict[int, Tensor] = {}
        self._gradients: dict[int, Tensor] = {}
        #: The images that have gone through the tower, without recomputation.
        self.images_computed = 0
        #: With context parallelism, the ranks that each picture has been dealt to.
        self.holders: dict[int, set[int]] = {}

    def features(
        self, pictures: Sequence[PlacedPicture], elsewhere: Sequence[PlacedPicture], tower: Tower
    ) -> Features | None:
        """For the next micro-batch. `pictures` are in the order of their places.

        `elsewhere` are the rest of its pictures, which other ranks of a split sequence have.
        """
        every = {picture.key: picture for picture in (*elsewhere, *pictures)}
        self._uses_left.subtract(every.keys())
        ending = {key for key in every if not self._uses_left[key]}
        found = {p.key: p.media[FEATURES].to(self._device) for p in pictures if FEATURES in p.media}
        missing = [key for key in dict.fromkeys(p.key for p in pictures) if key not in found]
        new = [key for key in missing if key not in self._features]
        self.images_computed += sum(every[key].picture.image_count for key in new)

        def computed(keys: list[int]) -> dict[int, Tensor]:
            outputs = tower([every[key] for key in keys]) if keys else ()
            return dict(zip(keys, outputs, strict=True))

        with_graph = {}
        if self._trains:
            mine = {*missing, *self._features}
            found |= (with_graph := computed([k for k in every if k in ending and k in mine]))
            for key in with_graph.keys() & self._features.keys():
                with_graph[key].register_hook(partial(self._with_earlier_gradients, key))
        with torch.no_grad():
            for key, values in computed([key for key in new if key not in found]).items():
                found[key] = self._collecting(key, values)
                if key not in ending:
                    self._features[key] = values.to("cpu", copy=True)
        for key in (key for key in missing if key not in found):
            found[key] = self._collecting(key, self._features[key].to(self._device))
        for key in ending:
            self._features.pop(key, None)

        parts = [found[picture.key] for picture in pictures]
        # No row of these is used, but they need their backward pass for earlier gradients.
        parts += [with_graph[key][:0] for key in with_graph.keys() - set(missing)]
        if not parts:
            return None
        places = torch.cat([torch.arange(0), *(picture.places for picture in pictures)])
        return Features(to_device(places, self._device), torch.cat(parts))

    def _collecting(self, key: int, values: Tensor) -> Tensor:
        if self._trains:
            values = values.detach().requires_grad_()
            values.register_hook(partial(self._add_gradient, key))
        return values

    def _add_gradient(self, key: int, gradient: Tensor) -> None:
        gradient = gradient.to("cpu").float()
        earlier = self._gradients.get(key)
        self._gradients[key] = gradient.clone() if earlier is None else earlier.add_(gradient)

    def _with_earlier_gradients(self, key: int, gradient: Tensor) -> Tensor:
        return (self._gradients.pop(key).to(self._device) + gradient).to(gradient.dtype)


def _keys(micro: TensorDict) -> set[int]:
    nodes = (node for tree in column(micro, "tree") for node in tree.nodes)
    return {picture.key for node in nodes for picture in node.pictures}
