"""Mixed precision on a lone rank, where FSDP would copy each weight several times in every pass."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn


class ComputeCopies:
    """The model's own parameters are the master weights. Each is cast once after it has changed."""

    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        masters = [weight for weight in model.parameters() if weight.dtype != dtype]
        self._copies = {
            master: nn.Parameter(torch.empty_like(master, dtype=dtype), master.requires_grad)
            for master in masters
        }
        self._places = [
            (layer, name, master)
            for layer in model.modules()
            for name, master in layer.named_parameters(recurse=False)
            if master in self._copies
        ]
        for master, copy in self._copies.items():
            if master.requires_grad:
                copy.register_post_accumulate_grad_hook(partial(_move_gradient, master))
        #: Set it when the master weights change.
        self.are_outdated = True

    def tensors(self) -> Iterator[Tensor]:
        return iter(self._copies.values())

    @torch.no_grad()
    def of(self, weight: Tensor) -> Tensor:
        """Its copy, or the weight itself if it needs none."""
        if self.are_outdated:
            for master, copy in self._copies.items():
                copy.copy_(master)
            self.are_outdated = False
        return self._copies.get(weight, weight)  # type: ignore[call-overload]

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Inside, the model computes with the copies, and their gradients add up on the masters."""
        try:
            for layer, name, master in self._places:
                layer._parameters[name] = self.of(master)  # type: ignore[assignment]
            yield
        finally:
            for layer, name, master in self._places:
                layer._parameters[name] = master
                self._copies[master].grad = None  # A pass that failed may have left one.


def _move_gradient(master: Tensor, copy: Tensor) -> None:
    gradient, copy.grad = copy.grad, None
    if gradient is not None:
        master.grad = (
            gradient.to(master.dtype) if master.grad is None else master.grad.add_(gradient)
        )
