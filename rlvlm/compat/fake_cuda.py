"""torch 2.13: lets CUDA code run on fake tensors, where there is no GPU or driver."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._dynamo import trace_rules
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.nn.attention.bias import CausalBias
from torch.nn.modules import module
from torch.utils._device import _device_constructors
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

#: Their kernels would read a fake tensor's memory. Without them, their users take torch's.
KERNEL_PACKAGES = ("transformer_engine", "apex", "flash_attn", "fla", "causal_conv1d")
_DATA: Any = Tensor.data


class IdleStream:
    """A CUDA stream or event that does nothing, for work that is synchronous anyway."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.wait_stream = self.wait_event = self.synchronize = self.record = self.wait = _nothing
        self.record_event, self.query = lambda *args: self, lambda: True


class _Watched(IdleStream):
    """Tells the GPU of the moment about each wait. Megatron keeps a stream from run to run."""

    gpu: Any = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self.synchronize = lambda *args: self.gpu.waits.note()


def idle_streams() -> dict[str, Any]:
    """Replacements in `torch.cuda`."""
    stream = IdleStream()
    return {
        "Stream": IdleStream,
        "current_stream": lambda *args, **kwargs: stream,
        "stream": lambda stream: nullcontext(),
        "synchronize": lambda *args: None,
        "is_current_stream_capturing": lambda: False,
    }


@cache
def stand_in() -> torch.device:
    """The device that C++ takes a fake CUDA tensor to be on, since for CUDA it asks the driver.

    This prepares the process for dry runs, for good. Call it before a model's code is imported.
    """
    for name in KERNEL_PACKAGES:
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]
    torch._C._ensureCUDADeviceGuardSet()
    _setup_privateuseone_for_python_backend("absent")
    return torch.device("absent", 0)


@contextmanager
def cuda_on(gpu: Any) -> Iterator[None]:
    """Inside, CUDA is the FakeGpu `gpu`, which is an H100 to those who ask."""
    # These two cache torch's functions, and must see the real ones.
    trace_rules.get_torch_obj_rule_map()
    _device_constructors()
    with ExitStack() as stack:
        for owner, replacements in _replacements(gpu):
            stack.enter_context(mock.patch.multiple(owner, **replacements))
        # `torch.tensor` then builds on the host, and moves the result by an operator.
        stack.callback(torch._C._set_only_lift_cpu_tensors, torch._C._only_lift_cpu_tensors())
        torch._C._set_only_lift_cpu_tensors(True)
        stack.enter_context(module.register_module_parameter_registration_hook(_faking(gpu)))
        stack.enter_context(module.register_module_buffer_registration_hook(_faking(gpu)))
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(gpu)
        yield


def _replacements(gpu: Any) -> list[tuple[Any, dict[str, Any]]]:
    resize, new_group, from_data = torch.UntypedStorage.resize_, dist.new_group, torch.tensor

    def resized(storage: torch.UntypedStorage, size: int) -> torch.UntypedStorage:
        resize(storage, size)
        gpu.resized(storage)
        return storage

    def tensor(data: Any, *args: Any, **kwargs: Any) -> Tensor:
        """torch would read the memory of the tensors in a list."""
        return from_data(tree_map_only(FakeTensor, Tensor.item, data), *args, **kwargs)

    def tolist(values: FakeTensor) -> Any:
        """In one copy, as a real tensor does it."""
        return gpu.values.real(values).tolist() if values.is_cpu else values.cpu().tolist()

    stream = _Watched()
    cuda: dict[str, Any] = idle_streams() | dict.fromkeys(
        ["_lazy_init", "set_device", "empty_cache"], _nothing
    )
    cuda |= {
        "Event": _Watched,
        "Stream": _Watched,
        "current_stream": lambda *args, **kwargs: stream,
        "synchronize": stream.synchronize,
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "get_device_capability": lambda *args, **kwargs: (9, 0),
        "get_device_properties": lambda *args: SimpleNamespace(major=9, minor=0),
        "max_memory_allocated": lambda: gpu.peak,
    }
    fake = {
        "data": property(_DATA.__get__, _set_data),
        "is_cuda": property(lambda tensor: tensor.device.type == "cuda"),
        "type": _type_name,
        "record_stream": _nothing,
        "tolist": tolist,
    }
    return [
        (torch.cuda, cuda),
        (_Watched, {"gpu": gpu}),
        (FakeTensor, fake),
        (Tensor, {"pin_memory": lambda tensor: gpu.pinned(tensor)}),
        (fake_tensor, {"init_gpu_context": _nothing}),
        (torch, {"Generator": _HostGenerator, "tensor": tensor}),
        (torch.utils, {"swap_tensors": _set_data}),
        (torch.UntypedStorage, {"resize_": resized}),
        (dist, {"new_group": lambda ranks=None, **_: new_group(ranks)}),  # Not gloo's.
        (
            nn.functional,
            {"scaled_dot_product_attention": _fused_attention, "rms_norm": _fused_norm},
        ),
        (CausalBias, {"__new__": _empty_bias}),
    ]


def _faking(gpu: Any) -> Callable[..., Any]:
    """A module can move a tensor to the fake GPU only if that tensor is fake already."""

    def as_fake(owner: nn.Module, name: str, tensor: Any) -> Tensor | None:
        if type(tensor) not in (Tensor, nn.Parameter) or tensor.is_meta:
            return None
        with _disable_current_modes():
            fake = gpu.faked(tensor.detach())
        return nn.Parameter(fake, tensor.requires_grad) if type(tensor) is nn.Parameter else fake

    return as_fake


class _HostGenerator(torch.Generator):
    def __new__(cls, device: Any = None) -> "_HostGenerator":
        return super().__new__(cls)


def _empty_bias(cls: Any, *args: Any) -> Tensor:
    """A subclass can't be made the usual way in a dispatch mode."""
    with _disable_current_modes():
        return torch.empty(0).as_subclass(cls)


def _type_name(tensor: FakeTensor, *args: Any, **kwargs: Any) -> Any:
    found = Tensor.type(tensor, *args, **kwargs)
    return found.replace(stand_in().type, "cuda") if isinstance(found, str) else found


def _set_data(tensor: FakeTensor, data: FakeTensor) -> None:
    """A weight is moved this way, and a fake one would go on naming its old device."""
    _DATA.__set__(tensor, data)
    tensor.fake_device = data.fake_device


def _fused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **unused: Any,
) -> Tensor:
    """torch would ask the driver which kernel to use."""
    if (repeats := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
    if isinstance(attn_mask, CausalBias):
        attn_mask, is_causal = None, True
    elif attn_mask is not None:
        attn_mask = attn_mask.to(query.dtype).expand(*query.shape[:-1], key.shape[2])
    kernel = torch.ops.aten._scaled_dot_product_efficient_attention
    return kernel(query, key, value, attn_mask, True, 0.0, is_causal)[0]


def _fused_norm(
    hidden: Tensor, shape: Any, weight: Tensor | None = None, eps: Any = None
) -> Tensor:
    """C++ has the fused kernel only for a real GPU. This one keeps as much for its backward."""
    return nn.functional.layer_norm(hidden, shape, weight)


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None
