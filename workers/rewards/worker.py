"""What runs inside a reward process: a guard, and under it the user's functions."""

import asyncio
import contextlib
import os
import pickle
import random
import select
import signal
import sys
import sysconfig
import traceback
import zlib
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from rlvlm.rewards.conventions import RewardRequest, call
from rlvlm.rewards.loading import resolve


def main(descriptor: int, driver: int) -> None:
    # The guard is a process, not a thread: a function stuck in a regex never releases the GIL.
    child = os.fork()
    if child:
        os.close(descriptor)
        _guard(child, driver)
    os.setpgid(0, 0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.set_inheritable(descriptor, False)
    with contextlib.suppress(EOFError, ConnectionError):
        _serve(Connection(descriptor))


def _guard(child: int, driver: int) -> None:
    """Ends the child and all it started once the driver writes to stdin, or dies."""
    while os.getppid() == driver and not select.select([0], [], [], 1.0)[0]:
        pass
    # Kill the descendants, then the process group: each misses some that the other has.
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            process.kill()
    with contextlib.suppress(OSError):
        os.killpg(child, signal.SIGKILL)
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    os._exit(code if code >= 0 else 128 - code)


def _serve(connection: Connection) -> None:
    """Each reply is a result, or a string that says what went wrong."""
    loop = asyncio.new_event_loop()  # Reused, since an async client binds to its first loop.
    asyncio.set_event_loop(loop)
    try:
        rewards = [(resolve(source), *rest) for source, *rest in connection.recv()]
    except Exception as error:
        connection.send(_explain(error))
        return
    connection.send(None)
    while True:
        message = connection.recv_bytes()
        try:
            index, group = pickle.loads(message)
            function, convention, kwargs = rewards[index]
            _seed(group)
            asyncio.set_event_loop(loop)
            reply: object = call(function, convention, kwargs, group, loop)
        except BaseException as error:  # sys.exit() and math-verify's timeout are no Exception.
            reply = _explain(error)
        connection.send(reply)


def _seed(group: RewardRequest) -> None:
    """A function that draws random numbers gives the same scores in whichever process."""
    seed = zlib.crc32(ascii((group.row, group.completions)).encode())
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)


def _explain(error: BaseException) -> str:
    libraries = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), "<frozen")
    ours = (Path(__file__).parent, Path(call.__code__.co_filename).parent)
    frames: list[traceback.FrameSummary] = traceback.extract_tb(error.__traceback__)
    frames = [frame for frame in frames if Path(frame.filename).parent not in ours]
    frames = [frame for frame in frames if not frame.filename.startswith(libraries)] or frames
    place = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
    return f"{type(error).__name__}{place}: {' '.join(str(error).split()):.200}"
