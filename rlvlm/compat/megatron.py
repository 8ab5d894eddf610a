"""megatron-core 0.21: running on CPUs and gloo, and without Transformer Engine."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, wraps
from typing import Any
from unittest import mock

import torch
from torch.utils._device import _device_constructors

from rlvlm.compat.fake_cuda import idle_streams


@cache
def run_on_cpu() -> None:
    """Points the CUDA calls that Megatron makes unconditionally at the CPU, for this process."""
    from megatron.core.transformer.moe import token_dispatcher

    # torch 2.13 caches its list of tensor factories, so fill the cache before wrapping them.
    # Otherwise `with torch.device("meta")` misses them, and transformers loads garbage buffers.
    _device_constructors()
    replacements = [
        (torch.cuda, "current_device", lambda: "cpu"),
        *((torch.cuda, name, idle) for name, idle in idle_streams().items()),
        (torch.Tensor, "cuda", lambda tensor, *args, **kwargs: tensor),
        (token_dispatcher, "maybe_move_tensor_to_cpu", _split_sizes),
        *((torch, name, _on_cpu(getattr(torch, name))) for name in ("zeros", "ones", "tensor")),
    ]
    for owner, name, replacement in replacements:
        setattr(owner, name, replacement)
    torch.compiler.set_stance("force_eager")  # Megatron's fused functions need a C++ compiler.


def cuda_type_names() -> AbstractContextManager[Any]:
    """Makes CPU tensors report CUDA type names, by which Megatron's optimizer sorts parameters."""
    real = torch.Tensor.type

    def as_cuda(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        found = real(tensor, *args, **kwargs)
        return found.replace("torch.", "torch.cuda.") if isinstance(found, str) else found

    return mock.patch.object(torch.Tensor, "type", as_cuda)


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @wraps(factory)
    def make(*args: Any, **kwargs: Any) -> torch.Tensor:
        moved = {"device": "cpu"} if kwargs.get("device") == "cuda" else {}
        return factory(*args, **kwargs | moved)

    return make


def _split_sizes(tensor: Any, as_numpy: bool = False, record_stream: bool = False) -> Any:
    """Replaces `maybe_move_tensor_to_cpu`, which applies `as_numpy` only to GPU tensors."""
    return tensor.numpy() if as_numpy and torch.is_tensor(tensor) else tensor


def local_norm(config: Any, hidden_size: int, eps: float, **unused: Any) -> torch.nn.Module:
    """An RMSNorm marked for sequence parallelism, which Megatron's own torch norm refuses."""
    from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5RMSNorm

    kind = Qwen3_5RMSNorm if config.layernorm_zero_centered_gamma else torch.nn.RMSNorm
    norm: Any = kind(hidden_size, eps).to(config.params_dtype)
    norm.weight.sequence_parallel = config.sequence_parallel
    norm.returns_residual = False
    return norm
