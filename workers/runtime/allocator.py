"""Lets a worker reuse its freed memory, though every micro-batch has another size."""

import ctypes
import os
import platform
import threading
import time
from collections.abc import Callable
from functools import cache

import torch

from rlvlm.compat.torch import use_expandable_segments

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # From glibc's malloc.h.
#: With more of the memory in use, freed memory is no longer kept.
FULL_SHARE = 0.75
WATCH_EVERY_S = 0.2
_is_keeping = threading.Event()


def tune_allocator(device: torch.device) -> None:
    if device.type == "cpu":
        keep_freed_memory()
    else:
        use_expandable_segments()


def return_freed_memory() -> None:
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
        _is_keeping.set()


@cache
def return_memory_when_short(share_used: Callable[[], float]) -> None:
    """Kept blocks leave holes, which within one pass can outgrow the tensors themselves."""

    def watch() -> None:
        while _is_keeping.wait():
            if share_used() > FULL_SHARE:
                return_freed_memory()
            time.sleep(WATCH_EVERY_S)

    threading.Thread(target=watch, name="memory", daemon=True).start()
