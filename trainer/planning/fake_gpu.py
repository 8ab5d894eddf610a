"""A GPU that computes nothing: it tracks the shapes, memory and FLOP of what is sent to it."""

import weakref
from collections import Counter
from collections.abc import Container
from functools import cache
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode

from rlvlm.compat.fake_cuda import stand_in
from rlvlm.trainer.planning import flop
from rlvlm.trainer.planning.shapes import Shapes
from rlvlm.trainer.planning.values import Values, mapped, tensors_in
from rlvlm.trainer.planning.waits import Waits

aten = torch.ops.aten
GPU, HOST, META = torch.device("cuda", 0), torch.device("cpu"), torch.device("meta")
#: A new host tensor of this size is fake too, so that a laptop can plan for a large model.
LARGE_BYTES = 2**21
#: CUDA's allocator rounds up to this.
BLOCK_BYTES = 512
_DEVICE, _TO, _COPY = torch.ops.prim.device.default, aten._to_copy.default, aten.copy_.default
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_FILLS = {"zeros": 0, "ones": 1}
_NEEDS_VALUES = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)


class FakeGpu(TorchDispatchMode):
    """Inside, CUDA tensors are fake, and host code runs for real. Enter it by `compat.cuda_on`."""

    def __init__(self) -> None:
        super().__init__()
        self.shapes, self.values = Shapes(), Values()
        self.allocated = self.peak = 0
        #: By `forward` or `backward`, which includes recomputation, and `matmul` or `attention`.
        self.flop = Counter[tuple[str, str]]()
        self.calls = Counter[Any]()
        self.waits, self._pinned = Waits(), weakref.WeakSet[UntypedStorage]()
        #: What a pipeline's other stages say that they will send.
        self.incoming_shape: tuple[int, ...] = ()
        self._sizes: dict[int, int] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Nothing is compiled here, and the guard against it is slow.

    def reset(self) -> None:
        self.peak = self.allocated
        self.flop.clear()
        self.calls.clear()
        self.waits.counts.clear()

    def resized(self, storage: UntypedStorage) -> None:
        if id(storage) in self._sizes:
            size = storage.nbytes() + -storage.nbytes() % BLOCK_BYTES
            self.allocated += size - self._sizes[id(storage)]
            self._sizes[id(storage)], self.peak = size, max(self.peak, self.allocated)

    def pinned(self, tensor: Tensor) -> Tensor:
        self._pinned.add(tensor.untyped_storage())
        return tensor

    def faked(self, tensor: Tensor, device: torch.device = HOST, known: bool = True) -> Tensor:
        if isinstance(tensor, FakeTensor):
            return tensor
        fake = self.shapes.new(tensor.shape, tensor.stride(), tensor.dtype, device)
        if known:
            self.values.assign(fake, lambda: tensor)
        return self._tracked(fake)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _DEVICE and isinstance(args[0], FakeTensor):
            return stand_in() if args[0].fake_device == GPU else args[0].fake_device
        if any(kind not in (Tensor, FakeTensor) for kind in types):
            return NotImplemented  # A DTensor comes back as its local tensor.
        kwargs = kwargs or {}
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
            return func(*args, **kwargs)  # DTensor is working out a shape, in a mode of its own.
        if (device := kwargs.get("device")) not in (None, HOST, META):
            kwargs["device"] = device = GPU
        kwargs.pop("pin_memory", None)
        inputs = tensors_in((args, kwargs))
        fakes = sum(isinstance(tensor, FakeTensor) for tensor in inputs)
        if not (fakes or device == GPU or _makes_large(func, args, kwargs)):
            return func(*args, **kwargs)
        if _waits(func, args, kwargs, self._pinned):
            self.waits.note()
        if func is _TO and args[0].device == GPU:
            if device == HOST and args[0].nbytes < LARGE_BYTES:
                return func(self.values.real(args[0]), dtype=kwargs.get("dtype"))
            if device == GPU and kwargs.get("dtype") in (None, args[0].dtype):
                func, kwargs = aten.alias.default, {}  # C++ took it to be on the stand-in.
        if func is _COPY and not isinstance(args[0], FakeTensor):
            return args[0].copy_(self.values.real(args[1]))
        if fakes < len(inputs):
            args, kwargs = mapped((args, kwargs), Tensor, self.faked)
            inputs = tensors_in((args, kwargs))
        try:
            result = self.shapes(func, args, kwargs, inputs)
        except _NEEDS_VALUES:
            if any(tensor.device == GPU for tensor in inputs):
                self.waits.note()
            args, kwargs = self.values.real((args, kwargs))
            place, known = inputs[0].device, all(map(self.values.knows, inputs))
            return mapped(func(*args, **kwargs), Tensor, lambda t: self.faked(t, place, known))
        if not (func.is_view or torch.Tag.inplace_view in func.tags):
            self._count(func, args, kwargs, mapped(result, Tensor, self._tracked))
            self._note_values(func, args, kwargs, inputs, result)
        return result

    def _count(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        self.calls[func.overloadpacket] += 1
        if counted := flop.count(func, args, kwargs, result, self.values):
            phase = "forward" if torch._C._current_graph_task_id() < 0 else "backward"
            self.flop[phase, counted[0]] += counted[1]
        if func.overloadpacket is aten._flash_attention_backward:
            # It sums the queries' gradient in fp32, and has keys and values for every head.
            query, key = args[1:3]
            repeats = query.shape[1] // key.shape[1]
            scratch = 4 * query.numel() + (2 * key.nbytes * repeats if repeats > 1 else 0)
            self.peak = max(self.peak, self.allocated + scratch)

    def _note_values(
        self, func: Any, args: Any, kwargs: dict[str, Any], inputs: list[Tensor], result: Any
    ) -> None:
        name, values = func.overloadpacket.__name__, self.values
        if func.namespace == "c10d":  # Every other rank is taken to be like this one.
            if name == "_allgather_base_" and values.knows(args[1]):
                values.assign(args[0], values.plan(_repeated, args[1], args[0].shape))
            elif name == "recv_" and not inputs[0].is_floating_point():
                values.assign(inputs[0], values.plan(torch.tensor, self.incoming_shape))
        elif name == "topk":
            values.assign(result[1], values.plan(_in_turn, result[1].shape, args[0].shape[-1]))
        elif (fill := _FILLS.get(name.removeprefix("new_").removesuffix("_like"))) is not None:
            values.assign(result, values.plan(torch.tensor, fill))
        elif places := _written(func):
            written = tensors_in([args[i] if i < len(args) else kwargs.get(n) for i, n in places])
            read = inputs[1:] if func is _COPY else inputs
            if written and written[0] is args[0] and all(map(values.knows, read)):
                values.assign(args[0], values.plan(_on_a_copy, func, *args, **kwargs))
            else:
                values.forget(written)
        elif "empty" not in name and all(map(values.knows, inputs)):
            values.assign_all(result, values.plan(func, *args, **kwargs))

    def _tracked(self, tensor: Tensor) -> Tensor:
        if tensor.device == GPU and id(storage := tensor.untyped_storage()) not in self._sizes:
            self._sizes[id(storage)] = 0
            weakref.finalize(storage, self._freed, id(storage))
            self.resized(storage)
        return tensor

    def _freed(self, key: int) -> None:
        self.allocated -= self._sizes.pop(key)


@cache
def _written(func: Any) -> list[tuple[int, str]]:
    """The place and name of each argument that the operator changes."""
    arguments = enumerate(func._schema.arguments)
    return [
        (i, argument.name)
        for i, argument in arguments
        if argument.alias_info and argument.alias_info.is_write
    ]


def _waits(func: Any, args: Any, kwargs: dict[str, Any], pinned: Container[UntypedStorage]) -> bool:
    """Whether CUDA would synchronise for it, apart from reading a result's value or size."""
    if func in (_TO, _COPY):
        source = args[func is _COPY]
        target = args[0].device if func is _COPY else kwargs.get("device", source.device)
        can_queue = source.device == GPU or source.untyped_storage() in pinned
        is_queued = can_queue and (kwargs.get("non_blocking") or any(args[2:]))
        return target != source.device and source.numel() > 0 and not is_queued
    if func.overloadpacket not in _INDEXING or args[0].device != GPU:
        return False
    indices, values = tensors_in(args[1]), tensors_in(args[2:])
    has_mask = any(index.dtype == torch.bool for index in indices)
    if has_mask and values:  # One value makes it a fill. Others need the mask's count.
        return values[0].numel() > 1
    return any(tensor.device != GPU for tensor in (*indices, *values))  # Those are uploaded.


def _makes_large(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if func.overloadpacket not in (aten.empty, aten.zeros, aten.new_zeros, aten.randn):
        return False
    size = torch.Size(args[-1]).numel() * (kwargs.get("dtype") or torch.float32).itemsize
    return size >= LARGE_BYTES and kwargs.get("device") != META


def _on_a_copy(func: Any, written: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return func(written.clone(), *args, **kwargs)


def _repeated(tensor: Tensor, shape: torch.Size) -> Tensor:
    return tensor.flatten().repeat(shape.numel() // tensor.numel()).view(shape)


def _in_turn(shape: torch.Size, choices: int) -> Tensor:
    """A router's choices, spread evenly over the experts."""
    return torch.arange(shape.numel()).view(shape) % choices
