"""Tells a process that is slow from one that is stuck. It runs on that process's node."""

import signal
from contextlib import suppress

import psutil

# An idle worker moves a few KB a minute.
LEAST_BYTES = 2**20
#: Bytes read and written so far, and bytes in memory.
Activity = tuple[int, int]


def measure(pid: int) -> Activity:
    """With its children, such as compilers. CPU time is no sign, since a stuck NCCL rank spins."""
    moved = resident = 0
    with suppress(psutil.Error):
        for process in [root := psutil.Process(pid), *root.children(recursive=True)]:
            # macOS and some sandboxes count no reads or writes, which leaves the memory.
            with suppress(psutil.Error, AttributeError, ValueError, RuntimeError):
                resident += process.memory_info().rss
                io = process.io_counters()
                moved += io.read_chars + io.write_chars + io.read_bytes
    return moved, resident


def advanced(before: Activity, after: Activity) -> bool:
    return any(abs(new - old) >= LEAST_BYTES for old, new in zip(before, after, strict=True))


def dump_stacks(pid: int) -> None:
    """A worker answers this signal by writing its threads' stacks to its log."""
    with suppress(psutil.Error):
        psutil.Process(pid).send_signal(signal.SIGUSR1)
