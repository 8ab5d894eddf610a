"""Ends whatever a process of users' code has started, when it ends or the driver does."""

import os
import shutil
import signal
import time
from contextlib import suppress
from multiprocessing.util import Finalize
from pathlib import Path

import psutil


def end_family(pid: int) -> None:
    """Kills the descendants, then the process group: each misses some that the other has."""
    with suppress(psutil.Error):
        for process in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                if process.pid != os.getpid():
                    process.kill()
    with suppress(OSError):
        os.killpg(pid, signal.SIGKILL)


def start_guard(folder: Path | None, grace_s: float = 0) -> None:
    """The guard is a process, not a thread: a function stuck in a regex never releases the GIL.

    Once the driver has gone, this process gets `grace_s` to end by itself.
    """
    os.setsid()  # Ctrl-C is for the driver to handle.
    worker, driver = psutil.Process(), os.getppid()

    def end() -> None:
        with suppress(psutil.Error):
            if folder and worker.ppid() != driver:
                shutil.rmtree(folder, ignore_errors=True)
        end_family(worker.pid)

    if os.fork():
        Finalize(None, end, exitpriority=0)  # An idle worker sees its pipe close, and exits.
        return
    try:
        os.closerange(3, 1024)
        while os.getppid() == worker.pid and worker.ppid() == driver:
            time.sleep(0.2)
        give_up = time.monotonic() + grace_s
        while os.getppid() == worker.pid and time.monotonic() < give_up:
            time.sleep(0.05)
    finally:
        end()
        os._exit(0)
