"""torch 2.13."""

import logging
import os
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.multiprocessing.reductions import rebuild_cuda_tensor

# The first jagged tensor logs a notice about torch's own internals.
logging.getLogger("torch.fx._symbolic_trace").setLevel(logging.ERROR)

#: The place of `storage_device` among the arguments of `rebuild_cuda_tensor`.
DEVICE_ARGUMENT = 6


def jagged(values: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
    """`as_nested_tensor` can pick the wrong ragged axis when all rows are equally long."""
    offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    return torch.nested.nested_tensor_from_jagged(values, offsets)


def configure_cudnn() -> None:
    # Its attention, torch's choice on new GPUs, plans again for each length.
    torch.backends.cuda.enable_cudnn_sdp(False)
    # Or a convolution in fp32 would round its inputs to 10 bits.
    torch.backends.cudnn.allow_tf32 = False


def use_expandable_segments() -> None:
    """Unless the user has set up the CUDA allocator. It may have read its variables already."""
    if not _allocator_settings():
        os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
        torch._C._accelerator_setAllocatorSettings(_allocator_settings())


def shareable_buffer(size: int, device: torch.device) -> torch.Tensor:
    """Bytes outside expandable segments, which CUDA IPC shares slowly or not at all."""
    # torch resets each setting that it isn't given, so the others are given again.
    usual = _allocator_settings()
    fixed = re.sub(r"(expandable_segments\s*:\s*)True", r"\1False", usual)
    torch._C._accelerator_setAllocatorSettings(fixed)
    try:
        return torch.empty(size, dtype=torch.uint8, device=device)
    finally:
        torch._C._accelerator_setAllocatorSettings(usual)


def _allocator_settings() -> str:
    return os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF", "")


def open_cuda_handle(handle: Sequence[Any], device: torch.device) -> torch.Tensor:
    """An IPC handle names its GPU by the sender's numbering, which isn't this process's."""
    arguments = list(handle)
    arguments[DEVICE_ARGUMENT] = device.index
    return rebuild_cuda_tensor(*arguments)


def as_array(tensor: torch.Tensor) -> np.ndarray:
    """Ray carries an array without a copy. NumPy lacks bf16, so that goes as its bits."""
    tensor = tensor.cpu()
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def as_tensor(array: np.ndarray) -> torch.Tensor:
    tensor = torch.tensor(array)
    return tensor.view(torch.bfloat16) if tensor.dtype == torch.int16 else tensor


def top_of_leading(scores: torch.Tensor, counts: torch.Tensor, k: int) -> torch.Tensor:
    """(rows, k): what `topk` picks from each row's first `counts` scores, which are over k.

    Of equal scores, a GPU picks the first. A CPU's pick depends on the row's length, so there a
    row with a tie for the last place is ranked again at its own length.
    """
    is_past = torch.arange(scores.shape[1], device=scores.device) >= counts[:, None]
    scores = scores.masked_fill(is_past, -torch.inf)
    best, places = scores.topk(k, sorted=False)
    if scores.is_cpu:
        is_tied = (scores >= best.amin(1, keepdim=True)).sum(1) > k
        for count in counts[is_tied].unique().tolist():
            rows = is_tied & (counts == count)
            places[rows] = scores[rows, :count].topk(k).indices
    return places


def with_strides_for_every_query(query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
    """Keys (batch, heads, tokens, size) that are expanded over the heads, for masked attention.

    With no gradient, CUDA's kernel takes a last block of one query for a step of decoding if the
    heads share their keys, and then reads the first query's row of the mask.
    """
    return key.contiguous() if query.shape[2] % 32 == 1 else key


def with_zeros_for_idle_experts(weights: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """The weights (experts, ...) for `grouped_mm`, in which the experts' tokens end at `ends`.

    On Blackwell, torch is reported to leave garbage as the gradient of an expert with no tokens.
    """
    if weights.requires_grad and _is_on_blackwell(weights):
        return _ZeroGradients.apply(weights, ends.diff(prepend=ends.new_zeros(1)) == 0)
    return weights


def _is_on_blackwell(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.get_device_capability(tensor.device)[0] >= 10


class _ZeroGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights: torch.Tensor, is_idle: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(is_idle)
        return weights.view_as(weights)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return torch.where(ctx.saved_tensors[0][:, None, None], 0, gradient), None
