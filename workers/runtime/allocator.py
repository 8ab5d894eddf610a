"""Lets a worker reuse its freed memory, though every micro-batch has another size."""

import ctypes
import os
import platform

import torch

from rlvlm.compat.torch import use_expandable_segments

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # From glibc's malloc.h.


def tune_allocator(device: torch.device) -> None:
    if device.type == "cpu":
        keep_freed_memory()
    else:
        use_expandable_segments()


def return_freed_memory() -> None:
    """For what loading a model has left behind, which nothing would use again."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def keep_freed_memory() -> None:
    """Stops glibc from unmapping freed blocks, which makes each step fault in gigabytes anew."""
    # A user's own settings of the allocator take precedence.
    is_set = "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "")
    is_set = is_set or bool({"MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_MAX_"} & os.environ.keys())
    if platform.libc_ver()[0] == "glibc" and not is_set:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_MAX, 0)
        mallopt(M_TRIM_THRESHOLD, -1)
