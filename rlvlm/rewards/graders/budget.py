"""Limits the CPU time that one completion's formulas may take, on any thread."""

import contextlib
import ctypes
import gc
import threading
import time
from collections.abc import Iterator
from contextvars import ContextVar

SECONDS = 0.65
seconds_left = ContextVar("seconds_left", default=SECONDS)


class OutOfTime(BaseException):
    """Not an `Exception`, since math-verify and sympy swallow those."""


@contextlib.contextmanager
def spending() -> Iterator[None]:
    """A second thread raises `OutOfTime` in this one, because signals reach only the main one."""
    if seconds_left.get() <= 0:
        raise OutOfTime
    deadline, done = time.process_time() + seconds_left.get(), threading.Event()
    caller = ctypes.c_ulong(threading.get_ident())

    def watch() -> None:
        while time.process_time() < deadline:
            if done.wait(0.01):
                return
        ctypes.pythonapi.PyThreadState_SetAsyncExc(caller, ctypes.py_object(OutOfTime))

    watcher = threading.Thread(target=watch)
    collects = gc.isenabled()
    try:
        gc.disable()  # In a large process, one full collection can take the whole budget.
        watcher.start()
        try:
            yield
        finally:  # Until the watcher has ended, any line may be interrupted.
            done.set()
            watcher.join()
    finally:
        if collects:
            gc.enable()
        seconds_left.set(deadline - time.process_time())
