"""Gives an operator's fake results. A model repeats its calls, so most answers are remembered."""

from typing import Any

import torch
from torch import Tensor
from torch._C._distributed_c10d import FakeWork
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor

from rlvlm.trainer.planning.values import mapped, tensors_in


class Shapes:
    """FakeTensorMode's own cache is too slow for a large model's half a million calls."""

    #: Shared by all dry runs of a process.
    _known: dict[Any, Any] = {}

    def __init__(self) -> None:
        self.mode = fake_tensor.FakeTensorMode(allow_non_fake_inputs=True)

    def new(self, shape: Any, stride: Any, dtype: torch.dtype, device: torch.device) -> FakeTensor:
        shell = torch.empty_strided(shape, stride, dtype=dtype, device="meta")
        return FakeTensor(self.mode, shell, device)

    def __call__(self, func: Any, args: Any, kwargs: dict[str, Any], inputs: list[Tensor]) -> Any:
        if func.namespace == "c10d":  # It works in place, and gives its outputs and a handle.
            handle = FakeWork().boxed()
            return (args[0], handle) if len(func._schema.returns) == 2 else handle
        if func.is_view:
            with fake_tensor.in_kernel_invocation_manager(self.mode):
                views = func(*args, **kwargs)
            device = args[0].fake_device
            return mapped(views, Tensor, lambda view: FakeTensor(self.mode, view, device))
        key = (func, torch.get_default_dtype(), _described(args), _described(list(kwargs.items())))
        if key in self._known:
            return mapped(self._known[key], _Result, lambda made: made.again(self, inputs))
        with self.mode:
            result = func(*args, **kwargs)
        storages = [tensor.untyped_storage() for tensor in inputs]
        new = [t for t in tensors_in(result) if all(t is not given for given in inputs)]
        reshapes = torch.Tag.inplace_view in func.tags or "out" in kwargs
        if not (reshapes or any(tensor.untyped_storage() in storages for tensor in new)):
            self._known[key] = mapped(result, Tensor, lambda tensor: _Result(tensor, inputs))
        return result


class _Result:
    """One of a call's inputs, or a new tensor."""

    def __init__(self, tensor: Tensor, inputs: list[Tensor]) -> None:
        self.index = next((i for i, given in enumerate(inputs) if given is tensor), None)
        self.form = (tensor.shape, tensor.stride(), tensor.dtype, tensor.device)

    def again(self, shapes: Shapes, inputs: list[Tensor]) -> Tensor:
        return shapes.new(*self.form) if self.index is None else inputs[self.index]


def _described(value: Any) -> Any:
    if isinstance(value, FakeTensor):
        return value.shape, value.stride(), value.dtype, value.fake_device
    if isinstance(value, list | tuple):
        return tuple(map(_described, value))
    return None if isinstance(value, torch.Generator) else (type(value), value)
