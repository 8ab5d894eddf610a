"""Sends small tensors to a GPU without waiting for it."""

import torch
from torch import Tensor


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """A plain `to` waits for all queued work, and so may any copy from memory that isn't pinned."""
    if device.type == "cpu" or not tensor.is_cpu:
        return tensor.to(device)
    return tensor.contiguous().pin_memory().to(device, non_blocking=True)
