"""The values of fake tensors that follow from the batch alone, such as masks, grids and routes.

A model reads these to decide on shapes. Each is computed only if it is asked for.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage
from torch._subclasses.fake_tensor import FakeTensor

LARGEST_BYTES = 2**29


class Later:
    """A fake tensor's value at one moment. It doesn't keep that tensor's memory alive."""

    def __init__(self, like: Tensor, storage: Callable[[], UntypedStorage]) -> None:
        self.storage, self.dtype = storage, like.dtype
        self.place = (like.storage_offset(), like.shape, like.stride())

    def __call__(self) -> Tensor:
        return torch.empty(0, dtype=self.dtype).set_(_recent(self.storage), *self.place)


class Values:
    def __init__(self) -> None:
        # By storage, so that views need no record of their own.
        self._known: WeakKeyDictionary[UntypedStorage, Callable[[], UntypedStorage]]
        self._known = WeakKeyDictionary()

    def knows(self, tensor: Tensor) -> bool:
        return not isinstance(tensor, FakeTensor) or tensor.untyped_storage() in self._known

    def real(self, tree: Any) -> Any:
        """The same arguments on the host. What depends on the weights is all zeros."""
        return _now(self._later(tree))

    def plan(self, function: Callable[..., Any], *args: Any, **named: Any) -> Callable[[], Any]:
        """A call that can be made later, with the values that its arguments have now."""
        given = self._later((args, named))

        def call() -> Any:
            args, named = _now(given)
            return function(*args, **named)

        return call

    def assign(self, tensor: Tensor, value: Callable[[], Tensor]) -> None:
        """Notes that `value` was written to the tensor, which may be a part of its storage."""
        storage = tensor.untyped_storage()
        size, before = storage.nbytes(), self._known.pop(storage, None)
        if size > LARGEST_BYTES or (before is None and tensor.nbytes < size):
            return

        kept = before if tensor.nbytes < size else None
        place = Later(tensor, lambda: _recent(kept).clone() if kept else UntypedStorage(size))
        self._known[storage] = lambda: place().copy_(value()).untyped_storage()

    def assign_all(self, tensors: Any, values: Callable[[], Any]) -> None:
        for index, tensor in enumerate(tensors_in(tensors)):
            if isinstance(tensor, FakeTensor):
                self.assign(tensor, lambda index=index: tensors_in(values())[index])  # type: ignore[misc]

    def forget(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            self._known.pop(tensor.untyped_storage(), None)

    def _later(self, tree: Any) -> Any:
        def later(leaf: Any) -> Any:
            if isinstance(leaf, torch.device):
                return torch.device("cpu")
            if storage := self._known.get(leaf.untyped_storage()):
                return Later(leaf, storage)
            return torch.zeros((), dtype=leaf.dtype).expand(leaf.shape)

        return mapped(tree, FakeTensor | torch.device, later)


@lru_cache(32)
def _recent(storage: Callable[[], UntypedStorage]) -> UntypedStorage:
    """Older values are computed again, since a model may hold a mask for each of its layers."""
    return storage()


def _now(tree: Any) -> Any:
    return mapped(tree, Later, Later.__call__)


def mapped(tree: Any, kind: Any, change: Callable[[Any], Any]) -> Any:
    """Changes each leaf of that kind. torch's pytree would take most of a dry run's time."""
    if isinstance(tree, kind):
        return change(tree)
    if type(tree) in (list, tuple):
        return type(tree)([mapped(item, kind, change) for item in tree])
    if type(tree) is dict:
        return {name: mapped(item, kind, change) for name, item in tree.items()}
    return tree


def tensors_in(tree: Any) -> list[Tensor]:
    found: list[Tensor] = []
    mapped(tree, Tensor, found.append)
    return found
