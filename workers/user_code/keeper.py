"""Makes sure that a process, and everything that it starts, ends.

Each process of users' code has a keeper as its parent. The keeper runs none of that code, so it is
free to act when its child hangs. On Linux it also adopts the child's orphans, so even a daemon in a
session of its own can't get away.

A socket, the lifeline, links the keeper to the driver. A byte from the driver asks for a stop, and
so does the end of the socket, which means that the driver has died. The keeper's last act is to
write its child's exit code there.
"""

import ctypes
import os
import select
import shutil
import signal
import sys
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

#: The seconds between SIGTERM and SIGKILL, in which an environment can close.
GRACE_S = 5
PR_SET_CHILD_SUBREAPER = 36  # From Linux's prctl.h.
# Slurm sends these to every process of a job, and the keeper must outlive its child.
_IGNORED = (signal.SIGTERM, signal.SIGHUP)


def fork_out_of_rays_reach(forks_files: Iterable[int]) -> None:
    """Returns only in a fork, which the calling process waits for.

    A Ray worker kills its direct children as it exits. A keeper that was one couldn't clean up.
    """
    os.setsid()
    if child := os.fork():
        for number in _IGNORED:
            signal.signal(number, signal.SIG_IGN)
        for descriptor in forks_files:
            os.close(descriptor)
        os.waitpid(child, 0)
        os._exit(0)


def fork_under_keeper(
    lifeline: int, childs_files: Iterable[int] = (), grace_s: float = 0, folder: Path | None = None
) -> None:
    """Forks, and returns only in the child. The calling process becomes its keeper.

    `childs_files` are descriptors that the keeper must not hold open. If the driver dies, the
    keeper deletes `folder`.
    """
    os.setsid()  # Ctrl-C is for the driver to handle.
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    child = os.fork()
    if not child:
        os.close(lifeline)
        os.setpgid(0, 0)
        return
    try:
        for descriptor in childs_files:
            os.close(descriptor)
        exit_code, driver_died = _watch(child, lifeline, grace_s)
        _kill_descendants(child)
        if driver_died and folder:
            shutil.rmtree(folder, ignore_errors=True)
        os.write(lifeline, b"%d" % exit_code)
    finally:
        os._exit(0)


def _watch(child: int, lifeline: int, grace_s: float) -> tuple[int, bool]:
    """Waits for the child's end. Gives its exit code, and whether the driver has died."""
    for number in _IGNORED:
        signal.signal(number, signal.SIG_IGN)
    wakeups, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    watched, kill_at, driver_died = [wakeups, lifeline], None, False
    while (exit_code := _reap(child)) is None:
        seconds_left = None if kill_at is None else max(kill_at - time.monotonic(), 0)
        ready = select.select(watched, [], [], seconds_left)[0]
        if wakeups in ready:
            os.read(wakeups, 4096)
        if lifeline in ready:
            driver_died = not os.read(lifeline, 1)
            watched.remove(lifeline)
            os.kill(child, signal.SIGTERM)
            kill_at = time.monotonic() + grace_s
        elif kill_at is not None and time.monotonic() >= kill_at:
            os.kill(child, signal.SIGKILL)
            kill_at = None
    # The child may have seen its own socket end first, and left before the keeper woke.
    if lifeline in watched and select.select([lifeline], [], [], 0)[0]:
        driver_died = not os.read(lifeline, 1)
    return exit_code, driver_died


def _reap(child: int) -> int | None:
    """Collects every process that has ended. Gives the child's exit code, if it is one of them."""
    while (ended := os.waitpid(-1, os.WNOHANG))[0]:
        if ended[0] == child:
            return os.waitstatus_to_exitcode(ended[1])
    return None


def _kill_descendants(child: int) -> None:
    with suppress(OSError):
        os.killpg(child, signal.SIGKILL)  # All that there is to go by where orphans aren't adopted.
    with suppress(ChildProcessError):  # None is left.
        while True:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                for process in psutil.Process().children(recursive=True):
                    with suppress(psutil.Error):
                        process.kill()
                os.wait()
