"""torch 2.13."""

import logging
from collections.abc import Sequence
from typing import Any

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


def avoid_cudnn_attention() -> None:
    """Disables cuDNN attention, torch's choice on new GPUs, which plans again for each length."""
    torch.backends.cuda.enable_cudnn_sdp(False)


def open_cuda_handle(handle: Sequence[Any], device: torch.device) -> torch.Tensor:
    """An IPC handle names its GPU by the sender's numbering, which isn't this process's."""
    arguments = list(handle)
    arguments[DEVICE_ARGUMENT] = device.index
    return rebuild_cuda_tensor(*arguments)
